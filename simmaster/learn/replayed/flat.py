"""`FlatNetwork`: a torch MLP whose tensors become views of flat arrays, so that kernels can train it in place."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from simmaster.kernels import blocks
from simmaster.kernels.adam import AdamPlan, adam_step
from simmaster.kernels.plans import ABSENT, BATCH_NORM, LAYER_NORM, BlockPlan, Matrix, Vector, table
from simmaster.learn.optimizer import Adam
from simmaster.policy.actor_and_q import BatchNorm

WHOLE, TRUNK, HEAD = slice(None), slice(-1), slice(-1, None)
"""Which of a network's blocks to run."""


def flatten(tensors: Sequence[Tensor]) -> Vector:
    """Move tensors into one array, and return it. They keep their values, and change whenever it does."""
    flat = torch.cat([torch.empty(0), *(each.detach().reshape(-1) for each in tensors)])
    for tensor, view in zip(
        tensors, torch.split(flat, [each.numel() for each in tensors]) if tensors else (), strict=True
    ):
        tensor.data = view.view(tensor.shape)
    return flat.numpy()


class FlatParameters:
    """Parameters in one flat array, which Adam steps together. Without `adam` they are not trained."""

    def __init__(self, parameters: Sequence[Tensor], adam: Adam | None) -> None:
        self.weights = flatten(parameters)
        if adam is not None:
            names: dict[Tensor, str] = {parameter: name for name, parameter in adam.parameters.items()}
            self._averages, self._squares, self._steps = map(flatten, adam.states_of([names[p] for p in parameters]))
            self._adam, self.gradient = adam, np.zeros_like(self.weights)

    def step(self, lr: float, max_norm: float = math.inf) -> None:
        """Take Adam's step on `gradient`, or raise `FloatingPointError` and change nothing if that is not finite."""
        if not math.isfinite(norm := math.sqrt(np.dot(self.gradient, self.gradient))):
            raise FloatingPointError
        self._steps += 1
        plan = AdamPlan._make(
            map(float, (lr, *self._adam.betas, self._adam.epsilon, self._adam.weight_decay, max_norm))
        )
        adam_step(plan, int(self._steps[0]), norm, self.gradient, self.weights, self._averages, self._squares)


class Pass(NamedTuple):
    """A forward pass's outputs, and what its backward pass needs."""

    outputs: Matrix
    tape: Vector
    inputs: Matrix
    part: slice
    training: bool


class FlatNetwork(FlatParameters):
    """An MLP for the kernels: dense layers, each optionally followed by a normalisation and a ReLU."""

    def __init__(self, layers: Iterable[nn.Module], adam: Adam | None = None) -> None:
        plans: list[BlockPlan] = []
        parameters: list[Tensor] = []
        statistics: list[Tensor] = []

        def place(among: list[Tensor], *tensors: Any) -> int:
            start = sum(each.numel() for each in among)
            among += [each for each in tensors if each is not None]
            return ABSENT if tensors[0] is None else start

        for layer in layers:
            if isinstance(layer, nn.Linear):
                weight, bias = place(parameters, layer.weight), place(parameters, layer.bias)
                plans.append(BlockPlan(layer.in_features, layer.out_features, weight, bias))
            elif isinstance(layer, BatchNorm | nn.LayerNorm):
                plan = plans.pop() if plans else BlockPlan(len(layer.weight), len(layer.weight))
                plan = plan._replace(
                    norm=LAYER_NORM, gain=place(parameters, layer.weight, layer.bias), epsilon=layer.eps
                )
                if isinstance(layer, BatchNorm):
                    start = place(statistics, layer.running_mean, layer.running_var)
                    plan = plan._replace(norm=BATCH_NORM, statistics=start, momentum=layer.momentum)
                plans.append(plan)
            else:
                plans[-1] = plans[-1]._replace(relu=True)
        super().__init__(parameters, adam)
        self._blocks, self._statistics = table(BlockPlan, plans), flatten(statistics)

    def forward(self, inputs: Matrix, part: slice = WHOLE, training: bool = False) -> Pass:
        outputs, tape = blocks.forward(self._blocks[part], self.weights, self._statistics, inputs, training)
        return Pass(outputs, tape, inputs, part, training)

    def backward(self, done: Pass, d_outputs: Matrix, is_for_weights: bool = True) -> Matrix:
        """Return the gradient of a pass's inputs and, if `is_for_weights`, write its part of `gradient`."""
        plans, (_, tape, inputs, _, training) = self._blocks[done.part], done
        return blocks.backward(plans, self.weights, inputs, tape, training, d_outputs, self.gradient, is_for_weights)

    def normalize_weights(self) -> None:
        blocks.normalize_weights(self._blocks, self.weights)
