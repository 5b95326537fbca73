"""Saving and restoring the `state_dict()` of a group's environments and wrappers."""

import time
from collections.abc import Container, Mapping, Sequence
from typing import Any

from simmaster.envs.normalizing import RewardStatistics, reward_normalizers
from simmaster.envs.wrappers import inner_layers, layers
from simmaster.state_codec import has_state, load_states, save_states

UNWRAPPED = ""
_REFRESH_SECONDS = 1.0


class SavedStates:
    """Saves each environment's state before each reset, and about once a second within a long episode.

    Environments are known by their places in `envs`. A vector environment counts as one.
    """

    def __init__(self, envs: Sequence[Any] = ()) -> None:
        holders = {place: _holders(env) for place, env in enumerate(envs)}
        self._holders = {place: found for place, found in holders.items() if found}
        self._noted: dict[int, bytes] = {}
        self._is_noting = True
        self._stale, self._last_refresh = set(self._holders), time.monotonic()

    def note(self, place: int) -> None:
        """Save one environment's state, if it has any."""
        if place in self._holders and self._is_noting:
            self._noted[place] = save_states(self._holders[place])
            self._stale.discard(place)

    def take(self) -> dict[int, bytes]:
        """Return the states that have been saved since the last call."""
        if self._holders and time.monotonic() - self._last_refresh > _REFRESH_SECONDS:
            for place in list(self._stale):
                self.note(place)
            self._stale, self._last_refresh = set(self._holders), time.monotonic()
        noted, self._noted = self._noted, {}
        return noted

    def load(self, states: Mapping[int, bytes], fresh: Container[str] = ()) -> None:
        """Restore these environments, which must be reset next.

        `fresh` names the wrapper classes to leave as they are. `UNWRAPPED` in it names the environment itself.
        """
        for place in states.keys() & self._holders.keys():
            holders = [each for each in self._holders[place] if _name_of(each) not in fresh]
            load_states(holders, states[place])

    def stop_noting(self) -> None:
        """Save no more states, since nobody keeps an evaluation's."""
        self._is_noting = False


def _holders(env: Any) -> list[Any]:
    return [*filter(has_state, layers(env)), *map(RewardStatistics, reward_normalizers(env))]


def _name_of(holder: Any) -> str:
    return type(holder).__name__ if isinstance(holder, RewardStatistics) or inner_layers(holder) else UNWRAPPED
