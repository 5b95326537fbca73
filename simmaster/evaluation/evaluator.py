"""Periodic evaluation as the run sees it: weights go in, and some time later their scores come out."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Protocol

from simmaster.config.schema import EvalConfig, PolicyConfig, SimulatorsConfig
from simmaster.envs.building import build_group, load_states
from simmaster.envs.group import Experiment
from simmaster.envs.seeding import global_generators_kept
from simmaster.errors import ConfigError, FatalError, SimmasterError
from simmaster.evaluation.playing import EVAL_INCARNATION, play, tally
from simmaster.launch.bootstrap import end_if_asked
from simmaster.launch.countdown import Countdown
from simmaster.launch.process import start_with_pipe, stop_all
from simmaster.launch.restarts import Restarts
from simmaster.learn.threads import prepare_thread
from simmaster.policy.factory import build_for_loading
from simmaster.policy.tensors import to_device, to_numpy
from simmaster.rundir.checkpoint_file import env_states_in
from simmaster.rundir.checkpoints import Snapshot
from simmaster.simulators.loop import NICENESS
from simmaster.spaces.layout import Arrays
from simmaster.user_state import states_for
from simmaster.wire.messages import PULSE_SECONDS

READY, PULSE = "ready", "pulse"


@dataclass(frozen=True)
class Brief:
    """All that a judge needs. It is picklable."""

    experiment: Experiment
    numbers: range
    policies: dict[str, PolicyConfig]
    settings: EvalConfig


class Judge:
    """Every evaluation starts from the same seeds, so that two scores differ only by their weights."""

    def __init__(self, brief: Brief, pulse: Callable[[], None]) -> None:
        assert brief.experiment.mapping is not None
        self._brief, self._mapping = brief, brief.experiment.mapping
        self._policies = {
            name: build_for_loading(self._mapping.spaces[name], settings).requires_grad_(False).eval()
            for name, settings in brief.policies.items()
        }
        self._group = build_group(brief.experiment, brief.numbers, EVAL_INCARNATION, pulse)
        self.shared_spaces = self._group.shared_spaces

    def judge(self, weights: dict[str, Arrays], env_states: dict[int, bytes]) -> dict[str, Any]:
        """Play the episodes with these weights, by policy, and the training environments' states. Gives the scores."""
        settings, seed = self._brief.settings, self._brief.experiment.seed
        for name, policy in self._policies.items():
            policy.load_state_dict(to_device(weights[name], policy.device))
        numbers = self._brief.numbers
        load_states(self._group, numbers, states_for(numbers, env_states), self._brief.experiment.reconfigured)
        played = play(self._policies, self._group, settings.episodes, seed, settings.greedy, settings.max_steps)
        return tally(played, self._mapping, self._mapping.lead)

    def close(self) -> None:
        """Close the environments."""
        self._group.close()


def serve(brief: Brief, parent: Connection) -> None:
    """A judge's process. It says `READY`, answers weights with scores, and sends `PULSE` while it makes progress."""
    os.nice(NICENESS)
    prepare_thread()
    last_pulse = time.monotonic()

    def pulse() -> None:
        nonlocal last_pulse
        end_if_asked()
        if time.monotonic() - last_pulse > PULSE_SECONDS:
            last_pulse = time.monotonic()
            parent.send(PULSE)

    with closing(Judge(brief, pulse)) as judge, suppress(EOFError):
        parent.send(READY)
        while True:
            end_if_asked()
            if parent.poll(1.0):
                parent.send(judge.judge(*parent.recv()))


Scores = dict[str, Any]
_MOST_WAITING = 8


class Evaluator:
    """Training never waits for it. If too many snapshots do, the oldest is skipped."""

    def __init__(self, brief: Brief, settings: SimulatorsConfig, restarts: Restarts, check: Callable[[], None]) -> None:
        self.numbers = brief.numbers
        self._brief, self._settings, self._restarts, self._check = brief, settings, restarts, check
        self._has_scored = self._has_ever_scored = False
        self._restart_at: float | None = None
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
        """Scores, if any have come; or else start on the next snapshot. Its process is restarted as a simulator is."""
        if self._restart_at is not None and time.monotonic() < self._restart_at:
            return None
        try:
            if self._restart_at is not None:
                self._judge, self._restart_at = _Apart(self._brief, self._settings), None
            if (scores := self._judge.receive()) is not None:
                assert self._playing is not None
                played, self._playing, self._has_scored = self._playing, None, True
                self._has_ever_scored = True
                return played, scores
            if self.busy and self._judge.idle:
                self._playing = self._playing or self._waiting.popleft()
                weights = {name: to_numpy(self._playing.weights(name)) for name in self._playing.states}
                self._judge.send(weights, env_states_in(self._playing.user_states))
        except SimmasterError as error:
            if self._settings.processes == 0 or isinstance(error, FatalError):
                raise SimmasterError(f"the evaluation failed: {error}") from error.__cause__
            self._check()
            pause = self._restarts.allow("the evaluation", str(error), self._has_scored, self._has_ever_scored)
            self._judge.close()
            self._restart_at, self._has_scored = time.monotonic() + pause, False
        return None

    def close(self) -> None:
        """Close its environments."""
        self._judge.close()


class _Channel(Protocol):
    idle: bool

    def send(self, weights: dict[str, Arrays], env_states: dict[int, bytes]) -> None: ...
    def receive(self) -> Scores | None: ...
    def close(self) -> None: ...


class _Apart:
    """A judge in a process of its own, under a simulator's time limits."""

    def __init__(self, brief: Brief, settings: SimulatorsConfig) -> None:
        self.idle, self._started, self._settings = False, False, settings
        try:
            self._process, self._pipe = start_with_pipe("the evaluation", partial(serve, brief))
        except OSError as error:
            raise ConfigError(f"the evaluation's process could not be started: {error.strerror}.") from None
        self._silence = Countdown(settings.startup_seconds)
        self._sender: threading.Thread | None = None

    def send(self, weights: dict[str, Arrays], env_states: dict[int, bytes]) -> None:
        self.idle, self._silence = False, Countdown(self._settings.timeout_seconds)
        # Weights may not fit in the pipe, and a process that has been stopped would never read them.
        self._sender = threading.Thread(
            target=self._send, args=(weights, env_states), name="simmaster-sender", daemon=True
        )
        self._sender.start()

    def receive(self) -> Scores | None:
        with suppress(EOFError, ConnectionError):
            while self._pipe.poll():
                message = self._pipe.recv()
                self._silence = Countdown(self._limit[1])
                if message != PULSE:
                    self.idle = self._started = True
                    return None if message == READY else dict(message)
        if self._process.wait():
            raise (FatalError if self._process.is_fatal else SimmasterError)(self._process.failure)
        if not self.idle and self._silence.expired():
            key, seconds = self._limit
            raise SimmasterError(
                f"it was silent for {seconds:g} s (simulators.{key}). It is here:\n{self._process.stack()}"
            )
        return None

    def close(self) -> None:
        stop_all([self._process])
        if self._sender is not None:
            self._sender.join(1)
        self._pipe.close()

    @property
    def _limit(self) -> tuple[str, float]:
        key = "timeout_seconds" if self._started else "startup_seconds"
        return key, getattr(self._settings, key)

    def _send(self, *request: object) -> None:
        with suppress(OSError):  # `receive` says why.
            self._pipe.send(request)


class _Here:
    """A judge on the caller's thread, for a debugger. The training environments wait for it, and it calls `check`."""

    idle = True

    def __init__(self, brief: Brief, check: Callable[[], None]) -> None:
        with global_generators_kept():
            self._judge = Judge(brief, check)
        self._scores: Scores | None = None

    def send(self, weights: dict[str, Arrays], env_states: dict[int, bytes]) -> None:
        with global_generators_kept(*self._judge.shared_spaces):
            self._scores = self._judge.judge(weights, env_states)

    def receive(self) -> Scores | None:
        scores, self._scores = self._scores, None
        return scores

    def close(self) -> None:
        self._judge.close()
