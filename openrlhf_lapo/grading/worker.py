"""The process that does a Grader's algebra.

It imports SymPy once and forks a child to compare answers. The kernel kills a child that exceeds its CPU time, even
inside a long integer operation, and a new fork costs milliseconds where a new import would cost a second.
"""

import multiprocessing
import os
import resource
import signal
import sys
import traceback
from multiprocessing.connection import Connection, wait
from typing import Literal

from openrlhf_lapo.grading.matching import Algebra, first_match

MEMORY_BYTES = 2**30

Reply = tuple[Literal["matched", "timed out", "broken"], str | None]
"""With "matched" comes the answer that matched, if any, and with "broken" a traceback."""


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
    except (EOFError, ConnectionError):
        # Unloading SymPy in good order would keep the Grader waiting.
        os._exit(0)


def _load_algebra() -> Algebra:
    # SymPy imports these where it finds them, and they do not fit under the memory cap.
    sys.modules.update(dict.fromkeys(["torch", "numpy"]))  # type: ignore[arg-type]
    from openrlhf_lapo.grading import algebra

    algebra.check_installation()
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
            except (EOFError, ConnectionError):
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
