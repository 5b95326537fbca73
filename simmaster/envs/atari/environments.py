"""`AtariGame` and `AtariEnvironments`: ale-py games with frame skip, no-op starts and frame stacking."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from ale_py import Action, ALEInterface, ALEState, LoggerMode
from ale_py.env import AtariEnv
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from numpy.typing import NDArray
from pydantic import Field, ValidationError

from simmaster.config.problems import describe
from simmaster.config.schema import AtariConfig
from simmaster.config.section import Section
from simmaster.config.values import OR_NULL, Count, Natural, one_of
from simmaster.envs.atari.frames import Frames
from simmaster.envs.base import Context, EnvironmentFault, Environments, Outcome
from simmaster.envs.bookmarks import Bookmarks
from simmaster.envs.saved_states import SavedStates
from simmaster.errors import ConfigError, FatalError
from simmaster.spaces.description import Spaces
from simmaster.spaces.layout import Arrays
from simmaster.spaces.leaves import ROOT

_FRAMES_A_SECOND = 60
_CHANCE_OF_NO_FIRE, _MOST_FIRE_FRAMES = 1e-6, 120
_OWN_KEYS = {"frameskip": "frame_skip", "repeat_action_probability": "sticky_actions"}


class AtariGame(AtariEnv):
    """A Gymnasium Atari game that observes uint8 [height, width, stack]. Batched stepping uses `begin` and `play`.

    Each new seed loads the cartridge again, which is slow. Give the first one as `seed` to load it only once.
    """

    _emulator_options: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, atari: AtariConfig, options: Mapping[str, Any], seed: int | None = None) -> None:
        self._atari, self._unused_seed = atari, seed
        ALEInterface.setLoggerMode(LoggerMode.Error)  # The base class is too late to stop the banner.
        super().__init__(obs_type="grayscale", frameskip=1, **{**options, **self._emulator_options})
        self.observation_space = spaces.Box(0, 255, (atari.size, atari.size, atari.stack), np.uint8)
        self.metadata = {**self.metadata, "render_fps": _FRAMES_A_SECOND / atari.frame_skip}
        self._frames = self.frames_for(1)
        self.stack = self._frames.stacks[0]
        """Its latest frames, which a batch of games keeps in an array of its own."""
        self.sticky = sticky = options["repeat_action_probability"]  # The chance that a frame ignores its button.
        enough = (n for n in range(1, _MOST_FIRE_FRAMES) if sticky**n < _CHANCE_OF_NO_FIRE)
        self._fire_frames = next(enough, _MOST_FIRE_FRAMES) if Action.FIRE in self._action_set else 0

    def frames_for(self, count: int) -> Frames:
        """Allocate frame stacks for `count` games like this one."""
        height, width = self.ale.getScreenDims()
        return Frames(count, (height, width), self._atari.size, self._atari.stack)

    def seed_game(self, seed: int | None = None) -> tuple[int, int]:
        """Seed the emulator. The base class's constructor calls this with no seed."""
        return super().seed_game(self._unused_seed if seed is None else seed)

    def begin(self, screen: NDArray[np.uint8], seed: int | None = None) -> None:
        """Start a game with random no-ops and FIRE, which some games wait for. Write its first frame to `screen`."""
        super().reset(seed=None if seed == self._unused_seed else seed)
        self._unused_seed = None
        idle = int(self.np_random.integers(max(1, self._atari.noop_max)))
        for button in [Action.NOOP] * idle + [Action.FIRE] * self._fire_frames:
            self._press(button)
            if self.ale.game_over():
                self.ale.reset_game()
        self.ale.getScreenGrayscale(screen)

    def play(self, action: int, screen: NDArray[np.uint8]) -> tuple[float, bool, bool]:
        """Repeat the action, max-pool the last two frames into `screen`, and return (reward, terminated, truncated)."""
        ale, press, button, reward = self.ale, self._press, self._action_set[action], 0.0
        for _ in range(self._atari.frame_skip - 1):  # Once the game is over, these do nothing.
            reward += press(button)
        before = ale.getScreenGrayscale() if self._atari.frame_skip > 1 else 0
        reward += press(button)
        ale.getScreenGrayscale(screen)
        np.maximum(screen, before, out=screen)
        return reward, ale.game_over(with_truncation=False), ale.game_truncated()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        self.begin(self._frames.screens[0], seed)
        self._frames.restart()
        return self._frames.stacks[0].copy(), {"lives": self.ale.lives()}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        outcome = self.play(action, self._frames.screens[0])
        self._frames.push()
        return self._frames.stacks[0].copy(), *outcome, {"lives": self.ale.lives()}

    def _press(self, button: Action) -> int:
        return self.ale.act(button)


class CompleteAtariGame(AtariGame):
    """A deterministic run's game, which can be saved and restored at any step.

    The emulator's saved state leaves out the button that sticky actions repeat. So this class makes them stick, with
    the same chance, and a new seed need not load the cartridge again.
    """

    complete_state = True
    _emulator_options: ClassVar[Mapping[str, Any]] = {"repeat_action_probability": 0.0}
    _held = Action.NOOP

    def begin(self, screen: NDArray[np.uint8], seed: int | None = None) -> None:
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        self._held = Action.NOOP
        super().begin(screen)

    def state_dict(self) -> dict[str, Any]:
        return {
            "emulator": self.ale.cloneState(include_rng=True).serialize(),
            "held": self._held.value,
            "stack": self.stack,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.ale.restoreState(ALEState(state["emulator"]))
        self._held, self.stack[...] = Action(state["held"]), state["stack"]

    def _press(self, button: Action) -> int:
        if self.np_random.random() >= self.sticky:
            self._held = button
        return self.ale.act(self._held)


class _Kwargs(Section):
    full_action_space: bool = False
    max_num_frames_per_episode: Annotated[Count, Field(lt=2**31 - 1)] = 108_000
    mode: Annotated[Natural | None, OR_NULL] = None
    difficulty: Annotated[Natural | None, OR_NULL] = None
    render_mode: Annotated[str, one_of("rgb_array", "human")] | None = None


@dataclass(frozen=True)
class AtariGames:
    """One Atari game's settings. Call it to build one copy; its `group` method builds a batch with no wrappers."""

    atari: AtariConfig
    options: Mapping[str, Any]  # The emulator's.
    kind: type[AtariGame]

    def __call__(self) -> AtariGame:
        return self.kind(self.atari, self.options)

    def group(self, contexts: Sequence[Context], pulse: Callable[[], None]) -> "AtariEnvironments":
        seeds = [context.seed for context in contexts]
        try:
            games = [self.kind(self.atari, self.options, seed) for seed in seeds]
        except RuntimeError as error:  # Such as for a mode that the game lacks.
            raise EnvironmentFault(0, "its constructor") from error
        return AtariEnvironments(games, seeds, pulse)


def atari_games(
    spec: EnvSpec, kwargs: Mapping[str, Any], atari: AtariConfig, deterministic: bool = False
) -> AtariGames:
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
    return AtariGames(
        atari, options | given.model_dump(exclude_none=True), CompleteAtariGame if deterministic else AtariGame
    )


class AtariEnvironments(Environments):
    """Steps several Atari games, and saves time by downscaling and stacking all their frames in one batch."""

    def __init__(self, games: Sequence[AtariGame], seeds: Sequence[int], pulse: Callable[[], None]) -> None:
        self._games, self.seeds, self._pulse = games, seeds, pulse
        self.spaces = Spaces(games[0].observation_space, games[0].action_space)
        self.action_spaces = [self.spaces.action]
        self.saved_states = SavedStates()
        self._frames = games[0].frames_for(len(games))
        for game, stack in zip(games, self._frames.stacks, strict=True):
            game.stack = stack
        self._held: list[int] = []

    def reset(self) -> Outcome:
        for game, screen, seed in zip(self._games, self._frames.screens, self.seeds, strict=True):
            game.begin(screen, seed)
            self._pulse()
        self._frames.restart()
        nobody = np.zeros(len(self._games), bool)
        return Outcome({ROOT: self._frames.stacks}, np.zeros(len(nobody)), nobody, nobody, {}, self._lives())

    def step(self, action: Arrays) -> Outcome:
        frames, final = self._frames, {}
        moves = enumerate(zip(self._games, action[ROOT].tolist(), frames.screens, strict=True))
        outcomes = [(0.0, False, False) if row in self._held else AtariGame.play(*move) for row, move in moves]
        reward, terminated, truncated = map(np.array, zip(*outcomes, strict=True))
        if self._held:
            held = frames.stacks[self._held]
            frames.push()
            frames.stacks[self._held] = held
        else:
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

    def keep_bookmarks(self) -> None:
        """Keep bookmarks of the games' complete states, so that no episode needs a seed or a bookmark of its own."""
        self.bookmarks = Bookmarks(self._games, self.seeds)

    def hold(self, rows: NDArray[np.bool_]) -> None:
        self._held = np.flatnonzero(rows).tolist()

    def _lives(self) -> NDArray[np.int64]:
        return np.array([game.ale.lives() for game in self._games])
