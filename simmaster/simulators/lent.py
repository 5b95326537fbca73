"""What a lender's processes do. Each looks the experiment's code up afresh, since the lender outlives edits to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from simmaster.config.policies import policies_importable
from simmaster.config.schema import Config
from simmaster.simulators.building import Survey, probe
from simmaster.simulators.cast import Cast
from simmaster.simulators.group import Experiment
from simmaster.simulators.placement import Groups
from simmaster.simulators.recipes import open_experiment
from simmaster.simulators.simulator import simulate
from simmaster.simulators.terms import Terms
from simmaster.wire.line import Uplink


def examine(terms: Terms, config: Config) -> Survey:
    """Refuse code that is not the master's, and otherwise build one environment to look at."""
    with open_experiment(config) as (_, experiment), policies_importable(config):
        terms.check_origins(config)
        return probe(experiment)


class Loan(NamedTuple):
    """An experiment that has been examined, and that names this machine's own code."""

    config: Config
    resumes: int
    cast: Cast

    @contextmanager
    def opened(self) -> Iterator[Experiment]:
        """In the process that will step it."""
        with open_experiment(self.config) as (_, experiment), policies_importable(self.config):
            yield replace(experiment, resumes=self.resumes, cast=self.cast)


def simulate_lent(name: str, loan: Loan, groups: Groups, uplink: Uplink, incarnation: int) -> None:
    """A lent simulator's job."""
    with loan.opened() as experiment:
        simulate(name, experiment, groups, uplink, incarnation)
