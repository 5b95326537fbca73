"""`Evaluator`: periodic evaluation during training, which scores snapshots of the weights in a child process."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch

from simmaster.config.schema import EvalConfig, PolicyConfig, SimulatorsConfig
from simmaster.envs.building import build_group, load_states
from simmaster.envs.group import Experiment
from simmaster.envs.seeding import global_generators_kept
from simmaster.errors import ConfigError, SimmasterError
from simmaster.evaluation.filming import Camera
from simmaster.evaluation.playing import EVAL_INCARNATION, Played, play, summarise_scores
from simmaster.launch.child import CallPipe, ChildTimeout, InlineChild, SupervisedChild
from simmaster.launch.restarts import Restarts
from simmaster.learn.threads import prepare_thread
from simmaster.policy.factory import build_for_loading
from simmaster.policy.tensors import to_device, to_numpy
from simmaster.rundir.checkpoint_file import env_states_in
from simmaster.rundir.checkpoints import Snapshot
from simmaster.simulators.loop import NICENESS
from simmaster.spaces.layout import Arrays
from simmaster.state_codec import states_for

Scores = dict[str, Any]
_MOST_WAITING = 8


@dataclass(frozen=True)
class EvaluationPlan:
    """What to evaluate, and on which environments. It is picklable."""

    experiment: Experiment
    numbers: range
    camera: Camera | None
    policies: dict[str, PolicyConfig]
    settings: EvalConfig
    device: torch.device | str = "cpu"
    scored: str | None = None
    """The policy whose scores come first, if it is not the leading one."""
    crashes: int = 0
    """Each gives the environments and the actions other seeds."""


class _Results(NamedTuple):
    games: list[Played]
    is_over: bool
    video: bytes | None


class _Scorer:
    """Plays the evaluation episodes, always from the same seeds, so that two scores differ only by their weights."""

    def __init__(self, plan: EvaluationPlan, pulse: Callable[[], None]) -> None:
        assert plan.experiment.mapping is not None
        self._plan, spaces = plan, plan.experiment.mapping.spaces
        self._policies = {
            name: build_for_loading(spaces[name], settings).requires_grad_(False).eval().to(plan.device)
            for name, settings in plan.policies.items()
        }
        self._group = build_group(plan.experiment, plan.numbers, EVAL_INCARNATION + plan.crashes, pulse)
        self._games: Iterator[Played] = iter(())

    def ready(self) -> None:
        """Do nothing. The parent calls this to wait until the environments have been built."""

    def play(self, weights: dict[str, Arrays], env_states: dict[int, bytes], episodes: int, most: int) -> _Results:
        """Load each policy's weights and the training environments' saved states, begin `episodes`, and `go_on`."""
        settings, experiment, numbers = self._plan.settings, self._plan.experiment, self._plan.numbers
        for name, policy in self._policies.items():
            policy.load_state_dict(to_device(weights[name], policy.device))
        load_states(self._group, numbers, states_for(numbers, env_states), experiment.reconfigured)
        if self._plan.camera is not None:
            self._plan.camera.begin()
        seed = experiment.seed + (self._plan.crashes << 64)
        self._games = play(self._policies, self._group, episodes, seed, settings.greedy, settings.max_steps)
        return self.go_on(most)

    def go_on(self, most: int) -> _Results:
        """Play until `most` more games have ended, or the last has."""
        games, camera = list(islice(self._games, most)), self._plan.camera
        is_over = len(games) < most
        return _Results(games, is_over, camera.clip.finish() if is_over and camera else None)

    def close(self) -> None:
        self._group.close()


class _InlineScorer(_Scorer):
    """A scorer for the training process, which restores the random generators that training environments use."""

    def play(self, weights: dict[str, Arrays], env_states: dict[int, bytes], episodes: int, most: int) -> _Results:
        with global_generators_kept(*self._group.shared_spaces):
            return super().play(weights, env_states, episodes, most)


def _build_in_child(plan: EvaluationPlan, parent: CallPipe) -> _Scorer:
    os.nice(NICENESS)
    prepare_thread()
    return _Scorer(plan, parent.heartbeat)


class Evaluator:
    """Scores snapshots of the weights in a child process, which is timed out and restarted like a simulator.

    Training waits for it only with `processes: 0`. If too many snapshots are queued, the oldest is skipped.
    Once an evaluation has crashed twice, games are played one at a time, so that a crash loses only one of them.
    """

    def __init__(
        self, plan: EvaluationPlan, settings: SimulatorsConfig, restarts: Restarts, check: Callable[[], None]
    ) -> None:
        self._plan, self._settings, self._restarts, self._check = plan, settings, restarts, check
        self._has_played = self._has_ever_played = self._warned = False
        self._games: list[Played] = []
        self._kept = 0  # The number of those that earlier children played.
        self._crashes = 0  # In the evaluation under way.
        self._restart_at: float | None = None
        self._waiting: deque[Snapshot] = deque(maxlen=_MOST_WAITING)
        self._playing: Snapshot | None = None
        self._start()

    @property
    def busy(self) -> bool:
        """Whether any snapshot has yet to be scored."""
        return bool(self._waiting or self._playing)

    def submit(self, snapshot: Snapshot) -> None:
        if len(self._waiting) == _MOST_WAITING and not self._warned:
            self._warned = True
            logging.getLogger("simmaster").warning(
                "evaluation cannot keep up, so some are skipped. Raise eval.every_steps, or lower eval.episodes."
            )
        self._waiting.append(snapshot)

    def poll(self) -> tuple[Snapshot, Scores] | None:
        """Return a finished (snapshot, scores), or else None after starting the next queued evaluation if idle.

        With a camera, the scores have a GIF's bytes under `video`.
        """
        if self._restart_at is not None and time.monotonic() < self._restart_at:
            return None
        try:
            if self._restart_at is not None:
                self._start()
            if (results := self._child.poll()) is not None:
                self._games += [game._replace(number=self._kept + game.number) for game in results.games]
                self._has_played = self._has_ever_played = True
                if results.is_over:
                    return self._conclude(results.video)
                self._call("timeout_seconds", "go_on", 1)
            elif self.busy and not self._child.is_busy:
                self._begin()
        except SimmasterError as error:
            self._plan_restart(error)
        return None

    def close(self) -> None:
        self._child.close()

    def _begin(self) -> None:
        """Have the child play the games that the oldest snapshot still lacks."""
        snapshot = self._playing = self._playing or self._waiting.popleft()
        weights = {name: to_numpy(snapshot.weights(name)) for name in snapshot.states}
        self._kept = len(self._games)
        episodes = self._plan.settings.episodes - self._kept
        most = 1 if self._plan.crashes else episodes + 1
        self._call("timeout_seconds", "play", weights, env_states_in(snapshot.user_states), episodes, most)

    def _conclude(self, video: bytes | None) -> tuple[Snapshot, Scores]:
        snapshot, mapping = self._playing, self._plan.experiment.mapping
        assert snapshot is not None
        assert mapping is not None
        scores = summarise_scores(self._games, mapping, self._plan.scored or mapping.lead)
        self._playing, self._games, self._crashes = None, [], 0
        return snapshot, scores if self._plan.camera is None else scores | {"video": video}

    def _start(self) -> None:
        if self._settings.processes == 0:
            with global_generators_kept():
                self._child: SupervisedChild | InlineChild = InlineChild(_InlineScorer(self._plan, self._check))
        else:
            try:
                self._child = SupervisedChild("the evaluation", partial(_build_in_child, self._plan))
            except OSError as error:
                raise ConfigError(f"the evaluation's process could not be started: {error.strerror}.") from None
        self._restart_at = None
        self._call("startup_seconds", "ready")

    def _call(self, limit: str, method: str, *arguments: object) -> None:
        """Submit a call to the scorer, under the time limit of the key `simulators.<limit>`."""
        self._limit = limit
        self._child.submit(method, *arguments, timeout=getattr(self._settings, limit))

    def _plan_restart(self, error: SimmasterError) -> None:
        """Stop a failed child and schedule its restart. Raise if the error is fatal or no restarts are left."""
        cause = str(error)
        if self._settings.processes == 0 or self._child.is_fatal:
            raise SimmasterError(f"the evaluation failed: {cause}") from error.__cause__
        if isinstance(error, ChildTimeout):
            seconds = getattr(self._settings, self._limit)
            cause = f"it was silent for {seconds:g} s (simulators.{self._limit}). It is here:\n{cause}"
        self._check()
        pause = self._restarts.allow("the evaluation", cause, self._has_played, self._has_ever_played)
        self._crashes += self._limit == "timeout_seconds"
        if self._crashes > 1 or self._plan.crashes:  # The same seeds would repeat the kept games, or the crash.
            self._plan = replace(self._plan, numbers=self._plan.numbers[:1], crashes=self._plan.crashes + 1)
        self._child.close()
        self._restart_at, self._has_played = time.monotonic() + pause, False
