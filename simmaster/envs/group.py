"""A group of environments as the master sees it: checked, scored, and shaped for learning."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from numpy.typing import NDArray

from simmaster.envs.base import EnvBuilder, Environments, Mode, Outcome, naming_faults
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.errors import FatalError
from simmaster.spaces.layout import Arrays, Layout, RowError
from simmaster.spaces.leaves import leaves
from simmaster.spaces.masks import MaskLayout
from simmaster.wire.messages import ENDED, FIRST, MAX_REWARD, TERMINATED, TRUNCATED


@dataclass(frozen=True)
class Experiment:
    """All that a simulator needs to know to build and step any of a run's environments."""

    build_envs: EnvBuilder
    seed: int = 0
    clip_rewards: bool = False
    life_loss: bool = False
    params: dict[str, Any] = field(default_factory=dict)
    mode: Mode = "train"
    resumes: int = 0
    info_keys: Sequence[str] = ()
    mapping: PolicyMapping | None = None
    """Once the environment has been probed."""
    reconfigured: frozenset[str] = frozenset()
    """What an evaluation has given other arguments, which outrank a saved state: see `SavedStates.load`."""

    def seed_for(self, environment: int, incarnation: int) -> int:
        """A seed that depends on neither the groups nor the processes. It has 31 bits, so it fits a C int."""
        sequence = np.random.SeedSequence([self.seed, self.resumes], spawn_key=(environment, incarnation))
        return int(sequence.generate_state(1)[0] >> 1)


class Group:
    """Steps the environments with the given `numbers`, and gives the fields of their `States` messages.

    A vector environment of a fixed size has its own `size`, however many numbers it is given.
    """

    def __init__(self, experiment: Experiment, numbers: Sequence[int], environments: Environments) -> None:
        self.steps = 0
        self._experiment, self._numbers, self._environments = experiment, numbers, environments
        self.spaces, self.fixed_size = self._environments.spaces, self._environments.fixed_size
        self.is_vector, self.observation_clip = environments.is_vector, environments.observation_clip
        self.saved_states = environments.saved_states
        shared = experiment.mapping.spaces[experiment.mapping.lead] if experiment.mapping else self.spaces
        shared = shared if self.spaces.is_like(shared) else self.spaces
        self._action_bounds = _own_bounds(shared.action, environments.action_spaces)
        # Copies may differ in their bounds. An evaluation whose copies all agree keeps its own, to be checked.
        if experiment.mode != "eval" or any(each != self.spaces.action for each in environments.action_spaces):
            self.spaces = shared
        self.size = self.fixed_size or len(numbers)
        self._layout, self._masks = Layout(self.spaces.observation, "observation"), MaskLayout(self.spaces)
        self._returns = np.zeros(self.size)
        self._began = np.zeros(self.size, np.int64)
        self._lives = np.zeros(self.size, np.int64)
        self._resetting: NDArray[np.bool_] | None = None

    @property
    def shared_spaces(self) -> Sequence[Any]:
        """Those that a reset seeds, which other environments of their class may hold too."""
        return self._environments.spaces

    def reset(self) -> dict[str, Any]:
        """The first observations. Any episodes under way are forgotten."""
        self.steps, self._resetting = 0, None
        self._returns[:], self._began[:], self._lives[:] = 0, 0, 0
        with naming_faults(self._numbers, self.steps):
            fields = self._report(self._environments.reset())
        fields["flags"] |= FIRST
        return fields

    def step(self, action: Arrays) -> dict[str, Any]:
        """What the actions led to."""
        self.steps += 1
        if self._action_bounds:
            action = action | {path: action[path].clip(*bounds) for path, bounds in self._action_bounds.items()}
        with naming_faults(self._numbers, self.steps):
            return self._report(self._environments.step(action))

    def set_params(self, params: dict[str, Any]) -> None:
        """Give these options, if there are any, to every reset from now on."""
        if params:
            self._environments.set_params(params)

    def so_far(self) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """The return and length of each episode under way."""
        return self._returns.copy(), self.steps - self._began

    def close(self) -> None:
        """Close the environments."""
        self._environments.close()

    def _report(self, outcome: Outcome) -> dict[str, Any]:
        observation, reward, lives = outcome.observation, outcome.reward, outcome.lives
        terminated, truncated = outcome.terminated, outcome.truncated
        restarted, self._resetting = self._resetting, outcome.resetting
        if restarted is not None:  # A step that was spent on a reset is no transition.
            reward, terminated, truncated = (
                np.where(restarted, 0, reward),
                terminated > restarted,
                truncated > restarted,
            )
            self._began[restarted], self._lives[restarted] = self.steps, 0
        self._layout.check(observation, self.size)
        self._masks.check(outcome.action_mask, observation, None if self._resetting is None else ~self._resetting)
        if not np.abs(reward).max() <= MAX_REWARD:
            row = int(np.argmin(np.abs(reward) <= MAX_REWARD))
            raise RowError(row, f"the reward is not finite, or is beyond ±{MAX_REWARD:g}: {reward[row]}")
        self._returns += reward if outcome.raw_reward is None else outcome.raw_reward
        game_over = terminated | truncated
        if self._experiment.life_loss:
            terminated = terminated | ((lives < self._lives) & ~game_over)
            self._lives[:] = lives
        fields: dict[str, Any] = {
            "observation": observation,
            "reward": (np.sign(reward) if self._experiment.clip_rewards else reward).astype(np.float32),
            "flags": np.zeros(len(reward), np.uint8),
        }
        if (ended := np.flatnonzero(terminated | truncated)).size:
            fields["flags"][ended] = FIRST | terminated[ended] * TERMINATED | truncated[ended] * TRUNCATED
            fields["final_observation"] = self._final_rows(outcome, ended.tolist(), game_over.tolist())
            fields["episodes"] = [self._finish_game(row, outcome) for row in ended.tolist() if game_over[row]]
        if restarted is not None:
            fields["flags"][restarted] = FIRST
        if self._resetting is not None:
            fields["flags"][self._resetting] &= ENDED
        if outcome.action_mask is not None:
            fields["action_mask"] = outcome.action_mask
        if outcome.info:
            fields["info"] = outcome.info
        return fields

    def _final_rows(self, outcome: Outcome, ended: list[int], game_over: list[bool]) -> Arrays:
        """After a lost life the game goes on, so one observation both ends an episode and begins the next."""
        observation, final = outcome.observation, outcome.final_observation
        rows = {
            path: np.stack([(final if game_over[row] else observation)[path][row] for row in ended])
            for path in observation
        }
        while True:
            try:
                self._layout.check(rows, len(ended))
            except RowError as error:
                if not outcome.terminated[ended[error.row]]:
                    raise RowError(ended[error.row], str(error)) from None
                for path, blank in self._layout.blanks(1).items():  # Nothing is computed from a terminal one.
                    rows[path][error.row] = blank[0]
            else:
                return rows

    def _finish_game(self, row: int, outcome: Outcome) -> list[Any]:
        record = [row, float(self._returns[row]), self.steps - int(self._began[row])]
        self._returns[row], self._began[row] = 0.0, self.steps
        return [*record, info] if (info := outcome.final_info.get(row)) else record


def _own_bounds(shared: Space[Any], each: Sequence[Space[Any]]) -> dict[str, tuple[NDArray[Any], NDArray[Any]]]:
    """By path, the lows and highs of each environment's actions, for the boxes in which those are not all `shared`."""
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
