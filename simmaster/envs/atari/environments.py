"""Building Atari games from their settings, and stepping them as a group."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from numpy.typing import NDArray
from pydantic import Field, ValidationError

from simmaster.config.problems import describe
from simmaster.config.schema import AtariConfig
from simmaster.config.section import Section
from simmaster.config.values import OR_NULL, Count, Natural, one_of
from simmaster.envs.atari.game import AtariGame
from simmaster.envs.base import Context, EnvironmentFault, Outcome
from simmaster.envs.saved_states import SavedStates
from simmaster.errors import ConfigError, FatalError
from simmaster.spaces.description import Spaces
from simmaster.spaces.layout import Arrays
from simmaster.spaces.leaves import ROOT

_OWN_KEYS = {"frameskip": "frame_skip", "repeat_action_probability": "sticky_actions"}


class _Kwargs(Section):
    full_action_space: bool = False
    max_num_frames_per_episode: Annotated[Count, Field(lt=2**31 - 1)] = 108_000
    mode: Annotated[Natural | None, OR_NULL] = None
    difficulty: Annotated[Natural | None, OR_NULL] = None
    render_mode: Annotated[str, one_of("rgb_array", "human")] | None = None


@dataclass(frozen=True)
class AtariGames:
    """One Atari game's settings. Call it to build a single game; `group` is the `EnvBuilder` for unwrapped ones."""

    atari: AtariConfig
    options: Mapping[str, Any]  # The emulator's.

    def __call__(self) -> AtariGame:
        return AtariGame(self.atari, self.options)

    def group(self, contexts: Sequence[Context], pulse: Callable[[], None]) -> "AtariEnvironments":
        """Build a game for each context."""
        seeds = [context.seed for context in contexts]
        try:
            games = [AtariGame(self.atari, self.options, seed) for seed in seeds]
        except RuntimeError as error:  # Such as for a mode that the game lacks.
            raise EnvironmentFault(0, "its constructor") from error
        return AtariEnvironments(games, seeds, pulse)


def is_atari(spec: EnvSpec) -> bool:
    return spec.entry_point == "ale_py.env:AtariEnv"


def atari_games(spec: EnvSpec, kwargs: Mapping[str, Any], atari: AtariConfig) -> AtariGames:
    """Combine an ale-py spec, `env.kwargs` and `env.atari` into a game's settings."""
    for name, own_key in _OWN_KEYS.items():
        if name in kwargs:
            raise ConfigError(f"env.kwargs.{name}: for Atari, set env.atari.{own_key} instead.")
    defaults = {key: value for key, value in spec.kwargs.items() if key in _Kwargs.model_fields}
    try:
        given = _Kwargs.model_validate({**defaults, **kwargs})
    except ValidationError as error:
        raise ConfigError(describe(error, {}, _Kwargs, ("env", "kwargs"))) from None
    if (sticky := atari.sticky_actions) is None:
        sticky = spec.kwargs.get("repeat_action_probability", 0.25)
    options = {"game": spec.kwargs["game"], "repeat_action_probability": sticky}
    return AtariGames(atari, options | given.model_dump(exclude_none=True))


class AtariEnvironments:
    """The `Environments` for Atari games. It is faster than single games, as it makes their frames together."""

    fixed_size, is_vector = None, False
    observation_clip: float | None = None

    def __init__(self, games: Sequence[AtariGame], seeds: Sequence[int], pulse: Callable[[], None]) -> None:
        self._games, self._seeds, self._pulse = games, seeds, pulse
        self.spaces = Spaces(games[0].observation_space, games[0].action_space)
        self.action_spaces: Sequence[Any] = [self.spaces.action]
        self.saved_states = SavedStates()
        self._frames = games[0].frames_for(len(games))

    def reset(self) -> Outcome:
        for game, screen, seed in zip(self._games, self._frames.screens, self._seeds, strict=True):
            game.begin(screen, seed)
            self._pulse()
        self._frames.restart()
        nobody = np.zeros(len(self._games), bool)
        return Outcome({ROOT: self._frames.stacks}, np.zeros(len(nobody)), nobody, nobody, {}, self._lives())

    def step(self, action: Arrays) -> Outcome:
        frames, final = self._frames, {}
        outcomes = map(AtariGame.play, self._games, action[ROOT].tolist(), frames.screens)
        reward, terminated, truncated = map(np.array, zip(*outcomes, strict=True))
        frames.push()
        self._pulse()
        if (ended := terminated | truncated).any():
            final[ROOT] = frames.stacks.copy()
            for row in np.flatnonzero(ended).tolist():
                self._games[row].begin(frames.screens[row])
                self._pulse()
            frames.restart(ended)
        return Outcome({ROOT: frames.stacks}, reward, terminated, truncated, final, self._lives())

    def set_params(self, params: dict[str, Any]) -> None:
        raise FatalError("an Atari game takes no params. Add a wrapper whose reset reads its options.")

    def close(self) -> None:
        self._games = ()

    def _lives(self) -> NDArray[np.int64]:
        return np.array([game.ale.lives() for game in self._games])
