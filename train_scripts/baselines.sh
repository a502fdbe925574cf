#!/usr/bin/env bash
# Trains baselines into runs/NAME, with LAPO's model, data and limits. Finished runs are skipped, and a stopped one resumes.
# usage: baselines.sh [NAME]... [--key value]...        by default all but thinkprune_i2k
#   acc_only, l1_exact, l1_max (after l1_exact), thinkprune, hapo, additive;
#   thinkprune_i2k: goes on from thinkprune with limits of 3,000 and then 2,000 tokens.
# Settings go to every run. With --run_dir DIR, the runs are DIR/NAME.
set -euo pipefail
source "$(dirname "$0")/env.sh"
names=() settings=() runs=runs
while [ $# -gt 0 ] && [[ $1 != -* ]]; do
  case $1 in
    acc_only | l1_exact | l1_max | thinkprune | thinkprune_i2k | hapo | additive) names+=("$1") && shift ;;
    *) echo "baselines.sh: there is no baseline '$1'. The head of this script lists them." >&2 && exit 2 ;;
  esac
done
[ ${#names[@]} -gt 0 ] || names=(acc_only l1_exact l1_max thinkprune hapo additive)
while [ $# -gt 0 ]; do
  case $1 in
    --run_dir) runs=${2:?--run_dir needs a folder} && shift ;;
    --run_dir=*) runs=${1#*=} ;;
    *) settings+=("$1") ;;
  esac
  shift
done

train() { lapo train "$1" "${settings[@]}" --run_dir "$runs/$2" "${@:3}"; }
for name in "${names[@]}"; do
  case $name in
    l1_max)
      train l1_exact l1_exact
      train l1_max l1_max --actor.model_name_or_path "$runs/l1_exact"
      ;;
    thinkprune_i2k)
      train thinkprune thinkprune
      train thinkprune thinkprune_3k --actor.model_name_or_path "$runs/thinkprune" --method.limit 3000
      train thinkprune thinkprune_i2k --actor.model_name_or_path "$runs/thinkprune_3k" --method.limit 2000
      ;;
    *) train "$name" "$name" ;;
  esac
done
