#!/usr/bin/env bash
# Installs into .venv if that has not been done, and runs the demo. Arguments go to `lapo demo`.
set -euo pipefail
source "$(dirname "$0")/env.sh"
exec lapo demo "$@"
