#!/usr/bin/env bash
# Evaluates the base model, Acc-Only if it was trained, LAPO-D and LAPO-I, and compares them with the paper's Table 1.
# Run it again to continue. Arguments go to `lapo eval`.
set -euo pipefail
source "$(dirname "$0")/../train_scripts/env.sh"
models=(runs/lapo_stage1 runs/lapo_stage2)
[ ! -d runs/acc_only/model ] || models=(runs/acc_only "${models[@]}")
exec lapo eval "${models[@]}" --with_base --report runs/table1 "$@"
