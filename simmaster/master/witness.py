"""A master, as the keeper of the simulators in its own run sees it."""

from collections.abc import Iterable, Mapping
from functools import partial

from simmaster.master.master import SimulatorMaster
from simmaster.master.roll import Presence


class OwnWitness:
    """It reserves the simulators' names. Any thread may use it."""

    def __init__(self, master: SimulatorMaster, names: Iterable[str]) -> None:
        self._master, self._exchange = master, master._exchange
        self._exchange.table.reserved = frozenset(name.encode() for name in names)

    def roll_call(self, names: Iterable[str]) -> Mapping[str, Presence]:
        """What the master has heard of these."""
        return self._exchange.roll.call(names)

    def dismiss(self, name: str, incarnation: int) -> None:
        """This one has ended."""
        self._master.call_soon(partial(self._exchange.dismiss, name.encode(), incarnation, "it has ended"))
