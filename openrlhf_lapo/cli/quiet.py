"""Sets the libraries up for a command, before they are imported."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout


def one_thread() -> None:
    """The demo's model gains little from threads, and loses much when they wait for a busy core."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@contextmanager
def libraries_on_stderr() -> Iterator[None]:
    """Ray, DeepSpeed and OpenRLHF log to standard output. Import and run them inside this block."""
    warnings.filterwarnings("ignore", category=FutureWarning)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    with redirect_stdout(sys.stderr):
        yield
