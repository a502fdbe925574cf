"""What this machine has, found without importing PyTorch or starting Ray."""

import ast
import os
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path

import psutil

from openrlhf_lapo.errors import InputError

LOCKED_CUDA = 13
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Gpu:
    name: str
    total_bytes: int
    """0 where the driver does not say."""
    free_bytes: int
    capability: float


def gpus() -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES leaves to this process."""
    listing = _nvidia_smi(
        "--query-gpu=index,uuid,name,memory.total,memory.free,compute_cap", "--format=csv,noheader,nounits"
    )
    rows = [cells for line in listing.splitlines() if len(cells := line.split(", ")) == 6]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name for name in visible.replace(" ", "").split(",") if name]
        chosen = [row for row in rows if any(row[0] == name or row[1].startswith(name) for name in names)]
        # A slice of a card has a name that nvidia-smi does not list here.
        rows = chosen + [["", "", "MIG slice", "", "", "8.0"] for name in names if name.startswith("MIG-")]
    return [Gpu(name, _bytes(total), _bytes(free), float(capability)) for _, _, name, total, free, capability in rows]


def _bytes(mebibytes: str) -> int:
    return int(mebibytes) * 2**20 if mebibytes.isdecimal() else 0


def driver_cuda() -> int | None:
    """The newest major release of CUDA that the driver library in use can run."""
    _, found, rest = _nvidia_smi().replace("UMD ", "").partition("CUDA Version:")
    major = rest.strip().partition(".")[0]
    return int(major) if found and major.isdecimal() else None


def _nvidia_smi(*arguments: str) -> str:
    try:
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60).stdout
    except FileNotFoundError:
        return ""
    except subprocess.TimeoutExpired:
        raise InputError("nvidia-smi does not answer, so the driver is stuck. Use another node.") from None


def wheel_cuda() -> int | None:
    """The major release of CUDA that the installed PyTorch was built for, or None for a CPU build."""
    source = Path(str(distribution("torch").locate_file("torch/version.py"))).read_text()
    value = next(line.partition("=")[2] for line in source.splitlines() if line.startswith("cuda"))
    release = ast.literal_eval(value.strip())
    return int(release.partition(".")[0]) if release else None


def installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def require_compiler() -> None:
    """Triton builds a small Python extension for each kernel, and looks for a compiler in this way."""
    if not any(shutil.which(name) for name in ([os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        raise InputError("there is no C compiler, which Triton needs. Install gcc, or name a compiler in CC.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise InputError("Python's headers, which Triton needs, are missing. Install python3-dev.")


def memory_bytes() -> int:
    """The main memory, or a container's share of it."""
    limits = [path.read_text().strip() for path in _CGROUP_LIMITS if path.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])


def free_disk_bytes(path: Path) -> int:
    """Where `path` is, or would be made."""
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free
