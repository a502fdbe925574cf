"""Lets unmodified OpenRLHF run on CPUs. It is on PYTHONPATH, so that every process of Ray and vLLM gets it."""

import functools
import importlib.abc
import importlib.util
import os
import sys
import types

_HOOKS = {}
_NEEDS_FLASH_ATTN = "openrlhf.models.ring_attn_utils"


def after_importing(name):
    return lambda hook: _HOOKS.setdefault(name, hook)


class Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        hook = _HOOKS.pop(name, None)
        if hook is None:
            return None
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_hook(module):
            stand_ins = flash_attn_stand_ins() if name == _NEEDS_FLASH_ATTN else {}
            sys.modules.update(stand_ins)
            execute(module)
            for stand_in in stand_ins:
                del sys.modules[stand_in]
            hook(module)

        spec.loader.exec_module = execute_and_hook
        return spec


def flash_attn_stand_ins():
    names = ("flash_attn", "flash_attn.bert_padding", "flash_attn.utils", "flash_attn.utils.distributed")
    modules = {name: types.ModuleType(name) for name in names}
    for module in modules.values():
        vars(module).update(dict.fromkeys(("index_first_axis", "pad_input", "rearrange", "unpad_input", "all_gather")))
    return modules


class Cpu(str):
    def __format__(self, spec):
        return "0"  # OpenRLHF's replay buffer builds f"cuda:{current_device()}"


@after_importing("vllm.v1.worker.cpu_worker")
def multiply_as_we_do(module):
    """Otherwise a processor without bf16 kernels would decide the comparison."""
    if os.environ.get("STOCK_MULTIPLIES_IN_FP32"):
        from openrlhf_lapo.runtime import patches

        patches.multiply_bf16_in_fp32()


@after_importing("openrlhf.utils.deepspeed.deepspeed")
def train_on_cpus(module):
    import deepspeed
    import torch

    multiply_as_we_do(module)
    torch.cuda.current_device = lambda: Cpu("cpu")
    torch.cuda.set_device = torch.cuda.synchronize = torch.cuda.current_stream = lambda *_, **__: None
    mesh = module.init_device_mesh
    module.init_device_mesh = lambda _, *arguments, **options: mesh("cpu", *arguments, **options)
    # Neither operator is then compiled at the start.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    train_config = module.get_train_ds_config

    def with_torch_adam(*arguments, **options):
        config = train_config(*arguments, **options)
        if "optimizer" in config:
            config["optimizer"]["params"]["torch_adam"] = True
        return config

    module.get_train_ds_config = with_torch_adam


@after_importing("openrlhf.utils.distributed_util")
def broadcast_on_gloo(module):
    import torch.distributed as dist

    class Gloo:
        def __init__(self, host, port, rank, world, device):
            self.group = dist.ProcessGroupGloo(dist.TCPStore(host, port, world, rank == 0), rank, world)

        def broadcast(self, tensor, src, stream=None):
            self.group.broadcast(tensor, src).wait()

    module.stateless_init_process_group = Gloo


@after_importing("openrlhf.trainer.ray.vllm_worker_wrap")
def reload_weights_together(module):
    """On CPUs vLLM repacks its weights, so they cannot be loaded one at a time."""

    def update_weight(worker, name, dtype, shape, empty_cache=False):
        import torch

        tensor = torch.empty(shape, dtype=dtype)
        worker._model_update_group.broadcast(tensor, 0)
        vars(worker).setdefault("_pending", []).append((name, tensor))
        if empty_cache:
            worker.model_runner.reload_weights(weights_iterator=iter(vars(worker).pop("_pending")))

    module.WorkerWrap.update_weight = update_weight


@after_importing("openrlhf.trainer.ray.vllm_engine")
def size_the_cache(module):
    import vllm

    vllm.AsyncEngineArgs = functools.partial(vllm.AsyncEngineArgs, kv_cache_memory_bytes=256 << 20)


_HOOKS[_NEEDS_FLASH_ATTN] = lambda module: None
sys.meta_path.insert(0, Finder())
