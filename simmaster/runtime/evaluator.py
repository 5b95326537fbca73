"""Periodic evaluation as the run sees it: weights go in, and some time later their scores come out."""

import logging
import multiprocessing
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from simmaster.config.schema import SimulatorsConfig
from simmaster.errors import RunError, SimmasterError
from simmaster.launch.process import Process, stop_all
from simmaster.policy.tensors import to_numpy
from simmaster.runtime.checkpoints import Snapshot
from simmaster.runtime.judging import PULSE, READY, Brief, Judge, serve
from simmaster.simulators.seeding import global_generators_kept
from simmaster.training.setup import DEFAULT_POLICY
from simmaster.wire.layout import Arrays

Scores = dict[str, Any]
_MOST_WAITING = 8


class Evaluator:
    """Training never waits for it. If too many snapshots do, the oldest is skipped."""

    def __init__(self, brief: Brief, settings: SimulatorsConfig, check: Callable[[], None]) -> None:
        self.numbers = brief.numbers
        self._judge: _Channel = _Here(brief, check) if settings.processes == 0 else _Apart(brief, settings)
        self._waiting: deque[Snapshot] = deque(maxlen=_MOST_WAITING)
        self._playing: Snapshot | None = None
        self._warned = False

    @property
    def busy(self) -> bool:
        """Whether any scores are still owed."""
        return bool(self._waiting or self._playing)

    def submit(self, snapshot: Snapshot) -> None:
        """Queue a snapshot."""
        if len(self._waiting) == _MOST_WAITING and not self._warned:
            self._warned = True
            logging.getLogger("simmaster").warning(
                "evaluation cannot keep up, so some are skipped. Raise eval.every_steps, or lower eval.episodes."
            )
        self._waiting.append(snapshot)

    def poll(self) -> tuple[Snapshot, Scores] | None:
        """Scores, if any have come; or else start on the next snapshot. A failure is a `RunError`."""
        try:
            if (scores := self._judge.receive()) is not None:
                assert self._playing is not None
                played, self._playing = self._playing, None
                return played, scores
            if self._waiting and self._judge.idle:
                self._playing = self._waiting.popleft()
                self._judge.send(to_numpy(self._playing.weights(DEFAULT_POLICY)))
        except SimmasterError as error:
            raise RunError(f"the evaluation failed: {error}") from error.__cause__
        return None

    def close(self) -> None:
        """Close its environments."""
        self._judge.close()


class _Channel(Protocol):
    idle: bool

    def send(self, weights: Arrays) -> None: ...
    def receive(self) -> Scores | None: ...
    def close(self) -> None: ...


class _Apart:
    """A judge in a process of its own, under a simulator's time limits."""

    def __init__(self, brief: Brief, settings: SimulatorsConfig) -> None:
        self.idle, self._started, self._settings = False, False, settings
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = Process("the evaluation", partial(serve, brief, theirs.fileno()), [theirs.fileno()])
        self._quiet, self._last_look = 0.0, time.monotonic()

    def send(self, weights: Arrays) -> None:
        self.idle, self._quiet = False, 0.0
        with suppress(ConnectionError):  # `receive` says why.
            self._pipe.send(weights)

    def receive(self) -> Scores | None:
        now = time.monotonic()  # As in the master, Ctrl-Z or a slow callback counts for a second at most.
        self._quiet, self._last_look = self._quiet + min(now - self._last_look, 1.0), now
        with suppress(EOFError, ConnectionError):
            while self._pipe.poll():
                message, self._quiet = self._pipe.recv(), 0.0
                if message != PULSE:
                    self.idle = self._started = True
                    return None if message == READY else dict(message)
        if self._process.wait():
            raise SimmasterError(self._process.failure)
        key = "timeout_seconds" if self._started else "startup_seconds"
        if not self.idle and self._quiet > (limit := getattr(self._settings, key)):
            raise SimmasterError(
                f"it was silent for {limit:g} s (simulators.{key}). It is here:\n{self._process.stack()}"
            )
        return None

    def close(self) -> None:
        stop_all([self._process])
        self._pipe.close()


class _Here:
    """A judge on the caller's thread, for a debugger. The training environments wait for it, and it calls `check`."""

    idle = True

    def __init__(self, brief: Brief, check: Callable[[], None]) -> None:
        with global_generators_kept():
            self._judge = Judge(brief, check)
        self._scores: Scores | None = None

    def send(self, weights: Arrays) -> None:
        with global_generators_kept(*self._judge.spaces):
            self._scores = self._judge.judge(weights)

    def receive(self) -> Scores | None:
        scores, self._scores = self._scores, None
        return scores

    def close(self) -> None:
        self._judge.close()
