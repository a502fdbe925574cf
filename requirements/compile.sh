#!/usr/bin/env bash
# Rewrites the locks from pyproject.toml, gpu.in and dev.in.
# Arguments go to `uv pip compile`, for example --upgrade-package numpy.
set -euo pipefail
cd "$(dirname "$0")/.."
compile() {
  uv pip compile pyproject.toml --universal --python-version 3.10 --no-annotate \
    --override requirements/overrides.txt --custom-compile-command "bash requirements/compile.sh" "$@"
}
compile --quiet --extra gpu --extra dev --output-file requirements/lock.txt "$@"
# An extra installs all that it lists, so CUDA's libraries are left to PyTorch, whose CPU build needs none.
cpu=$(compile --constraints requirements/lock.txt)
grep -vE '^(cuda-|nvidia-|triton==)' <<<"$cpu" >requirements/lock-cpu.txt
