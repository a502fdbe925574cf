#!/usr/bin/env bash
# Builds the training mix. Arguments go to `lapo data prepare`.
set -euo pipefail
source "$(dirname "$0")/../train_scripts/env.sh"
exec lapo data prepare "$@"
