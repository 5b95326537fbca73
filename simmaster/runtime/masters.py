"""Building a run's learners and its master, for either family of algorithms."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch

from simmaster.config.algorithms import FiniteDifferencesConfig
from simmaster.errors import ConfigError
from simmaster.evolve.evolver import Evolver
from simmaster.evolve.master import Evolution, EvolvingMaster
from simmaster.launch.ranks import Rank
from simmaster.learn.collectives import Collectives, RankLost
from simmaster.learn.learner import Learner
from simmaster.runtime.capacity import check_room, most_clients
from simmaster.runtime.roster import Roster
from simmaster.simulators.placement import teams
from simmaster.training.learner_thread import AnyLearner
from simmaster.training.master import TrainingMaster
from simmaster.training.progress import Progress
from simmaster.training.run_master import RunMaster
from simmaster.training.scoreboard import Scoreboard
from simmaster.training.setup import Setup, TrainingSetup, most_clients_within_lag
from simmaster.training.subclass import MasterFactory
from simmaster.wire.endpoints import Pipes
from simmaster.wire.keys import MasterKeys

Built = tuple[Setup[Progress], RunMaster]


class Site(NamedTuple):
    """Where and how a master works."""

    pipes: Pipes
    keys: MasterKeys | None
    timeout_seconds: float
    device: torch.device
    resumes: int
    rank: Rank
    collectives: Collectives | None


def build_master(roster: Roster, site: Site, subclass: MasterFactory | None) -> Built:
    """It has bound its addresses, and must be stopped."""
    with _naming_exhaustion(site.device):
        learners = roster.build_learners(site.device, site.resumes, site.rank.number)
        needs = roster.footprint(learners, site.rank)
        spare = check_room(needs if site.device.type == "cpu" else {"steps": needs.get("steps", 0)})
        roster.restore(learners)
    if roster.config.evolves:
        return _evolving(roster, site, learners)
    setup = _for_segments(roster, site, {k: v for k, v in learners.items() if isinstance(v, Learner)}, spare)
    return setup, (subclass or TrainingMaster)(*site.pipes, setup)


def _evolving(roster: Roster, site: Site, learners: Mapping[str, AnyLearner]) -> Built:
    config, earlier, evolver = roster.config, roster.earlier, learners[roster.cast.lead]
    assert isinstance(evolver, Evolver)
    assert isinstance(config.algorithm, FiniteDifferencesConfig)
    steps = earlier.facts["steps"] if earlier else 0
    evolution = Evolution(evolver, config.algorithm, steps, config.run.steps)
    evolution.is_masked = earlier is not None and earlier.facts["masked"][roster.cast.lead]
    setup = Setup(roster.cast, learners, evolution, _scoreboard(roster, site), site.timeout_seconds, site.keys)
    return setup, EvolvingMaster(*site.pipes, setup)


def _for_segments(roster: Roster, site: Site, learners: Mapping[str, Learner], spare_bytes: int) -> TrainingSetup:
    config, cast, lead = roster.config, roster.cast, roster.configs[roster.cast.lead]
    with _naming_exhaustion(site.device):
        if site.collectives is not None:
            for learner in learners.values():  # Whatever each has drawn or loaded.
                learner.match_first_rank(site.collectives)
        dispatcher = roster.build_dispatcher(learners, site.resumes, site.collectives)
    # Only the leading policy's seats count. Too many of the run's own have been warned of already.
    share, crowd = site.rank.share(lead), math.inf
    if config.simulators.listen and (most := most_clients_within_lag(share)) >= share.env.count:
        crowd = most * sum(map(cast.seats, cast.spaces)) / cast.seats(cast.lead)
    return TrainingSetup(
        cast,
        learners,
        dispatcher,
        _scoreboard(roster, site),
        site.timeout_seconds,
        site.keys,
        config.env.info_keys,
        most_clients(lead, cast.spaces[cast.lead], spare_bytes // site.rank.local_of),
        crowd,
        teams(config.env.count, config.simulators.groups) if config.run.deterministic else None,
    )


def _scoreboard(roster: Roster, site: Site) -> Scoreboard:
    run, names = roster.config.run, list(roster.cast.spaces)
    target = None if site.rank.number else run.stop_at_return  # Only rank 0 hears of every episode.
    scoreboard = Scoreboard(names, run.return_window, target)
    if roster.earlier is not None:
        for name in names:
            scoreboard.restore(name, roster.earlier.facts_of(name))
    return scoreboard


@contextmanager
def _naming_exhaustion(device: torch.device) -> Iterator[None]:
    try:
        yield
    except RankLost:
        raise
    except (MemoryError, RuntimeError) as error:
        raise ConfigError(
            f"cannot build the policy and its memory on {device}: {error}\n"
            "Check algorithm.batch_size, policy.network_kwargs and run.device."
        ) from error
