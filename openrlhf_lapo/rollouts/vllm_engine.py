"""Samples with one vLLM engine (0.26 to 0.31) that lives in the calling process."""

import logging
import os
from collections.abc import Iterator
from typing import Any

import torch

from openrlhf_lapo.rollouts.base import DTYPES, Completion, EngineConfig, Finished, Request, Sampling, Take, Weights
from openrlhf_lapo.rollouts.bursts import Bursts
from openrlhf_lapo.rollouts.drawing import invert
from openrlhf_lapo.runtime import patches
from openrlhf_lapo.runtime.errors import InputError
from openrlhf_lapo.runtime.machine import ENGINE_OVERHEAD_BYTES, require_room_for_an_engine

GIB = 2**30
_SPARE_SHARE = 0.1
_REFILLS = 16

_ENVIRONMENT = {
    # In-process, weights reach the worker without being serialised, and no child can outlive the actor.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Both compile with nvcc on first use, and a dense bf16 model needs neither.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}
_CPU_ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
    # Our patches for CPUs are for the first runner, and vLLM takes the second where it finds Triton.
    "VLLM_USE_V2_MODEL_RUNNER": "0",
}


def memory_share(free_bytes: int, total_bytes: int, config: EngineConfig) -> float:
    """The share of a GPU that an engine can take beside an idle learner, with a tenth to spare."""
    learner_bytes, weight_bytes = config.learner_bytes, config.weight_bytes
    share = (free_bytes - learner_bytes - ENGINE_OVERHEAD_BYTES) / total_bytes - _SPARE_SHARE
    if share * total_bytes < weight_bytes + GIB:
        raise InputError(
            f"a GPU has {free_bytes / GIB:.0f} GiB free, too little for an engine with {weight_bytes / GIB:.0f} GiB of "
            f"weights beside a learner of {learner_bytes / GIB:.0f} GiB. Use more GPUs or --ds.zero_stage 3, "
            "or end other programs on it."
        )
    return min(share, _most_bytes(config) / total_bytes)


def _full_cache_bytes(config: EngineConfig) -> int:
    """With room for each sequence's last block, which is partly empty."""
    return config.cache_bytes + GIB // 4


def _most_bytes(config: EngineConfig) -> int:
    """All that an engine can use: a full cache, its weights, and a generous allowance for activations."""
    return _full_cache_bytes(config) + config.weight_bytes + 6 * GIB


def engine_arguments(config: EngineConfig, device: str) -> dict[str, Any]:
    arguments = {
        "model": str(config.model_path),
        "dtype": DTYPES[config.dtype],
        # Otherwise the model's own temperature, top-p, top-k and penalties become the defaults.
        "generation_config": "vllm",
        "max_model_len": config.context_tokens,
        "max_num_seqs": config.max_num_seqs,
        "enable_prefix_caching": True,
        "use_tqdm_on_load": False,
        # The learner's log-probs are those after temperature.
        "logprobs_mode": "processed_logprobs",
    }
    if config.burst_steps > 1:
        # Bursts keep the GPU busy by themselves.
        arguments["async_scheduling"] = False
    if device == "cpu":
        return arguments | {
            "enforce_eager": True,
            "kv_cache_memory_bytes": min(_full_cache_bytes(config), 2 * GIB),
            "gpu_memory_utilization": 0.05,
            # vLLM's CPU runner fails on a seeded request whose prompt is read in pieces.
            "enable_chunked_prefill": False,
        }
    free, total = torch.cuda.mem_get_info()
    share = config.gpu_memory_utilization or memory_share(free, total, config)
    require_room_for_an_engine(share, free, total, config.learner_bytes)
    if share >= _most_bytes(config) / total:
        # vLLM would fill its share, which slows each wake, and fails if another program frees memory as it measures.
        arguments["kv_cache_memory_bytes"] = _full_cache_bytes(config)
    return arguments | {
        "enforce_eager": config.enforce_eager,
        "enable_sleep_mode": config.learner_bytes > 0,
        "gpu_memory_utilization": share,
        "enable_flashinfer_autotune": False,
    }


class VllmEngine:
    def __init__(self, config: EngineConfig, device: str) -> None:
        os.environ.update(_ENVIRONMENT | (_CPU_ENVIRONMENT if device == "cpu" else {}))
        # With a fixed port, engines that start together all pick the same one.
        os.environ.pop("VLLM_PORT", None)
        try:
            import vllm
        except ModuleNotFoundError as error:
            raise InputError(
                f"{error}. For GPUs, run `bash train_scripts/install.sh gpu` or install the extra locked-gpu; "
                "to run without, pass --device cpu."
            ) from None
        if device == "cpu":
            patches.allow_amx()
        self._config = config
        self._llm = vllm.LLM(**engine_arguments(config, device))
        if device == "cpu":
            self._llm.collective_rpc(patches.draw_with_one_number, args=(invert,))
        if config.burst_steps > 1:
            Bursts(self._llm.llm_engine.engine_core.engine_core, config.burst_steps)
        # Each reload would warn about the layers that have nothing to load, such as the rotary embedding.
        logging.getLogger("vllm.model_executor.model_loader.reload.layerwise").setLevel(logging.ERROR)

    def generate(self, take: Take, at_once: int, sampling: Sampling) -> Iterator[Finished]:
        engine, running, more = self._llm.llm_engine, 0, True
        # A decoding step that also reads a prompt is slower for the whole batch, so prompts are added together.
        least_refill = max(at_once // _REFILLS, 1)
        while more or running:
            if more and at_once - running >= least_refill:
                batch = take(at_once - running)
                running += len(batch)
                more = running == at_once
                for number, request in batch:
                    self._add(number, request, sampling)
            outputs = engine.step() if running else []
            running -= len(outputs)
            yield [(int(output.request_id), self._completion(output.outputs[0])) for output in outputs]

    def _add(self, number: int, request: Request, sampling: Sampling) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        parameters = SamplingParams(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            max_tokens=sampling.max_new_tokens,
            seed=request.seed,
            stop_token_ids=list(self._config.stop_ids),
            logprobs=0 if request.with_logprobs else None,
            # Lists of numbers, in place of an object for each token.
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        engine = self._llm.llm_engine
        (prompt,) = engine.renderer.render_cmpl([{"prompt_token_ids": request.prompt_ids}])
        engine.add_request(str(number), prompt, parameters)

    def _completion(self, output: Any) -> Completion:
        flat = output.logprobs
        # The sampled token comes first at each position.
        logprobs = [flat.logprobs[start] for start in flat.start_indices] if flat else None
        return Completion.of(output.token_ids, logprobs, self._config)

    def sleep(self) -> None:
        # Level 2 drops the weights instead of copying them to the host: new ones come with the next wake.
        with patches.free_memory_unwatched():
            self._llm.sleep(level=2)
        torch.cuda.empty_cache()

    def wake(self, weights: Weights) -> None:
        self._llm.wake_up(tags=["weights"])
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(weights)})
        self._llm.apply_model(patches.refresh_tied_head)
        torch.cuda.empty_cache()
        self._llm.wake_up(tags=["kv_cache"])
        self._llm.reset_prefix_cache()
