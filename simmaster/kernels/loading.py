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
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import filelock
from threadpoolctl import ThreadpoolController

from simmaster.errors import SimmasterError
from simmaster.launch.process import Process

FAMILIES = {"on_policy": ("acting", "ppo", "images"), "off_policy": ("adam", "blocks")}
"""The modules that each family of algorithms needs, which import all the others. A run compiles only its own."""
_POLL_SECONDS = 0.1
_NICENESS = 10  # Below the simulators, so that training goes first.
_lock = threading.Lock()
# BLAS's number of threads is the whole process's, so it is restored when the last of any overlapping runs ends.
_users: set["Kernels"] = set()
_undo: list[Callable[[], object]] = []


class Kernels:
    """Says whether a run can use the kernels yet. The first question starts to compile them, if they are not cached.

    Any thread may ask. From a true answer until `close`, BLAS has one thread, as torch has during a run.
    """

    def __init__(self, families: Iterable[str] = ("on_policy",)) -> None:
        self._modules = sorted({module for family in families for module in FAMILIES[family]})
        self._compiler: Process | None = None
        self._is_awaited = False
        self._answer: bool | None = None  # None until they have been loaded, or have failed to be.

    @property
    def are_compiling(self) -> bool:
        return self._answer is None and self._compiler is not None

    def are_ready(self) -> bool:
        if self._answer is None:
            with _lock:
                self._answer = self._load() if self._answer is None else self._answer
        return bool(self._answer)

    def wait(self, check: Callable[[], None] = lambda: None) -> None:
        """Wait until any compilation that is under way has ended. `check` is called often, and may raise."""
        with _lock:
            if self._compiler is not None and not self._is_awaited and not self._compiler.wait():
                self._compiler.kill()  # A process cannot be given its priority back. The next takes up its work.
                self._is_awaited, self._compiler = True, _start_compiler(self._modules, niceness=0)
        while self.are_compiling and not self.are_ready():
            check()
            time.sleep(_POLL_SECONDS)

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
        if self._compiler is None and not _is_cached(self._modules):
            self._compiler = _start_compiler(self._modules, _NICENESS)
        if self._compiler is not None and not self._compiler.wait():
            return None
        failure = (self._compiler and self._compiler.failure) or _import_kernels(self._modules)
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
    from llvmlite import binding  # It is large, and a run on a GPU never needs it.

    package = Path(__file__).absolute().parent
    machine = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    sources = [(file, file.read_bytes()) for file in sorted(package.glob("*.py"))]
    name = hashlib.sha256(repr([sources, machine, sys.version, version("numba")]).encode()).hexdigest()[:16]
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "simmaster", "kernels")
    try:
        folder = Path(os.environ.get("NUMBA_CACHE_DIR") or caches).expanduser().absolute() / name
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):  # The second is for a user with no home.
        temporary = tempfile.mkdtemp(prefix="simmaster-kernels-")
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        (folder := Path(temporary, name)).mkdir()
    return folder


def _start_compiler(modules: Sequence[str], niceness: int) -> Process:
    return Process("the kernels' compiler", partial(_compile, modules, cache_folder().parent, niceness))


def _compile(modules: Sequence[str], caches: Path, niceness: int) -> None:
    """Fill the cache under `caches`. Of several runs that start together, one compiles and the others wait for it.

    None waits for a compiler of lower priority, which a busy machine may starve for many minutes.
    """
    os.environ["NUMBA_CACHE_DIR"] = str(caches)
    os.nice(niceness)
    with filelock.FileLock(cache_folder() / f"lock-{niceness}"):
        if _is_cached(modules):
            return
        if _import_kernels(modules):  # A file may be damaged, so compile all of them anew.
            for file in _cached_files():
                file.unlink(missing_ok=True)
            if failure := _import_kernels(modules):
                raise SimmasterError(failure)
        _receipt(modules).write_text("\n".join(_listing()))


def _cached_files() -> list[Path]:
    return sorted(cache_folder().glob("*/*.nb[ci]"))


def _receipt(modules: Sequence[str]) -> Path:
    """Return the file that lists what the cache held when these modules had been compiled."""
    return cache_folder() / "-".join(["complete", *modules])


def _listing() -> list[str]:
    return [f"{file.name} {file.stat().st_size}" for file in _cached_files()]


def _is_cached(modules: Sequence[str]) -> bool:
    """Return whether a compilation has finished, and none of its files has been deleted or cut short since."""
    try:
        return set(_receipt(modules).read_text().split("\n")) <= set(_listing())
    except OSError:
        return False


def _import_kernels(modules: Sequence[str]) -> str | None:
    """Import these modules of kernels, which compiles those that are not cached. Return the cause of any failure."""
    try:
        for module in modules:
            importlib.import_module(f"simmaster.kernels.{module}")
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
