"""Atari games: their settings, and a group of them."""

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
    """A game and its preprocessing. Called, it builds a single one; `group` is a `EnvBuilder`, for unwrapped ones."""

    atari: AtariConfig
    options: Mapping[str, Any]
    """For the emulator."""

    def __call__(self) -> AtariGame:
        """One game, as an ordinary Gymnasium environment."""
        return AtariGame(self.atari, self.options)

    def group(self, contexts: Sequence[Context], pulse: Callable[[], None]) -> "AtariEnvironments":
        """A game for each context."""
        seeds = [context.seed for context in contexts]
        try:
            games = [AtariGame(self.atari, self.options, seed) for seed in seeds]
        except RuntimeError as error:  # Such as for a mode that the game lacks.
            raise EnvironmentFault(0, "its constructor") from error
        return AtariEnvironments(games, seeds, pulse)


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
    """A group of games. They show what single ones would, for less, since their frames are made together."""

    fixed_size, is_vector = None, False
    observation_clip: float | None = None

    def __init__(self, games: Sequence[AtariGame], seeds: Sequence[int], pulse: Callable[[], None]) -> None:
        self._games, self._seeds, self._pulse = games, seeds, pulse
        self.spaces = Spaces(games[0].observation_space, games[0].action_space)
        self.action_spaces: Sequence[Any] = [self.spaces.action]
        self.saved_states = SavedStates()
        self._frames = games[0].frames_for(len(games))

    def reset(self) -> Outcome:
        """Start the first games."""
        for game, screen, seed in zip(self._games, self._frames.screens, self._seeds, strict=True):
            game.begin(screen, seed)
            self._pulse()
        self._frames.restart()
        nobody = np.zeros(len(self._games), bool)
        return Outcome({ROOT: self._frames.stacks}, np.zeros(len(nobody)), nobody, nobody, {}, self._lives())

    def step(self, action: Arrays) -> Outcome:
        """Play `frame_skip` frames of each game, and start those that end again."""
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
        """Always refused."""
        raise FatalError("an Atari game takes no params. Add a wrapper whose reset reads its options.")

    def close(self) -> None:
        """Free the emulators."""
        self._games = ()

    def _lives(self) -> NDArray[np.int64]:
        return np.array([game.ale.lives() for game in self._games])
