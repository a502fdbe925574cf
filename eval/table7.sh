#!/usr/bin/env bash
# The paper's Table 7: GPQA-diamond. It is gated: accept its terms on the hub and run `hf auth login` first.
# Arguments go to `lapo eval`.
set -euo pipefail
source "$(dirname "$0")/../train_scripts/env.sh"
exec lapo eval runs/lapo_stage{1,2} --with_base --benchmarks gpqa --name gpqa --report runs/table7 --table 7 "$@"
