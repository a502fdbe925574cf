"""Patches to dependencies. tests/test_patches.py tells when one is no longer needed."""

import importlib
import os
import subprocess
import sys
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any
from unittest import mock

from openrlhf_lapo.runtime.machine import redirect_caches

_END_MARKED = """
read _
for round in 1 2 3 4 5; do
  found=$(grep -lszx "$1" /proc/[0-9]*/environ | cut -d/ -f3)
  [ -n "$found" ] || exit 0
  kill -9 $found 2>/dev/null
done
"""

# What OpenRLHF imports at module level from each optional package.
_STAND_INS = {
    "flash_attn": {
        "flash_attn.bert_padding": ["index_first_axis", "pad_input", "rearrange", "unpad_input"],
        "flash_attn.utils.distributed": ["all_gather"],
    },
    "vllm": {"vllm.inputs": ["TokensPrompt"], "vllm.utils": ["random_uuid"]},
}


@contextmanager
def stand_ins_for_missing_packages() -> Iterator[None]:
    """OpenRLHF cannot be imported without flash-attn and vLLM, though the classes we use call neither.

    The stand-ins raise when called, and are gone after the import so that nothing takes them for the real packages.
    """
    redirect_caches()
    # These look for flash-attn as they load.
    for name in ("deepspeed", "peft", "transformers.modeling_flash_attention_utils"):
        importlib.import_module(name)
    stand_ins = {}
    for package, modules in _STAND_INS.items():
        try:
            importlib.import_module(package)
        except ImportError:
            stand_ins[package] = ModuleType(package)
            for name, functions in modules.items():
                stand_ins[name] = ModuleType(name)
                vars(stand_ins[name]).update(dict.fromkeys(functions, _not_installed))
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins:
            del sys.modules[name]


def _not_installed(*args: Any, **kwargs: Any) -> None:
    raise ImportError("this part of OpenRLHF needs flash-attn or vLLM, which is not installed")


def train_on_cpu() -> None:
    """Lets OpenRLHF's strategy and DeepSpeed run on gloo. Call it once, before the process group starts."""
    import deepspeed
    import torch.distributed

    # Saving synchronises CUDA unconditionally.
    strategy: Any = importlib.import_module("openrlhf.utils.deepspeed.deepspeed")
    strategy.torch_dist_barrier_and_cuda_sync = torch.distributed.barrier

    # The first start would spend 40 s compiling an operator that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

    # ZeRO-3 waits for only the last of several gathers. NCCL finishes them in order; gloo does not.
    gather = deepspeed.comm.all_gather_into_tensor

    def gather_and_wait(*args: Any, **kwargs: Any) -> Any:
        work = gather(*args, **kwargs)
        if work is not None:
            work.wait()
        return work

    deepspeed.comm.all_gather_into_tensor = gather_and_wait


def accept_gpus_named_by_uuid() -> None:
    """DeepSpeed takes CUDA_VISIBLE_DEVICES for numbers when it asks NVML for free memory. Torch can be asked."""
    if not os.environ.get("CUDA_VISIBLE_DEVICES", "0").replace(",", "").isdecimal():
        accelerator: Any = importlib.import_module("deepspeed.accelerator.cuda_accelerator")
        accelerator.pynvml = None


@contextmanager
def loading_only_data() -> Iterator[None]:
    """DeepSpeed unpickles whatever a checkpoint holds, which can run any code."""
    import torch
    from deepspeed.runtime.fp16.loss_scaler import LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    load = torch.load

    def load_data(*args: Any, **kwargs: Any) -> Any:
        kwargs["weights_only"] = True
        return load(*args, **kwargs)

    harmless: list[Any] = [LossScaler, ZeroStageEnum, fragment_address]
    with torch.serialization.safe_globals(harmless), mock.patch.object(torch, "load", load_data):
        yield


@cache
def multiply_bf16_in_fp32() -> Any:
    """On a CPU without bf16 kernels, PyTorch's matrix products in bf16 are 3 to 100 times slower than in fp32.

    It sums them in fp32 anyway, so the result is the same up to rounding. This holds for the rest of the process.
    """
    import torch

    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return None

    def widened(product: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def multiply(*matrices: torch.Tensor, **scales: float) -> torch.Tensor:
            dtype = matrices[-1].dtype
            if all(matrix.dtype == torch.bfloat16 for matrix in matrices):
                matrices = tuple(matrix.float() for matrix in matrices)
            # With `out` it is another operator, which keeps PyTorch's kernel.
            return product(*matrices, **scales, out=matrices[-1].new_empty(0)).to(dtype)

        return multiply

    add_product = widened(torch.addmm)
    # The kernels are registered for as long as this object lives, which the cache sees to.
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        library.impl("mm", widened(torch.mm), "CPU")
        library.impl("addmm", add_product, "CPU")
        library.impl("addmm_", lambda total, *rest, **scales: total.copy_(add_product(total, *rest, **scales)), "CPU")
    return library


def draw_with_one_number(worker: Any, invert: Callable[..., Any]) -> None:
    """On CPUs vLLM draws a random number for every token of the vocabulary, twice, to pick one token."""
    import torch
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

    def forward(logits: torch.Tensor, generators: dict[int, torch.Generator], k: Any, p: Any) -> Any:
        logprobs = apply_top_k_top_p(logits, k, p).log_softmax(-1)
        uniforms = torch.cat([torch.rand(1, generator=generators[row]) for row in range(len(logits))])
        return invert(logprobs.exp(), uniforms)[0], logprobs

    worker.model_runner.sampler.topk_topp_sampler.forward = forward


def allow_amx() -> None:
    """vLLM's CPU attention uses AMX without asking Linux for it, and dies of SIGILL unless another kernel has asked."""
    import torch

    torch.cpu._init_amx()


@contextmanager
def free_memory_unwatched() -> Iterator[None]:
    """vLLM's sleep ends in an assertion that the GPU has no less free memory, which any other program can break."""
    with mock.patch("torch.accelerator.get_memory_info", lambda: (0, 0)):
        yield


def refresh_tied_head(model: Any) -> None:
    """On CPUs vLLM multiplies by a repacked copy of the head, which reloading leaves stale when the head is tied.

    On GPUs there is no copy, and this does nothing.
    """
    # vLLM clears tie_word_embeddings if the checkpoint also stores the head, and may still share the tensor.
    if model.lm_head.weight is model.model.embed_tokens.weight:
        model.lm_head.quant_method.process_weights_after_loading(model.lm_head)


@contextmanager
def ray_without_api_server() -> Iterator[None]:
    """Ray's API server asks cloud metadata addresses, even with the dashboard and usage statistics off."""
    with mock.patch("ray._private.node.Node.start_api_server"):
        yield


@contextmanager
def ray_ends_with_this_process(start: Callable[[], object]) -> Iterator[None]:
    """When the driver of a private Ray is killed, its two agents spend a minute trying to report that to it.

    What `start` starts inherits a mark. A shell ends all that bear it when its input closes: at the end of the block,
    or when this process dies.
    """
    mark = uuid.uuid4().hex
    command = ["sh", "-c", _END_MARKED, "sh", f"LAPO_PRIVATE_RAY={mark}"]
    # Without SPT_NOENV, Ray's processes write their titles over their environment.
    marked = {"LAPO_PRIVATE_RAY": mark, "SPT_NOENV": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        os.environ.update(marked)
        try:
            start()
        finally:
            del os.environ["LAPO_PRIVATE_RAY"]
        yield


def ray_on_loopback() -> None:
    """Ray swaps 127.0.0.1 for a routable address, and reads the variable that prevents it only when imported."""
    constants: Any = importlib.import_module("ray._private.ray_constants")
    constants.ENABLE_RAY_CLUSTER = False


def reload_ray_authentication() -> None:
    """Ray reads its authentication mode once, and may have done so before the variable was set."""
    raylet: Any = importlib.import_module("ray._raylet")
    raylet.Config.initialize("")
    raylet.AuthenticationTokenLoader.instance().reset_cache()
