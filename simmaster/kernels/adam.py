"""The kernel for one step of Adam on flat arrays. `learn/optimizer.py` defines what it computes."""

from typing import NamedTuple

import numpy as np

from simmaster.kernels.jit import helper
from simmaster.kernels.plans import Vector


class AdamPlan(NamedTuple):
    """Adam's settings, and its moments, which `adam_step` updates."""

    lr: float
    beta1: float
    beta2: float
    epsilon: float
    max_grad_norm: float
    averages: Vector
    squares: Vector


@helper
def adam_step(adam: AdamPlan, step: int, weights: Vector, gradient: Vector, norm: float) -> None:
    """Take Adam's `step`th step, counting from 1, on a gradient of this `norm`, which is clipped first."""
    clipping = np.float32(min(1.0, adam.max_grad_norm / (norm + 1e-6)))
    rate1, rate2, epsilon = np.float32(1 - adam.beta1), np.float32(1 - adam.beta2), np.float32(adam.epsilon)
    size = np.float32(adam.lr / (1 - adam.beta1 ** float(step)))
    correction = np.float32((1 - adam.beta2 ** float(step)) ** -0.5)
    averages, squares = adam.averages, adam.squares
    for i in range(len(weights)):
        clipped = gradient[i] * clipping
        averages[i] += rate1 * (clipped - averages[i])
        squares[i] += rate2 * (clipped * clipped - squares[i])
        weights[i] -= size * averages[i] / (np.sqrt(squares[i]) * correction + epsilon)
