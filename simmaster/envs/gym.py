"""`GymEnvironments`: the `Environments` adapter that steps ordinary Gymnasium environments in a loop."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from simmaster.config.signatures import takes
from simmaster.envs.base import (
    EnvironmentFault,
    Environments,
    Outcome,
    add_mask,
    as_reward,
    supported_spaces,
    write_last,
)
from simmaster.envs.bookmarks import Bookmarks
from simmaster.envs.normalizing import RawRewards
from simmaster.envs.old_gym import modern_reset, modern_step
from simmaster.envs.saved_states import SavedStates
from simmaster.envs.seeding import seed_globals
from simmaster.envs.wrappers import mask_method
from simmaster.errors import FatalError, SimmasterError
from simmaster.launch.bootstrap import close_all
from simmaster.spaces.description import Spaces
from simmaster.spaces.infos import InfoColumns, numbers_in
from simmaster.spaces.layout import Arrays, Layout
from simmaster.spaces.masks import MASK_KEY, MaskLayout


class GymEnvironments(Environments):
    """Steps ordinary Gymnasium environments, each with its own seed.

    With `looks_inside`, it applies their `action_masks()`, and scores episodes by the rewards before `NormalizeReward`.
    """

    def __init__(
        self,
        envs: Sequence[gymnasium.Env[Any, Any]],
        seeds: Sequence[int],
        pulse: Callable[[], None],
        infos: InfoColumns,
        looks_inside: bool,
    ) -> None:
        self._envs, self.seeds, self._pulse, self._infos = list(envs), seeds, pulse, infos
        self._moving = list(enumerate(envs))
        self._params: dict[str, Any] = {}
        self.spaces = supported_spaces(envs[0].observation_space, envs[0].action_space)
        for env in envs:
            if not (theirs := Spaces(env.observation_space, env.action_space)).is_like(self.spaces):
                raise SimmasterError(
                    f"one environment's spaces are {tuple(theirs)}, but another's are {tuple(self.spaces)}."
                )
        self._observations = Layout(self.spaces.observation, "observation")
        self._actions, self._masks = Layout(self.spaces.action, "action"), MaskLayout(self.spaces)
        self.action_spaces = [env.action_space for env in envs]
        self.saved_states = SavedStates(envs)
        self._mask_methods = [mask_method(env) if looks_inside and self._masks.width else None for env in envs]
        self._raw_rewards = [RawRewards.of(env) if looks_inside else None for env in envs]
        count = len(envs)
        self._outcome = Outcome(
            observation=self._observations.zeros(count),
            reward=np.zeros(count),
            terminated=np.zeros(count, bool),
            truncated=np.zeros(count, bool),
            final_observation=self._observations.zeros(count),
            lives=np.zeros(count, np.int64),
            raw_reward=np.zeros(count) if any(self._raw_rewards) else None,
        )
        self._write_observation = self._observations.writer(self._outcome.observation)
        self._has_extras = bool(infos.keys) or any(self._raw_rewards)

    def reset(self) -> Outcome:
        return self.restart(range(len(self._envs)))

    def restart(self, rows: Sequence[int]) -> Outcome:
        outcome = self._outcome
        outcome.reward[:], outcome.terminated[:], outcome.truncated[:] = 0, False, False
        outcome.action_mask, outcome.info = None, {}
        if outcome.raw_reward is not None:
            outcome.raw_reward[:] = 0
        for row in rows:
            self._seeded_reset(row)
        return self._outcome

    def step(self, action: Arrays) -> Outcome:
        outcome, write_observation, pulse = self._outcome, self._write_observation, self._pulse
        outcome.action_mask, outcome.info = None, {}
        outcome.terminated.fill(False)
        outcome.truncated.fill(False)
        actions, rewards = self._actions.read_all(action), outcome.reward
        for row, env in self._moving:
            try:
                result = env.step(actions[row])
                if type(result) is not tuple or len(result) != 5:
                    result = modern_step(result)
                observation, reward, terminated, truncated, info = result
                rewards[row] = reward if type(reward) is float else as_reward(reward)
                if self._has_extras:
                    self._read_extras(row, info)
                if terminated or truncated:
                    outcome.terminated[row], outcome.truncated[row] = bool(terminated), bool(truncated)
                    write_last(self._observations, outcome, row, observation)
                    outcome.final_info[row] = numbers_in(info)
                else:
                    write_observation(row, observation)
                    if type(info) is not dict or info or self._mask_methods[row]:
                        self._read_info(row, info)
            except Exception as error:
                raise EnvironmentFault(row, "step") from error
            pulse()
            if terminated or truncated:
                self.saved_states.note(row)
                if self.bookmarks is None:
                    self._reset(row)
                else:
                    self.bookmarks.begin_episode(row)
                    self._seeded_reset(row)
        return outcome

    def keep_bookmarks(self) -> None:
        self.bookmarks = Bookmarks(self._envs, self.seeds)
        self.seeds = self.bookmarks.seeds

    def hold(self, rows: NDArray[np.bool_]) -> None:
        self._moving = [(row, env) for row, env in enumerate(self._envs) if not rows[row]]
        self._outcome.reward[rows] = 0
        if self._outcome.raw_reward is not None:
            self._outcome.raw_reward[rows] = 0

    def set_params(self, params: dict[str, Any]) -> None:
        if not takes(self._envs[0].reset, "options"):
            raise FatalError("to be given params, an environment needs reset(self, *, seed=None, options=None).")
        self._params = params

    def close(self) -> None:
        envs, self._envs, self._moving = self._envs, [], []
        close_all(envs)

    def _seeded_reset(self, row: int) -> None:
        """Reset an environment, first seeding its spaces and the global generators, which some draw from."""
        env, seed = self._envs[row], self.seeds[row]
        seed_globals(seed, 1)
        env.observation_space.seed(seed + 1)
        env.action_space.seed(seed + 2)
        self._reset(row, seed=seed)

    def _reset(self, row: int, **arguments: Any) -> None:
        if self._params:
            arguments["options"] = copy.deepcopy(self._params)  # An environment may change them.
        try:
            observation, info = modern_reset(self._envs[row].reset(**arguments))
            self._write_observation(row, observation)
            self._outcome.lives[row] = 0
            self._read_info(row, info)
        except Exception as error:
            raise EnvironmentFault(row, "reset") from error
        self._pulse()

    def _read_extras(self, row: int, info: object) -> None:
        """Record the entries in `env.info_keys`, and the reward before any wrapper normalised it."""
        outcome = self._outcome
        self._infos.write(outcome.info, row, len(self._envs), info)
        if outcome.raw_reward is not None:
            outcome.raw_reward[row] = raw.take()[0] if (raw := self._raw_rewards[row]) else outcome.reward[row]

    def _read_info(self, row: int, info: object) -> None:
        """Record the lives and the action mask that go with the environment's latest observation."""
        if isinstance(info, (dict, Mapping)) and info:
            if "lives" in info and isinstance(lives := info["lives"], (int, np.integer)):
                self._outcome.lives[row] = lives
            if MASK_KEY in info:
                add_mask(self._masks, self._outcome, row, info[MASK_KEY])
        if (method := self._mask_methods[row]) is not None:
            add_mask(self._masks, self._outcome, row, method())
