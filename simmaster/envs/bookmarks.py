"""`Bookmarks`: in a deterministic run's simulator, points that its environments can be put back to.

Every episode has a seed of its own, so its start needs only its number and any `state_dict()`. An environment that
declares `complete_state` gets bookmarks within an episode too.
"""

import hashlib
import inspect
import time
from collections.abc import Iterator, Sequence
from typing import Any

from gymnasium import Env, wrappers

from simmaster.envs.normalizing import reward_normalizers
from simmaster.envs.saved_states import holders_in
from simmaster.envs.wrappers import inner_layers, layers
from simmaster.errors import FatalError
from simmaster.state_codec import has_state, load_states, pack, save_states, unpack

_MOST_STEPS, _MOST_SECONDS = 64, 1.0  # Between two bookmarks of an environment with a complete state.
_KNOWN_WRAPPERS = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)


class Bookmarks:
    """Makes and loads the bookmarks of `envs`, whose first episodes have these `seeds`. A vector environment is one.

    `seeds` is kept up to date with the seed of each one's present episode.
    """

    def __init__(self, envs: Sequence[Any], seeds: Sequence[int]) -> None:
        self.seeds, self._first_seeds, self._episodes = list(seeds), list(seeds), [0] * len(envs)
        complete = [_is_complete(env) for env in envs]
        self._holders = [
            [*holders_in(env), *_gymnasium_states(env, is_complete)]
            for env, is_complete in zip(envs, complete, strict=True)
        ]
        self._are_complete = all(complete)
        self._generators = [[_Generator(each) for each in layers(env) if _has_generator(each)] for env in envs]
        self._steps, self._last = 0, time.monotonic()
        self._new: dict[int, bytes] = {}

    def begin_episode(self, place: int, progress: Any = None) -> None:
        """Mark the start of the next episode of the environment at index `place`, and put its seed in `seeds`."""
        self._set_episode(place, self._episodes[place] + 1)
        self._new[place] = self._bookmark(place, self._holders[place], progress)

    def is_due_midway(self) -> bool:
        """Count a step, and return whether to `mark_midway` before it."""
        self._steps += 1
        return self._are_complete and (self._steps >= _MOST_STEPS or time.monotonic() > self._last + _MOST_SECONDS)

    def mark_midway(self, progress: Sequence[Any]) -> None:
        """Mark where all the environments are. `progress` has the caller's own plain data for each row."""
        for row, own in enumerate(progress):
            is_env = row < len(self._holders)  # Or it is one of a vector environment's later rows.
            self._new[row] = self._bookmark(row, self._midway_holders(row), own) if is_env else pack([0, b"", own])
        self._steps, self._last = 0, time.monotonic()

    def take(self) -> dict[int, bytes]:
        """Return the bookmarks made since the last call, by row."""
        new, self._new = self._new, {}
        return new

    def load(self, row: int, bookmark: bytes) -> Any:
        """Go back to a bookmark, and return its `progress`. At an episode's start, a seeded reset must follow."""
        episode, states, progress = unpack(bookmark)
        if row < len(self._holders):
            self._set_episode(row, episode)
        if states:
            load_states(self._midway_holders(row), states)
        return progress

    def _set_episode(self, place: int, episode: int) -> None:
        digest = hashlib.blake2b(b"%d %d" % (self._first_seeds[place], episode), digest_size=4).digest()
        self._episodes[place] = episode
        self.seeds[place] = int.from_bytes(digest) >> 1 if episode else self._first_seeds[place]

    def _midway_holders(self, place: int) -> list[Any]:
        return [*self._holders[place], *self._generators[place]]

    def _bookmark(self, place: int, holders: Sequence[Any], progress: Any) -> bytes:
        return pack([self._episodes[place], save_states(holders) if holders else b"", progress])


class _Attribute:
    """Gives a `state_dict` to one of Gymnasium's wrappers, whose state is one attribute."""

    def __init__(self, wrapper: Any, name: str) -> None:
        self._wrapper, self._name = wrapper, name

    def state_dict(self) -> Any:
        return getattr(self._wrapper, self._name)

    def load_state_dict(self, state: Any) -> None:
        setattr(self._wrapper, self._name, state)


class _Generator:
    """Gives a `state_dict` to an environment's `np_random`, which its own may well leave out."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def state_dict(self) -> Any:
        return self._env.np_random.bit_generator.state

    def load_state_dict(self, state: Any) -> None:
        self._env.np_random.bit_generator.state = state


def _has_generator(layer: Any) -> bool:
    return hasattr(type(layer), "np_random") and not inner_layers(layer)


def _gymnasium_states(env: Any, is_complete: bool) -> Iterator[_Attribute]:
    for each in reward_normalizers(env):
        yield _Attribute(each, "discounted_reward" if isinstance(each, Env) else "accumulated_reward")
    if is_complete:
        yield from (_Attribute(each, "_elapsed_steps") for each in layers(env) if type(each) is wrappers.TimeLimit)


def _is_complete(env: Any) -> bool:
    """Whether an environment or a wrapper declares `complete_state`, with only wrappers that we know outside it."""
    while type(env) in _KNOWN_WRAPPERS:
        env = env.env
    is_declared = inspect.getattr_static(env, "complete_state", False)  # Some wrappers pass attributes on.
    if is_declared and not has_state(env):
        raise FatalError(f"{type(env).__name__} declares complete_state, so it needs state_dict and load_state_dict.")
    return bool(is_declared)
