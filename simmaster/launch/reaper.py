"""Clean-up shells (reapers) that kill children or remove files after this process ends, even by SIGKILL."""

import os
import subprocess
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from simmaster.wire.endpoints import Pipes, private_pipes

_reapers: weakref.WeakSet[subprocess.Popen[bytes]] = weakref.WeakSet()


def start_reaper(command: str, *arguments: str) -> subprocess.Popen[bytes]:
    """Start a shell in a new process group, which runs `command` once its input closes or this process dies."""
    script = f"trap '' HUP INT TERM USR1 USR2 XCPU; read -r line; {command}"
    reaper = subprocess.Popen(["/bin/sh", "-c", script, "sh", *arguments], stdin=subprocess.PIPE, process_group=0)
    _reapers.add(reaper)
    return reaper


@contextmanager
def reaped_pipes() -> Iterator[Pipes]:
    """Yield a master's two ipc addresses, in a temporary folder that is removed even if this process is killed."""
    with private_pipes() as pipes:
        files = [address.removeprefix("ipc://") for address in pipes]
        with start_reaper('rm -f -- "$@"; rmdir -- "${1%/*}" 2>/dev/null', *files):
            yield pipes


def _release_reapers() -> None:
    """In a forked child, close the inherited pipes to the reapers, so that the fork does not delay their clean-up."""
    for reaper in _reapers:
        if reaper.stdin is not None:
            reaper.stdin.close()


os.register_at_fork(after_in_child=_release_reapers)
