#!/usr/bin/env bash
# The paper's Table 2: the form and position of the declaration. Run `ablations.sh guidance` first.
# Arguments go to `lapo eval`.
set -euo pipefail
source "$(dirname "$0")/../train_scripts/env.sh"
exec lapo eval runs/lapo_stage{1,2} runs/guidance_{range,outside,implicit} --with_base --report runs/table2 --table 2 "$@"
