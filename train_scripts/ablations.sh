#!/usr/bin/env bash
# Trains the models of the paper's ablations. Finished runs are skipped, and a stopped one resumes.
# usage: ablations.sh [guidance] [statistic] [data] [--key value]...        by default all three
#   guidance: Tables 2 and 4.   statistic: Table 3.   Both share runs/lapo_stage1.   data: Table 6.
# Settings go to every run. LAPO_RECIPES=demo trains with demo_stage1 and demo_stage2.
set -euo pipefail
source "$(dirname "$0")/env.sh"
experiments=()
while [ $# -gt 0 ] && [[ $1 != -* ]]; do
  case $1 in
    guidance | statistic | data) experiments+=("$1") && shift ;;
    *) echo "ablations.sh: there is no experiment '$1'. Choose guidance, statistic or data." >&2 && exit 2 ;;
  esac
done
[ ${#experiments[@]} -gt 0 ] || experiments=(guidance statistic data)
settings=("$@")
recipes=${LAPO_RECIPES:-lapo}

stage1() { lapo train "${recipes}_stage1" "${settings[@]}" --run_dir "runs/$1" "${@:2}"; }
stage2() { lapo train "${recipes}_stage2" "${settings[@]}" --run_dir "runs/$1" --actor.model_name_or_path "runs/$2" "${@:3}"; }
one_source() {
  lapo data prepare --output "data/$1.jsonl" "${@:2}" >&2
  stage1 "$1_stage1" --data.prompt_dataset "data/$1.jsonl"
  stage2 "$1_stage2" "$1_stage1" --data.prompt_dataset "data/$1.jsonl"
}

stage1 lapo_stage1
stage2 lapo_stage2 lapo_stage1
for experiment in "${experiments[@]}"; do
  case $experiment in
    guidance) for name in range outside implicit; do stage2 guidance_$name lapo_stage1 --method.guidance $name; done ;;
    statistic) for name in mean min; do stage2 statistic_$name lapo_stage1 --method.statistic $name; done ;;
    data)
      one_source deepscaler_only --math_count 0
      one_source math_only --deepscaler_count 0
      ;;
  esac
done
