"""Atari games, through ale-py's native vector environment where it will do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode
from pydantic import Field, ValidationError

from simmaster.config.problems import describe
from simmaster.config.schema import AtariConfig
from simmaster.config.section import Section
from simmaster.config.values import OR_NULL, Count, Natural, one_of
from simmaster.errors import ConfigError, SimmasterError
from simmaster.simulators.atari_game import AtariGame
from simmaster.simulators.environments import Context, Outcome
from simmaster.wire.layout import Arrays
from simmaster.wire.paths import ROOT
from simmaster.wire.spaces import Spaces

_OWN_KEYS = {"frameskip": "frame_skip", "repeat_action_probability": "sticky_actions"}


class _Kwargs(Section):
    full_action_space: bool = False
    max_num_frames_per_episode: Annotated[Count, Field(lt=2**31 - 1)] = 108_000
    mode: Annotated[Natural | None, OR_NULL] = None
    difficulty: Annotated[Natural | None, OR_NULL] = None
    render_mode: Annotated[str, one_of("rgb_array", "human")] | None = None


@dataclass(frozen=True)
class AtariGames:
    """A game and its preprocessing. Called, it builds a single one; `native` is a `Recipe` for a whole group."""

    atari: AtariConfig
    options: Mapping[str, Any]
    """For the emulator."""

    @property
    def can_be_native(self) -> bool:
        """Whether the vector environment takes all of the options."""
        return not self.options.keys() & {"mode", "difficulty", "render_mode"}

    def __call__(self) -> AtariGame:
        """One game, as an ordinary Gymnasium environment."""
        return AtariGame(self.atari, self.options)

    def native(self, contexts: Sequence[Context], pulse: Callable[[], None]) -> "AtariEnvironments":
        """A game for each context."""
        return AtariEnvironments(self.atari, self.options, [context.seed for context in contexts], pulse)


def is_atari(spec: EnvSpec) -> bool:
    """Whether the id is one of ale-py's."""
    return spec.entry_point == "ale_py.env:AtariEnv"


def atari_games(spec: EnvSpec, kwargs: Mapping[str, Any], atari: AtariConfig) -> AtariGames:
    """What the config stands for."""
    for name in kwargs.keys() & _OWN_KEYS:
        raise ConfigError(f"env.kwargs.{name}: for Atari, set env.atari.{_OWN_KEYS[name]} instead.")
    try:
        given = _Kwargs.model_validate(
            {**{k: v for k, v in spec.kwargs.items() if k in _Kwargs.model_fields}, **kwargs}
        )
    except ValidationError as error:
        raise ConfigError(describe(error, {}, _Kwargs, ("env", "kwargs"))) from None
    sticky = (
        spec.kwargs.get("repeat_action_probability", 0.25) if atari.sticky_actions is None else atari.sticky_actions
    )
    options = {"game": spec.kwargs["game"], "repeat_action_probability": sticky}
    return AtariGames(atari, options | given.model_dump(exclude_none=True))


class AtariEnvironments:
    """A group of games. Observations are uint8 [height, width, stack], as the first convolution wants them."""

    fixed_size, is_vector = None, True

    def __init__(
        self, atari: AtariConfig, options: Mapping[str, Any], seeds: Sequence[int], pulse: Callable[[], None]
    ) -> None:
        self._seeds, self._pulse = np.array(seeds), pulse
        # ale-py's own clipping would hide the score, its `episodic_life` restarts the whole game and
        # its `life_loss_info` gives wrong final observations. `Group` does all three from raw values.
        self._games = AtariVectorEnv(
            num_envs=len(seeds),
            num_threads=1,
            autoreset_mode=AutoresetMode.SAME_STEP,
            reward_clipping=False,
            episodic_life=False,
            life_loss_info=False,
            img_height=atari.size,
            img_width=atari.size,
            stack_num=1,
            frameskip=atari.frame_skip,
            maxpool=atari.frame_skip > 1,
            noop_max=atari.noop_max,
            **options,
        )
        shape = (atari.size, atari.size, atari.stack)
        self.spaces = Spaces(spaces.Box(0, 255, shape, np.uint8), self._games.single_action_space)
        self._stacks = np.zeros((len(seeds), *shape), np.uint8)

    def reset(self) -> Outcome:
        """Start the first games."""
        frames: Any
        frames, info = self._games.reset(seed=self._seeds)
        nobody = np.zeros(len(frames), bool)
        self._stacks[:] = 0
        self._stacks[..., -1] = frames[:, 0]
        return Outcome({ROOT: self._stacks}, np.zeros(len(frames)), nobody, nobody, {}, info["lives"])

    def step(self, action: Arrays) -> Outcome:
        """Play `frame_skip` frames of each game."""
        frames, reward, terminated, truncated, info = self._games.step(action[ROOT])
        stacks, final = self._stacks, {}
        pixels = stacks.reshape(-1).data
        pixels[:-1] = pixels[1:]  # One move of the whole block ages every frame.
        if (ended := terminated | truncated).any():
            final[ROOT] = stacks.copy()
            final[ROOT][ended, ..., -1] = info["final_obs"][ended, 0]
            stacks[ended] = 0
        stacks[..., -1] = frames[:, 0]
        self._pulse()
        return Outcome({ROOT: stacks}, reward.astype(np.float64), terminated, truncated, final, info["lives"])

    def set_params(self, params: dict[str, Any]) -> None:
        """Always refused."""
        raise SimmasterError("an Atari game takes no params. Add a wrapper whose reset reads its options.")

    def close(self) -> None:
        """Stop the emulator's thread."""
        self._games.close()
        del self._games
