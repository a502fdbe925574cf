"""Sends what Ray, DeepSpeed, vLLM and the workers print to a log file, so that the terminal shows progress."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from openrlhf_lapo.rewards.sources import mask_addresses
from openrlhf_lapo.runtime.text import as_plain_text

LOG_FILE = "libraries.log"


class _Chatter(io.TextIOBase):
    """Libraries keep the stream that they first see, so one object serves every run of a process."""

    file: TextIO | None = None
    terminal: TextIO | None = None

    def write(self, text: str) -> int:
        # A full disk has to reach the code that can say so, and not a library's logging.
        with suppress(OSError):
            (self.file or sys.stderr).write(mask_addresses(as_plain_text(text)))
        return len(text)

    def fileno(self) -> int:
        # Ray asks for it, to print a crash's traceback.
        return 2


_STREAM: Any = _Chatter()


def own_stderr() -> TextIO:
    """For a progress bar, which has to reach the user from inside `chatter_to`."""
    is_redirected = sys.stderr is _STREAM
    return _STREAM.terminal if is_redirected else sys.stderr


@contextmanager
def chatter_to(path: Path) -> Iterator[None]:
    """This package's own messages keep the stream that their handler was given.

    Workers print their last lines after their run has ended, so a series of runs needs a block around it too.
    """
    outer = _STREAM.file
    _STREAM.terminal = own_stderr()
    file = path.open("a", encoding="utf-8", errors="replace", buffering=1)
    _STREAM.file = file
    try:
        with redirect_stdout(_STREAM), redirect_stderr(_STREAM):
            yield
    finally:
        _STREAM.file = outer
        with suppress(OSError):
            file.close()
