"""The kernel for one step of Adam or AdamW on flat arrays. `learn/optimizer.py` defines what it computes."""

from typing import NamedTuple

import numpy as np

from simmaster.kernels.jit import kernel
from simmaster.kernels.plans import Vector


class AdamPlan(NamedTuple):
    """Adam's settings for one update."""

    lr: float
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    max_grad_norm: float


@kernel
def adam_step(
    adam: AdamPlan, step: int, norm: float, gradient: Vector, weights: Vector, averages: Vector, squares: Vector
) -> None:
    """Take Adam's `step`th step, counting from 1, on all or part of a gradient whose whole `norm` is clipped."""
    clipping = np.float32(min(1.0, adam.max_grad_norm / (norm + 1e-6)))
    rate1, rate2, epsilon = np.float32(1 - adam.beta1), np.float32(1 - adam.beta2), np.float32(adam.epsilon)
    size = np.float32(adam.lr / (1 - adam.beta1 ** float(step)))
    correction = np.float32((1 - adam.beta2 ** float(step)) ** -0.5)
    kept = np.float32(1 - adam.lr * adam.weight_decay)
    for i in range(len(weights)):
        clipped = gradient[i] * clipping
        averages[i] += rate1 * (clipped - averages[i])
        squares[i] += rate2 * (clipped * clipped - squares[i])
        weights[i] = kept * weights[i] - size * averages[i] / (np.sqrt(squares[i]) * correction + epsilon)
