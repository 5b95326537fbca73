"""`Graph`: a minibatch's gather, loss and gradients as one shared library, and the tensors that it takes."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from simmaster.algorithms.minibatch import StepsWithTargets
from simmaster.learn.objective import LossReport, Objective
from simmaster.policy.tensors import Tensors
from simmaster.spaces.nests import map_arrays


class Result(NamedTuple):
    """A minibatch's loss and metrics, and the gradient of each parameter that has one."""

    report: LossReport
    gradients: Tensors


class GraphFile(NamedTuple):
    """A library that returns the sum of its gradients, the loss, the KL estimate, the `terms` and the `gradients`."""

    path: Path
    terms: list[str]
    gradients: list[str]


class Graph:
    """A compiled gradient step, loaded into this process without importing torch's compiler."""

    def __init__(self, file: GraphFile) -> None:
        self._terms, self._gradients = file.terms, file.gradients
        self._runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(file.path), 1)

    def run(self, inputs: list[Tensor], index: Tensor) -> Result | None:
        """Compute a step without the interpreter lock, or return None if its loss or a gradient is not finite.

        Nothing here checks that the tensors are laid out as they were for the compiler.
        """
        total, loss, approx_kl, *rest = self._runner.run([*inputs, index.contiguous()])
        if not math.isfinite(total.item() + loss.item()):
            return None
        terms, gradients = rest[: len(self._terms)], rest[len(self._terms) :]
        report = LossReport(loss, dict(zip(self._terms, terms, strict=True)), approx_kl)
        return Result(report, dict(zip(self._gradients, gradients, strict=True)))


def graph_inputs(objective: Objective, batch: StepsWithTargets) -> list[Tensor]:
    """List the tensors that a graph takes before the index: parameters, buffers, scheduled keys and columns."""
    inputs: list[Tensor] = [*objective.parameters(), *objective.buffers()]
    for key in objective.algorithm._scheduled_keys:
        inputs.append(torch.as_tensor(getattr(objective.algorithm, key), dtype=torch.float32))
    map_arrays(lambda column: inputs.append(column.contiguous()), vars(batch))
    return inputs


def layout_of(batch: StepsWithTargets) -> str:
    """Describe the names, order, shapes and dtypes of a batch's columns. A graph fits only one layout."""
    return repr(map_arrays(lambda column: [*column.shape, column.dtype], vars(batch)))
