"""The process that does a Grader's algebra.

It imports SymPy once and forks a child to compare answers. The kernel kills a child that exceeds its CPU time, even
inside a long integer operation, and a new fork costs milliseconds where a new import would cost a second.
"""

import ctypes
import gc
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, wait
from typing import Literal

from openrlhf_lapo.grading.matching import Algebra, first_match

MEMORY_BYTES = 2**30

Reply = tuple[Literal["matched", "timed out", "broken"], str | None]
"""With "matched" comes the answer that matched, if any, and with "broken" a traceback."""

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; from openrlhf_lapo.grading.worker import serve; "
    "serve(int(sys.argv[1]), float(sys.argv[2]))"
)
_PR_SET_PDEATHSIG = 1
# An answer can use up a child's time, its stack or its memory.
_EXHAUSTED = (-signal.SIGPROF, -signal.SIGSEGV, -signal.SIGABRT)


class Worker:
    """A new interpreter: a fork would copy the parent's locks, and multiprocessing would import its main script."""

    def __init__(self, timeout_s: float) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), str(timeout_s), *map(str, sys.path)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                # SymPy's path through a problem can follow the order of a set.
                env={**os.environ, "PYTHONHASHSEED": "0", "PYTHONWARNINGS": "ignore"},
                # Ctrl-C then reaches the parent alone.
                start_new_session=True,
            )

    def ask(self, gold: str, answers: tuple[str, ...]) -> Reply:
        """Raises EOFError or OSError if the worker or its child was killed."""
        self._connection.send((gold, answers))
        return self._connection.recv()

    def close(self) -> int:
        self._connection.close()
        return self._process.wait()


def serve(descriptor: int, timeout_s: float) -> None:
    """Replies to each (gold, answers) until the Grader closes its end of the connection, or dies."""
    grader = Connection(descriptor)
    try:
        try:
            algebra = _load_algebra()
        except Exception:
            grader.recv()
            grader.send(("broken", traceback.format_exc()))
            return
        while True:
            _serve_with_one_child(grader, algebra, timeout_s)
    except (EOFError, OSError):
        # Unloading SymPy in good order would keep the Grader waiting.
        os._exit(0)


def _load_algebra() -> Algebra:
    # SymPy imports these where it finds them, and they do not fit under the memory cap.
    sys.modules.update(dict.fromkeys(["torch", "numpy"]))  # type: ignore[arg-type]
    # What is loaded here lives as long as the process, so to search it for garbage only costs time.
    gc.disable()
    from openrlhf_lapo.grading import algebra

    algebra.check_installation()
    gc.freeze()
    gc.enable()
    return algebra.equivalent


def _serve_with_one_child(grader: Connection, algebra: Algebra, timeout_s: float) -> None:
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(
        target=_compare, args=(theirs, [grader, ours], algebra, timeout_s)
    )
    child.start()
    theirs.close()
    try:
        # The Grader sends nothing while it awaits a reply, so to hear from it then is to hear that it has gone.
        while ours not in wait([grader, ours]):
            ours.send(grader.recv())
            if grader in wait([grader, ours]):
                raise EOFError
            try:
                reply = ours.recv()
            except (EOFError, OSError):
                child.join()
                # Any other end says nothing about the answer, so the Grader must ask a new worker.
                if child.exitcode not in _EXHAUSTED:
                    os._exit(128 + abs(child.exitcode or 0))
                grader.send(("timed out", None))
                return
            grader.send(reply)
    finally:
        child.kill()
        child.join()
        ours.close()


def _compare(requests: Connection, inherited: list[Connection], algebra: Algebra, timeout_s: float) -> None:
    for connection in inherited:
        connection.close()
    # A busy child would not notice that the worker was killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ceiling = resource.getrlimit(resource.RLIMIT_AS)[1]
    if ceiling == resource.RLIM_INFINITY or ceiling > MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    # The default action ends the process. A profiler in the trainer may have left the signal ignored or blocked.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    try:
        while True:
            gold, answers = requests.recv()
            signal.setitimer(signal.ITIMER_PROF, timeout_s)
            reply: Reply
            try:
                reply = ("matched", first_match(gold, answers, algebra))
            except MemoryError:
                reply = ("timed out", None)
            except Exception:
                reply = ("broken", traceback.format_exc())
            signal.setitimer(signal.ITIMER_PROF, 0)
            requests.send(reply)
    except (EOFError, ConnectionError):
        return
