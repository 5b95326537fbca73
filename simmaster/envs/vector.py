"""`VectorEnvironments`: the `Environments` adapter for a Gymnasium vector environment, in any autoreset mode."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.typing import NDArray

from simmaster.envs.base import Environments, Outcome, add_mask, as_fault, supported_spaces, write_last
from simmaster.envs.bookmarks import Bookmarks
from simmaster.envs.normalizing import RawRewards
from simmaster.envs.saved_states import SavedStates
from simmaster.envs.seeding import seed_globals
from simmaster.envs.tensor_signs import refuse_tensor_env
from simmaster.envs.wrappers import mask_method
from simmaster.errors import FatalError, SimmasterError, brief
from simmaster.launch.bootstrap import close_all
from simmaster.spaces.infos import InfoColumns, numbers_in
from simmaster.spaces.layout import Arrays, Layout, as_numbers
from simmaster.spaces.masks import MASK_KEY, Flags, MaskLayout


class VectorEnvironments(Environments):
    """Steps one vector environment.

    `resizable` says that its factory builds any number of environments. `looks_inside` is as for `GymEnvironments`.
    """

    is_vector = True
    refuses_tensors = False

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        seed: int,
        pulse: Callable[[], None],
        infos: InfoColumns,
        resizable: bool,
        looks_inside: bool,
    ) -> None:
        self._env, self.seeds, self._pulse, self._infos = env, [seed], pulse, infos
        self._size = int(env.num_envs)
        self._params: dict[str, Any] = {}
        self.fixed_size = None if resizable else self._size
        self.spaces = supported_spaces(env.single_observation_space, env.single_action_space)
        self._observations = Layout(self.spaces.observation, "observation")
        self._actions, self._masks = Layout(self.spaces.action, "action"), MaskLayout(self.spaces)
        self._mode = autoreset_mode(env)
        self.action_spaces = [self.spaces.action]
        self.saved_states, self._raw_rewards = SavedStates([env]), RawRewards.of(env) if looks_inside else None
        self._mask_method = mask_method(env) if looks_inside and self._masks.width else None

    def reset(self) -> Outcome:
        seed_globals(self.seeds[0], 1)
        nobody, lives = np.zeros(self._size, bool), np.zeros(self._size, np.int64)
        outcome = Outcome(self._observations.zeros(self._size), np.zeros(self._size), nobody, nobody, {}, lives)
        with as_fault("reset"):
            options = copy.deepcopy(self._params) or None
            observation, info = self._env.reset(seed=self.seeds[0], options=options)
            if self.refuses_tensors:
                refuse_tensor_env(self._env, observation)
            self._copy_rows(outcome, ~nobody, observation, info)
        return outcome

    def step(self, action: Arrays) -> Outcome:
        """Step all environments. Under next-step autoreset, ended ones are marked `resetting` unless all ended."""
        with as_fault("step"):
            result = self._env.step(self._actions.to_batch(action))
        with as_fault("step"), _fatal_if_malformed():
            if not isinstance(result, tuple | list) or len(result) != 5:
                raise SimmasterError(f"it returned {brief(result)}, not Gymnasium's five values.")
            observation, reward, terminated, truncated, info = result
            outcome = Outcome(
                self._observations.zeros(self._size),
                self._column(reward, "rewards").astype(np.float64),
                self._column(terminated, "terminations").astype(bool),
                self._column(truncated, "truncations").astype(bool),
                {},
                np.zeros(self._size, np.int64),
            )
            if self._raw_rewards is not None:
                outcome.raw_reward = self._column(self._raw_rewards.take(), "rewards beneath NormalizeReward")
            ended = outcome.terminated | outcome.truncated
            same_step = self._mode == AutoresetMode.SAME_STEP
            self._copy_rows(outcome, ~ended | same_step, observation, info)
            if self._infos.keys:
                for row in range(self._size):
                    self._infos.write(outcome.info, row, self._size, _last_info(info, row))
            if ended.any():
                self._note_endings(outcome, ended, None if same_step else observation, info)
        if ended.any():
            self.saved_states.note(0)
        if ended.any() and not same_step:
            with as_fault("reset"):
                self._restart(outcome, ended, action)
        self._pulse()
        return outcome

    def set_params(self, params: dict[str, Any]) -> None:
        if self._mode != AutoresetMode.DISABLED:
            raise FatalError("params cannot reach a vector environment that resets itself. Use AutoresetMode.DISABLED.")
        self._params = params

    def close(self) -> None:
        close_all([self._env])

    def keep_bookmarks(self) -> None:
        """Keep bookmarks, which it has only with `complete_state`: a vector environment resets its episodes itself."""
        self.bookmarks = Bookmarks([self._env], self.seeds)

    def _restart(self, outcome: Outcome, ended: Flags, action: Arrays) -> None:
        if self._mode == AutoresetMode.DISABLED:
            options = {**copy.deepcopy(self._params), "reset_mask": ended.copy()}
            self._copy_rows(outcome, ended, *self._env.reset(options=options))
        elif ended.all():  # Nobody waits for an action, so the step that resets them can be taken now.
            observation, *_, info = self._env.step(self._actions.to_batch(action))
            self._copy_rows(outcome, ended, observation, info)
        else:
            outcome.resetting = ended
            self._observations.clear(outcome.observation, ended)  # Nobody acts on these.

    def _copy_rows(self, outcome: Outcome, rows: Flags, observation: Any, info: Any) -> None:
        """Copy these rows' observations, lives and action masks into `outcome`."""
        for path, array in self._observations.from_batch(observation, self._size).items():
            np.copyto(outcome.observation[path], array, where=rows.reshape(-1, *[1] * (array.ndim - 1)))
        if (lives := as_numbers(info.get("lives"))) is not None and lives.shape == rows.shape:
            outcome.lives[rows] = lives[rows]
        if info.get(MASK_KEY) is not None:
            for row in np.flatnonzero(rows & info.get(f"_{MASK_KEY}", True)).tolist():
                add_mask(self._masks, outcome, row, part_for(info[MASK_KEY], row))
        if self._mask_method is not None:
            masks = self._mask_method()
            for row in np.flatnonzero(rows).tolist():
                add_mask(self._masks, outcome, row, masks[row])

    def _note_endings(self, outcome: Outcome, ended: Flags, observation: Any, info: Any) -> None:
        """Record the ended rows' last infos and observations. If `observation` is None, `info` holds them."""
        outcome.final_observation = self._observations.zeros(self._size)
        if observation is None:
            observation = info.get("final_obs", info.get("final_observation"))
        if observation is None and (outcome.truncated & ~outcome.terminated).any():
            raise SimmasterError(
                "it resets in the same step, so a time limit needs the last state in info['final_obs']."
            )
        for row in np.flatnonzero(ended).tolist():
            outcome.final_info[row] = numbers_in(_last_info(info, row))
            write_last(self._observations, outcome, row, part_for(observation, row))

    def _column(self, values: object, name: str) -> NDArray[Any]:
        if (array := as_numbers(values)) is None or array.size != self._size:
            raise SimmasterError(f"the {name} are {brief(values)}, not {self._size} numbers.")
        return array.reshape(self._size)


def _last_info(infos: Any, row: int) -> Any:
    """Return one environment's step info. After a same-step reset, that is `final_info` plus the "episode" entry."""
    info = part_for(infos, row)
    if not isinstance(final := info.pop("final_info", None), Mapping):
        return {key: value for key, value in info.items() if key not in ("final_obs", "final_observation")}
    return {"episode": info.get("episode"), **final}


def autoreset_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    """Return the environment's autoreset mode. Its attribute comes first, since instances may share `metadata`."""
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)


def part_for(batch: Any, row: int) -> Any:
    """Return one row of a batched observation or info. An info's `_key` says which rows have `key`."""
    if isinstance(batch, Mapping):
        marks = {f"_{key}" for key in batch}
        present = (key for key in batch if key not in marks and (f"_{key}" not in batch or batch[f"_{key}"][row]))
        return {key: part_for(batch[key], row) for key in present}
    if isinstance(batch, tuple):
        return tuple(part_for(part, row) for part in batch)
    has_rows = isinstance(batch, list) or getattr(batch, "ndim", 0) > 0
    return batch[row] if has_rows and row < len(batch) else None


@contextmanager
def _fatal_if_malformed() -> Iterator[None]:
    """Turn an error about malformed step results into a `FatalError`, since a restart would only repeat it."""
    try:
        yield
    except SimmasterError as error:
        raise FatalError(f"the vector environment's step does not keep Gymnasium's contract: {error}") from None
