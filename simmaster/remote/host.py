"""`simmaster simulate`: lending this machine to a master, and to each master that takes its place."""

import itertools
import logging
import re
import secrets
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

import simmaster
from simmaster.config.references import Reference, anchor
from simmaster.errors import ConfigError, SimmasterError
from simmaster.launch.child import SupervisedChild
from simmaster.launch.limits import usable_cores
from simmaster.launch.process import stop_all
from simmaster.launch.restarts import Restarts
from simmaster.launch.warm_pool import WarmPool
from simmaster.remote.experiment import RemoteExperiment, RemoteJob, examine, run_remote_job
from simmaster.remote.link import LinkBroken, MasterLink, Target
from simmaster.rundir.address_file import MasterLocation
from simmaster.simulators.kind import simulator_kind
from simmaster.simulators.launcher import Job, ProcessLauncher, jobs_for
from simmaster.simulators.placement import check_room_for_processes
from simmaster.simulators.probing import call_in_child
from simmaster.simulators.supervisor import Supervisor
from simmaster.wire import remote_messages
from simmaster.wire.handshakes import Rejected, mechanism_at
from simmaster.wire.keys import ClientKeys

_log = logging.getLogger("simmaster")
_OFFER_SECONDS = 3.0
_SILENT_SECONDS = 15.0  # After that long, TCP would be slower to try again than a new connection is.
_CALL_SECONDS = 0.5


class HostOptions(NamedTuple):
    """What the operator lends, and allows."""

    processes: int | None
    groups: int
    """In each process."""
    group_size: int | None
    allow: Sequence[str]


class _Found(NamedTuple):
    link: MasterLink
    terms: remote_messages.Terms


@dataclass
class RemoteHost:
    """`target` is an address or a run folder. `check` is called often, and ends the lending by raising."""

    target: str
    keys: ClientKeys | None
    offer: HostOptions
    check: Callable[[], None]

    def __post_init__(self) -> None:
        self._target = Target(self.target)
        for text in self.offer.allow:
            Reference.parse(anchor(text, Path.cwd()), "--allow")
        self._warm_pool, self._half_open = WarmPool(), set[str]()
        self._simulators: list[str] = []  # The latest. If a link breaks, the master has yet to hear that they ended.

    def serve(self) -> NoReturn:
        """A broken link ends the simulators, and new ones start when a master answers. Workers wait for it."""
        with closing(self._warm_pool):
            while True:
                self._serve_one()

    def _serve_one(self) -> None:
        with ExitStack() as resources:
            host = re.sub(r"[^\w-]", "-", socket.gethostname().partition(".")[0], flags=re.ASCII)[:40]
            name = f"{host}-{secrets.token_hex(3)}"
            try:
                self._lend(name, self._await_masters(name, resources))
            except LinkBroken as cause:
                _log.warning("the master has gone: %s.", cause)

    def _await_masters(self, name: str, resources: ExitStack) -> list[_Found]:
        """Wait until all of a run's masters answer. It has one for each rank."""
        is_first_try = True
        while True:
            with ExitStack() as links:
                found = [self._reach(master, name, links) for master in self._target.masters()]
                if found and all(found):
                    resources.push(links.pop_all())
                    return [each for each in found if each]
            if is_first_try:
                _log.info("waiting for a master at %s.", self._target.describe())
            is_first_try = False
            self._rest()

    def _reach(self, master: MasterLocation, name: str, links: ExitStack) -> _Found | None:
        """Try each of a master's addresses, and keep the link that works in `links`.

        A refusal is raised only if none works: seen from here, one of them may be another machine's.
        """
        refusal, expected = None, self.keys.master.decode() if self.keys else None
        for address in master.addresses:
            with ExitStack() as attempt:
                link = attempt.enter_context(closing(MasterLink(address, self.keys, name, _OFFER_SECONDS, self.check)))
                try:
                    terms = link.ask(
                        remote_messages.Offer(simmaster.__version__, self._processes), remote_messages.Terms
                    )
                except LinkBroken:
                    continue
                except ConfigError as error:
                    is_a_stranger = type(error) is Rejected and master.run is not None and master.key == expected
                    refusal = refusal or (None if is_a_stranger else error)  # One may have taken a dead master's port.
                    continue
                if master.run not in (None, terms.run):
                    continue
                if mechanism_at(address):
                    links.push(attempt.pop_all())
                    return _Found(link, terms)
                if address not in self._half_open:
                    self._half_open.add(address)
                    _log.warning(
                        "the master answers at %s, but not at %s. Open both.", link.endpoint.pipes.s2c, address
                    )
        if refusal is not None:
            raise refusal
        return None

    def _lend(self, name: str, masters: list[_Found]) -> None:
        """Run simulators for these masters until a link breaks or the lending ends.

        The masters are told only once the simulators have ended, so that none speaks after it has been dismissed.
        """
        links, cause = [master.link for master in masters], ""
        for link in links:
            link.tell(remote_messages.Leave(self._simulators, ""))
        self._simulators = []
        try:
            with ExitStack() as resources:
                supervisors = self._launch(name, masters, resources)
                while True:
                    self._rest()
                    for supervisor in supervisors:
                        supervisor.tick(self.check)
        except LinkBroken:
            raise
        except BaseException as error:
            cause = str(error) * isinstance(error, SimmasterError)
            self._warm_pool.close()
            raise
        finally:
            for link in links:
                link.tell(remote_messages.Leave(self._simulators, cause))

    def _launch(self, name: str, masters: list[_Found], resources: ExitStack) -> list[Supervisor]:
        """A fleet for each master that gets any processes."""
        loan, size, is_size_fixed = self._examine(terms := RemoteExperiment.read(masters[0].terms.experiment))
        settings, supervisors, where = loan.config.simulators, [], []
        kind = simulator_kind(loan.config)
        for rank, processes in share_out(self._processes, [master.terms for master in masters]).items():
            (link := masters[rank].link).patience = min(_SILENT_SECONDS, settings.timeout_seconds)
            prefix = name + f"-{rank}" * (len(masters) > 1)
            placement = self._lease(link, processes, size)
            jobs = jobs_for(
                run_remote_job, loan, placement if is_size_fixed else list(map(kind.regroup, placement)), prefix
            )
            launcher = WarmLauncher(jobs, self._warm_pool) if kind.stays_warm else ProcessLauncher(jobs)
            self._simulators += launcher.names
            resources.enter_context(closing(launcher)).launch(link.endpoint)
            restarts = Restarts(settings.max_restarts, is_logged=False)
            supervisors.append(Supervisor(launcher, link, settings, terms.segment_steps, restarts))
            where.append(link.address)
        what = f"{self._processes * self.offer.groups * size:,} × {loan.config.env.name}"
        _log.info(
            "lending %s in %d process%s to %s.", what, self._processes, "es" * (self._processes > 1), ", ".join(where)
        )
        return supervisors

    @property
    def _processes(self) -> int:
        return self.offer.processes or usable_cores()

    def _examine(self, terms: RemoteExperiment) -> tuple[RemoteJob, int, bool]:
        """The experiment with this machine's code, a group's size, and whether that is fixed."""
        check_room_for_processes(self._processes)
        config = terms.config(self.offer.allow)
        survey = call_in_child(
            partial(examine, terms, config), config.simulators, "cannot lend to this run", self.check
        )
        terms.check_spaces(mapping := survey.policy_mapping(config))
        if survey.fixed_size and self.offer.group_size not in (None, survey.fixed_size):
            raise ConfigError(f"each vector environment of {survey.fixed_size} is a group. Leave --group-size out.")
        size = survey.fixed_size or self.offer.group_size or -(-config.env.count // (2 * self._processes))
        return RemoteJob(config, terms.resumes, mapping), size, bool(survey.fixed_size)

    def _lease(self, link: MasterLink, processes: int, size: int) -> list[list[list[int]]]:
        """The numbers of the environments in each group of each process."""
        lease = link.ask(remote_messages.Lend(processes * self.offer.groups * size), remote_messages.Lease)
        numbers = itertools.count(lease.first, lease.stride)
        return [[list(itertools.islice(numbers, size)) for _ in range(self.offer.groups)] for _ in range(processes)]

    def _rest(self) -> None:
        for _ in range(10):
            self.check()
            time.sleep(_CALL_SECONDS / 10)


def share_out(processes: int, ranks: Sequence[remote_messages.Terms]) -> Counter[int]:
    """How many processes each rank gets. Any that are left over go to those with the fewest clients."""
    order = sorted(range(len(ranks)), key=lambda rank: (ranks[rank].clients, (rank - ranks[0].turn) % len(ranks)))
    return Counter(itertools.islice(itertools.cycle(order), processes))


class WarmLauncher(ProcessLauncher):
    """Takes its processes from a warm pool, and returns them on closing. A job's last argument is its `WarmWorker`."""

    _processes: dict[str, SupervisedChild]  # type: ignore[assignment]

    def __init__(self, jobs: Mapping[str, Job], pool: WarmPool) -> None:
        super().__init__(jobs)
        self._pool = pool

    def start(self, name: str, incarnation: int) -> None:
        self._processes[name] = self._pool.start(name, partial(self._jobs[name], self._endpoint, incarnation))

    def stop(self, names: Iterable[str]) -> None:
        stop_all([self._processes.pop(name) for name in names])

    def close(self) -> None:
        while self._processes:
            self._pool.release(self._processes.popitem()[1])
