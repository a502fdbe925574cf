#!/usr/bin/env bash
# LAPO stage 2, Internalization. Starts from runs/lapo_stage1, and writes runs/lapo_stage2.
# Run it again to resume. Arguments change settings: see `lapo train --help`.
set -euo pipefail
source "$(dirname "$0")/env.sh"
exec lapo train lapo_stage2 "$@"
