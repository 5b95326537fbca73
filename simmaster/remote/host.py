"""`RemoteHost`: the loop of `simmaster simulate`, which finds a master and runs supervised simulators for it."""

import itertools
import logging
import math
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
from simmaster.config.schema import Config
from simmaster.envs.timing import Timing
from simmaster.errors import ConfigError, SimmasterError
from simmaster.launch.child import SupervisedChild
from simmaster.launch.limits import free_ram, spare_processes, usable_cores
from simmaster.launch.process import stop_all
from simmaster.launch.restarts import Restarts
from simmaster.launch.warm_pool import WarmPool
from simmaster.remote.experiment import RemoteExperiment, RemoteJob, examine, open_checked, run_remote_job
from simmaster.remote.link import LinkBroken, MasterLink, Target
from simmaster.report import text
from simmaster.rundir.address_file import MasterLocation
from simmaster.simulators.kind import simulator_kind
from simmaster.simulators.launcher import Groups, Job, ProcessLauncher, jobs_for
from simmaster.simulators.placement import PROCESS_BYTES
from simmaster.simulators.probing import call_in_child, probe_and_time
from simmaster.simulators.sizing import Machine, Workload, choose_processes, describe_step
from simmaster.simulators.supervisor import Supervisor
from simmaster.wire.handshakes import Rejected, mechanism_at
from simmaster.wire.keys import ClientKeys
from simmaster.wire.remote_messages import Lease, Leave, Lend, Offer, Terms

_log = logging.getLogger("simmaster")
_OFFER_SECONDS = 3.0
_SILENT_SECONDS = 15.0  # After that long, TCP would be slower to try again than a new connection is.
_CALL_SECONDS = 0.5


class HostOptions(NamedTuple):
    """The options of `simmaster simulate`."""

    processes: int | None
    groups: int
    """The groups in each process."""
    group_size: int | None
    allow: Sequence[str]


class _Reached(NamedTuple):
    link: MasterLink
    terms: Terms


class _HostPlan(NamedTuple):
    job: RemoteJob
    processes: int
    group_size: int
    is_size_fixed: bool
    timing: Timing | None


@dataclass
class RemoteHost:
    """Runs simulators for the masters at `target`, an address or a run folder, until `check` raises."""

    target: str
    keys: ClientKeys | None
    options: HostOptions
    check: Callable[[], None]

    def __post_init__(self) -> None:
        self._target = Target(self.target)
        self._processes = self.options.processes or usable_cores()
        for allowed in self.options.allow:
            Reference.parse(anchor(allowed, Path.cwd()), "--allow")
        self._warm_pool, self._half_open = WarmPool(), set[str]()
        self._simulators: list[str] = []  # Kept after a link breaks, to tell the master that they have ended.

    def serve(self) -> NoReturn:
        """Run simulators for one master after another. Losing a master stops them, but pooled processes stay alive."""
        with closing(self._warm_pool):
            while True:
                self._serve_one()

    def _serve_one(self) -> None:
        with ExitStack() as resources:
            host = re.sub(r"[^\w-]", "-", socket.gethostname().partition(".")[0], flags=re.ASCII)[:40]
            name = f"{host}-{secrets.token_hex(3)}"
            try:
                self._simulate(name, self._await_masters(name, resources))
            except LinkBroken as cause:
                _log.warning("the master has gone: %s.", cause)

    def _await_masters(self, name: str, resources: ExitStack) -> list[_Reached]:
        """Wait until all of a run's masters (one for each rank) answer, and return the connections to them."""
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
            self._pause()

    def _reach(self, master: MasterLocation, name: str, links: ExitStack) -> _Reached | None:
        """Return a connection to the first of a master's addresses that works, or None. `links` will close it.

        A refusal is raised only if none works: seen from here, one of them may be another machine's.
        """
        refusal, expected = None, self.keys.master.decode() if self.keys else None
        for address in master.addresses:
            with ExitStack() as attempt:
                link = attempt.enter_context(closing(MasterLink(address, self.keys, name, _OFFER_SECONDS, self.check)))
                try:
                    terms = link.ask(Offer(simmaster.__version__, self._processes), Terms)
                except LinkBroken:
                    continue
                except ConfigError as error:
                    is_other_run = type(error) is Rejected and master.run is not None and master.key == expected
                    refusal = refusal or (None if is_other_run else error)  # It may have a dead master's port.
                    continue
                if master.run not in (None, terms.run):
                    continue
                if mechanism_at(address):
                    links.push(attempt.pop_all())
                    return _Reached(link, terms)
                if address not in self._half_open:
                    self._half_open.add(address)
                    _log.warning(
                        "the master answers at %s, but not at %s. Open both.", link.endpoint.pipes.s2c, address
                    )
        if refusal is not None:
            raise refusal
        return None

    def _simulate(self, name: str, masters: list[_Reached]) -> None:
        """Run simulators for these masters until a link breaks or `check` raises.

        The masters are told only once the simulators have ended, so that none speaks after it has been dismissed.
        """
        links, cause = [master.link for master in masters], ""
        for link in links:
            link.tell(Leave(self._simulators, ""))
        self._simulators = []
        try:
            with ExitStack() as resources:
                supervisors = self._launch(name, masters, resources)
                while True:
                    self._pause()
                    for supervisor in supervisors:
                        supervisor.tick(self.check)
        except LinkBroken:
            raise
        except BaseException as error:
            cause = str(error) if isinstance(error, SimmasterError) else ""
            self._warm_pool.close()
            raise
        finally:
            for link in links:
                link.tell(Leave(self._simulators, cause))

    def _launch(self, name: str, masters: list[_Reached], resources: ExitStack) -> list[Supervisor]:
        """Launch each master's share of the processes, and return their supervisors."""
        sent = RemoteExperiment.read(masters[0].terms.experiment)
        job, total, size, is_size_fixed, timing = self._examine(sent, len(masters))
        settings, supervisors, where = job.config.simulators, [], []
        kind = simulator_kind(job.config)
        for rank, processes in share_out(total, [master.terms for master in masters]).items():
            (link := masters[rank].link).patience = min(_SILENT_SECONDS, settings.timeout_seconds)
            prefix = f"{name}-{rank}" if len(masters) > 1 else name
            placement = self._lease(link, processes, size)
            if not is_size_fixed:
                placement = list(map(kind.regroup, placement))
            jobs = jobs_for(run_remote_job, job, placement, prefix)
            launcher = WarmLauncher(jobs, self._warm_pool) if kind.stays_warm else ProcessLauncher(jobs)
            self._simulators += launcher.names
            resources.enter_context(closing(launcher)).launch(link.endpoint)
            restarts = Restarts(settings.max_restarts, is_logged=False)
            supervisors.append(Supervisor(launcher, link, settings, sent.segment_steps, restarts))
            where.append(link.address)
        what = f"{total * self.options.groups * size:,} × {job.config.env.name}"
        noun, why = "processes" if total > 1 else "process", f" ({describe_step(timing.step)})" if timing else ""
        _log.info("simulating %s in %d %s%s, connected to %s.", what, total, noun, why, ", ".join(where))
        return supervisors

    def _examine(self, sent: RemoteExperiment, masters: int) -> _HostPlan:
        """Check the master's settings here, and choose the number of processes and the size of their groups."""
        if (needed := self._processes * PROCESS_BYTES) > (free := free_ram()):
            amounts = f"at least {text.size(needed)}, but {text.size(free)} is available"
            raise ConfigError(f"{self._processes:,} processes need {amounts}.")
        config, failure = sent.config(self.options.allow), "cannot simulate for this run"
        if self.options.processes or self.options.group_size:
            probed, timing = call_in_child(partial(examine, sent, config), config.simulators, failure, self.check), None
        else:
            probed, timing = probe_and_time(partial(open_checked, sent, config), config, failure, self.check)
        sent.check_spaces(mapping := probed.policy_mapping(config))
        if probed.fixed_size and self.options.group_size not in (None, probed.fixed_size):
            raise ConfigError(f"each vector environment of {probed.fixed_size} is a group. Leave --group-size out.")
        processes = self._processes
        if timing and not probed.fixed_size:  # With groups of a set size, fewer processes would be fewer environments.
            machine = Machine(self._processes, free_ram(), spare_processes(), has_master=False)
            processes = processes_for_host(config, timing, machine, masters)
        size = probed.fixed_size or self.options.group_size or math.ceil(config.env.count / (2 * processes))
        return _HostPlan(RemoteJob(config, sent.resumes, mapping), processes, size, bool(probed.fixed_size), timing)

    def _lease(self, link: MasterLink, processes: int, size: int) -> list[Groups]:
        """Ask the master for environment numbers, and return them by process and group."""
        lease = link.ask(Lend(processes * self.options.groups * size), Lease)
        numbers = itertools.count(lease.first, lease.stride)
        return [[list(itertools.islice(numbers, size)) for _ in range(self.options.groups)] for _ in range(processes)]

    def _pause(self) -> None:
        for _ in range(10):
            self.check()
            time.sleep(_CALL_SECONDS / 10)


def processes_for_host(config: Config, timing: Timing, machine: Machine, masters: int) -> int:
    """Choose a remote host's number of processes as a run does, but with one for each master if it has the cores."""
    work = Workload(
        count=max(config.env.count, machine.cores),  # A host may run more than `env.count`, to fill its cores.
        timing=timing,
        overheads=simulator_kind(config).overheads(config),
        timeout_seconds=config.simulators.timeout_seconds,
        startup_seconds=config.simulators.startup_seconds,
    )
    return max(choose_processes(work, machine, machine.cores).processes, min(masters, machine.cores))


def share_out(processes: int, ranks: Sequence[Terms]) -> Counter[int]:
    """Return how many of a host's processes each rank gets. The remainder goes to ranks with the fewest clients."""
    order = sorted(range(len(ranks)), key=lambda rank: (ranks[rank].clients, (rank - ranks[0].turn) % len(ranks)))
    return Counter(itertools.islice(itertools.cycle(order), processes))


class WarmLauncher(ProcessLauncher):
    """A launcher that borrows its processes from a `WarmPool`. A job's last argument is its `WarmWorker`."""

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
