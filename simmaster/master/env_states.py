"""`EnvStates`: the master's copy of each environment's serialised `state_dict()`, for checkpoints and restarts."""

from collections.abc import Iterable, Mapping

from simmaster.errors import brief
from simmaster.state_codec import states_for
from simmaster.wire.codec import WireError


class EnvStates:
    """A thread-safe store of environments' serialised states. It stores nothing until `open` is called.

    It has a slot for each of the run's own environments. A remote host's environments get new numbers each time,
    so each starts from one of these slots, and writes to it only if the run has no simulators of its own.
    """

    def __init__(self) -> None:
        self._slots: dict[int, bytes] = {}
        self._count, self._has_own_simulators = 0, False

    def open(self, count: int, has_own_simulators: bool, saved: Mapping[int, bytes]) -> None:
        """Start storing the states of `count` environments, initialised from a checkpoint's `saved` states."""
        self._count, self._has_own_simulators = count, has_own_simulators
        self._slots = states_for(range(count), saved)

    def note(self, states: Mapping[int, bytes]) -> None:
        """Store the serialised states that a simulator sent, by environment number. Wrong types are a `WireError`."""
        if not all(type(number) is int and type(state) is bytes for number, state in states.items()):
            raise WireError(f"the saved states are {brief(states)}, not bytes by environment")
        for number, state in states.items():
            if self._count and (0 <= number < self._count or not self._has_own_simulators):
                self._slots[number % self._count] = state

    def for_environments(self, numbers: Iterable[int]) -> dict[int, bytes]:
        slots = self._slots
        return {number: slots[number % self._count] for number in numbers if slots and number % self._count in slots}

    def copy(self) -> dict[int, bytes]:
        return self._slots.copy()
