#!/usr/bin/env bash
# The figures of docs/speed.md that need a GPU, on one card. On an H200, step takes 4 minutes and stock 7.
# usage: gpu.sh [PART]...      by default all, in this order:
#   step: a step of our recipe, and its memory.   stock: the same step under stock OpenRLHF's fast flags.
#   evaluation: against bare vLLM.   40gb and 24gb: the recipes for small cards.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -n "${VIRTUAL_ENV:-}${PYTHONPATH:-}" ] || source train_scripts/env.sh
export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0}
work=$(mktemp -d) && trap 'rm -rf "$work"' EXIT

stock() (
  if ! python3 -c 'import flash_attn' 2>/dev/null; then
    # OpenRLHF packs with flash-attn's Python. stock/gpu stands in for its compiled core, with PyTorch's kernels.
    python3 -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("flash_attn"))' ||
      PATH=$PATH:.venv-uv/bin FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE \
        uv pip install --python python3 --no-build-isolation --no-deps --target "$work/site" flash-attn==2.8.3
    export PYTHONPATH=$work/site:$PWD/benchmarks/stock/gpu${PYTHONPATH:+:$PYTHONPATH}
  fi
  # Stock OpenRLHF starts a Ray that would leave loopback and ask cloud metadata addresses.
  echo '{}' >"$work/ray_bootstrap_config.yaml"
  export HOME=$work RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 VLLM_NO_USAGE_STATS=1
  export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
  python3 benchmarks/step.py gpu stock "$work"
)

[ $# -gt 0 ] || set -- step stock evaluation 40gb 24gb
for part in "$@"; do
  case $part in
    stock) stock ;;
    evaluation)
      [ -e "$work/prompts.jsonl" ] || python3 benchmarks/workload.py "$work" 2
      VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 python3 benchmarks/evaluation.py --model "$work/model"
      ;;
    *) python3 benchmarks/step.py gpu "$part" "$work" ;;
  esac
done
