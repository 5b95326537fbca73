"""`--search`: Optuna chooses and prunes the trials, and the best settings are then rerun on fresh seeds."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.storages import RDBStorage
from optuna.trial import Trial, TrialState

from simmaster.comparison.curves import read_series
from simmaster.config.secrets import as_saved, expand_variables
from simmaster.config.yaml_text import dump
from simmaster.errors import ConfigError, RunError
from simmaster.files import write_output
from simmaster.report.text import number
from simmaster.rundir.logs import last_record
from simmaster.rundir.sweep_file import BEST_CONFIG, SweepRun
from simmaster.sweeps.grid import Settings, as_recorded, describe
from simmaster.sweeps.ranges import Range, SearchFile
from simmaster.sweeps.runner import Runner, Task
from simmaster.sweeps.scoring import check_is_logged, final_score

_STUDY = "simmaster"
_STAGES, _LOOKS = 10, 50  # Trials are compared at each tenth of the budget. Their logs are read at each fiftieth.
_STAGES_BEFORE_PRUNING, _TRIALS_BEFORE_PRUNING = 3, 4
_STATUSES = {TrialState.COMPLETE: "finished", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


def run_search(runner: Runner, file: SearchFile, fresh_seeds: int) -> None:
    """Run or resume the trials, write the best one's config, and train it and the starting config on fresh seeds."""
    record, first_seed = runner.record, runner.base.validated().run.seed
    extremes = [{key: value} for key, each in file.ranges.items() for value in each.extremes]
    runner.prepare([{}, *extremes], max(file.trials, 2 * fresh_seeds))
    runner.save()
    with _open_study(runner.folder / "study.db", file, first_seed) as (study, storage):
        search = _Search(runner, file, study, storage, first_seed)
        runner.train(search.tasks(), search.should_prune, search.tell)
        if not study.get_trials(False, [TrialState.COMPLETE]):
            raise RunError(f"no trial has a score. The last one's error: {record.runs[-1].error}")
        record.best, best = _name_of(study.best_trial.number), search.settings_of(study.best_trial.number)
    runner.display.say(f"The best trial is {record.best}, at {number(study.best_value)}, with {describe(best)}")
    tree = as_saved(expand_variables(runner.base.changed(best).tree))
    tree.get("run", {}).pop("dir", None)
    write_output(runner.folder / BEST_CONFIG, dump(tree).encode())
    tasks = []
    for seed in range(first_seed + file.trials, first_seed + file.trials + fresh_seeds):
        for group, settings in {"start": {}, "best": best}.items():
            run = SweepRun(name=f"{group}-seed={seed}", settings=as_recorded(settings), seed=seed, group=group)
            tasks.append(Task(record.enter(run), settings))
    runner.train(tasks)


@contextmanager
def _open_study(path: Path, file: SearchFile, seed: int) -> Iterator[tuple[optuna.Study, RDBStorage]]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        if not path.exists():  # It is made under another name, so that a kill cannot leave it half made.
            (partial := path.with_name(f".{path.name}.partial")).unlink(missing_ok=True)
            with _storage(partial) as storage:
                optuna.create_study(storage=storage, study_name=_STUDY, direction=file.direction)
            partial.replace(path)
        with _storage(path) as storage:
            begun = storage.get_n_trials(storage.get_study_id_from_name(_STUDY))  # A resume must not repeat its draws.
            at_random = min(10, max(_TRIALS_BEFORE_PRUNING, file.trials // 3))
            draws = int(np.random.default_rng([seed, begun]).integers(2**32))
            sampler = optuna.samplers.TPESampler(n_startup_trials=at_random, seed=draws)
            pruner = optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, _STAGES_BEFORE_PRUNING)
            yield optuna.load_study(study_name=_STUDY, storage=storage, sampler=sampler, pruner=pruner), storage
    finally:
        optuna.logging.set_verbosity(verbosity)


@contextmanager
def _storage(path: Path) -> Iterator[RDBStorage]:
    storage = RDBStorage("sqlite://", {"creator": lambda: sqlite3.connect(path, check_same_thread=False)})
    try:
        yield storage
    finally:
        storage.remove_session()
        storage.engine.dispose()


class _Search:
    """Connects a study's trials to a sweep's runs. Where they disagree, as after a kill, the study is right."""

    def __init__(self, runner: Runner, file: SearchFile, study: optuna.Study, storage: RDBStorage, seed: int) -> None:
        self._runner, self._file, self._study, self._storage, self._seed = runner, file, study, storage, seed
        self._metric, budget = str(runner.record.metric), runner.base.validated().run
        self._axis, self._budget = "seconds" if budget.seconds else "steps", float(budget.seconds or budget.steps or 1)
        self._trials: dict[str, Trial] = {}
        self._looks: dict[str, int] = {}

    def tasks(self) -> Iterator[Task]:
        """Yield the trials that had not ended, and then new ones, each chosen from all that is known by then."""
        begun = self._study.get_trials(False)
        for index in range(self._file.trials):
            if index >= len(begun):
                self._study.ask()
            settings, name = self.settings_of(index), _name_of(index)
            run = SweepRun(
                name=name, settings=as_recorded(settings), seed=self._seed + index, group=name, is_trial=True
            )
            run = self._runner.record.enter(run)
            if index < len(begun) and begun[index].state.is_finished():
                run.status = _STATUSES[begun[index].state]  # type: ignore[assignment]
                run.score = begun[index].value if run.score is None else run.score
                continue
            self._trials[name] = self._trial(index)
            try:
                self._runner.base.validated(settings)
            except ConfigError as error:  # Each value is valid, but not all of them together.
                run.status, run.error = "failed", str(error)
                self.tell(run)
            else:
                yield Task(run, settings)

    def settings_of(self, index: int) -> Settings:
        """Return a trial's settings, which Optuna chooses the first time that they are asked for."""
        trial = self._trial(index)
        return {key: _suggest(trial, key, each) for key, each in self._file.ranges.items()}

    def should_prune(self, run: SweepRun) -> bool:
        latest = last_record(self._runner.folder / run.name / "metrics.jsonl")
        look = int(_LOOKS * latest[self._axis] / self._budget) if latest else 0
        if not self._file.prune or look == self._looks.get(run.name, 0):
            return False
        self._looks[run.name] = look
        return self._report_stages(run) and self._trials[run.name].should_prune()

    def tell(self, run: SweepRun) -> None:
        """Give the study a trial's result."""
        folder, trial = self._runner.folder / run.name, self._trials[run.name]
        self._report_stages(run)
        run.score = final_score(folder, self._metric)
        if run.status == "finished" and run.score is None:
            if not self._study.get_trials(False, [TrialState.COMPLETE]):
                check_is_logged(folder, self._metric)
            run.status, run.error = "failed", f"it has no value of {self._metric}, as when no episode has ended."
        state = next(state for state, status in _STATUSES.items() if status == run.status)
        self._study.tell(trial, run.score if state == TrialState.COMPLETE else None, state)
        del self._trials[run.name]

    def _trial(self, index: int) -> Trial:
        study = self._storage.get_study_id_from_name(_STUDY)
        return Trial(self._study, self._storage.get_trial_id_from_study_id_trial_number(study, index))

    def _report_stages(self, run: SweepRun) -> bool:
        """Report the metric at each stage that the run has newly passed, and return whether there was any."""
        series, trial = read_series(self._runner.folder / run.name, self._metric), self._trials[run.name]
        places, known = getattr(series, self._axis), self._study.get_trials(False)[trial.number].intermediate_values
        stages = {stage: stage * self._budget / _STAGES for stage in range(1, _STAGES) if stage not in known}
        passed = {stage: at for stage, at in stages.items() if len(places) and places[0] <= at <= places[-1]}
        for stage, at in passed.items():
            trial.report(float(np.interp(at, places, series.values)), stage)
        return bool(passed)


def _name_of(index: int) -> str:
    return f"trial-{index:03}"


def _suggest(trial: Trial, key: str, allowed: Range) -> Any:
    if allowed.choices:  # Optuna can store only numbers and text, so it chooses an index.
        return allowed.choices[trial.suggest_categorical(key, range(len(allowed.choices)))]
    if allowed.whole:
        return trial.suggest_int(key, *allowed.extremes, log=bool(allowed.log))
    return allowed.fitted(trial.suggest_float(key, allowed.low, allowed.high, log=bool(allowed.log)))
