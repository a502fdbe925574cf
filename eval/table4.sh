#!/usr/bin/env bash
# The paper's Table 4: a conflicting budget, Short or Long, in the prompt. Run `ablations.sh guidance` first.
# Arguments go to `lapo eval`.
set -euo pipefail
source "$(dirname "$0")/../train_scripts/env.sh"
models=(runs/lapo_stage2 runs/guidance_outside)
lapo eval "${models[@]}" --benchmarks math500 "$@" >&2
for tokens in 500 3500; do
  lapo eval "${models[@]}" --benchmarks math500 "$@" --inject_tokens $tokens --name injected_$tokens >&2
done
exec lapo report runs/{lapo_stage2,guidance_outside}/eval{,/injected_500,/injected_3500} --table 4 --output runs/table4
