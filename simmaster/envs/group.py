"""`Group`: stepping a batch of single-agent environments, checking their results and tracking episode returns.

It wraps any `Environments`, and makes the `Rows` that go to the master's collector.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from numpy.typing import NDArray

from simmaster.config.schema import DEFAULT_POLICY
from simmaster.envs.base import EnvBuilder, Environments, Mode, Outcome, naming_faults
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.errors import FatalError
from simmaster.spaces.layout import Arrays, Layout, RowError, all_true
from simmaster.spaces.leaves import leaves
from simmaster.spaces.masks import Flags, MaskLayout
from simmaster.spaces.nests import map_arrays
from simmaster.wire.messages import ENDED, FIRST, MAX_REWARD, NO_MASK, TERMINATED, TRUNCATED, Rows
from simmaster.wire.tapes import ActionRecords, Tape

_Rows = TypeVar("_Rows", bound=Rows)
_MAX_REWARD = np.array(MAX_REWARD)


@dataclass(frozen=True)
class Experiment:
    """The picklable recipe from which a simulator builds, seeds and steps any of a run's environments."""

    builder: EnvBuilder
    seed: int = 0
    clip_rewards: bool = False
    life_loss: bool = False
    params: dict[str, Any] = field(default_factory=dict)
    mode: Mode = "train"
    resumes: int = 0
    info_keys: Sequence[str] = ()
    mapping: PolicyMapping | None = None
    """None until the environment has been probed."""
    reconfigured: frozenset[str] = frozenset()
    """The wrappers that an evaluation builds with other arguments, and so restores no saved state to."""
    is_exact: bool = False
    """Whether its environments keep bookmarks, and start from the same seeds after any resume or restart."""

    def seed_for(self, environment: int, incarnation: int) -> int:
        """Return a 31-bit seed (a C int) from an environment's number and its simulator's restart count."""
        resumes, incarnation = (0, 0) if self.is_exact else (self.resumes, incarnation)
        sequence = np.random.SeedSequence([self.seed, resumes], spawn_key=(environment, incarnation))
        return int(sequence.generate_state(1)[0] >> 1)


class ScoredEpisode(NamedTuple):
    """One agent's episode. `place` is its environment's index in the group, and `score` the unclipped return."""

    place: int
    score: float
    length: int
    info: dict[str, float]
    role: str = DEFAULT_POLICY
    agent: str | None = None


class _Midway(NamedTuple):
    """What a group adds to a bookmark within an episode.

    It holds the next action, so that a replay has a step to check. That is empty if the step is spent on a reset.
    """

    score: float
    length: int
    lives: int
    action: bytes


class GroupStep(NamedTuple):
    """One step's results, a row per environment, and the episodes that ended. The next step may reuse the arrays."""

    rows: Rows
    episodes: list[ScoredEpisode]

    @property
    def roles(self) -> dict[str, Rows]:
        """The rows by role, as a step of several agents has them."""
        return {DEFAULT_POLICY: self.rows}


class Group:
    """Steps the environments with these run-wide `numbers` as one batch. A fixed-size vector env sets `size`."""

    def __init__(self, experiment: Experiment, numbers: Sequence[int], environments: Environments) -> None:
        self._experiment, self._numbers, self._environments = experiment, numbers, environments
        self.fixed_size, self.is_vector = environments.fixed_size, environments.is_vector
        self.observation_clip, self.saved_states = environments.observation_clip, environments.saved_states
        self.size, self.restarts_episodes = self.fixed_size or len(numbers), environments.restarts_episodes

        # Copies may differ in their bounds, so the group shows the policy's spaces and clips each copy's actions.
        # An evaluation whose copies all agree shows its own spaces, to be checked against the policy's.
        own, mapping = environments.spaces, experiment.mapping
        shared = mapping.spaces[mapping.lead] if mapping and own.is_like(mapping.spaces[mapping.lead]) else own
        copies_agree = all(each == own.action for each in environments.action_spaces)
        self.spaces = own if experiment.mode == "eval" and copies_agree else shared
        self._action_bounds = _own_bounds(shared.action, environments.action_spaces)
        self._layout, self._masks = Layout(self.spaces.observation, "observation"), MaskLayout(self.spaces)

        self.steps = 0
        self._returns = np.zeros(self.size)
        self._began = np.zeros(self.size, np.int64)  # The step at which each episode began.
        self._lives = np.zeros(self.size, np.int64)
        self._resetting: Flags | None = None
        if experiment.is_exact:
            self._records = ActionRecords({DEFAULT_POLICY: self.spaces})
            environments.keep_bookmarks()

    @property
    def shared_spaces(self) -> Sequence[Any]:
        """The space objects that a reset reseeds. Other instances of the environment's class may share them."""
        return self._environments.spaces

    def reset(self) -> GroupStep:
        """Start a new episode in every environment, and forget those under way."""
        self.steps, self._resetting = 0, None
        self._returns[:] = self._began[:] = self._lives[:] = 0
        with naming_faults(self._numbers, self.steps):
            first = self._to_step(self._environments.reset())
        first.rows.flags |= FIRST
        return first

    def step(self, action: Arrays) -> GroupStep:
        """Take one action in each environment, and reset those whose episodes end."""
        if (bookmarks := self._environments.bookmarks) is not None and bookmarks.is_due_midway():
            bookmarks.mark_midway(self._midway_before(action))
        self.steps += 1
        if self._action_bounds:
            action = action | {path: action[path].clip(*bounds) for path, bounds in self._action_bounds.items()}
        try:
            return self._to_step(self._environments.step(action))
        except Exception:
            with naming_faults(self._numbers, self.steps):  # Entered only now, since that takes a cheap step's time.
                raise

    def set_params(self, params: dict[str, Any]) -> None:
        """Pass `params`, unless empty, as the `options` of every later reset."""
        if params:
            self._environments.set_params(params)

    def under_way(self, place: int) -> ScoredEpisode:
        """Return the score and length so far of the unfinished episode in the environment at index `place`."""
        return ScoredEpisode(place, float(self._returns[place]), self.steps - int(self._began[place]), {})

    def close(self) -> None:
        self._environments.close()

    # For deterministic runs.

    def take_bookmarks(self) -> dict[int, bytes]:
        """Return the bookmarks that have been made since the last call, by row."""
        return {} if self._environments.bookmarks is None else self._environments.bookmarks.take()

    def returns_so_far(self) -> bytes:
        """Return the scores of the episodes under way, as float64, or nothing unless bookmarks are kept."""
        return b"" if self._environments.bookmarks is None else self._returns.tobytes()

    def drop_bookmarks(self, seeds: Sequence[int]) -> None:
        """Make no more bookmarks, and use these seeds in the next `reset`."""
        self._environments.bookmarks, self._environments.seeds = None, seeds

    def replay(self, tapes: Sequence[Tape]) -> GroupStep | None:
        """Load each environment's bookmark, and take its actions. Return the last step, if that has changed."""
        step, actions = self._load_bookmarks(tapes)
        taken, counts = np.zeros(self.size, np.int64), np.array([len(each) for each in actions])
        try:
            while (moving := taken < counts).any():
                if not self.is_vector:
                    self._environments.hold(~moving)
                    self._began[~moving] += 1
                acting = moving if self._resetting is None else moving & ~self._resetting
                records = [each[at : at + acts] for each, at, acts in zip(actions, taken, acting, strict=True)]
                step, taken = self.replay_step([each.tobytes() for each in records]), taken + acting
        finally:
            if not self.is_vector:
                self._environments.hold(np.zeros(self.size, bool))
        return step

    def replay_step(self, actions: Sequence[bytes]) -> GroupStep:
        """Take one step, given each environment's action as a record, or nothing if it has none to take."""
        records = self._records.split(b"".join(each or bytes(self._records.dtype.itemsize) for each in actions))
        return self.step(self._records.decode(DEFAULT_POLICY, records))

    def _midway_before(self, action: Arrays) -> list[tuple[Any, ...]]:
        """Return each environment's `_Midway`, as a plain tuple."""
        resetting = np.zeros(self.size, bool) if self._resetting is None else self._resetting
        records = zip(self._records.encode(DEFAULT_POLICY, action), resetting, strict=True)
        actions = [b"" if is_resetting else record.tobytes() for record, is_resetting in records]
        counts = self._returns.tolist(), (self.steps - self._began).tolist(), self._lives.tolist()
        return list(zip(*counts, actions, strict=True))

    def _load_bookmarks(self, tapes: Sequence[Tape]) -> tuple[GroupStep | None, list[NDArray[np.void]]]:
        """Return the step that any resets have given, and each environment's actions from there on."""
        bookmarks, step, actions = self._environments.bookmarks, None, [tape.actions for tape in tapes]
        assert bookmarks is not None
        loaded = {row: bookmarks.load(row, tape.bookmark) for row, tape in enumerate(tapes) if tape.bookmark}
        midway = {row: _Midway(*progress) for row, progress in loaded.items() if progress is not None}
        if starting := sorted(loaded.keys() - midway.keys()):
            self._lives[:] = 0
            with naming_faults(self._numbers, self.steps):
                step = self._to_step(self._environments.restart(starting))
        resetting = np.zeros(self.size, bool)
        for row, each in midway.items():
            self._returns[row], self._began[row], self._lives[row] = each.score, self.steps - each.length, each.lives
            resetting[row], actions[row] = not each.action, each.action + actions[row]
        self._resetting = resetting if resetting.any() else None
        return step, list(map(self._records.split, actions))

    def _to_step(self, outcome: Outcome) -> GroupStep:
        """Check and score the environments' results, then clip the rewards and flag the episodes' boundaries."""
        reward, terminated, truncated = outcome.reward, outcome.terminated, outcome.truncated
        restarted, self._resetting = self._resetting, outcome.resetting
        if restarted is not None:  # A step that a vector environment spent on a reset is no transition.
            reward = np.where(restarted, 0, reward)
            terminated, truncated = terminated & ~restarted, truncated & ~restarted
            self._began[restarted], self._lives[restarted] = self.steps, 0
        self._check(outcome, reward)

        self._returns += reward if outcome.raw_reward is None else outcome.raw_reward
        ended = game_over = terminated | truncated
        if self._experiment.life_loss:  # A lost life ends the episode for learning, but not for the score.
            terminated = terminated | ((outcome.lives < self._lives) & ~game_over)
            ended = terminated | truncated
            self._lives[:] = outcome.lives
        if self._experiment.clip_rewards:
            reward = np.sign(reward)

        flags, final, episodes = np.zeros(len(reward), np.uint8), {}, []
        if (rows := ended.nonzero()[0]).size:
            final = self._final_observations(outcome, rows, game_over)
            for row in rows.tolist():
                flags[row] = FIRST | (TERMINATED if terminated[row] else 0) | (TRUNCATED if truncated[row] else 0)
                if game_over[row]:
                    episodes.append(self._finish_episode(row, outcome))
        if restarted is not None:
            flags[restarted] = FIRST
        if self._resetting is not None:  # These rows' next episodes begin a step later.
            flags[self._resetting] &= ENDED
        mask = NO_MASK if outcome.action_mask is None else outcome.action_mask
        return GroupStep(
            Rows(outcome.observation, reward.astype(np.float32), flags, final, mask, outcome.info), episodes
        )

    def _check(self, outcome: Outcome, reward: NDArray[np.float64]) -> None:
        """Raise `RowError` for an observation, action mask or reward that is unsafe to learn from."""
        acting = None if outcome.resetting is None else ~outcome.resetting
        self._layout.check(outcome.observation, self.size)
        self._masks.check(outcome.action_mask, outcome.observation, acting)
        if not all_true(sound := np.abs(reward) <= _MAX_REWARD):
            row = int(np.argmin(sound))
            raise RowError(row, f"the reward is not finite, or is beyond ±{MAX_REWARD:g}: {reward[row]}")

    def _final_observations(self, outcome: Outcome, ended: NDArray[np.intp], game_over: Flags) -> Arrays:
        """Stack the last observations of the `ended` rows. After a lost life, that is also the next episode's first."""
        final = outcome.final_observation or outcome.observation
        rows = {path: array.take(ended, axis=0) for path, array in final.items()}
        if self._experiment.life_loss:
            lost_life = ~game_over[ended]
            for path, array in rows.items():
                array[lost_life] = outcome.observation[path][ended[lost_life]]
        while True:
            try:
                self._layout.check(rows, len(ended))
                return rows
            except RowError as error:
                if not outcome.terminated[ended[error.row]]:
                    raise RowError(int(ended[error.row]), str(error)) from None
                self._layout.clear(rows, error.row)  # Nothing is computed from a terminal observation.

    def _finish_episode(self, row: int, outcome: Outcome) -> ScoredEpisode:
        length = self.steps - int(self._began[row])
        episode = ScoredEpisode(row, float(self._returns[row]), length, outcome.final_info.get(row, {}))
        self._returns[row], self._began[row] = 0.0, self.steps
        return episode


def mask_of(rows: Rows) -> Flags | None:
    """Return a batch's action masks, or None if every action is legal."""
    return rows.action_mask if len(rows.action_mask) else None


def select_rows(rows: _Rows, index: NDArray[Any]) -> _Rows:
    """Copy the rows of a batch that `index` picks, without their final observations."""
    columns = {**vars(rows), "final_observation": {}}
    return type(rows)(**map_arrays(lambda column: column[index] if len(column) else column, columns))


def _own_bounds(shared: Space[Any], each: Sequence[Space[Any]]) -> dict[str, tuple[NDArray[Any], NDArray[Any]]]:
    """Return the per-environment (lows, highs) of each action Box whose bounds in `each` differ from `shared`."""
    bounds = {}
    for ours, *theirs in zip(leaves(shared), *map(leaves, each), strict=True):
        if isinstance(box := ours.space, Box) and any(leaf.space != box for leaf in theirs):
            low, high = (np.stack([getattr(leaf.space, side) for leaf in theirs]) for side in ("low", "high"))
            if ((low > box.high) | (high < box.low)).any():
                raise FatalError(
                    f"one copy's actions lie outside the first copy's bounds, {box}, so no policy could play both. "
                    "Give them one range with gymnasium.wrappers:RescaleAction."
                )
            bounds[ours.path] = low, high
    return bounds
