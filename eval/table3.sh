#!/usr/bin/env bash
# The paper's Table 3: the statistic that sets budgets. Run `ablations.sh statistic` first.
# Arguments go to `lapo eval`.
set -euo pipefail
source "$(dirname "$0")/../train_scripts/env.sh"
exec lapo eval runs/lapo_stage{1,2} runs/statistic_{mean,min} --with_base --report runs/table3 --table 3 "$@"
