"""Clean-up shells (reapers) that kill children or remove files after this process ends, even by SIGKILL."""

import os
import signal
import subprocess
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from simmaster.wire.endpoints import Pipes, private_pipes

_IGNORED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
_reapers: weakref.WeakSet[subprocess.Popen[bytes]] = weakref.WeakSet()


def start_reaper(command: str, *arguments: str) -> subprocess.Popen[bytes]:
    """Start a shell in a new process group, which runs `command` once its input closes or this process dies."""
    script = f"trap '' {' '.join(each.name.removeprefix('SIG') for each in _IGNORED)}; read -r line; {command}"
    # The shell inherits the block, so a Ctrl-C cannot kill it before it has left this group and set its trap.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED)
    try:
        reaper = subprocess.Popen(["/bin/sh", "-c", script, "sh", *arguments], stdin=subprocess.PIPE, process_group=0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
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
