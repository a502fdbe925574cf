#!/usr/bin/env bash
# Rewrites lock.txt from pyproject.toml. Arguments go to `uv pip compile`, for example --upgrade-package numpy.
set -euo pipefail
cd "$(dirname "$0")/.."
uv pip compile --quiet pyproject.toml --all-extras --universal --python-version 3.10 --no-annotate \
  --override requirements/overrides.txt --custom-compile-command "bash requirements/compile.sh" \
  --output-file requirements/lock.txt "$@"
