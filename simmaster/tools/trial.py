"""Trying an environment with random actions, to see whether it keeps its word. No torch."""

import copy
import hashlib
import math
import signal
import statistics
import time
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import psutil
from gymnasium.spaces import Box
from numpy.typing import NDArray

from simmaster.config.schema import Config, SimulatorsConfig
from simmaster.simulators.factory import Factory
from simmaster.simulators.group import Experiment, Group
from simmaster.simulators.placement import most_in_one_process
from simmaster.simulators.recipes import open_experiment
from simmaster.simulators.watching import with_watcher
from simmaster.wire.layout import Arrays, Layout, as_numbers
from simmaster.wire.leaves import Leaf, choices
from simmaster.wire.masks import MaskLayout
from simmaster.wire.paths import spell

_STEPS, _SECONDS = 2000, 3.0
_REPLAYED_STEPS = 200


@dataclass
class Trial:
    """What was found."""

    spaces: dict[str, Any]
    fixed_size: int | None
    steps: int = 0
    step_seconds: float = 0.0
    """The median for one environment, with the checks that a simulator makes."""
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    reward_range: tuple[float, float] = (np.inf, -np.inf)
    info_numbers: list[str] = field(default_factory=list)
    masks: str | None = None
    """Where they come from."""
    repeatable: bool = True
    seeds_matter: bool = True
    process_bytes: int = 0
    environment_bytes: int = 0
    warnings: dict[str, str] = field(default_factory=dict)
    """By subject, so that each is given once."""


def try_environment(config: Config) -> Trial:
    """Play, then replay with the same seed and with another. What would fail a run is raised."""
    inspector = _Inspector()
    with open_experiment(config) as (_, plain), open_experiment(with_watcher(config, inspector)) as (_, watched):
        native = not isinstance(
            plain.recipe, Factory
        )  # Its observations are our own work, and a wrapper would slow it.
        return _try(config, replace(plain if native else watched, mode="probe"), inspector)


def _try(config: Config, experiment: Experiment, inspector: "_Inspector") -> Trial:
    process, deadline = psutil.Process(), _Deadline(config.simulators)
    with closing(Group(experiment, [0], 0, deadline.restart)) as group:
        trial = Trial(group.spaces.describe(), group.fixed_size, warnings=inspector.warnings)
        inspector.layout = Layout(group.spaces.observation, "observation")
        with deadline:
            actions, digests = _play(group, trial, inspector)
        trial.process_bytes = process.memory_info().rss
        if most_in_one_process(config) > group.size:
            with closing(Group(experiment, [1], 0)) as second:
                second.reset()
                trial.environment_bytes = max(0, process.memory_info().rss - trial.process_bytes) // second.size
    trial.repeatable = _replays(experiment, actions, digests)
    trial.seeds_matter = not _replays(replace(experiment, seed=experiment.seed + 1), actions, digests)
    if not trial.repeatable:
        trial.warnings["seeding"] = (
            "the same seed and actions gave different results, so run.seed will not repeat a run. "
            "Call super().reset(seed=seed), and draw from self.np_random."
        )
    if not trial.returns and trial.steps == _STEPS:
        trial.warnings["endings"] = (
            f"no episode ended in {trial.steps:,} steps. Until one does there is no return to show, and eval waits. "
            "If none need end, add gymnasium.wrappers:TimeLimit to env.wrappers."
        )
    return trial


def _play(group: Group, trial: Trial, inspector: "_Inspector") -> tuple[list[Arrays], list[bytes]]:
    layout, masks = Layout(group.spaces.action, "action"), MaskLayout(group.spaces)
    rng, fields = np.random.default_rng(0), group.reset()
    actions: list[Arrays] = []
    digests, times, deadline = [_digest(fields)], [], time.monotonic() + _SECONDS
    while len(actions) < _STEPS and time.monotonic() < deadline:
        mask = masks.combine(fields.get("action_mask"), fields["observation"])
        if mask is not None:
            trial.masks = "info" if "action_mask" in fields else "observation"
        actions.append(_random_action(layout, group.size, mask, rng))
        action = copy.deepcopy(actions[-1])  # The environment may change it.
        began = time.perf_counter() - inspector.seconds
        fields = group.step(action)
        times.append(time.perf_counter() - inspector.seconds - began)
        digests += [_digest(fields)] if len(actions) <= _REPLAYED_STEPS else []
        low, high = trial.reward_range
        trial.reward_range = min(low, float(fields["reward"].min())), max(high, float(fields["reward"].max()))
        for _, score, length, *info in fields.get("episodes", ()):
            trial.returns.append(score)
            trial.lengths.append(length)
            trial.info_numbers = list(dict.fromkeys([*trial.info_numbers, *(info[0] if info else ())]))[:20]
    trial.steps, trial.step_seconds = len(actions), statistics.median(times) / group.size
    return actions, digests


def _random_action(layout: Layout, rows: int, mask: Any, rng: np.random.Generator) -> Arrays:
    action, column = layout.zeros(rows), 0
    for leaf in layout.leaves:
        if (found := choices(leaf.space)) is None:
            leaf.space.seed(int(rng.integers(2**31)))
            action[leaf.path][:] = [leaf.space.sample() for _ in range(rows)]
            continue
        for at in np.ndindex(leaf.shape):
            count = int(found.count[at])
            scores = 1 + rng.random((rows, count))
            legal = scores if mask is None else scores * mask[:, column : column + count]
            action[leaf.path][:, *at], column = found.start[at] + legal.argmax(1), column + count
    return action


def _digest(fields: dict[str, Any]) -> bytes:
    arrays = [*fields["observation"].values(), fields["reward"], fields["flags"], fields.get("action_mask", np.ones(0))]
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()


def _replays(experiment: Experiment, actions: list[Arrays], digests: list[bytes]) -> bool:
    """Whether the same actions lead to the same results. It stops at the first difference, where masks may differ."""
    with closing(Group(experiment, [0], 0)) as group:
        return _digest(group.reset()) == digests[0] and all(
            _digest(group.step(copy.deepcopy(action))) == digest
            for action, digest in zip(actions, digests[1:], strict=False)
        )


class _Deadline:
    """A run's time limit on each step and reset, as an alarm. As in a run, `processes: 0` has none."""

    def __init__(self, settings: SimulatorsConfig) -> None:
        self._seconds = min(settings.timeout_seconds, 1e6) if settings.processes != 0 else 0

    def __enter__(self) -> None:
        if self._seconds:
            signal.signal(signal.SIGALRM, self._ring)
        self.restart()

    def __exit__(self, *exception: object) -> None:
        if self._seconds:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def restart(self) -> None:
        if self._seconds:
            signal.setitimer(signal.ITIMER_REAL, self._seconds)

    def _ring(self, *_: object) -> None:
        raise TimeoutError(f"it was still here after {self._seconds:g} s (simulators.timeout_seconds)")


class _Inspector:
    """Sees raw observations, for what training would put up with but the user may not intend."""

    layout: Layout

    def __init__(self) -> None:
        self.warnings: dict[str, str] = {}
        self.seconds = 0.0

    def __call__(self, observation: Any, *_: object) -> None:
        began = time.perf_counter()
        for leaf in self.layout.leaves:
            part = self.layout.pick(leaf, observation, 0)
            if (raw := as_numbers(part)) is not None and raw.size == math.prod(leaf.shape):  # Else the group objects.
                self._inspect(leaf, raw, isinstance(part, np.ndarray))
        self.seconds += time.perf_counter() - began

    def _inspect(self, leaf: Leaf, raw: NDArray[Any], was_array: bool) -> None:
        name, space = spell("observation", leaf.keys), leaf.space
        if was_array and (raw.dtype, raw.shape) != (leaf.dtype, leaf.shape):
            self.warnings[f"{name} type"] = (
                f"the {name} is declared as {leaf.dtype}{list(leaf.shape)}, but comes as "
                f"{raw.dtype}{list(raw.shape)}. It is cast."
            )
        with np.errstate(invalid="ignore", over="ignore"):
            values = raw.reshape(leaf.shape).astype(leaf.dtype)
        if isinstance(space, Box) and (outside := (values < space.low) | (values > space.high)).any():
            at = tuple(np.argwhere(outside)[0].tolist())
            self.warnings[f"{name} bounds"] = (
                f"the {name}{list(at) or ''} was {values[at]:g}, outside its bounds of "
                f"{space.low[at]:g} to {space.high[at]:g}. It is used as it is."
            )
