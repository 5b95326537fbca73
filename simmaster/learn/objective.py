"""`Objective`: an algorithm's loss on a policy, in plain torch. It defines what every faster path must compute."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import NamedTuple

from torch import Tensor, nn

from simmaster.algorithms.algorithm import LARGEST_LOG_RATIO, Algorithm
from simmaster.algorithms.minibatch import Minibatch, Steps, StepsWithTargets, select_segments
from simmaster.errors import RunError
from simmaster.learn.loss_checks import check_loss, describe_method
from simmaster.policy.policy import Evaluation, Policy
from simmaster.policy.tensors import Tensors

_COLUMNS = tuple(field.name for field in fields(StepsWithTargets))


class LossReport(NamedTuple):
    """A minibatch's loss and metrics, as scalar tensors that a GPU may still be computing."""

    loss: Tensor
    terms: Tensors
    """The metrics that the algorithm's loss returned."""
    approx_kl: Tensor


class GradientStep(NamedTuple):
    """The loss and metrics of one gradient step, as tensors that a GPU may still be computing."""

    segments: Tensor  # The minibatch's indices in the batch.
    loss: Tensor
    terms: Tensors  # The algorithm's metrics.
    metrics: Tensors  # The learner's metrics.
    not_finite: Tensor
    """Whether this step or an earlier one was not finite, in which case the weights were left alone."""


Backward = Callable[[Tensor], LossReport]
"""A function that computes the loss on the batch's segments at these indices, and sets the parameters' gradients."""


class Objective(nn.Module):
    """A policy and its algorithm, which together hold everything that a learner trains."""

    def __init__(self, policy: Policy, algorithm: Algorithm) -> None:
        super().__init__()
        self.policy, self.algorithm = policy, algorithm
        self._trained = list(self.parameters())

    @property
    def loss_name(self) -> str:
        return describe_method(self.algorithm.loss)

    def forward(self, steps: StepsWithTargets, now: Evaluation | None = None) -> LossReport:
        """Compute a minibatch's loss. `now` is the policy's evaluation of it, if a faster path has made that."""
        now = now or steps.evaluate(self.policy)
        columns = {name: getattr(steps, name) for name in _COLUMNS}  # Torch 2.11 cannot trace `**vars(steps)`.
        batch = Minibatch(**columns, return_scale=self.policy.returns.scale, now=now)
        loss, terms = check_loss(self.algorithm.loss(self.policy, batch), self.algorithm.loss)
        return LossReport(loss, terms, approx_kl(batch, now))

    def backward(self, steps: StepsWithTargets, now: Evaluation | None = None) -> LossReport:
        """Compute a minibatch's loss as `forward` does, and set the parameters' gradients to that loss's."""
        report = self.forward(steps, now)
        self.clear_gradients()
        with self.explaining_backward():
            report.loss.backward()  # type: ignore[no-untyped-call]
        return report._replace(loss=report.loss.detach())

    def backward_for(self, batch: StepsWithTargets) -> Backward:
        return lambda segments: self.backward(select_segments(batch, segments))

    def clear_gradients(self) -> None:
        for parameter in self._trained:
            parameter.grad = None

    def check_no_new_parameters(self) -> None:
        if not set(self._trained).issuperset(self.parameters()):
            raise RunError(f"{self.loss_name} added parameters, too late to train. Add them in setup.")

    @contextmanager
    def explaining_backward(self) -> Iterator[None]:
        """Name the loss in an error from back-propagation, since the loss is no longer on the stack by then."""
        try:
            yield
        except RuntimeError as error:
            raise RunError(f"torch cannot differentiate {self.loss_name}: {error}") from error


def approx_kl(steps: Steps, now: Evaluation) -> Tensor:
    """Estimate the KL divergence from the policy that acted to the current one."""
    log_ratio = (now.log_prob.detach() - steps.log_prob).clamp(max=LARGEST_LOG_RATIO)
    return steps.mean(log_ratio.expm1() - log_ratio)
