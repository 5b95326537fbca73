"""`--pbt`: population-based training (Jaderberg et al. 2017), in generations that all the members end together.

Between generations no member is running, so one copies another's weights by a change to its own checkpoint.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from simmaster.config.loading import Draft, value_in
from simmaster.errors import ConfigError, RunError, brief
from simmaster.report.text import number
from simmaster.rundir.checkpoint_file import LIVE_STATE, USER_STATE, read_newest, write_checkpoint
from simmaster.rundir.logs import read_summary
from simmaster.rundir.resume import can_change
from simmaster.rundir.sweep_file import Standing, SweepRun
from simmaster.sweeps.grid import Settings
from simmaster.sweeps.ranges import PopulationFile, Range
from simmaster.sweeps.runner import Runner, Task
from simmaster.sweeps.scoring import check_is_logged, final_score

_MEMBERS, _GENERATIONS = 4, 10
_SELECTED = 0.3  # The share at the top that is left alone, and that at the bottom which is replaced.
_SCORES = ("returns", "return_mean", "infos")
_LEARNED = ("policy.", "algorithm.", "optimizer.", "lr_factor")


def first_members(base: Draft, file: PopulationFile, variants: Sequence[Settings]) -> list[SweepRun]:
    """Return the members as they begin: with the grid's values in turn, or else the config's, or else random ones."""
    config = base.validated()
    if config.run.seconds is not None:
        raise ConfigError("run.seconds cannot be used with --pbt, whose generations are counted in steps.")
    for key in file.ranges:
        if not can_change(config, key) or key.startswith("run."):
            raise ConfigError(f"{key} cannot have a range in --pbt, since it cannot change during a run. Use --search.")
    if unranged := variants[0].keys() - file.ranges.keys():
        raise ConfigError(f"with --pbt the grid gives the members' first values, so {min(unranged)} needs a range.")
    by_default = len(variants) if len(variants) > 1 else _MEMBERS
    count = by_default if file.population == "auto" else file.population
    if count < len(variants):
        raise ConfigError(f"population is {count}, which is too few for the grid's {len(variants)} combinations.")
    members, rng = [], np.random.default_rng(config.run.seed)
    for index in range(count):
        chosen = variants[index % len(variants)]
        if unsuited := [key for key, value in chosen.items() if not _suits(value, file.ranges[key])]:
            raise ConfigError(f"the grid gives {unsuited[0]} {brief(chosen[unsuited[0]])}, which its range lacks.")
        given = {key: value_in(base.tree, tuple(key.split("."))) for key in file.ranges} | chosen
        settings = {
            key: each if _suits(each, file.ranges[key]) else file.ranges[key].draw(rng) for key, each in given.items()
        }
        name = f"member-{index}"
        members.append(SweepRun(name=name, settings=settings, seed=config.run.seed + index, group=name))
    return members


def run_population(runner: Runner, file: PopulationFile) -> None:
    """Train or resume the record's members, one generation at a time, and record which is the best at the end."""
    record, config = runner.record, runner.base.validated()
    members, budget = record.runs, config.run.steps
    every = math.ceil(budget / _GENERATIONS) if file.every_steps == "auto" else file.every_steps
    if record.best is not None and any(member.status == "failed" for member in members):
        record.best, record.generations = None, record.generations[:-1]  # The last one is tried again.
    if record.best is None:
        runner.prepare([member.settings for member in members], len(members))
    while record.best is None:
        # A member stops only at a report, which may be past several multiples of `every`. All must train again.
        pause_at = (_furthest(record.generations[-1] if record.generations else {}) // every + 1) * every
        runner.train(Task(member, member.settings, pause_at if pause_at < budget else math.inf) for member in members)
        standings = {member.name: _standing(runner, member) for member in members}
        generation = len(record.generations) + 1
        ranked = sorted(members, key=lambda each: math.inf if each.score is None else -file.sign * each.score)
        if all(member.status == "failed" for member in members):
            raise RunError(f"every member has failed. The first one's error: {members[0].error}")
        if ranked[0].score is None:
            check_is_logged(runner.folder / ranked[0].name, str(record.metric))
        winners = [each for each in ranked if _has_met_the_target(runner.folder / each.name)]
        if winners or pause_at >= budget:
            record.best = (winners or ranked)[0].name
            for member in members:
                member.status = "finished" if member.status == "paused" else member.status
        elif ranked[0].score is not None and _furthest(standings) < budget:
            # A kill from here until the save repeats these same steps, since they follow from the logs and the seed.
            _select(runner.folder, ranked, standings, file, np.random.default_rng([config.run.seed, generation]))
        record.generations.append(standings)
        runner.save()
        copies = "".join(f"; {name} copies {each.donor}" for name, each in standings.items() if each.donor)
        runner.display.say(f"Generation {generation}: {ranked[0].name} leads with {number(ranked[0].score)}{copies}")


def _furthest(standings: dict[str, Standing]) -> int:
    return max((each.steps for each in standings.values()), default=0)


def _has_met_the_target(member: Path) -> bool:
    return read_summary(member).get("stop_reason") == "stop_at_return"


def _suits(value: Any, allowed: Range) -> bool:
    return value in allowed.choices if allowed.choices else type(value) in (int, float)


def _standing(runner: Runner, member: SweepRun) -> Standing:
    folder = runner.folder / member.name
    member.score = final_score(folder, str(runner.record.metric)) if member.status != "failed" else None
    return Standing(steps=read_summary(folder).get("steps", 0), score=member.score, settings=member.settings)


def _select(
    folder: Path, ranked: list[SweepRun], standings: dict[str, Standing], file: PopulationFile, rng: np.random.Generator
) -> None:
    """Give each of the worst members the weights and settings of one of the best. Then mutate all but the best."""
    count = max(1, int(_SELECTED * len(ranked)))
    best = [member for member in ranked[:count] if member.score is not None]
    for member in ranked[len(best) :]:
        donor, settings = best[rng.integers(len(best))], member.settings
        is_behind = member.score is None or (member in ranked[-count:] and member.score != donor.score)
        if is_behind:
            settings = donor.settings
            if take_over(folder / member.name, folder / donor.name):
                standings[member.name].donor = donor.name
        member.settings = {key: each.mutate(settings[key], rng) for key, each in file.ranges.items()}


def take_over(member: Path, donor: Path) -> bool:
    """Put the donor's weights, optimiser and normalisers in the member's newest checkpoint, or return False.

    The donor's recent episodes and the states of the user's objects come too, since they belong with those weights.
    The member keeps its own counters, logs and replay buffer.
    """
    ours, theirs = (read_newest(each / "checkpoints") for each in (member, donor))
    if ours is None or theirs is None or not ours.facts["steps"]:
        return False
    tensors = {name: each for name, each in ours.tensors("").items() if _is_own(name)}
    tensors |= {name: each for name, each in theirs.tensors("").items() if _is_learned(name)}
    for name in ours.facts["spaces"]:
        own = ours.facts["policies"][name] if "policies" in ours.facts else {}
        own |= {key: theirs.facts_of(name)[key] for key in _SCORES}
    scores = {key: theirs.facts[key] for key in _SCORES}
    if tensors.pop(LIVE_STATE, None) is not None:
        ours.facts |= {"has_live_state": False, "why_inexact": f"it has copied the weights of {donor.name}."}
    write_checkpoint(ours.path, ours.facts | scores, tensors, theirs.user_states())
    return True


def _is_learned(name: str) -> bool:
    return not name.startswith(USER_STATE) and name.partition("/")[2].startswith(_LEARNED)


def _is_own(name: str) -> bool:
    return not name.startswith(USER_STATE) and not _is_learned(name)
