"""`RemoteHostHandler`: the master's side of `simmaster simulate`, by which other machines join a run."""

import logging
from functools import partial
from typing import Any

import simmaster
from simmaster.config.schema import MAX_CLIENTS
from simmaster.errors import brief, brief_name
from simmaster.master.server import Accept, Server
from simmaster.master.sockets import Arrival
from simmaster.master.throttle import ThrottledLog
from simmaster.wire.codec import WireError
from simmaster.wire.remote_messages import REQUESTS, Answer, Call, Lease, Leave, Lend, Offer, Request, Terms

_LONGEST_CAUSE = 2000


def refuse_remote_hosts(server: Server, reason: str) -> None:
    server.refuse(REQUESTS.values(), reason, by_dealer=True)


class RemoteHostHandler:
    """Answers remote hosts' requests on a server. Their environments are numbered from `first`, `stride` apart."""

    def __init__(self, server: Server, experiment: dict[str, Any], first: int, stride: int) -> None:
        self._server, self._experiment, self._next, self._stride = server, experiment, first, stride
        self._offered = 0
        self._warn, self._inform = ThrottledLog(), ThrottledLog(logging.INFO)
        server.handle(REQUESTS.values(), self._check, by_dealer=True)

    def _check(self, request: Request, arrival: Arrival) -> Accept:
        host, owner = arrival.sender or b"", arrival.owner
        match request:
            case Offer():
                if (theirs := request.release) != (ours := simmaster.__version__):
                    raise WireError(f"the master has simmaster {ours!r}, but the remote host has {brief(theirs)}")
                return partial(self._send_experiment, host, request.processes)
            case Lend():
                if not 0 < request.environments <= MAX_CLIENTS:
                    raise WireError(f"a master takes 1 to {MAX_CLIENTS:,} environments, not {request.environments:,}")
                return partial(self._send_numbers, host, request.environments)
            case Call():
                _check_names([*request.simulators, *request.ended])
                if not all(type(incarnation) is int for incarnation in request.ended.values()):
                    raise WireError(f"the incarnations are {brief(request.ended)}, not whole numbers")
                return partial(self._send_statuses, host, owner, request)
            case Leave():
                _check_names(request.simulators)
                return partial(self._accept_leave, host, owner, request)

    def _send_experiment(self, host: bytes, processes: int) -> None:
        turn, self._offered = self._offered, (self._offered + processes) % (1 << 62)
        table = self._server.table
        self._server.notify(host, Terms(table.run, self._experiment, len(table.idents), turn))

    def _send_numbers(self, host: bytes, count: int) -> None:
        self._inform("the remote host %s joins, with %s environments.", brief_name(host), f"{count:,}")
        first, self._next = self._next, self._next + count * self._stride
        self._server.notify(host, Lease(first, self._stride))

    def _send_statuses(self, host: bytes, owner: bytes, call: Call) -> None:
        for name, incarnation in call.ended.items():
            self._dismiss(owner + name.encode(), incarnation, "it failed on its own machine, which says why")
        self._server.notify(host, Answer(self._server.table.statuses(call.simulators, owner)))

    def _accept_leave(self, host: bytes, owner: bytes, leave: Leave) -> None:
        was_here = any(each.lost is None for each in self._server.table.statuses(leave.simulators, owner).values())
        for name in leave.simulators:
            self._dismiss(owner + name.encode(), None, "")
        if leave.cause:
            self._warn("the remote host %s leaves: %s", brief_name(host), leave.cause[:_LONGEST_CAUSE])
        elif was_here:
            self._inform("the remote host %s leaves.", brief_name(host))

    def _dismiss(self, name: bytes, incarnation: int | None, reason: str) -> None:
        if name not in self._server.table.reserved:  # Without keys, a host could name the run's own simulators.
            self._server.dismiss(name, incarnation, reason)


def _check_names(names: list[Any]) -> None:
    if not all(type(name) is str for name in names):
        raise WireError(f"the simulators are {brief(names)}, not a list of names")
