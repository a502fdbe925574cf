#!/usr/bin/env bash
# Every figure of docs/speed.md that needs a GPU, on one card: the step against stock OpenRLHF, memory, and evaluation.
# Stock OpenRLHF needs flash-attn, or the stand-in that ../shared/gpu/README.md describes.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -n "${VIRTUAL_ENV:-}${PYTHONPATH:-}" ] || source train_scripts/env.sh
export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0}
# Stock OpenRLHF starts a Ray that would leave loopback and ask cloud metadata addresses.
work=$(mktemp -d) && trap 'rm -rf "$work"' EXIT
echo '{}' >"$work/ray_bootstrap_config.yaml"
export HOME=$work RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 VLLM_NO_USAGE_STATS=1
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
python3 benchmarks/step.py gpu
python3 ../shared/gpu/workload.py "$work" 1
python3 benchmarks/evaluation.py --model "$work/model"
