"""Samples through the model runner that vLLM uses on GPUs, with its Triton kernels interpreted, and prints JSON.

usage: gpu_runner_on_cpu.py MODEL_FOLDER BURST_STEPS
"""

import json
import os
import sys
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from unittest import mock

os.environ.update(TRITON_INTERPRET="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

from triton.backends import backends

from openrlhf_lapo.rollouts import vllm_engine
from openrlhf_lapo.rollouts.base import EngineConfig, Request, Sampling
from openrlhf_lapo.rollouts.pool import Queue
from openrlhf_lapo.runtime import patches

if __name__ == "__main__":
    # vLLM looks for a build of Triton for CPUs, and for its own package under the official name.
    versions = mock.patch("importlib.metadata.version", lambda name: "0.31.0+cpu" if name == "vllm" else version(name))
    with mock.patch.dict(backends, cpu=backends["nvidia"]), versions:
        from vllm.triton_utils import HAS_TRITON
    assert HAS_TRITON
    vllm_engine._CPU_ENVIRONMENT["VLLM_USE_V2_MODEL_RUNNER"] = "1"
    patches.draw_with_one_number = lambda *_: None
    config = EngineConfig(
        Path(sys.argv[1]), "fp32", (0, 1, 2, 3), 200, 3, True, None, 0, 0, burst_steps=int(sys.argv[2])
    )
    engine = vllm_engine.VllmEngine(config, "cpu")
    runner = engine._llm.collective_rpc(lambda worker: [kind.__module__ for kind in type(worker.model_runner).__mro__])[
        0
    ]
    # More than are decoded at once. The long prompt's responses cross into a second cache block.
    prompts = [[5, 6, 7], list(range(10, 110))] * 3
    requests = [(seed, Request(prompt, seed, with_logprobs=seed != 2)) for seed, prompt in enumerate(prompts)]
    done = dict(chain.from_iterable(engine.generate(Queue(requests).take, 3, Sampling(100, 0.7, 1.0))))
    responses = [
        [prompt, done[seed].token_ids.tolist(), None if done[seed].logprobs is None else done[seed].logprobs.tolist()]
        for seed, prompt in enumerate(prompts)
    ]
    print(json.dumps({"runner": runner, "responses": responses}), flush=True)
    os._exit(0)
