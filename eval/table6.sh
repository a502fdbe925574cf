#!/usr/bin/env bash
# The paper's Table 6: the training data. Run `ablations.sh data` first.
# Arguments go to `lapo eval`.
set -euo pipefail
source "$(dirname "$0")/../train_scripts/env.sh"
exec lapo eval runs/lapo_stage{1,2} runs/{deepscaler,math}_only_stage{1,2} --report runs/table6 --table 6 "$@"
