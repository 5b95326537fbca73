"""`MultiprocessingEnv`: a Gymnasium vector environment of many copies in a few processes, as in OpenAI's Universe."""

import copy
import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from numpy.typing import NDArray

from simmaster.config.references import Reference, anchor
from simmaster.envs.lookup import look_up, portable
from simmaster.envs.multiprocessing.pool import Pool
from simmaster.launch.limits import usable_cores
from simmaster.spaces.masks import Flags


class _FromWorkers:
    """A descriptor whose first read starts the workers. Starting them sets the real attribute on the instance."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, env: "MultiprocessingEnv | None", owner: type) -> Any:
        if env is None:
            return getattr(VectorEnv, self._name, None)
        env._started()
        return vars(env)[self._name]


class MultiprocessingEnv(VectorEnv[Any, Any, Any]):
    """A Gymnasium vector environment of `n` copies of `env`, in `pool_size` processes.

    `env` is an id, a reference such as `file.py:name`, or a callable. The workers start on first use, and by default
    there is one for each usable core. Unlike in Gymnasium, the default autoreset mode is same-step.
    With `episode_limit`, each full `reset` begins exactly that many episodes: copy i plays episodes i, i + n,
    i + 2n…, and is then frozen as by `mask`.
    """

    single_observation_space: Any = _FromWorkers()
    single_action_space: Any = _FromWorkers()
    observation_space: Any = _FromWorkers()
    action_space: Any = _FromWorkers()
    metadata: Any = _FromWorkers()
    render_mode: Any = _FromWorkers()

    def __init__(
        self,
        env: str | Callable[[], Any],
        n: int = 1,
        pool_size: int | None = None,
        episode_limit: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.SAME_STEP,
    ) -> None:
        self._pool: Pool | None = None
        self._source: Any
        if isinstance(env, str) and ":" in env:
            self._source = Reference.parse(anchor(env, Path.cwd()), "env")
            with self._source.importable():  # Here too, so that its objects and exceptions can come back.
                look_up(self._source, "env")
        elif isinstance(env, str) or callable(env):
            self._source = portable(look_up(env, "env"))
        else:
            raise TypeError(f"env must be an id or a callable that builds an environment, not {env!r}")
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self._seeds: Sequence[int | None] | None = None
        self.pool_size: int | None = None
        self.episode_limit: int | None = None
        self.configure(n, pool_size, episode_limit)

    def configure(self, n: int | None = None, pool_size: int | None = None, episode_limit: int | None = None) -> None:
        """Change the settings that are not None. Call it before the environment or its spaces are first used."""
        if self._pool is not None:
            raise RuntimeError("the workers have started. Call configure before using the environment or its spaces")
        given = {"n": n, "pool_size": pool_size, "episode_limit": episode_limit}
        for name, value in given.items():
            if value is not None and not (isinstance(value, int | np.integer) and value >= 1):
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
        self.num_envs = int(n or self.num_envs)
        self.pool_size, self.episode_limit = pool_size or self.pool_size, episode_limit or self.episode_limit
        self._observations: dict[int, Any] = {}
        self._masked, self._over = np.zeros((2, self.num_envs), bool)
        self._episodes_left = np.zeros(self.num_envs)

    @property
    def masked(self) -> Flags:
        """A flag for each environment: whether it is frozen, by `mask` or by `episode_limit`."""
        return np.array(self._masked)

    def mask(self, i: int) -> None:
        """Freeze environment `i` until its next reset: it repeats its last observation, with reward 0 and no ending."""
        if not 0 <= operator.index(i) < self.num_envs:
            raise IndexError(f"there is no environment {i}: they are numbered 0 to {self.num_envs - 1}")
        self._masked[i] = True

    def seed(self, seeds: int | Sequence[int | None] | None = None) -> None:
        """Set the seeds that the next `reset` uses if it is called without a `seed`."""
        self._seeds = self._one_seed_each(seeds)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset every environment, or only those in `options["reset_mask"]` that have episodes left."""
        seeds = self._one_seed_each(self._seeds if seed is None else seed)
        mask = None
        if options is not None and "reset_mask" in options:
            options = dict(options)
            mask = self._check_reset_mask(options.pop("reset_mask"))
        if mask is not None and self._observations:
            chosen = mask & (self._episodes_left > 0)
        else:
            chosen, slots = np.ones(self.num_envs, bool), np.arange(self.num_envs)
            self._episodes_left = np.ceil(((self.episode_limit or np.inf) - slots) / self.num_envs)
        results = self._started().ask("reset", {i: (seeds[i], options) for i in np.flatnonzero(chosen).tolist()})
        infos: dict[str, Any] = {}
        for index, (self._observations[index], info) in results.items():
            infos = self._add_info(infos, info, index)
        self._masked[chosen], self._over[chosen], self._seeds = self._episodes_left[chosen] <= 0, False, None
        return self._batched_observations(), infos

    def step(self, actions: Any) -> tuple[Any, NDArray[np.float64], Flags, Flags, dict[str, Any]]:
        """Step every environment except those that `mask` has switched off, whose actions are ignored."""
        pool, each = self._started(), self._one_action_each(actions)
        live = np.flatnonzero(~self._masked).tolist()
        if not self._observations:
            raise ResetNeeded("call reset before step")
        if self.autoreset_mode == AutoresetMode.DISABLED and (over := np.flatnonzero(self._over & ~self._masked)).size:
            raise ResetNeeded(f"environment {over[0]} has ended. Reset it first, with options={{'reset_mask': ...}}")
        same_step = self.autoreset_mode == AutoresetMode.SAME_STEP
        nobody = [False] * self.num_envs
        restarts = nobody if same_step else self._over.tolist()
        goes_on = (self._episodes_left > 1).tolist() if same_step else nobody
        results = pool.ask("step", {i: (each[i], restarts[i], goes_on[i]) for i in live})

        rewards, (terminated, truncated) = np.zeros(self.num_envs), np.zeros((2, self.num_envs), bool)
        infos: dict[str, Any] = {}
        for i, (observation, reward, died, timed_out, info, final) in results.items():
            self._observations[i], rewards[i], terminated[i], truncated[i] = observation, reward, died, timed_out
            if same_step and (died or timed_out):
                final, info = (final, info) if final else ((copy.deepcopy(observation), info), {})
                infos = self._add_info(infos, {"final_obs": final[0], "final_info": final[1]}, i)
            if info:
                infos = self._add_info(infos, info, i)
        self._over = terminated | truncated
        self._episodes_left -= self._over
        self._masked |= self._episodes_left <= 0
        return self._batched_observations(), rewards, terminated, truncated, infos

    def render(self) -> tuple[Any, ...]:
        """Return each environment's frame. In `human` mode only the first is shown."""
        return self.call("render")

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each environment, or read an attribute, and return the results."""
        results = self._started().ask("call", dict.fromkeys(range(self.num_envs), (name, args, kwargs)))
        return tuple(result for (result,) in results.values())

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return an attribute of each environment. As in Gymnasium, a callable one is called."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute in each environment. A list or a tuple holds a value for each."""
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        self._check_count(values, "values")
        self._started().ask("set_attr", {index: (name, value) for index, value in enumerate(values)})

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        """A copy of each environment's generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> Any:
        return self.get_attr("np_random_seed")

    def close_extras(self, **kwargs: Any) -> None:
        """Close every environment, and wait for every worker to end."""
        if self._pool is not None and self._pool.close.alive:
            try:
                self._pool.ask("close_one", dict.fromkeys(range(self.num_envs), ()))
            finally:
                self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _started(self) -> Pool:
        if self.closed:
            raise ClosedEnvironmentError("the environment has been closed")
        if self._pool is None:
            with self._source.importable() if isinstance(self._source, Reference) else nullcontext():
                pool = Pool(self.num_envs, min(self.num_envs, self.pool_size or usable_cores()))
            try:
                self._set_spaces(pool.ask("build", dict.fromkeys(range(self.num_envs), (self._source,))))
            except BaseException:
                pool.close()
                raise
            self._pool = pool
        return self._pool

    def _set_spaces(self, built: dict[int, Any]) -> None:
        observations, actions, metadata, render_mode = built[0]
        for index, theirs in built.items():
            if theirs[:2] != (observations, actions):
                raise RuntimeError(f"environment {index} has the spaces {theirs[:2]}, but the first has {built[0][:2]}")
        self.single_observation_space, self.observation_space = observations, batch_space(observations, self.num_envs)
        self.single_action_space, self.action_space = actions, batch_space(actions, self.num_envs)
        self.metadata, self.render_mode = {**metadata, "autoreset_mode": self.autoreset_mode}, render_mode

    def _batched_observations(self) -> Any:
        space, each = self.single_observation_space, [self._observations[i] for i in range(self.num_envs)]
        room: Any = create_empty_array(space, self.num_envs, np.empty)
        return concatenate(space, each, room)

    def _one_action_each(self, actions: Any) -> list[Any]:
        try:
            each = list(iterate(self.action_space, actions))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"expected a batch of {self.num_envs} actions: {error}") from None
        self._check_count(each, "actions")
        return each

    def _one_seed_each(self, seed: Any) -> list[int | None]:
        if seed is None or isinstance(seed, int | np.integer):
            return [None if seed is None else int(seed) + index for index in range(self.num_envs)]
        self._check_count(seed, "seeds")
        return [None if each is None else operator.index(each) for each in seed]

    def _check_count(self, values: Sequence[Any], what: str) -> None:
        if len(values) != self.num_envs:
            raise ValueError(f"got {len(values)} {what} for {self.num_envs} environments")

    def _check_reset_mask(self, mask: Any) -> Flags:
        rule = f"options['reset_mask'] must be an array of {self.num_envs} booleans, with one set, not {mask!r}"
        if not isinstance(mask, np.ndarray) or (mask.shape == (self.num_envs,) and mask.dtype != bool):
            raise TypeError(rule)
        if mask.shape != (self.num_envs,) or not mask.any():
            raise ValueError(rule)
        if not self._observations and not mask.all():
            raise ResetNeeded("the first reset must be of every environment")
        return mask
