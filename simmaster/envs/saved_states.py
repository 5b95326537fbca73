"""`SavedStates`: inside a simulator, captures and restores the `state_dict()` of its environments and wrappers."""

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

    An environment's *place* is its index in `envs`. A vector environment counts as one. `others` are saved with each.
    """

    def __init__(self, envs: Sequence[Any] = (), others: Sequence[Any] = ()) -> None:
        holders = {place: [*holders_in(env), *others] for place, env in enumerate(envs)}
        self._holders = {place: found for place, found in holders.items() if found}
        self._noted: dict[int, bytes] = {}
        self._is_noting = True
        self._stale, self._last_refresh = set(self._holders), time.monotonic()

    def note(self, place: int) -> None:
        """Serialise the `state_dict()` of the environment at index `place`, if it has one, for the next `take`."""
        if place in self._holders and self._is_noting:
            self._noted[place] = save_states(self._holders[place])
            self._stale.discard(place)

    def take(self) -> dict[int, bytes]:
        """Return the serialised states that have been saved since the last call, by environment index."""
        if self._holders and time.monotonic() - self._last_refresh > _REFRESH_SECONDS:
            for place in list(self._stale):
                self.note(place)
            self._stale, self._last_refresh = set(self._holders), time.monotonic()
        noted, self._noted = self._noted, {}
        return noted

    def load(self, states: Mapping[int, bytes], fresh: Container[str] = ()) -> None:
        """Restore `states`, keyed by environment index. Those environments must be reset next.

        `fresh` names the wrapper classes to leave as they are. `UNWRAPPED` in it names the environment itself.
        """
        for place in states.keys() & self._holders.keys():
            holders = [each for each in self._holders[place] if _name_of(each) not in fresh]
            load_states(holders, states[place])

    def stop_noting(self) -> None:
        """Stop saving states. Evaluation calls this, since its environments are never checkpointed."""
        self._is_noting = False


def holders_in(env: Any) -> list[Any]:
    """List the parts of an environment that have a `state_dict`, the outermost first."""
    return [*filter(has_state, layers(env)), *map(RewardStatistics, reward_normalizers(env))]


def _name_of(holder: Any) -> str:
    return type(holder).__name__ if isinstance(holder, RewardStatistics) or inner_layers(holder) else UNWRAPPED
