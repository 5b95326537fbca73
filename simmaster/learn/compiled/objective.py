"""`CompiledObjective`: has a gradient step compiled beside training, and uses it for as long as it matches torch."""

import logging
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from simmaster.algorithms.minibatch import StepsWithTargets
from simmaster.launch.countdown import Countdown
from simmaster.launch.pickling import pickle_for_child
from simmaster.launch.process import Process
from simmaster.launch.reaper import start_reaper
from simmaster.learn.compiled.building import build_in_child, summary
from simmaster.learn.compiled.constants import Constants, NotCompilable, constants_of, difference
from simmaster.learn.compiled.graph import Graph, GraphFile, Result, graph_inputs, layout_of
from simmaster.learn.objective import Backward, LossReport, Objective

log = logging.getLogger("simmaster")

SECONDS_BEFORE_COMPILING = 15.0
"""The time spent on minibatches of one shape after which it is compiled, on a core that the learner leaves idle."""
TRIAL_STEPS = 8
"""The number of steps in a row on which the graph must match plain torch before its results are used."""
STEPS_BETWEEN_CHECKS = 101  # A prime, so that the checks fall on every minibatch of an update in turn.
_MOST_MISMATCHES = 2  # In one trial. Rounding can put a row on the other side of a clip or a ReLU.
_NICENESS = 10
_POLL_SECONDS, _MOST_SECONDS_TO_WAIT = 0.05, 1800.0


class CompiledObjective:
    """A faster `Objective.backward` for one shape of minibatch. Any failure is logged, and leaves the usual one.

    With `wait`, training waits for a compilation at the first minibatch, and no decision depends on timing. Meanwhile
    it calls `keep_waiting` often, and gives up if that returns false. Without `wait`, it compiles in the background
    after `SECONDS_BEFORE_COMPILING`.
    """

    def __init__(self, objective: Objective, wait: bool, keep_waiting: Callable[[], bool] = lambda: True) -> None:
        self.in_use = False
        """Whether the graph has passed its trial, and has not been dropped since."""
        self._objective, self._wait, self._keep_waiting = objective, wait, keep_waiting
        self._is_closed = False
        self._seconds_by_shape = defaultdict[tuple[str, int], float](float)
        self._child: Process | None = None
        self._child_and_files = ExitStack()
        self._graph: Graph | None = None
        self._constants: Constants = []
        self._layout, self._rows = "", 0
        self._unchecked_steps = self._matches = self._mismatches = 0
        self._savings: list[float] = []
        self._overhead = 0.0
        """The seconds that `speed_up` takes, for each gradient step."""

    def speed_up(self, batch: StepsWithTargets, usual: Backward) -> Backward:
        """Return the function to use in place of `usual` for one update's gradient steps."""
        try:
            if self._child is not None and self._child.wait():
                self._load(self._child)
            if self._graph is not None and layout_of(batch) == self._layout:
                return self._prepare(batch, usual)
        except Exception as error:
            self._give_up(summary(error))
        return partial(self._step_before_compiling, usual, batch, layout_of(batch)) if self._may_start else usual

    def close(self) -> None:
        """End any compilation, remove its files, and leave every later step to the usual function."""
        self._is_closed, self.in_use, self._graph = True, False, None
        self._end_child()

    # Getting a graph.

    @property
    def _may_start(self) -> bool:
        return not self._is_closed and self._child is None and self._graph is None

    def _step_before_compiling(
        self, usual: Backward, batch: StepsWithTargets, layout: str, index: Tensor
    ) -> LossReport:
        began, shape = time.perf_counter(), (layout, len(index))
        report = usual(index)
        self._seconds_by_shape[shape] += time.perf_counter() - began
        if self._may_start and (self._wait or self._seconds_by_shape[shape] >= SECONDS_BEFORE_COMPILING):
            self._layout, self._rows = shape
            try:
                self._compile(batch, index)
            except Exception as error:
                self._give_up(summary(error))
        return report

    def _compile(self, batch: StepsWithTargets, index: Tensor) -> None:
        if not shutil.which(compiler := os.environ.get("CXX", "g++")):
            raise NotCompilable(f"there is no C++ compiler ({compiler})")
        self._constants = constants_of(self._objective, graph_inputs(self._objective, batch))
        job = pickle_for_child((self._objective, batch, index, self._constants))
        folder = self._child_and_files.enter_context(tempfile.TemporaryDirectory(prefix="simmaster-"))
        self._child_and_files.enter_context(start_reaper('rm -rf -- "$1"', folder))
        child = self._child = Process("the compiler", partial(build_in_child, job, Path(folder)))
        self._child_and_files.callback(child.kill)
        if self._wait:
            self._wait_for(child)
        else:
            os.setpriority(os.PRIO_PROCESS, child.pid, max(_NICENESS, os.nice(0)))

    def _wait_for(self, child: Process) -> None:
        log.info("compiling %s, which may take a minute.", self._objective.loss_name)
        patience = Countdown(_MOST_SECONDS_TO_WAIT)
        while not child.wait(_POLL_SECONDS):
            if not self._keep_waiting():
                self.close()
                return
            if patience.expired():
                raise NotCompilable(f"the compiler has not finished in {_MOST_SECONDS_TO_WAIT:g} s")
        self._load(child)

    def _load(self, child: Process) -> None:
        if not isinstance(child.result, GraphFile):
            raise NotCompilable(child.result or f"the compiler failed: {child.failure}")
        self._graph = Graph(child.result)
        self._end_child()

    def _end_child(self) -> None:
        self._child = None
        with suppress(OSError):
            self._child_and_files.close()

    def _give_up(self, reason: str) -> None:
        self.close()
        level = logging.WARNING if self._wait else logging.INFO
        log.log(level, "training goes on without compiling %s: %s.", self._objective.loss_name, reason)

    # Using it.

    def _prepare(self, batch: StepsWithTargets, usual: Backward) -> Backward:
        began, inputs = time.perf_counter(), graph_inputs(self._objective, batch)
        if path := difference(self._constants, constants_of(self._objective, inputs)):
            raise NotCompilable(f"{path} changes during the run")
        parameters = dict(self._objective.named_parameters())
        steps = self._objective.algorithm._settings.epochs * len(batch.state) / self._rows
        self._overhead = (time.perf_counter() - began) / steps
        return partial(self._compiled_step, usual, inputs, parameters)

    def _compiled_step(
        self, usual: Backward, inputs: list[Tensor], parameters: dict[str, torch.nn.Parameter], index: Tensor
    ) -> LossReport:
        if self._graph is None or len(index) != self._rows:
            return usual(index)
        began = time.perf_counter()
        try:
            result = self._graph.run(inputs, index)
        except RuntimeError as error:
            self._give_up(summary(error))
            return usual(index)
        if result is not None and self._unchecked_steps:
            self._unchecked_steps -= 1
            for name, parameter in parameters.items():
                parameter.grad = result.gradients.get(name)
            return result.report
        between = time.perf_counter()
        report = usual(index)
        saving = (time.perf_counter() - between) - (between - began) - self._overhead
        gradients = {name: each.grad for name, each in parameters.items() if each.grad is not None}
        self._judge(result is not None and _are_close(result, Result(report, gradients)), saving)
        return report

    def _judge(self, is_match: bool, saving: float) -> None:
        """Count one comparison with the usual function. A mismatch starts the trial again."""
        self._matches = self._matches + 1 if is_match else 0
        self._mismatches += not is_match
        self._unchecked_steps = 0
        if not self.in_use:
            self._savings.append(saving)
        if self._mismatches > _MOST_MISMATCHES:
            self._give_up("the compiled results differ from plain torch's")
        elif self._matches >= TRIAL_STEPS:
            self._mismatches, self._unchecked_steps = 0, STEPS_BETWEEN_CHECKS - 1
            if not self.in_use:
                self._adopt()

    def _adopt(self) -> None:
        if self._wait or statistics.median(self._savings) > 0:
            self.in_use = True
            log.info("%s now runs as a compiled graph.", self._objective.loss_name)
        else:
            self._give_up("the compiled graph is no faster")


def _are_close(ours: Result, theirs: Result) -> bool:
    """Return whether two results differ by no more than rounding explains."""
    if ours.report.terms.keys() != theirs.report.terms.keys() or ours.gradients.keys() != theirs.gradients.keys():
        return False
    compiled, plain = [
        torch.stack([report.loss, report.approx_kl, *(report.terms[name] for name in ours.report.terms)]).double()
        for report in (ours.report, theirs.report)
    ]
    errors = torch.stack([(ours.gradients[name] - each).norm() for name, each in theirs.gradients.items()])
    norms = torch.stack([each.norm() for each in theirs.gradients.values()])
    gradients_match = bool((errors <= 3e-3 * norms + 1e-5 * norms.max()).all())
    return gradients_match and torch.allclose(compiled, plain, rtol=1e-3, atol=1e-5, equal_nan=True)
