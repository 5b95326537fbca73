"""Building the user's environments, in whichever process will step them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from simmaster.errors import SimmasterError, brief
from simmaster.simulators.environments import EnvironmentFault, Environments
from simmaster.simulators.gym import GymEnvironments
from simmaster.simulators.old_gym import modernise
from simmaster.simulators.seeding import seed_globals
from simmaster.simulators.sources import look_up
from simmaster.simulators.vector import VectorEnvironments

Maker = tuple[Any, Mapping[str, Any]]
"""Anything that `look_up` takes, and its arguments. A reference is looked up again where it is needed, which
is surer than pickling what it names."""


@dataclass(frozen=True)
class Factory:
    """The `Recipe` for all but ale-py's own vector of games."""

    source: Maker
    wrappers: Sequence[Maker] = ()

    def __call__(self, seeds: Sequence[int], pulse: Callable[[], None]) -> Environments:
        """A single environment for each seed, or one vector environment for all."""
        source, kwargs = look_up(self.source[0], "env.id"), self.source[1]
        resizable = _takes_num_envs(source) and "num_envs" not in kwargs
        envs: list[Any] = []
        with ExitStack() as closing:
            for row, seed in enumerate(seeds):
                try:
                    seed_globals(seed, 0)
                    envs.append(self._build(source, {**kwargs, "num_envs": len(seeds)} if resizable else kwargs))
                except Exception as error:
                    raise EnvironmentFault(row, "its constructor") from error
                closing.callback(envs[-1].close)
                if isinstance(envs[-1], gymnasium.vector.VectorEnv):
                    group: Environments = VectorEnvironments(envs[-1], seed, pulse, resizable)
                    break
            else:
                group = GymEnvironments(envs, seeds, pulse)
            closing.pop_all()
        return group

    def _build(self, source: Any, kwargs: Mapping[str, Any]) -> Any:
        if not isinstance(source, EnvSpec):
            built = source(**kwargs)
        elif source.entry_point is None:
            built = gymnasium.make_vec(source, **kwargs)
        else:
            built = gymnasium.make(source, disable_env_checker=True, **kwargs)
        env = modernise(built)
        with ExitStack() as closing:
            closing.callback(env.close)
            for index, (name, arguments) in enumerate(self.wrappers):
                if (env := look_up(name, key := f"env.wrappers.{index}.id")(env, **arguments)) is None:
                    raise SimmasterError(f"{key} returned {brief(env)}, not an environment.")
                env = modernise(env)
            closing.pop_all()
        return env


def _takes_num_envs(source: Any) -> bool:
    if isinstance(source, EnvSpec):
        return source.entry_point is None
    try:
        return "num_envs" in inspect.signature(source).parameters
    except (TypeError, ValueError):
        return False
