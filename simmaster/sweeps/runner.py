"""`Runner`: training a sweep's runs, as many at once as the cores, the RAM and the GPUs allow."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from simmaster.config.loading import Draft
from simmaster.config.schema import Config
from simmaster.errors import ConfigError, RunError
from simmaster.launch.bootstrap import Ending
from simmaster.report.text import counted
from simmaster.rundir.logs import last_record, read_summary
from simmaster.rundir.sweep_file import SweepRecord, SweepRun
from simmaster.sweeps.display import SweepLines
from simmaster.sweeps.grid import Settings, describe
from simmaster.sweeps.jobs import Demand, SweepJob, ThisMachine, dry_run, train_until

_POLL_SECONDS = 0.1
_PARTING_SECONDS = 25.0  # For a run to save and end. A scheduler's SIGKILL follows its SIGTERM after about 30 s.
_RAM_SHARE = 0.9


class Task(NamedTuple):
    """A run to train with these `settings`: to its end, or until it has taken `pause_at` steps."""

    run: SweepRun
    settings: Settings
    pause_at: float = math.inf

    def mark_done(self) -> None:
        self.run.status, self.run.error = "finished" if self.pause_at == math.inf else "paused", None


@dataclass
class _Active:
    task: Task
    job: SweepJob
    deadline: float = math.inf
    """When it will be killed, if it has been asked to stop."""

    def ask_to_stop(self) -> None:
        if self.deadline == math.inf:
            self.deadline = time.monotonic() + _PARTING_SECONDS
            self.job.interrupt()

    def poll(self) -> Ending | None:
        return self.job.poll() or (Ending() if time.monotonic() > self.deadline else None)


@dataclass
class Runner:
    """Trains variations of the `base` config in `folder`, and keeps their statuses in `record`.

    `at_once` is the user's number of runs at a time, if they gave one. `check` is called often, and may raise.
    """

    base: Draft
    folder: Path
    record: SweepRecord
    place: ThisMachine
    at_once: int | None
    display: SweepLines
    check: Callable[[], None]
    _slots: int = 1
    _cores: int = 1
    _demand: Demand = field(default_factory=Demand)

    def prepare(self, variants: Sequence[Settings], runs: int) -> None:
        """Build each variant once, or raise `ConfigError`. Then share the machine among that many `runs` of them."""
        configs = [self.base.validated(each) for each in variants]
        asked = max(0 if each.run.cores == "auto" else each.run.cores for each in configs)
        self.display.say(f"Checking {counted(len(variants), 'combination')}")
        demands = self._dry_runs(variants, {} if asked else {"run.cores": 1})
        ram, gpus = max(each.ram for each in demands), max(each.gpus_seen for each in demands)
        gpus = max(gpus, self.place.gpus) if gpus else 0
        limits = {
            "the cores": math.inf if self.at_once else self.place.cores // (asked or 1),
            "the GPUs": gpus if gpus and not self.at_once else math.inf,
            "the RAM": _RAM_SHARE * self.place.ram / ram,
            "simulators.listen": 1 if any(each.simulators.listen for each in configs) else math.inf,
        }
        tightest = min(limits, key=limits.__getitem__)
        self._slots = max(1, int(min(limits[tightest], runs, self.at_once or math.inf)))
        share = self.place.cores // self._slots
        # A Ray node may have fewer cores than an equal share of the cluster's.
        self._cores = asked or (1 if self.place.assigns_gpus else max(1, share))
        reserved = min(self._cores, share or self.place.cores / self._slots)
        self._demand = Demand(ram, gpus, reserved, min(1, gpus / self._slots))
        why = f", as {tightest} allow{'' if tightest.endswith('s') else 's'}" if limits[tightest] < runs else ""
        self.display.say(f"Training {self._slots:,} at once{why}, each on {counted(self._cores, 'core')}")

    def is_done(self, task: Task) -> bool:
        """Whether a run's own summary says that it has got as far as the task asks."""
        summary = read_summary(self.folder / task.run.name)
        has_met_a_rule = summary.get("stop_reason") in ("steps", "stop_at_return")  # A resume would train no further.
        if has_met_a_rule and self._lacks_evaluation(task.run):
            return False
        is_early = summary.get("stop_reason") == "callback" and summary["steps"] < task.pause_at
        return summary.get("status") == "finished" and not (is_early and self.record.kind == "pbt")

    def train(
        self,
        tasks: Iterable[Task],
        should_prune: Callable[[SweepRun], bool] = lambda run: False,
        on_end: Callable[[SweepRun], None] = lambda run: None,
    ) -> None:
        """Train the tasks that are not done. Each is taken from `tasks` only when there is room for it."""
        active: dict[int, _Active] = {}
        waiting = self._undone(tasks, on_end)
        try:
            while True:
                for slot in (slot for slot in range(self._slots) if slot not in active):
                    if (task := next(waiting, None)) is not None:
                        active[slot] = self._start(task, slot)
                if not active:
                    return
                time.sleep(_POLL_SECONDS)
                self.check()
                for slot, each in list(active.items()):
                    if (ending := each.poll()) is not None:
                        self._end(active.pop(slot), ending, "pruned")
                        on_end(each.task.run)
                        self.save()
                    elif should_prune(each.task.run):
                        each.ask_to_stop()
                self.display.refresh()
        finally:
            self._stop(list(active.values()))

    def save(self) -> None:
        try:
            self.record.write(self.folder)
        except OSError as error:
            raise RunError(f"cannot write to {self.folder}: {error.strerror}.") from None

    def _lacks_evaluation(self, run: SweepRun) -> bool:
        """Whether a grid has gained an `eval` section since this run of it was trained."""
        is_evaluated = self.record.kind == "grid" and self.record.metric is not None
        return is_evaluated and last_record(self.folder / run.name / "eval.jsonl") is None

    def _dry_runs(self, variants: Sequence[Settings], changes: Settings) -> list[Demand]:
        demands, at_once = [], min(self.place.gpus or self.place.cores, self.at_once or self.place.cores)
        changes = changes | {"run.dir": str(self.folder / "trial")}  # Nothing is written there.
        for first in range(0, len(variants), at_once):
            jobs: list[tuple[Settings, SweepJob]] = []
            try:
                for each in variants[first : first + at_once]:
                    call = partial(dry_run, self.base.changed(each | changes).tree)
                    jobs.append((each, self.place.start("a check", call, Demand(gpus=min(1, self.place.gpus)))))
                for each, job in jobs:
                    while (ending := job.poll()) is None:
                        self.check()
                        time.sleep(_POLL_SECONDS / 2)
                    if ending.failure is not None:
                        raise ConfigError(f"with {describe(each)}: {ending.failure}" if each else ending.failure)
                    demands.append(ending.result)
            finally:
                for _, job in jobs:
                    job.kill()
        return demands

    def _undone(self, tasks: Iterable[Task], on_end: Callable[[SweepRun], None]) -> Iterator[Task]:
        for task in tasks:
            if self.is_done(task):
                task.mark_done()
                on_end(task.run)
            else:
                yield task

    def _start(self, task: Task, slot: int) -> _Active:
        run, folder = task.run, self.folder / task.run.name
        config = self.base.validated(task.settings)
        own = {"run.dir": str(folder), "run.seed": run.seed} | self._share_of(config, slot)
        # A resume would get the whole of `run.seconds` again, and so more time than the other runs.
        seconds = (config.run.seconds or math.inf) if folder.exists() else math.inf
        run.status, run.error = "running", None
        self.save()
        folder.mkdir(exist_ok=True)
        call = partial(train_until, self.base.changed(task.settings | own).tree, task.pause_at, seconds)
        self.display.started(run, config.run)
        return _Active(task, self.place.start(f"the run {run.name}", call, self._demand))

    def _share_of(self, config: Config, slot: int) -> Settings:
        share: Settings = {"run.cores": self._cores} if config.run.cores == "auto" else {}
        if self._demand.gpus_seen > 1 and not self.place.assigns_gpus and config.run.device in ("auto", "cuda"):
            share["run.device"] = f"cuda:{slot % self._demand.gpus_seen}"
        return share

    def _end(self, active: _Active, ending: Ending, if_asked: Literal["pruned", "interrupted"]) -> None:
        """Free a job, and record how its run ended. `if_asked` is its status if it was asked to stop."""
        active.job.kill()
        run = active.task.run
        if self.is_done(active.task):
            active.task.mark_done()
        elif active.deadline < math.inf:
            run.status = if_asked
        elif ending.failure is None and self.record.kind == "pbt":  # A callback of the user's has stopped it.
            active.task.mark_done()
        else:
            run.status, run.error = "failed", ending.failure or "a signal from outside the sweep stopped it."
        self.display.ended(run)

    def _stop(self, active: Sequence[_Active]) -> None:
        try:
            for each in active:
                each.ask_to_stop()
            if active:
                self.display.say(f"Saving {counted(len(active), 'run')}. The same command carries on from here.")
            for each in active:
                while (ending := each.poll()) is None:
                    time.sleep(_POLL_SECONDS)
                self._end(each, ending, "interrupted")
        finally:
            for each in active:
                each.job.kill()
        self.save()
