"""Goal environments, whose observations have an achieved and a desired goal: recognising them, and their rewards."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from simmaster.config.schema import Config
from simmaster.envs.building import build_group
from simmaster.envs.from_config import open_experiment, with_wrapper
from simmaster.envs.group import Group
from simmaster.errors import ConfigError, RunError, brief
from simmaster.spaces.layout import Arrays, Layout
from simmaster.spaces.leaves import leaves, nest

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
WITHOUT_HINDSIGHT = "set algorithm.hindsight=false"
_ROWS_TO_VERIFY = 2000


def has_goals(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Dict) and {ACHIEVED, DESIRED} <= space.keys()


def goals_are_alike(space: Space[Any]) -> bool:
    """Return whether an observation's two goals have the same parts, of the same shapes."""
    achieved, desired = (
        [(leaf.keys[1:], leaf.shape) for leaf in leaves(space) if leaf.keys[0] == key] for key in (ACHIEVED, DESIRED)
    )
    return achieved == desired


def goal_paths(space: Space[Any], key: str) -> list[str]:
    """Return the paths of the arrays that make up one of an observation's two goals."""
    return [leaf.path for leaf in leaves(space) if leaf.keys[:1] == (key,)]


class Judgement(NamedTuple):
    """What steps would have brought with other goals. Without a `compute_terminated`, none terminates."""

    reward: NDArray[np.float32]
    terminated: NDArray[np.bool_]


class GoalJudge:
    """An instance of the environment, with this run-wide `number`, that only computes rewards and terminations."""

    def __init__(self, config: Config, number: int) -> None:
        built: list[Any] = []

        def keep(env: Any) -> Any:
            built.append(env)
            return env

        with ExitStack() as resources:
            _, experiment = resources.enter_context(open_experiment(config))
            experiment = replace(experiment, builder=with_wrapper(experiment.builder, keep, {}))
            group = resources.enter_context(closing(build_group(experiment, [number], 0)))
            group.reset()
            self._space: Any = cast(Group, group).spaces.observation
            self._reward, self._terminated = (
                _find(built[0], name) for name in ("compute_reward", "compute_terminated")
            )
            if self._reward is None:
                raise ConfigError(
                    f"{config.env.name} has no method compute_reward(achieved_goal, desired_goal, info). "
                    f"Add one that gives the reward that `step` would, or {WITHOUT_HINDSIGHT}."
                )
            self._clips, self.close = config.env.atari.clip_rewards, resources.pop_all().close

    def ready(self) -> bool:
        return True

    def judge(self, goals: Arrays, infos: Arrays) -> Judgement:
        """Judge rows of both goals, by their paths in an observation. `infos` are the entries in `env.info_keys`."""
        assert self._reward is not None
        achieved, desired = (self._goal(key, goals) for key in (ACHIEVED, DESIRED))
        rows = range(len(next(iter(goals.values()))))
        info = np.array([_KeptInfo({key: column[row] for key, column in infos.items()}) for row in rows])
        reward = self._reward(achieved, desired, info).astype(np.float32)
        terminated = np.zeros(len(info))
        if self._terminated is not None:
            with suppress(NotImplementedError):  # A base class may have only a stub.
                terminated = self._terminated(achieved, desired, info)
        return Judgement(np.sign(reward) if self._clips else reward, terminated.astype(bool))

    def _goal(self, key: str, goals: Arrays) -> "_Goals":
        space = self._space[key]
        arrays = [goals[path] for path in goal_paths(self._space, key)]
        return _Goals(
            Layout(space, key),
            {leaf.path: each for leaf, each in zip(leaves(space), arrays, strict=True)},
            nest(space, iter(arrays)),
        )


class _KeptInfo(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise KeyError(f"hindsight keeps only the infos in env.info_keys. Add {key!r} there")


class _Goals(NamedTuple):
    layout: Layout
    by_path: Arrays
    nested: Any

    def row(self, index: int) -> Any:
        return self.layout.read(self.by_path, index)


class _GoalFunction:
    """Calls one of the environment's methods on whole batches while that agrees with single rows, else row by row.

    Gymnasium's goal environments take batches, but one that was written for `step` alone may silently misread them.
    """

    def __init__(self, name: str, method: Callable[..., Any]) -> None:
        self._name, self._method, self._takes_batches, self._rows_to_verify = name, method, True, _ROWS_TO_VERIFY

    def __call__(self, achieved: _Goals, desired: _Goals, info: NDArray[Any]) -> NDArray[np.float64]:
        batched = None
        if self._takes_batches:
            with suppress(Exception):  # If a single row fails too, that is reported.
                batched = np.full(
                    len(info), np.squeeze(self._method(achieved.nested, desired.nested, info)), np.float64
                )
        if batched is not None and self._rows_to_verify <= 0:
            return self._finite(batched)
        singles = [self._method(achieved.row(row), desired.row(row), info[row]) for row in range(len(info))]
        if np.size(singles) != len(info):
            raise RunError(f"{self._name} gave {brief(singles[0])} for one pair of goals, not one number.")
        results = np.asarray(singles, np.float64).reshape(len(info))
        self._takes_batches = batched is not None and np.allclose(batched, results, rtol=1e-4)
        self._rows_to_verify -= len(info)
        return self._finite(results)

    def _finite(self, results: NDArray[np.float64]) -> NDArray[np.float64]:
        if not np.isfinite(results).all():
            raise RunError(f"{self._name} gave {results[~np.isfinite(results)][0]}, which is not finite.")
        return results


def _find(env: Any, name: str) -> _GoalFunction | None:
    """Return the outermost method of this name in an environment's wrappers, or in a vector's first copy."""
    while env is not None:
        if callable(method := getattr(env, name, None)):
            return _GoalFunction(name, method)
        env = getattr(env, "env", None) or next(iter(getattr(env, "envs", ())), None)
    return None
