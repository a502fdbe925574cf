"""Starts or joins Ray, and reserves one slot for each rank. A slot is a GPU, or a process where there is none."""

import logging
import os
import re
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from openrlhf_lapo.runtime import patches
from openrlhf_lapo.runtime.errors import InputError
from openrlhf_lapo.runtime.machine import redirect_caches, require_compiler
from openrlhf_lapo.runtime.watch import forget_actors

logger = logging.getLogger(__name__)

_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
}
_NO_TELEMETRY = {"RAY_USAGE_STATS_ENABLED": "0", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_QUIET = {
    "PYTHONWARNINGS": "ignore::FutureWarning",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    # The first failure ends the run with a message. Ray would add a traceback for each call that was still pending.
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
# glibc returns each large tensor to the kernel, which then has to zero the next one's pages.
_FEW_PAGE_FAULTS = {
    "MALLOC_MMAP_THRESHOLD_": str(2**29),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    # Transparent huge pages, for what it still has to ask for.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
_TOKEN = secrets.token_hex(32)
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_WAIT_FOR_SLOTS_S = 30
_TIDYING_S = 15

Workers = TypeVar("Workers")


@dataclass(frozen=True)
class Slots:
    count: int
    device: str
    """cuda or cpu."""
    group: Any
    """The placement group, with one bundle for each slot."""
    gpu_share: float
    """What an actor asks of its slot's GPU. Ray does not enforce it: any share gives access to the whole device."""
    environment: dict[str, str]
    _workers: dict[str, Any] = field(default_factory=dict)

    def once(self, role: str, start: Callable[[], Workers]) -> Workers:
        """The slots' processes for `role`, which an earlier run may have left: see `keeping_workers`."""
        if role not in self._workers:
            self._workers[role] = start()
        return self._workers[role]

    def remote(self, actor_class: type) -> Any:
        return ray.remote(runtime_env={"env_vars": self.environment})(actor_class)

    def place(self, index: int) -> dict[str, Any]:
        """The options that put an actor in a slot."""
        strategy = PlacementGroupSchedulingStrategy(self.group, placement_group_bundle_index=index)
        return {"num_cpus": 0, "num_gpus": self.gpu_share, "scheduling_strategy": strategy}


_spare: list[list[Slots]] = []
"""For each `keeping_workers` block, the slots that the last run left."""


@contextmanager
def keeping_workers() -> Iterator[None]:
    """In this block, a run on CPUs takes over the processes of the one before, whose imports outlast a small run.

    On GPUs each run gets new ones, since only the end of a process is sure to free its memory.
    """
    _spare.append([])
    try:
        yield
    finally:
        with _without_hanging():
            for slots in _spare.pop():
                remove_placement_group(slots.group)


@contextmanager
def connect(*, cpus: int = 1, gpus: int | None = None) -> Iterator[None]:
    """Uses this process's Ray if it has one, else the cluster at RAY_ADDRESS, else a private one on loopback.

    `cpus` and `gpus` size a private Ray, which by default finds the GPUs itself.
    """
    if ray.is_initialized():
        yield
        return
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    os.environ.update(_NO_TELEMETRY)
    address = os.environ.get("RAY_ADDRESS") or "local"
    if address != "local":
        _join(address)
    with patches.ray_ends_with_this_process(lambda: _start(cpus, gpus)) if address == "local" else nullcontext():
        try:
            yield
        finally:
            with _without_hanging():
                ray.shutdown()


def _start(cpus: int, gpus: int | None) -> None:
    os.environ.update(_LOOPBACK)
    # Any user of the machine can reach loopback, and could run code on an open Ray as its owner.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=_TOKEN)
    patches.ray_on_loopback()
    patches.reload_ray_authentication()
    # A closed terminal signals its whole process group. Ray's processes inherit this, and so outlive it for the save.
    hangup = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with patches.ray_without_api_server():
            options = {"include_dashboard": False, "logging_level": logging.ERROR, "_temp_dir": _ray_folder()}
            ray.init("local", num_cpus=cpus, num_gpus=gpus, **options)
    finally:
        signal.signal(signal.SIGHUP, hangup)


def _ray_folder() -> str:
    """One for each user. It holds sockets, whose paths may have 107 bytes, and Ray adds up to 64."""
    name = f"ray{os.getuid()}"
    folder = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), name).absolute()
    if len(os.fsencode(folder)) > 43:
        folder = Path("/tmp", name)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise InputError(f"{folder} belongs to another user. Set RAY_TMPDIR to a short path of your own.")
    return str(folder)


def _join(address: str) -> None:
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise InputError(
            f"no Ray cluster answers at RAY_ADDRESS={address} ({error}). Start it or unset that. "
            "If it asks for a token, set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN."
        ) from None


@contextmanager
def reserve(count: int | None, *, cpu_only: bool) -> Iterator[Slots]:
    """By default every GPU, or one CPU. Leaving the block ends the actors in the slots.

    With `cpu_only` on a cluster that declares GPUs, the layout is still the GPUs': that is how it is rehearsed.
    """
    with connect(cpus=count or 1, gpus=0 if cpu_only else None):
        resources = ray.cluster_resources()
        kind = "GPU" if resources.get("GPU") else "CPU"
        available = int(resources.get(kind, 0))
        count = count or (available if kind == "GPU" else 1)
        if count > available:
            raise InputError(
                f"the run asks for {count} {kind}s and Ray has {available}. "
                "Lower --actor.num_gpus_per_node or --actor.num_nodes, or give neither."
            )
        device = "cuda" if kind == "GPU" and not cpu_only else "cpu"
        slots, keep = _spare_slots(count, device) or _new_slots(count, kind, device), False
        try:
            if not slots.group.wait(_WAIT_FOR_SLOTS_S):
                free = int(ray.available_resources().get(kind, 0))
                raise InputError(f"the run needs {count} {kind}s and {free} are free. End the jobs that hold the rest.")
            logger.info("Using %d %s", count, "GPU(s)" if device == "cuda" else "CPU process(es), and no GPU")
            yield slots
            keep = bool(_spare) and device == "cpu"
        finally:
            forget_actors()
            if keep:
                _spare[-1].append(slots)
            else:
                with _without_hanging():
                    remove_placement_group(slots.group)


@contextmanager
def _without_hanging() -> Iterator[None]:
    """For tidying up after an error. If that was a scheduler ending Ray too, each call to Ray would wait a minute."""
    error = sys.exc_info()[1]

    def leave() -> None:
        logger.error("%s; Ray no longer answers. The same command goes on from what was saved.", error)
        os._exit(getattr(error, "status", 1))

    timer = threading.Timer(_TIDYING_S, leave)
    if error:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _spare_slots(count: int, device: str) -> Slots | None:
    while _spare and _spare[-1]:
        slots = _spare[-1].pop()
        if (slots.count, slots.device) == (count, device):
            return slots
        remove_placement_group(slots.group)
    return None


def _new_slots(count: int, kind: str, device: str) -> Slots:
    share = 0.01 if kind == "GPU" else 0
    group = placement_group([{"GPU": 1, "CPU": share} if share else {"CPU": 1}] * count, strategy="PACK")
    return Slots(count, device, group, share, _worker_environment(device, count))


def _worker_environment(device: str, count: int) -> dict[str, str]:
    # The learner and the sampler of a slot take turns, so each may use all of the slot's cores.
    threads = min(max(len(os.sched_getaffinity(0)) // count, 1), 8)
    defaults = _QUIET | {"OMP_NUM_THREADS": str(threads)} | (_FEW_PAGE_FAULTS if device == "cpu" else {})
    chosen = {name: os.environ.get(name, value) for name, value in defaults.items()}
    # With expandable segments, CUDA IPC needs a system call that containers refuse, and vLLM cannot sleep.
    for name in _ALLOCATOR_VARIABLES:
        if name in os.environ:
            chosen[name] = re.sub(r"expandable_segments\s*:\s*True", "expandable_segments:False", os.environ[name])
    # On Hopper, Liger would switch these to kernels in CuTe DSL, which nothing here has checked.
    for name in ("LIGER_KERNEL_IMPL_ROPE", "LIGER_KERNEL_IMPL_SWIGLU"):
        chosen[name] = os.environ.get(name, "nvidia-triton")
    # Workers use device 0, so Ray has to show each one only its own GPU.
    return chosen | _NO_TELEMETRY | {"DS_ACCELERATOR": device, "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": ""}


def enter_slot(role: str, index: int, device: str, paths: list[Path]) -> None:
    """Runs in an actor before it loads a model: checks its node, and gives it compile caches of its own."""
    import torch

    host = socket.gethostname()
    for path in paths:
        if not path.exists():
            raise InputError(f"node {host} cannot see {path}. Keep runs and models on a file system that nodes share.")
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError(
            f"PyTorch {torch.__version__} cannot use the GPUs of {host}. It has to be a CUDA build that suits the "
            "driver: see docs/install.md. To run without GPUs, pass --device cpu."
        )
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        raise InputError(f"{torch.cuda.get_device_name()} is older than Ampere. To run without it, pass --device cpu.")
    if device == "cuda":
        require_compiler()
    # Every engine is rank 0 to vLLM, so they would all compile into one folder at the same time.
    root = redirect_caches()
    private = f"{host}-{role}-{'-'.join(map(str, ray.get_gpu_ids())) or index}"
    for variable, name in (("VLLM_CACHE_ROOT", "vllm"), ("TRITON_CACHE_DIR", "triton")):
        if Path(os.environ.get(variable, "")).name != private:
            os.environ[variable] = str(Path(os.environ.get(variable, root / name), private))
