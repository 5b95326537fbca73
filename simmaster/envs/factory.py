"""`Factory`: calling the user's constructor or `gymnasium.make`, and applying `env.wrappers` to the result."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from simmaster.config.references import Reference
from simmaster.config.signatures import names_parameter
from simmaster.config.values import own_copy
from simmaster.envs.base import Context, EnvironmentFault, Environments
from simmaster.envs.gym import GymEnvironments
from simmaster.envs.lookup import creator_of, look_up
from simmaster.envs.multiagent.pettingzoo import Game, as_game, is_game
from simmaster.envs.normalizing import hand_normalization_to_policy
from simmaster.envs.old_gym import as_expected_by, modernise
from simmaster.envs.seeding import seed_globals
from simmaster.envs.tensor_signs import refuse_tensor_env
from simmaster.envs.vector import VectorEnvironments
from simmaster.errors import FatalError, SimmasterError, brief, name_of
from simmaster.spaces.infos import InfoColumns

Maker = tuple[Any, Mapping[str, Any]]
"""A source that `look_up` takes, and its arguments. Each process looks it up again, which is surer than pickling."""


@dataclass(frozen=True)
class Factory:
    """The `EnvBuilder` that calls an environment's constructor and wrappers. Only unwrapped Atari games bypass it."""

    source: Maker
    wrappers: Sequence[Maker] = ()
    info_keys: Sequence[str] = ()
    is_format_1: bool = False
    """Whether the weights were trained without `action_masks()`, on scores that a wrapper may have normalised."""
    policy_normalizes: bool = False
    """Whether the policy takes over from any `NormalizeObservation`."""
    refuses_tensors: bool = False
    """Whether to raise if what it builds turns out to be a tensor environment."""

    def __call__(self, contexts: Sequence[Context], pulse: Callable[[], None]) -> Environments | list[Game]:
        """Build and wrap one environment for each context, or one vector environment for all of them."""
        source, kwargs = look_up(self.source[0], "env.id"), self.source[1]
        if isinstance(self.source[0], Reference):
            self.source[0].enter_its_folder()
        wanted, infos = wanted_by(source) - kwargs.keys(), InfoColumns(self.info_keys)
        envs: list[Any] = []
        group: Environments | list[Game]
        clip = None
        with ExitStack() as closing:
            for row, context in enumerate(contexts):
                offered = {"context": context, "num_envs": len(contexts)}
                try:
                    seed_globals(context.seed, 0)
                    envs.append(self._build(source, {**own_copy(kwargs), **{name: offered[name] for name in wanted}}))
                    closing.callback(envs[-1].close)
                    if self.policy_normalizes:
                        clip = hand_normalization_to_policy(envs[-1], verify=context.mode == "probe")
                except Exception as error:
                    raise EnvironmentFault(row, "its constructor") from error
                if isinstance(envs[-1], gymnasium.vector.VectorEnv):
                    resizable = "num_envs" in wanted
                    group = VectorEnvironments(envs[-1], context.seed, pulse, infos, resizable, not self.is_format_1)
                    group.refuses_tensors = self.refuses_tensors and not self.is_format_1
                    if resizable and envs[-1].num_envs != len(contexts):
                        raise FatalError(f"it was given num_envs={len(contexts)}, but built {envs[-1].num_envs}.")
                    break
                if "num_envs" in wanted and not self.is_format_1:
                    raise FatalError(
                        f"{name_of(source)} takes num_envs, but what it builds is not a gymnasium.vector.VectorEnv. "
                        "Subclass that, or to use each copy as a single environment set env.kwargs.num_envs=1."
                    )
            else:
                seeds = [context.seed for context in contexts]
                is_games = isinstance(envs[0], Game)
                group = envs if is_games else GymEnvironments(envs, seeds, pulse, infos, not self.is_format_1)
            if not isinstance(group, list):
                group.observation_clip = clip
            closing.pop_all()
        return group

    def _build(self, source: Any, kwargs: Mapping[str, Any]) -> Any:
        if not isinstance(source, EnvSpec):
            built = source(**kwargs)
        elif source.entry_point is None:
            built = gymnasium.make_vec(source, **kwargs)
        else:
            built = gymnasium.make(source, disable_env_checker=True, **kwargs)
        # A wrapper may make an ordinary environment of a tensor one.
        if self.refuses_tensors and not self.wrappers and not self.is_format_1:
            refuse_tensor_env(built)
        env = built if is_game(built) else modernise(built)
        with ExitStack() as closing:
            closing.callback(getattr(env, "close", lambda: None))
            for index, (name, arguments) in enumerate(self.wrappers):
                wrapper = look_up(name, key := f"env.wrappers.{index}.id")
                if (env := wrapper(as_expected_by(wrapper, env), **own_copy(arguments))) is None:
                    raise SimmasterError(f"{key} returned {brief(env)}, not an environment.")
                env = env if is_game(env) else modernise(env)
            closing.pop_all()
        return as_game(env) if is_game(env) else env


def wanted_by(source: Any) -> set[str]:
    """Return which of `context` and `num_envs` an environment's factory takes."""
    if not isinstance(source, EnvSpec):
        return {name for name in ("context", "num_envs") if names_parameter(source, name)}
    wanted = (wanted_by(creator_of(source)) & {"context"}) - source.kwargs.keys()
    return wanted if source.entry_point else wanted | {"num_envs"}
