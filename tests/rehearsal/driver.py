"""A stand-in for NVIDIA's driver library, which vLLM's extensions link against."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path


def build_driver(folder):
    """Returns the value for LD_LIBRARY_PATH. Each function answers "no device"."""
    extensions = Path(find_spec("vllm").origin).parent.rglob("*.so")
    symbols = subprocess.run(
        ["nm", "--dynamic", "--undefined-only", *extensions], capture_output=True, text=True
    ).stdout
    functions = sorted(set(re.findall(r" U (cu[A-Z]\w+)$", symbols, re.M)))
    (folder / "driver.c").write_text("".join(f"int {name}() {{ return 100; }}\n" for name in functions))
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libcuda.so.1", "driver.c"], cwd=folder, check=True)
    return str(folder)
