"""Answering the machines that `simmaster simulate` lends. It knows no socket and no clock."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import simmaster
from simmaster.config.schema import MAX_CLIENTS
from simmaster.errors import brief, brief_name
from simmaster.master.clients import ClientTable, Roll
from simmaster.master.throttle import Warnings
from simmaster.wire import remote_messages
from simmaster.wire.codec import WireError

Dismiss = Callable[[bytes, int | None, str], None]
"""Gives up on the simulator with that name, and that incarnation if one is given, for a reason."""

_LONGEST_CAUSE = 2000


class RemoteHostHandler:
    """Where lenders get the experiment and their environments' numbers. It refuses them all until it is opened."""

    def __init__(self, table: ClientTable, roll: Roll, dismiss: Dismiss) -> None:
        self._table, self._roll, self._dismiss = table, roll, dismiss
        self._experiment: dict[str, Any] | str = "this master is a subclass of SimulatorMaster, with no experiment"
        self._next = self._stride = self._offered = 0
        self._warn, self._tell = Warnings(), Warnings(logging.INFO)

    def open(self, experiment: dict[str, Any] | str, first: int, stride: int) -> None:
        """With what to send, or why there is nothing; and the environment numbers that this master may give out."""
        self._experiment, self._next, self._stride = experiment, first, stride

    def check(
        self, request: remote_messages.Request, lender: bytes, owner: bytes
    ) -> Callable[[], remote_messages.Reply | None]:
        """Refuse a request that is wrong, before anything changes. Gives what will carry it out."""
        if isinstance(self._experiment, str):
            raise WireError(self._experiment)
        match request:
            case remote_messages.Offer(release, processes):
                if release != (ours := simmaster.__version__):
                    raise WireError(f"the master has simmaster {ours!r}, but the lending machine has {brief(release)}")
                return partial(self._terms, self._experiment, processes)
            case remote_messages.Lend(count):
                if not 0 < count <= MAX_CLIENTS:
                    raise WireError(f"a master takes 1 to {MAX_CLIENTS:,} environments, not {count:,}")
                return partial(self._lease, lender, count)
        if not all(type(name) is str for name in (*request.simulators, *getattr(request, "ended", ()))):
            raise WireError(f"the simulators are {brief(request.simulators)}, not a list of names")
        if isinstance(request, remote_messages.Leave):
            return partial(self._part, lender, owner, request)
        if not all(type(incarnation) is int for incarnation in request.ended.values()):
            raise WireError(f"the incarnations are {brief(request.ended)}, not whole numbers")
        return partial(self._answer, owner, request)

    def _terms(self, experiment: dict[str, Any], processes: int) -> remote_messages.Terms:
        turn, self._offered = self._offered, (self._offered + processes) % (1 << 62)
        return remote_messages.Terms(self._table.run, experiment, len(self._table.idents), turn)

    def _lease(self, lender: bytes, count: int) -> remote_messages.Lease:
        self._tell("the machine %s joins, with %s environments.", brief_name(lender), f"{count:,}")
        first, self._next = self._next, self._next + count * self._stride
        return remote_messages.Lease(first, self._stride)

    def _answer(self, owner: bytes, call: remote_messages.Call) -> remote_messages.Answer:
        for name, incarnation in call.ended.items():
            self._dismiss(owner + name.encode(), incarnation, "it failed on its own machine, which says why")
        return remote_messages.Answer(self._roll.call(call.simulators, owner))

    def _part(self, lender: bytes, owner: bytes, leave: remote_messages.Leave) -> None:
        was_here = any(each.lost is None for each in self._roll.call(leave.simulators, owner).values())
        for name in leave.simulators:
            self._dismiss(owner + name.encode(), None, "")
        if leave.cause:
            self._warn("the machine %s leaves: %s", brief_name(lender), leave.cause[:_LONGEST_CAUSE])
        elif was_here:
            self._tell("the machine %s leaves.", brief_name(lender))
