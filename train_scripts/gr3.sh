#!/usr/bin/env bash
# GR3: calibrates alpha on the first 10 steps, with LAPO's model, data and limits, and writes runs/gr3.
# Run it again to resume. Arguments change settings: see `lapo train --help`.
set -euo pipefail
source "$(dirname "$0")/env.sh"
exec lapo train gr3 "$@"
