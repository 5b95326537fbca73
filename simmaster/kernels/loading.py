"""`Kernels`: loading the kernels from their cache, or compiling them in a child process while a run goes on."""

import atexit
import hashlib
import importlib
import logging
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import filelock
from threadpoolctl import ThreadpoolController

from simmaster.launch.process import Process

_MODULES = ("simmaster.kernels.acting", "simmaster.kernels.ppo")  # Between them they import all the others.
_COMPLETE = "complete"
_POLL_SECONDS = 0.1
_lock = threading.RLock()
_users: set["Kernels"] = set()
_undo: list[Callable[[], object]] = []


class Kernels:
    """Says whether a run can use the kernels yet. The first question starts to compile them, if they are not cached.

    With `wait`, that question is answered only once they are compiled, and `heartbeat` is called often meanwhile.
    Any thread may ask. From a true answer until `close`, BLAS has one thread, as torch has during a run.
    """

    def __init__(self, wait: bool = False, heartbeat: Callable[[], None] = lambda: None) -> None:
        self._wait, self._heartbeat = wait, heartbeat
        self._compiler: Process | None = None
        self._answer: bool | None = None

    @property
    def are_compiling(self) -> bool:
        return self._answer is None and self._compiler is not None

    def are_ready(self) -> bool:
        if self._answer is None:
            with _lock:
                self._answer = self._load() if self._answer is None else self._answer
        return bool(self._answer)

    def close(self) -> None:
        """End any compilation. The kernels that it has finished stay in the cache, for the next one to build on."""
        with _lock:
            self._answer = False
            if self._compiler is not None:
                self._compiler.kill()
            _users.discard(self)
            while _undo and not _users:
                _undo.pop()()

    def _load(self) -> bool | None:
        """Import the kernels and return True, or return None while they are compiled, or False if they cannot be."""
        if self._compiler is None and not (cache_folder() / _COMPLETE).exists():
            self._compiler = Process("the kernels' compiler", partial(_compile, cache_folder().parent))
        while self._compiler is not None and not self._compiler.wait(_POLL_SECONDS if self._wait else 0):
            if not self._wait:
                return None
            self._heartbeat()
        failure = self._compiler and self._compiler.failure
        try:
            for module in () if failure else _MODULES:
                importlib.import_module(module)
        except Exception as error:
            failure = str(error)
        if failure:
            logging.getLogger("simmaster").warning("using plain torch, since the kernels failed to load: %s", failure)
            return False
        if not _users:
            _undo.append(ThreadpoolController().limit(limits=1, user_api="blas").restore_original_limits)
        _users.add(self)
        return True


@cache
def cache_folder() -> Path:
    """Return the folder for the kernels as compiled from this source, by this Numba, for this CPU, and create it.

    Numba would notice a change only to a kernel's own file, and not to those of the functions that it calls.
    """
    from llvmlite import binding  # It is large, and a run with a CNN never needs it.

    package = Path(__file__).absolute().parent
    machine = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    sources = [(file, file.stat().st_mtime, file.read_bytes()) for file in sorted(package.glob("*.py"))]
    name = hashlib.sha256(repr([sources, machine, sys.version, version("numba")]).encode()).hexdigest()[:16]
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    folder = Path(os.environ.get("NUMBA_CACHE_DIR") or caches / "simmaster" / "kernels").absolute() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        temporary = tempfile.mkdtemp(prefix="simmaster-kernels-")
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        (folder := Path(temporary, name)).mkdir()
    return folder


def _compile(caches: Path) -> None:
    """Fill the cache under `caches`. Of several runs that start together, one compiles and the others wait for it."""
    os.environ["NUMBA_CACHE_DIR"] = str(caches)
    os.nice(10)
    with filelock.FileLock(cache_folder() / "lock"):
        for module in () if (cache_folder() / _COMPLETE).exists() else _MODULES:
            importlib.import_module(module)
        (cache_folder() / _COMPLETE).touch()
