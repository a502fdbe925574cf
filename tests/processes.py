"""Watching and killing the commands that tests start."""

import subprocess
import time
from contextlib import suppress

import psutil


def kill_when(command, ready, **options):
    """Kills `command` once `ready(its process)` holds, and checks that everything it started ends too."""
    with subprocess.Popen(command, **options) as process:
        try:
            while not ready(psutil.Process(process.pid)):
                assert process.poll() is None, "the command ended too soon"
                time.sleep(0.05)
            children = psutil.Process(process.pid).children(recursive=True)
            agents = [child for child in children if "Agent" in " ".join(child.cmdline())]
        finally:
            process.kill()
    # Ray's two agents hold no device, and spend a minute trying to report the death before they follow.
    _, alive = psutil.wait_procs([child for child in children if child not in agents], timeout=30)
    for agent in agents:
        with suppress(psutil.NoSuchProcess):
            agent.kill()
    left = [child.cmdline() for child in alive if child.status() != psutil.STATUS_ZOMBIE]
    assert not left, left


def sockets(process):
    """(command line, local address, remote address) for each TCP and UDP socket of a process and its descendants."""
    found = set()
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            name = " ".join(member.cmdline())[:200]
            found |= {(name, tuple(c.laddr), tuple(c.raddr)) for c in member.net_connections()}
    return found
