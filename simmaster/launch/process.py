"""`Process`: running one function in a fresh interpreter, which is killed with its descendants if the parent dies."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from simmaster.errors import ConfigError
from simmaster.launch.bootstrap import STACK_SIGNAL, Ending
from simmaster.launch.pickling import import_path, pickle_for_child
from simmaster.launch.reaper import start_reaper
from simmaster.wire.file_limit import raise_file_limit

_HOME = Path(__file__).parents[2]
# This package is taken from its home, since the import path may have gained a folder with another of its name.
_BOOT = """\
import sys
pipe, stacks, home, *sys.path[:] = sys.argv[1:]
import importlib.machinery, importlib.util
spec = importlib.machinery.PathFinder.find_spec("simmaster", [home])
sys.modules["simmaster"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["simmaster"])
from simmaster.launch.bootstrap import main
main(int(pipe), int(stacks))
"""
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_GRACE_SECONDS = 3.0
_CLOSE_SECONDS = 20.0  # For one `close`. A vector environment gets a second more for each of its copies.
_POLL_SECONDS = 0.01


class Process:
    """Calls `entry()` in a new interpreter, with one BLAS thread and the parent's import path and `sys.argv`.

    It is never forked and never imports the parent's `__main__`: `entry` travels by cloudpickle,
    over a pipe that only the two processes hold. The child also gets the `shared` file descriptors.
    """

    def __init__(self, name: str, entry: Callable[[], object], shared: Iterable[int] = ()) -> None:
        try:
            job = pickle_for_child(entry)
        except Exception as error:
            raise ConfigError(
                f"{name} runs in a process of its own, and what it needs cannot be sent there: {error}. "
                "Create that object inside the environment's factory."
            ) from error
        self.name, self.start_time = name, time.time()
        self.result: Any = None
        """What `entry` returned."""
        self.failure: str | None = None
        """What ended the process, unless `entry` returned."""
        self.is_fatal = False
        """Whether the failure was a `FatalError`."""
        self.was_killed = False
        """Whether the failure came from SIGKILL, as when RAM runs out."""
        self._ended, self._lock = False, threading.Lock()
        self._closing, self._last_report = 0, 0.0  # How many environments the child is closing, and when it said so.
        raise_file_limit()  # Each child takes a few descriptors of this process's.
        with ExitStack() as undo:
            self._stacks = undo.enter_context(tempfile.TemporaryFile())
            self._pipe, theirs = map(undo.enter_context, multiprocessing.Pipe())
            self._reaper = undo.enter_context(start_reaper("kill -s KILL 0"))  # The child joins its group.
            descriptors = (theirs.fileno(), self._stacks.fileno())
            self._child = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, *map(str, (*descriptors, _HOME, *import_path()))],
                stdin=subprocess.DEVNULL,
                pass_fds=(*descriptors, *shared),
                process_group=self._reaper.pid,
                env={**os.environ, **dict.fromkeys(_THREAD_LIMITS, "1")},
            )
            undo.pop_all()
        theirs.close()
        with suppress(ConnectionError):  # A child that died at once is reported by `wait`.
            self._pipe.send(sys.argv)
            self._pipe.send_bytes(job)

    def wait(self, seconds: float = 0.0) -> bool:
        """Wait up to `seconds` for the entry point to end, and return whether it has. See `result` and `failure`."""
        deadline = time.monotonic() + seconds
        while True:
            with self._lock:
                # The exit status is needed too: the child's own children may hold the pipe open.
                while not self._ended and (self._pipe.poll() or self._child.poll() is not None):
                    self._read_ending()
            if self._ended or (left := deadline - time.monotonic()) <= 0:
                return self._ended
            time.sleep(min(left, _POLL_SECONDS))

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def exit_code(self) -> int | None:
        """The exit code, once the child has been killed or waited for."""
        return self._child.returncode

    def stack(self) -> str:
        """Return the stack traces of all the child's threads. It works even while native code holds the GIL."""
        self._child.send_signal(STACK_SIGNAL)
        deadline, previous = time.monotonic() + 1, ""
        while time.monotonic() < deadline:
            time.sleep(0.05)
            if (text := self._read_stacks()) and text == previous:
                break
            previous = text
        return previous or "(it gave no stack, so it is stopped, or waits inside the kernel)"

    def terminate(self) -> None:
        """Ask the child to end. Its `finally` blocks run."""
        with self._lock, suppress(OSError):
            if not self._ended:
                self._pipe.send(None)

    def is_ending(self, asked: float, patient: bool) -> bool:
        """Whether a child told to stop at time `asked` is alive and within its grace period: see `stop_all`."""
        self.wait()
        deadline = asked + _GRACE_SECONDS
        if patient:
            deadline = max(
                deadline, self._last_report + (_CLOSE_SECONDS + self._closing if self._closing else _GRACE_SECONDS)
            )
        return self._child.poll() is None and time.monotonic() < deadline

    def kill(self) -> None:
        """Kill the child and its descendants at once, and close the pipe and files used to talk to it."""
        with self._lock:
            if not self._pipe.closed:
                self._free()

    def _free(self) -> None:
        self._ended = True
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group that has only zombies.
            os.killpg(self._reaper.pid, signal.SIGKILL)
        self._child.kill()  # It may have left the group.
        with suppress(subprocess.TimeoutExpired):  # Not even SIGKILL ends a wait for a dead disk or driver.
            self._child.wait(_GRACE_SECONDS)
        self._reaper.communicate()
        self._pipe.close()
        self._stacks.close()

    def _read_ending(self) -> None:
        try:
            ending = self._pipe.recv() if self._pipe.poll() else None
        except (EOFError, OSError):
            ending = None
        if isinstance(ending, int):  # It has not ended yet.
            self._closing, self._last_report = ending, time.monotonic()
            return
        if ending is None:
            ending = Ending(failure=self._describe_exit(), was_killed=self.exit_code == -signal.SIGKILL)
        self.result, self.failure, self.is_fatal, self.was_killed = ending
        self._ended = True

    def _read_stacks(self) -> str:
        return os.pread(self._stacks.fileno(), 1 << 16, 0).decode(errors="replace").strip()

    def _describe_exit(self) -> str:
        try:
            code = self._child.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            return "it closed its pipe to the master"
        if code >= 0:
            return f"it exited with code {code}"
        cause = f"it was killed by signal {-code} ({signal.strsignal(-code)})"
        if -code == signal.SIGKILL:
            cause += ", perhaps for lack of memory"
        return f"{cause}\n{self._read_stacks()}".strip()


def stop_all(processes: Iterable[Process], patient: bool = True) -> None:
    """Ask every process to end, then kill those that have not within a few seconds.

    With `patient`, those seconds begin only once a process has closed its environments.
    """
    processes, began = list(processes), time.monotonic()
    try:
        for process in processes:
            process.terminate()
        while [process for process in processes if process.is_ending(began, patient)]:
            time.sleep(_POLL_SECONDS)
    finally:
        for process in processes:
            process.kill()
