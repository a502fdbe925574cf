#!/usr/bin/env bash
# LAPO stage 1, Discovery. Builds the training mix if it is missing, and writes runs/lapo_stage1.
# Run it again to resume. Arguments change settings: see `lapo train --help`.
set -euo pipefail
source "$(dirname "$0")/env.sh"
exec lapo train lapo_stage1 "$@"
