"""The latest `state_dict()` of each of a run's environments, as bytes that the master only keeps and hands back."""

from collections.abc import Iterable, Mapping

from simmaster.errors import brief
from simmaster.user_state import states_for
from simmaster.wire.codec import WireError


class EnvStates:
    """Any thread may use it. It keeps nothing until it is opened.

    It has a slot for each of the run's own environments. Those of other machines, whose numbers are new each time,
    start from the state of one of those, and write to its slot only if the run has no simulators of its own.
    """

    def __init__(self) -> None:
        self._slots: dict[int, bytes] = {}
        self._count, self._has_own_simulators = 0, False

    def open(self, count: int, has_own_simulators: bool, saved: Mapping[int, bytes]) -> None:
        """Keep the states of that many environments, beginning with those that a checkpoint has `saved`."""
        self._count, self._has_own_simulators = count, has_own_simulators
        self._slots = states_for(range(count), saved)

    def note(self, states: Mapping[int, bytes]) -> None:
        """Take states by their environments' numbers. They may come from anyone."""
        if not all(type(number) is int and type(state) is bytes for number, state in states.items()):
            raise WireError(f"the saved states are {brief(states)}, not bytes by environment")
        for number, state in states.items() if self._count else ():
            if 0 <= number < self._count or not self._has_own_simulators:
                self._slots[number % self._count] = state

    def for_environments(self, numbers: Iterable[int]) -> dict[int, bytes]:
        """What these environments should start from."""
        slots = self._slots
        return {number: slots[number % self._count] for number in numbers if slots and number % self._count in slots}

    def copy(self) -> dict[int, bytes]:
        """All the states, by environment."""
        return self._slots.copy()
