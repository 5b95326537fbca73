"""`sweep`: the public function that trains a grid, a search or a population in one folder, or carries one on."""

import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from simmaster.comparison.results import Comparison
from simmaster.comparison.tables import as_plain_text, tables_of
from simmaster.config.loading import Draft, Source, dump_config, overridden_keys, read_draft
from simmaster.config.schema import SimulatorsConfig
from simmaster.config.values import Count
from simmaster.errors import ConfigError, brief, require
from simmaster.files import FilePath, shortened
from simmaster.launch.limits import usable_cores
from simmaster.launch.ranks import Rank
from simmaster.report.unblocked import output_unblocked
from simmaster.rundir.lock import lock_folder
from simmaster.rundir.sweep_file import BEST_CONFIG, SWEEP_FILE, SweepRecord, SweepRun
from simmaster.rundir.trust import open_config
from simmaster.runtime.signals import Signals
from simmaster.simulators.ray_cluster import open_cluster
from simmaster.sweeps.carrying_on import carried_on, warn_of_kept_runs
from simmaster.sweeps.display import count_statuses, open_sweep_display
from simmaster.sweeps.grid import MOST_RUNS, Settings, as_recorded, checked_grid, combinations, folder_name
from simmaster.sweeps.jobs import ThisMachine
from simmaster.sweeps.population import first_members, run_population
from simmaster.sweeps.ranges import PopulationFile, RangesFile, SearchFile, read_ranges
from simmaster.sweeps.runner import Runner, Task
from simmaster.sweeps.scoring import best_by, final_score, with_fair_scores

_FRESH_SEEDS = 5


def sweep(
    config: Source,
    overrides: Mapping[str, Any] | None = None,
    *,
    dir: FilePath,
    grid: Mapping[str, Any] | None = None,
    seeds: int | None = None,
    search: Source | None = None,
    pbt: Source | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    progress: bool = False,
    trust: bool = False,
) -> dict[str, Any]:
    """Train many runs, each in a folder of its own under `dir`. The same call carries on after any interruption.

    `config` and `overrides` are as for `train`. `grid` maps dotted keys to lists of values, and each combination is
    run on `seeds` seeds. `search` instead has Optuna choose from ranges, and `pbt` trains a population; each is a
    YAML file or its contents. `jobs` is the number of runs at once, by default as many as the machine allows.
    `ray` is the address of a Ray cluster to run them on, or "auto" or "local".

    The result has `runs`, each with its `name`, `dir`, `settings`, `seed`, `status` and `error`. A failed run stops
    no other and raises nothing. For a search or a population, `best` is the winner's entry.
    Raises `ConfigError` before any run starts, and `KeyboardInterrupt` once a signal has saved and stopped them all.
    """
    try:
        seeds, jobs = TypeAdapter(tuple[Count | None, Count | None]).validate_python((seeds, jobs))
    except ValidationError:
        raise ConfigError(
            f"seeds and jobs must be whole numbers from 1, not {brief(seeds)} and {brief(jobs)}."
        ) from None
    axes = checked_grid(grid or {})
    plan = _plan(config, dict(overrides or {}), axes, seeds, search, pbt, trust)
    with ExitStack() as resources:
        enter = resources.enter_context
        enter(output_unblocked())
        signals = enter(Signals())
        folder = enter(lock_folder(os.fspath(dir), must_be_new=False, key="--dir")).path
        record = carried_on(folder, plan.record)
        warn_of_kept_runs(folder, record, map(plan.base.changed, combinations(axes)))
        display = open_sweep_display(folder, record, progress)
        runner = Runner(plan.base, folder, record, enter(_open_place(ray)), jobs, display, signals.check)
        try:
            with closing(display):
                _train(runner, plan, seeds)
        finally:
            comparisons = _report(runner) if (folder / SWEEP_FILE).exists() else []
        if comparisons:
            display.say(f"\n{as_plain_text(tables_of(comparisons[0]), comparisons[0].notes)}\n")
        if isinstance(plan.file, SearchFile) and comparisons:
            display.say(_verdict(comparisons[0], plan.file, folder))
        elif record.best is not None:
            display.say(f"The best is {shortened(folder / record.best)}")
        display.say(f"Runs: {count_statuses(record)}. Report {shortened(folder / 'report.html')}")
    runs = {run.name: {"dir": str(folder / run.name), **run.model_dump()} for run in record.runs}
    return {"dir": str(folder), "runs": list(runs.values()), "best": runs.get(record.best or "")}


class _Plan(NamedTuple):
    """A validated sweep. `settings` has the true values for each of a grid's runs, which `record` may hide."""

    base: Draft
    record: SweepRecord
    file: RangesFile | None
    settings: dict[str, Settings]


def _plan(
    config: Source,
    overrides: Settings,
    grid: dict[str, list[Any]],
    seeds: int | None,
    search: Source | None,
    pbt: Source | None,
    trust: bool,
) -> _Plan:
    _refuse_conflicts({".".join(key) for key in overridden_keys(overrides)}, grid, seeds, search, pbt)
    base, variants = read_draft(config).changed(overrides), combinations(grid)
    configs = [base.validated(each, "--grid") for each in variants]
    open_config(config, overrides | variants[0], trust)  # This refuses the code in someone else's run.
    definition: dict[str, Any] = {"grid": as_recorded(grid)}
    record = SweepRecord(kind="grid", config=dump_config(configs[0]), definition=definition)
    record.metric = best_by(configs[0]) or ("eval/return_mean" if all(each.eval for each in configs) else None)
    if search is None and pbt is None:
        if len(variants) * (seeds or 1) > MOST_RUNS:
            raise ConfigError(f"that is {len(variants) * (seeds or 1):,} runs, and a sweep may have {MOST_RUNS:,}.")
        settings = {}
        for repeat in range(seeds or 1):  # Every combination has one seed before any has two.
            for number, (each, own) in enumerate(zip(variants, configs, strict=True), 1):
                settings[name := folder_name(number, each, seed := own.run.seed + repeat)] = each
                record.runs.append(SweepRun(name=name, settings=as_recorded(each), seed=seed))
        return _Plan(base, record, None, settings)
    file = read_ranges(search, SearchFile) if search is not None else read_ranges(pbt or {}, PopulationFile)
    file = file.fitted_to(base)
    base, record.metric = with_fair_scores(base, file)
    record.kind = "search" if search is not None else "pbt"
    record.definition |= as_recorded(file.model_dump(exclude={"metric"}))
    record.runs = first_members(base, file, variants) if isinstance(file, PopulationFile) else []
    return _Plan(base, record, file, {})


def _refuse_conflicts(overridden: set[str], grid: Settings, seeds: int | None, search: object, pbt: object) -> None:
    hidden = [f"{outer} before {key}" for key, outer in itertools.combinations(grid, 2) if key.startswith(f"{outer}.")]
    for is_wrong, problem in (
        (hidden, f"put the grid's {min(hidden, default='')}, which it would otherwise replace."),
        ("run.dir" in {*overridden, *grid}, "a sweep names its runs' folders itself. Leave out run.dir."),
        (both := overridden & grid.keys(), f"{min(both, default='')} is both in the grid and an override."),
        ("run.seed" in grid and seeds, "give either run.seed in the grid or --seeds, not both."),
        (search is not None and pbt is not None, "give either --search or --pbt, not both."),
        (search is not None and grid, "--search cannot be used with --grid. List those values as choices in its file."),
        (pbt is not None and seeds, "--seeds cannot be used with --pbt. Set `population` in its file."),
        (Rank.from_environment().of > 1, "a sweep cannot be started by torchrun. It shares out the GPUs itself."),
    ):
        if is_wrong:
            raise ConfigError(problem)
    if search is not None:
        require("--search", "optuna", {"optuna": "optuna"})


@contextmanager
def _open_place(ray: str | None) -> Iterator[ThisMachine]:
    if ray is None:
        yield ThisMachine()
        return
    try:
        with ExitStack() as cluster:
            settings = SimulatorsConfig(launcher="ray", ray_address=ray, processes=usable_cores())
            cluster.enter_context(open_cluster(settings, Rank()))
            joined = cluster.pop_all()
    except ConfigError as error:
        raise ConfigError(str(error).replace("simulators.ray_address", "--ray")) from None
    with joined:
        from simmaster.sweeps.ray_jobs import RayNodes

        yield RayNodes()


def _train(runner: Runner, plan: _Plan, seeds: int | None) -> None:
    record = runner.record
    if isinstance(plan.file, SearchFile):
        from simmaster.sweeps.search import run_search

        run_search(runner, plan.file, seeds or _FRESH_SEEDS)
    elif isinstance(plan.file, PopulationFile):
        run_population(runner, plan.file)
    else:
        tasks = [Task(run, plan.settings[run.name]) for run in record.runs]
        if undone := {id(task.settings): task.settings for task in tasks if not runner.is_done(task)}:
            runner.prepare(list(undone.values()), len(tasks))
        runner.train(tasks)


def _verdict(fresh_seeds: Comparison, file: SearchFile, folder: Path) -> str:
    """Say whether a search's best settings have beaten the starting ones on fresh seeds."""
    means = {group.variant: group.mean.value for group in fresh_seeds.groups}
    best, start = means.get("best"), means.get("start")
    has_won = best is not None and (start is None or file.sign * best > file.sign * start)
    outcome = "scored better than" if has_won else "did not score better than"
    return f"On fresh seeds, {shortened(folder / BEST_CONFIG)} {outcome} the settings that you started with."


def _report(runner: Runner) -> list[Comparison]:
    """Write the sweep's page, and return the comparisons on it, the main one first."""
    from simmaster.sweeps.page import compare_by_scores, write_page  # Only now is matplotlib's RAM needed.

    for run in runner.record.runs:
        if not run.is_trial and run.status == "finished":
            run.score = final_score(runner.folder / run.name, runner.record.metric or "return_mean")
    runner.save()
    write_page(runner.folder, runner.record, comparisons := compare_by_scores(runner.folder, runner.record))
    return comparisons
