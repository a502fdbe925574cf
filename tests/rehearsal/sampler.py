"""Runs the real Sampler through vLLM's CUDA configuration, scheduler, sleep, wake and reload, and prints JSON.

usage: sampler.py tied|untied
"""

import json
import os
import sys
from itertools import chain, count
from pathlib import Path
from types import SimpleNamespace

import mocked_gpu
import torch
from mocked_gpu import GIB, always

SIZES = {"max_position_embeddings": 131072, "head_dim": 128, "hidden_size": 256}


def show_vllm_an_a800():
    from triton.backends import backends

    backends["nvidia"].driver.is_active = staticmethod(always(True))
    # The install for CUDA 12 leaves it out.
    sys.modules["torchcodec"] = None
    from vllm.third_party import pynvml

    pynvml.nvmlInit = pynvml.nvmlShutdown = always(None)
    pynvml.nvmlDeviceGetCount = always(4)
    pynvml.nvmlDeviceGetHandleByIndex = lambda index: index
    pynvml.nvmlDeviceGetCudaComputeCapability = always((8, 0))
    pynvml.nvmlDeviceGetName = always(mocked_gpu.PROPERTIES.name)
    pynvml.nvmlDeviceGetUUID = lambda handle: f"GPU-{handle}"
    pynvml.nvmlDeviceGetMemoryInfo = always(SimpleNamespace(total=80 * GIB, free=80 * GIB, used=0))
    mocked_gpu.describe_the_card()
    import vllm.platforms

    vllm.platforms._current_platform = None
    assert vllm.platforms.current_platform.is_cuda()
    import vllm.utils.torch_utils

    vllm.utils.torch_utils.PIN_MEMORY = False
    torch.accelerator.synchronize = always(None)
    # Another program keeps taking memory.
    free = count(80 * GIB, -1)
    torch.accelerator.get_memory_info = lambda *_: (next(free), 80 * GIB)
    torch.accelerator.is_available = always(False)


def as_the_learner_holds_them(model, leave_out=None):
    """Views of one flat buffer, as under ZeRO-2."""
    from openrlhf_lapo.learner.weights import SharedWeights

    named = {name: weight for name, weight in model.named_parameters() if name != leave_out}
    flat = torch.cat([weight.detach().bfloat16().flatten() for weight in named.values()])
    parts = flat.split([weight.numel() for weight in named.values()])
    return SharedWeights((name, part.view(named[name].shape)) for name, part in zip(named, parts, strict=True))


def decode_long_responses(sampler, core):
    """More than the cache holds. The first runs to the end of the context, beside others that end anywhere."""
    from scripted_worker import word_at

    from openrlhf_lapo.rollouts.base import Request, Sampling

    worker, scheduler = core.model_executor.driver_worker.worker, core.scheduler
    worker.steps = worker.preemptions = 0
    plans = scheduler.current_step
    lengths, cap = [9999, *range(700, 1700, 37)], 5117
    requests = [(number, Request([5, 6, 7], length)) for number, length in enumerate(lengths)]
    done = dict(chain.from_iterable(sampler.generate(requests, 512, Sampling(cap, 1.0, 1.0, probes=len(lengths)))))
    wrong = []
    for number, length in enumerate(lengths):
        positions = range(3, 3 + min(length, cap))
        tokens = [word_at(position) for position in positions]
        if length <= cap:
            tokens[-1] = worker.model_config.hf_config.eos_token_id
        if done[number].token_ids.tolist() != tokens or (-done[number].logprobs).tolist() != list(positions):
            wrong.append(number)
    steps_a_plan = worker.steps / (scheduler.current_step - plans)
    return {"wrong": wrong, "preemptions": worker.preemptions, "steps_a_plan": steps_a_plan}


def start_sampler(path, **changes):
    from openrlhf_lapo.rollouts import pool, vllm_engine
    from openrlhf_lapo.rollouts.base import EngineConfig
    from openrlhf_lapo.runs.models import Model

    # The sizes in bytes are those of the paper's recipe on 4 GPUs.
    memory = {"weight_bytes": int(3.31 * GIB), "cache_bytes": 70 * GIB, "learner_bytes": int(11.6 * GIB)}
    config = EngineConfig(path, "bf16", Model(path).stop_ids, 5120, 512, False, None, **memory | changes)
    arguments = vllm_engine.engine_arguments
    vllm_engine.engine_arguments = lambda *given: arguments(*given) | {"worker_cls": "scripted_worker.ScriptedWorker"}
    pool.enter_slot = always(None)
    sampler = pool.Sampler()
    sampler.start("vllm", config, "cuda", 0)
    return sampler


def rehearse(tied):
    show_vllm_an_a800()
    from openrlhf_lapo.experiments.selftest.random_models import random_model
    from openrlhf_lapo.rollouts.base import Request, Sampling
    from openrlhf_lapo.runtime.errors import RunError

    models = [random_model(f"model_{seed}", seed, tie_word_embeddings=tied, **SIZES) for seed in (0, 1)]
    sampler = start_sampler(Path("model_0").resolve())
    core = sampler.engine._llm.llm_engine.engine_core.engine_core
    served = core.model_executor.driver_worker.worker.model_runner.model

    def tensors():
        return dict([*served.named_parameters(), *served.named_buffers()])

    addresses = {name: tensor.data_ptr() for name, tensor in tensors().items()}
    syncs = []
    for model in (models[1], models[0]):
        sampler.sleep()
        sampler.wake(as_the_learner_holds_them(model))
        # More than are decoded at once, and some longer than the cap.
        lengths = list(range(1, 41)) * 15
        requests = [(number, Request([5, 6, 7 + number % 50], length)) for number, length in enumerate(lengths)]
        done = dict(chain.from_iterable(sampler.generate(requests, 512, Sampling(32, 1.0, 1.0, probes=2))))
        syncs.append(
            {
                "lost": [name for name, tensor in tensors().items() if tensor.isnan().any()],
                # CUDA graphs have the addresses built in.
                "moved": [name for name, tensor in tensors().items() if tensor.data_ptr() != addresses[name]],
                "has_the_head": torch.equal(served.lm_head.weight, model.lm_head.weight.bfloat16()),
                "lengths_are_right": [len(done[n].token_ids) for n, _ in requests] == [min(n, 32) for n in lengths],
                "truncated": sum(one.truncated for one in done.values()),
                "probed": sum(one.logprobs is not None for one in done.values()),
            }
        )

    long = decode_long_responses(sampler, core)
    sampler.sleep()
    try:
        sampler.wake(as_the_learner_holds_them(models[1], leave_out="model.layers.0.self_attn.k_proj.weight"))
        refusal = None
    except RunError as error:
        refusal = str(error)
    settings = core.vllm_config
    return {
        "syncs": syncs,
        "long": long,
        "refusal": refusal,
        "share": settings.cache_config.gpu_memory_utilization,
        "sleeps": settings.model_config.enable_sleep_mode,
        "cuda_graphs": settings.compilation_config.cudagraph_mode.name,
    }


if __name__ == "__main__":
    print(json.dumps(rehearse(sys.argv[1] == "tied")), flush=True)
    os._exit(0)
