"""Playing an environment at random for `simmaster check`, to find its faults and speed."""

import copy
import hashlib
import math
import signal
import statistics
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
from gymnasium.spaces import Box
from numpy.typing import NDArray

from simmaster.config.schema import DEFAULT_POLICY, Config, SimulatorsConfig
from simmaster.envs.building import AnyGroup, AnyStep, ProbeResult, build_group, probe_group
from simmaster.envs.factory import Factory
from simmaster.envs.from_config import open_experiment
from simmaster.envs.group import Experiment, Group, select_rows
from simmaster.envs.multiagent.group import GamesGroup
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.envs.random_play import RandomPlay, random_action
from simmaster.envs.seeding import global_state
from simmaster.envs.watching import with_watcher
from simmaster.errors import ConfigError, SimmasterError
from simmaster.simulators.placement import most_in_one_process
from simmaster.spaces.layout import Layout, as_numbers
from simmaster.spaces.leaves import Leaf, spell
from simmaster.spaces.masks import MaskLayout
from simmaster.wire.messages import Rows, asking
from simmaster.wire.tapes import Tape

if TYPE_CHECKING:
    from simmaster.tensor_envs.adapter import TensorEnv

_STEPS, _SECONDS = 2000, 3.0
_REPLAYED_STEPS = 200
_SAMPLES = 16
_MOSTLY = 0.9
_STEPS_WITHOUT_REWARD = 200
_SEEDING_ADVICE = "Call super().reset(seed=seed), and draw from self.np_random."


@dataclass
class Trial:
    """The measurements and warnings from random play. `returns`, `lengths` and `samples` are keyed by policy."""

    probed: ProbeResult
    steps: int = 0
    step_seconds: float = 0.0
    """The median time of one environment's step, with the checks that a simulator makes."""
    returns: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    lengths: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    reward_range: tuple[float, float] = (np.inf, -np.inf)
    info_numbers: list[str] = field(default_factory=list)
    masks: str | None = None
    """Where action masks come from: "observation" or "info"."""
    repeatable: bool | None = None
    """This and `seeds_matter` take more instances to find out, so for a tensor environment they are None."""
    seeds_matter: bool | None = None
    process_bytes: int = 0
    environment_bytes: int = 0
    warnings: dict[str, str] = field(default_factory=dict)
    """Keyed by subject, so that each warning is given once."""
    samples: dict[str, list[Rows]] = field(default_factory=lambda: defaultdict(list))
    """A few single rows that had to act, on which to rehearse an update."""


def try_environment(config: Config) -> Trial:
    """Play at random, test the seeding by replaying, and return the findings. Raise whatever would fail a run."""
    inspector = _Inspector()
    with open_experiment(config) as (_, plain), open_experiment(with_watcher(config, inspector)) as (_, watched):
        # An Atari group's observations are our own work, and a wrapper would slow it.
        is_ours = not isinstance(plain.builder, Factory)
        trial = _run_trial(config, replace(plain if is_ours else watched, mode="probe"), inspector)
        if config.run.deterministic and not _goes_on_from_a_bookmark(plain, trial.probed.policy_mapping(config)):
            trial.warnings["replay"] = (
                "a new instance could not go on from where another was, so a resume will not be exact. "
                f"{_SEEDING_ADVICE} Whatever outlasts an episode belongs in a state_dict()."
            )
    return trial


def try_tensor_environment(config: Config, experiment: Experiment, env: "TensorEnv") -> Trial:
    """Play at random in all the copies of a built tensor environment. A fault is a `ConfigError`."""
    from simmaster.tensor_envs.on_host import OnHost

    group = Group(experiment, range(env.copies), OnHost(env, env.seed, lambda: None))
    trial = Trial(probe_group(group))
    try:
        _play(group, trial.probed.policy_mapping(config), trial, _Inspector())
        group.saved_states.note(0)
    except SimmasterError as error:
        raise ConfigError(f"the environment did not pass: {error}") from error.__cause__
    trial.warnings.pop("seeding", None)  # Its copies have the process to themselves.
    lengths = trial.lengths[DEFAULT_POLICY]
    if lengths and _MOSTLY * len(lengths) < lengths.count(1) < len(lengths):
        trial.warnings["resets"] = "almost every episode lasted one step. Does `step` reset each copy that has ended?"
    _warn_of_what_never_came(trial)
    return trial


def _run_trial(config: Config, experiment: Experiment, inspector: "_Inspector") -> Trial:
    process, deadline = psutil.Process(), _Deadline(config.simulators)
    with closing(build_group(experiment, [0], 0, deadline.restart)) as group:
        with deadline:
            trial = Trial(probe_group(group), warnings=inspector.warnings)
            mapping = replace(trial.probed.policy_mapping(config), self_play={})
            experiment = replace(experiment, mapping=mapping)
            if isinstance(group, GamesGroup):
                group.set_mapping(mapping)
            else:
                inspector.layout = Layout(group.spaces.observation, "observation")
            actions, digests = _play(group, mapping, trial, inspector)
            group.saved_states.note(0)  # A state that cannot be saved is refused here.
        trial.process_bytes = process.memory_info().rss
        if most_in_one_process(config) > group.size:
            with closing(build_group(experiment, [1], 0)) as second:
                second.reset()
                trial.environment_bytes = max(0, process.memory_info().rss - trial.process_bytes) // second.size
    trial.repeatable = _replays(experiment, actions, digests)
    trial.seeds_matter = not _replays(replace(experiment, seed=experiment.seed + 1), actions, digests)
    if not trial.repeatable:
        trial.warnings["seeding"] = (
            f"the same seed and actions gave different results, so run.seed will not repeat a run. {_SEEDING_ADVICE}"
        )
    elif not trial.seeds_matter and isinstance(group, Group) and group.is_vector:  # A lone one is often not random.
        trial.warnings["seeding"] = (
            "the vector environment ignores the seed of its reset, so every group and every run.seed gets the same "
            "random numbers. If it is seeded when it is built, give its factory a `context` and pass on context.seed."
        )
    _warn_of_what_never_came(trial)
    return trial


def _warn_of_what_never_came(trial: Trial) -> None:
    if not trial.returns and trial.steps == _STEPS:
        trial.warnings["endings"] = (
            f"no episode ended in {trial.steps:,} steps. Until one does there is no return to show, and eval waits. "
            "If none need end, add gymnasium.wrappers:TimeLimit to env.wrappers."
        )
    if trial.reward_range == (0, 0) and trial.steps >= _STEPS_WITHOUT_REWARD:
        trial.warnings["rewards"] = (
            f"every reward was 0 in {trial.steps:,} steps of random play, and nothing is learned until one is not. "
            "Check that step returns it. If it is only rare, reward progress too, or begin with an easier task."
        )


def _play(
    group: AnyGroup, mapping: PolicyMapping, trial: Trial, inspector: "_Inspector"
) -> tuple[list[Any], list[bytes]]:
    """Play at random and fill in `trial`. Return the actions, and digests of the first results, for a replay."""
    rng, step = np.random.default_rng(0), group.reset()
    players = {role: RandomPlay(spaces, rng) for role, spaces in mapping.roles.items()}
    if any(MaskLayout(spaces).observed for spaces in mapping.spaces.values()):
        trial.masks = "observation"
    actions: list[dict[str, Any]] = []
    undrawn = global_state()
    digests, times, deadline = [_digest(step)], [], time.monotonic() + _SECONDS
    while len(actions) < _STEPS and time.monotonic() < deadline:
        if any(len(rows.action_mask) for rows in step.roles.values()):
            trial.masks = "info"
        actions.append(random_action(players, step))
        action = copy.deepcopy(actions[-1])  # The environment may change it.
        began = time.perf_counter() - inspector.seconds
        step = group.step(action)
        times.append(time.perf_counter() - inspector.seconds - began)
        if len(actions) <= _REPLAYED_STEPS:
            digests.append(_digest(step))
        for role, rows in step.roles.items():
            asks = np.flatnonzero(asking(rows.flags))[:1]
            if len(asks) and len(trial.samples[role]) < _SAMPLES:
                trial.samples[role].append(select_rows(rows, asks))
        rewards = np.concatenate([rows.reward for rows in step.roles.values()]).tolist()
        trial.reward_range = min(trial.reward_range[0], *rewards), max(trial.reward_range[1], *rewards)
        for episode in step.episodes:
            trial.returns[episode.role].append(episode.score)
            trial.lengths[episode.role].append(episode.length)
            trial.info_numbers = list(dict.fromkeys([*trial.info_numbers, *episode.info]))[:20]
    trial.steps, trial.step_seconds = len(actions), statistics.median(times) / group.size
    if global_state() != undrawn:
        trial.warnings["seeding"] = (
            "it draws from `random` or `np.random`, which all the environments in a process share, so run.seed may "
            f"not repeat a run. {_SEEDING_ADVICE}"
        )
    return actions, digests


def _digest(step: AnyStep) -> bytes:
    digest = hashlib.sha256()
    for rows in step.roles.values():
        for array in (*rows.observation.values(), rows.reward, rows.flags, rows.action_mask):
            digest.update(array.tobytes())
    return digest.digest()


def _replays(experiment: Experiment, actions: list[dict[str, Any]], digests: list[bytes]) -> bool:
    """Whether replaying `actions` in a new environment reproduces `digests`. It stops at the first difference."""
    with closing(build_group(experiment, [0], 0)) as group:
        return _digest(group.reset()) == digests[0] and all(
            _digest(group.step(copy.deepcopy(action))) == digest
            for action, digest in zip(actions, digests[1:], strict=False)
        )


def _goes_on_from_a_bookmark(experiment: Experiment, mapping: PolicyMapping) -> bool:
    """Play at random, and return whether a new instance plays the later steps alike from a bookmark before them."""
    experiment = replace(experiment, mode="probe", mapping=mapping, is_exact=True)
    players = {role: RandomPlay(spaces, np.random.default_rng(0)) for role, spaces in mapping.roles.items()}
    played: list[tuple[Any, bytes]] = []
    bookmarks: dict[int, dict[int, bytes]] = {}  # By the number of steps before them.
    with closing(build_group(experiment, [0], 0)) as group:
        step, deadline = group.reset(), time.monotonic() + _SECONDS
        while len(played) < _STEPS and time.monotonic() < deadline:
            action = random_action(players, step)
            played.append((action, _digest(step := group.step(copy.deepcopy(action)))))
            if new := group.take_bookmarks():
                bookmarks[len(played)] = new
    if not bookmarks:
        return True
    start = list(bookmarks)[(len(bookmarks) - 1) // 2]
    with closing(build_group(experiment, [0], 0)) as group:
        group.reset()
        group.replay([Tape(bookmarks[start][row], b"", None, b"") for row in range(group.size)])
        return all(_digest(group.step(action)) == digest for action, digest in played[start:])


class _Deadline:
    """Enforces a run's time limit on each step and reset by SIGALRM. As in a run, `processes: 0` has no limit."""

    def __init__(self, settings: SimulatorsConfig) -> None:
        self._seconds = min(settings.timeout_seconds, 1e6) if settings.processes != 0 else 0

    def __enter__(self) -> None:
        if self._seconds:
            signal.signal(signal.SIGALRM, self._time_out)
        self.restart()

    def __exit__(self, *exception: object) -> None:
        if self._seconds:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def restart(self) -> None:
        if self._seconds:
            signal.setitimer(signal.ITIMER_REAL, self._seconds)

    def _time_out(self, *_: object) -> None:
        raise TimeoutError(f"it was still here after {self._seconds:g} s (simulators.timeout_seconds)")


class _Inspector:
    """Warns of raw observations that training would accept but that the user may not intend."""

    layout: Layout | None = None
    """None if the environment has several agents."""

    def __init__(self) -> None:
        self.warnings: dict[str, str] = {}
        self.seconds = 0.0

    def __call__(self, observation: Any, *_: object) -> None:
        if self.layout is None or observation is None:  # A terminal observation may be None.
            return
        began = time.perf_counter()
        for leaf in self.layout.leaves:
            part = self.layout.pick(leaf, observation, 0)
            if (raw := as_numbers(part)) is not None and raw.size == math.prod(leaf.shape):  # Else the group raises.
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
