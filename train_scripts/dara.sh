#!/usr/bin/env bash
# DARA's experiments. Run it again to resume; eval/dara.sh evaluates the result.
# usage: dara.sh [math] [--key value]...              writes runs/dara_math
#        dara.sh tools [FOLDER] [--key value]...      writes runs/dara_tools; FOLDER has ToolRL's {train,test}.parquet
set -euo pipefail
source "$(dirname "$0")/env.sh"
experiment=math data=()
case ${1:-} in math | tools) experiment=$1 && shift ;; esac
if [ $experiment = tools ] && [[ ${1:--} != -* ]]; then
  data=(--data.prompt_dataset "$1/train.parquet" --eval.dataset "$1/test.parquet") && shift
fi
exec lapo train dara_$experiment "${data[@]}" "$@"
