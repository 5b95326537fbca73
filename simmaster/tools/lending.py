"""`simmaster simulate`: lending this machine to a master, and to each master that takes its place."""

import itertools
import logging
import re
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, NoReturn

import simmaster
from simmaster.config.addresses import Address
from simmaster.config.references import Reference, anchor
from simmaster.config.schema import Config
from simmaster.errors import ConfigError, SimmasterError, brief
from simmaster.launch.limits import usable_cores
from simmaster.runtime import address_file
from simmaster.runtime.address_file import Whereabouts
from simmaster.runtime.capacity import check_room_for_processes
from simmaster.runtime.fleet import ProcessFleet, simulator_jobs
from simmaster.runtime.keeper import Keeper
from simmaster.runtime.probing import find_survey
from simmaster.runtime.restarts import Restarts
from simmaster.simulators.group import Experiment
from simmaster.simulators.recipes import open_experiment
from simmaster.simulators.terms import Terms
from simmaster.tools.master_link import LinkBroken, MasterLink
from simmaster.wire import loans
from simmaster.wire.keys import ClientKeys

_log = logging.getLogger("simmaster")
_OFFER_SECONDS = 3.0
_SILENT_SECONDS = 15.0  # After that long, TCP would be slower to try again than a new connection is.
_CALL_SECONDS = 0.5


class Offer(NamedTuple):
    """What the operator lends, and allows."""

    processes: int | None
    groups: int
    """In each process."""
    group_size: int | None
    allow: Sequence[str]


class _Found(NamedTuple):
    link: MasterLink
    terms: loans.Terms


@dataclass
class Lender:
    """`target` is an address or a run folder. `check` is called often, and ends the lending by raising."""

    target: str
    keys: ClientKeys | None
    offer: Offer
    check: Callable[[], None]

    def __post_init__(self) -> None:
        self._locate = _locator(self.target)
        for text in self.offer.allow:
            Reference.parse(anchor(text, Path.cwd()), "--allow")
        self._simulators: list[str] = []  # The latest. If a link breaks, the master has yet to hear that they ended.

    def serve(self) -> NoReturn:
        """Each broken link ends all the simulators. New ones, with new names and seeds, start when a master answers."""
        while True:
            with ExitStack() as resources:
                host = re.sub(r"[^\w-]", "-", socket.gethostname().partition(".")[0], flags=re.ASCII)[:40]
                name = f"{host}-{secrets.token_hex(3)}"
                try:
                    self._lend(name, self._await_masters(name, resources))
                except LinkBroken as cause:
                    _log.warning("the master is lost: %s.", cause)

    def _await_masters(self, name: str, resources: ExitStack) -> list[_Found]:
        """All of a run's: there is one for each rank."""
        for attempt in itertools.count():
            with ExitStack() as links:
                found = [self._reach(master, name, links) for master in self._locate()]
                if found and all(found):
                    resources.push(links.pop_all())
                    return [each for each in found if each]
            if not attempt:
                _log.info("waiting for a master at %s.", self.target)
            self._rest()
        raise AssertionError

    def _reach(self, master: Whereabouts, name: str, links: ExitStack) -> _Found | None:
        """A refusal counts only if none of its addresses answers: from here, one may be another machine's."""
        refusal = None
        for address in master.addresses:
            with ExitStack() as attempt:
                link = attempt.enter_context(closing(MasterLink(address, self.keys, name, _OFFER_SECONDS, self.check)))
                try:
                    terms = link.ask(loans.Offer(simmaster.__version__), loans.Terms)
                except LinkBroken:
                    continue
                except ConfigError as error:
                    refusal = refusal or error
                    continue
                if master.run in (None, terms.run):
                    links.push(attempt.pop_all())
                    return _Found(link, terms)
        if refusal is not None:
            raise refusal
        return None

    def _lend(self, name: str, masters: list[_Found]) -> None:
        """The master is told once the simulators have ended, so that none speaks after it has been dismissed."""
        links, cause = [master.link for master in masters], ""
        for link in links:
            link.tell(loans.Leave(self._simulators, ""))
        self._simulators = []
        try:
            with ExitStack() as resources:
                keepers = self._launch(name, Terms.read(masters[0].terms.experiment), links, resources)
                while True:
                    self._rest()
                    for keeper in keepers:
                        keeper.tick(self.check)
        except SimmasterError as error:
            cause = str(error)
            raise
        finally:
            for link in links:
                link.tell(loans.Leave(self._simulators, cause))

    def _launch(self, name: str, terms: Terms, links: list[MasterLink], resources: ExitStack) -> list[Keeper]:
        """A fleet for each master."""
        config, experiment, size = self._build(terms, resources)
        settings, processes, keepers = config.simulators, self._processes, []
        for number, link in enumerate(links):
            link.patience = min(_SILENT_SECONDS, settings.timeout_seconds)
            placement = self._lease(link, len(range(number, processes, len(links))), size)
            jobs = simulator_jobs(experiment, placement, name + f"-{number}" * (len(links) > 1))
            self._simulators += jobs
            (fleet := resources.enter_context(closing(ProcessFleet(jobs)))).launch(link.uplink)
            restarts = Restarts(settings.max_restarts, is_logged=False)
            keepers.append(Keeper(fleet, link, settings, terms.segment_steps, restarts))
        what = f"{processes * self.offer.groups * size:,} × {config.env.name}"
        where = ", ".join(link.address for link in links)
        _log.info("lending %s in %d process%s to %s.", what, processes, "es" * (processes > 1), where)
        return keepers

    @property
    def _processes(self) -> int:
        return self.offer.processes or usable_cores()

    def _build(self, terms: Terms, resources: ExitStack) -> tuple[Config, Experiment, int]:
        """The experiment from this machine's code, if that is the master's too; and the size of a group."""
        check_room_for_processes(self._processes)
        config, experiment = resources.enter_context(open_experiment(terms.config(self.offer.allow)))
        terms.check_origins(config.env)
        survey = find_survey(config, experiment, self.check)
        terms.check_spaces(cast := survey.cast(config))
        if survey.fixed_size and self.offer.group_size not in (None, survey.fixed_size):
            raise ConfigError(f"each vector environment of {survey.fixed_size} is a group. Leave --group-size out.")
        size = survey.fixed_size or self.offer.group_size or -(-config.env.count // (2 * self._processes))
        return config, replace(experiment, resumes=terms.resumes, cast=cast), size

    def _lease(self, link: MasterLink, processes: int, size: int) -> list[list[list[int]]]:
        """The numbers of the environments in each group of each process."""
        if not processes:
            _log.warning("the run has more ranks than this machine has processes, so %s gets none.", link.address)
            return []
        lease = link.ask(loans.Lend(processes * self.offer.groups * size), loans.Lease)
        numbers = itertools.count(lease.first, lease.stride)
        return [[list(itertools.islice(numbers, size)) for _ in range(self.offer.groups)] for _ in range(processes)]

    def _rest(self) -> None:
        for _ in range(10):
            self.check()
            time.sleep(_CALL_SECONDS / 10)


def _locator(target: str) -> Callable[[], list[Whereabouts]]:
    """What finds the masters now. A run folder need not exist yet."""
    path = Path(target).expanduser()
    if "://" in target or (re.fullmatch(r"[\w.*-]+:\d+|[\d.]+", target) and not path.is_dir()):
        try:
            address = Address.of_server(target).pair[0]
        except ValueError:
            raise ConfigError(
                f"--connect must be a run folder, or like tcp://HOST:5555, not {brief(target)}."
            ) from None
        return lambda: [Whereabouts([address])]
    folder = path.parent if path.name == address_file.NAME else path
    if not target or folder.is_file():
        raise ConfigError(f"--connect must be a run folder or an address, but {brief(target)} is neither.")
    return lambda: address_file.read_masters(folder)
