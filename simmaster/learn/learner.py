"""`Learner`: one update from a batch of segments, by computing targets and taking gradient steps on minibatches."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from simmaster.algorithms.algorithm import Algorithm
from simmaster.algorithms.minibatch import Steps, StepsWithTargets, as_rows, select_segments
from simmaster.config.values import value_at
from simmaster.errors import RunError
from simmaster.kernels.loading import Kernels
from simmaster.learn.collectives import Collectives, RankBatches, copy_from_first
from simmaster.learn.compiled.objective import CompiledObjective
from simmaster.learn.loss_checks import check_targets, describe_method
from simmaster.learn.objective import GradientStep, Objective, approx_kl
from simmaster.learn.optimizer import LearningRate, Number
from simmaster.learn.recorded import RecordedSteps, can_record
from simmaster.learn.torch_optimizer import build_optimizer
from simmaster.learn.trained_state import load_trained_state, trained_state
from simmaster.live import Live
from simmaster.policy.cuda.staging import Staging
from simmaster.policy.fused.support import can_fuse
from simmaster.policy.normalizers import Moments
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors
from simmaster.segments import Segments
from simmaster.spaces.leaves import by_path, leaves, nest
from simmaster.spaces.nests import map_arrays

_OUR_METRICS = {"approx_kl", "final_kl", "grad_norm", "explained_variance", "policy_lag", "lr"}
_OUR_METRICS |= {"learned_steps", "updates"}


if TYPE_CHECKING:
    from simmaster.learn.fused import FusedLearning


class Learner(Live):
    """Trains `policy` in place, on the algorithm's loss. With Adam, no gradient step waits for the device.

    Given `kernels`, it moves to them once they are ready, for as much of an update as they can do.
    """

    _live = ("_rng", "skipped", "_first_scaled_version")

    def __init__(
        self, policy: Policy, algorithm: Algorithm, rng: np.random.Generator, kernels: Kernels | None = None
    ) -> None:
        self.policy = policy
        self.updates = self.steps = 0
        self.path = "torch"
        """What computed the latest update: `torch`, `kernels`, `kernels and torch`, or a kind of graph."""
        self.skipped = 0
        """The run's steps that were not learned from: those lost when it last stopped, and other policies'."""
        self._algorithm, self._settings, self._rng = algorithm, algorithm._settings, rng
        self.learning_rate = LearningRate(self._settings.lr, self._settings.kl_target)
        self._objective = Objective(policy, algorithm)
        self._optimizer = build_optimizer(self._objective, self._settings)
        self._staging = Staging(policy.device)
        self._kernels = kernels if kernels and can_fuse(policy) else None
        self._fused: FusedLearning | None = None
        if self._kernels is not None:
            self._kernels.are_ready()  # Asking now starts any compilation before the first step.
        self._compiled: CompiledObjective | None = None
        self._recorded: RecordedSteps | None = None
        self._first_scaled_version = 0
        """The values of earlier versions of the policy are not in the units of the rewards."""

    def use_compiler(self, wait: bool, keep_waiting: Callable[[], bool]) -> CompiledObjective:
        """Have torch compile the gradient steps that the kernels cannot take whole. The caller must close it."""
        self._compiled = CompiledObjective(self._objective, wait, keep_waiting)
        return self._compiled

    def use_cuda_graphs(self, resources: ExitStack) -> None:
        """Replay gradient steps from CUDA graphs, if they can be captured, until `resources` is closed."""
        if can_record(self.policy, self._algorithm, self._optimizer):
            self._recorded = resources.enter_context(closing(RecordedSteps(self.policy, self._algorithm)))

    def update(
        self, segments: Segments, before_step: Callable[[], None] = lambda: None, ranks: RankBatches | None = None
    ) -> dict[str, float]:
        """Learn from one batch, and return its metrics. `before_step` runs before each gradient step.

        With `ranks`, other ranks make the same update from their batches. The losses reported are this rank's.
        """
        ranks = ranks or RankBatches([segments.rows], [len(segments.state)])
        self._algorithm._advance_to(self.position)
        lr = self.learning_rate.at(self.position)
        self._optimizer.advance_to(self.position, self.learning_rate.factor)

        # 1. Compute the advantages and returns, once for the whole batch.
        batch = self._with_targets(self._without_unscaled_values(segments))
        rows = as_rows(batch)
        if not rows.returns.isfinite().all():  # Before they reach the statistics.
            source = f"in update {self.updates + 1}, from {describe_method(self._algorithm.targets)}"
            raise RunError(f"the returns {source}, are not finite. Scale the rewards down.")
        if self._settings.normalize_returns:
            self._update_return_statistics(Moments.of(rows.returns[0], ranks.add_up))

        # 2. Take a gradient step on each minibatch of each epoch.
        in_order = self._algorithm.whole_segments or self.policy.state_size > 0
        # Equal parts of about `minibatch_size`: a small remainder would take a full step on little evidence.
        parts = max(1, round(sum(ranks.rows) / self._settings.minibatch_size))
        parts = min(parts, *(ranks.segments if in_order else ranks.rows))
        steps = batch if in_order else rows
        taken = self._take_steps(steps, self._minibatches(len(steps.state), parts), lr, ranks, before_step)
        if taken[-1].not_finite:
            raise self._not_finite(next(step for step in taken if step.not_finite))
        self._objective.check_no_new_parameters()
        if self._settings.kl_target is not None:  # `approx_kl` misses the last step, which may be the only one.
            with torch.no_grad():
                last = select_segments(steps, taken[-1].segments)
                taken[-1].metrics["final_kl"] = ranks.mean(approx_kl(last, last.evaluate(self.policy)))

        # 3. Update the observation statistics. This comes last, so that the loss scales observations as acting did.
        seen = by_path(self.policy.spaces.observation, map_arrays(lambda column: column[0], rows.observation))
        self.policy.observe(seen, ranks.add_up)
        if self.policy.stateful_layers:
            self._update_layer_statistics(seen, len(rows.state))
        if ranks.collectives is not None:
            self.match_first_rank(ranks.collectives)

        metrics = {
            **_means(taken),
            "explained_variance": _explained_variance(rows.value, rows.returns),
            "policy_lag": self.updates - float(rows.version.double().mean()),
            "lr": lr,
            "learned_steps": self.steps + sum(ranks.rows),
        }
        self.learning_rate.adapt(metrics.get("final_kl", 0.0), self.position)
        self.updates += 1
        self.steps += sum(ranks.rows)
        return metrics

    def acting_weights(self) -> list[Tensor]:
        """Copy the policy's weights and statistics, for `Predictor.load`."""
        return [tensor.clone() for tensor in self.policy.state_dict().values()]

    def match_first_rank(self, collectives: Collectives) -> None:
        """Overwrite this rank's weights and buffers with rank 0's. Rounding and layer statistics make them drift."""
        copy_from_first(collectives, self._objective)

    def state_dict(self) -> Tensors:
        counts = {"updates": torch.tensor(self.updates), "steps": torch.tensor(self.steps)}
        factor = torch.tensor(self.learning_rate.factor, dtype=torch.float64)
        return trained_state(self._objective, self._optimizer) | counts | {"lr_factor": factor}

    def load_state_dict(self, state: Tensors) -> None:
        """Restore a `state_dict`. Weights that do not fit raise a `RuntimeError`."""
        load_trained_state(self._objective, self._optimizer, state)
        self.updates, self.steps = int(state["updates"]), int(state["steps"])
        if self._settings.kl_target is not None:
            self.learning_rate.factor = float(state["lr_factor"])

    @property
    def needs_next_observation(self) -> bool:
        return self._algorithm.needs_next_observation

    @property
    def position(self) -> int:
        """The run's step count as the learner has seen it, at which schedules are evaluated."""
        return self.steps + self.skipped

    def _without_unscaled_values(self, segments: Segments) -> Segments:
        """Return the segments with zeros for the values predicted before the value head had learned from a reward.

        They are of about unit size whatever the rewards are, and would drown small ones in the running statistics.
        """
        if self._settings.normalize_returns and self.policy.has_untrained_value:
            self._first_scaled_version = self.updates + 1
        scaled = segments.version >= self._first_scaled_version
        return dataclasses.replace(segments, value=segments.value * scaled, next_value=segments.next_value * scaled)

    def _update_return_statistics(self, moments: Moments) -> None:
        """Update the return normaliser. While all returns are 0 their scale is unknown, so zero the value head."""
        if self.policy.returns.count or moments.mean or moments.variance:
            self.policy.returns.merge(moments)
        else:
            self.policy.zero_value()

    def _update_layer_statistics(self, observation: Tensors, rows: int) -> None:
        """Update batch norm and similar statistics in one pass over shuffled minibatches of at least two rows."""
        if rows > 1:
            order = self._staging.upload(self._rng.permutation(rows))
            for index in order.tensor_split(max(1, rows // max(2, self._settings.minibatch_size))):
                self.policy.update_layer_statistics({path: column[index] for path, column in observation.items()})

    def _with_targets(self, segments: Segments) -> StepsWithTargets:
        observed, acted = self.policy.spaces
        seen = map_arrays(widen_uint16, {name: getattr(segments, name) for name in ("observation", "next_observation")})
        columns = self._staging.upload(vars(segments) | seen)
        for name, space in {"observation": observed, "next_observation": observed, "action": acted}.items():
            if columns[name] is not None:
                columns[name] = nest(space, iter([columns[name][leaf.path] for leaf in leaves(space)]))
        with torch.no_grad():
            targets = self._algorithm.targets(Steps(**columns))
        advantage, returns = check_targets(targets, columns["valid"].shape, self._algorithm.targets)
        return StepsWithTargets(**columns, advantage=advantage, returns=returns)

    def _minibatches(self, segments: int, parts: int) -> Iterator[Tensor]:
        for _ in range(self._settings.epochs):
            yield from self._staging.upload(self._rng.permutation(segments)).tensor_split(parts)

    def _take_steps(
        self,
        batch: StepsWithTargets,
        minibatches: Iterator[Tensor],
        lr: float,
        ranks: RankBatches,
        before_step: Callable[[], None],
    ) -> list[GradientStep]:
        """Take a gradient step on each minibatch: back-propagate the loss, then share, clip and apply the gradient."""
        max_norm, kernels = value_at(self._settings.max_grad_norm, self.position), self._ready_kernels()
        fused = kernels.begin(batch) if kernels else None
        if fused and fused.can_take_steps and ranks.collectives is None:
            self.path = "kernels"
            return [fused.take_steps(minibatches, lr, max_norm, before_step)]
        if self._recorded is not None and self._recorded.is_usable and ranks.collectives is None:
            return self._take_recorded_steps(self._recorded, batch, minibatches, lr, max_norm, before_step)
        self.path = "kernels and torch" if fused else "torch"
        backward = fused.backward if fused else self._objective.backward_for(batch)
        if self._compiled is not None:
            backward = self._compiled.speed_up(batch, backward)
            if self._compiled.in_use:
                self.path = "compiled graph"
        optimizer = kernels.adam if kernels and kernels.adam else self._optimizer
        taken: list[GradientStep] = []
        for segments in minibatches:
            before_step()
            loss, terms, kl = backward(segments)
            loss = ranks.share_gradients(self._optimizer.parameters.values(), loss)
            norm, not_finite = optimizer.clip_and_step(lr, max_norm, loss, taken[-1].not_finite if taken else False)
            taken.append(GradientStep(segments, loss, terms, {"approx_kl": kl, "grad_norm": norm}, not_finite))
        return taken

    def _take_recorded_steps(
        self,
        recorded: RecordedSteps,
        batch: StepsWithTargets,
        minibatches: Iterator[Tensor],
        lr: float,
        max_norm: float,
        before_step: Callable[[], None],
    ) -> list[GradientStep]:
        def step(lr: Number, max_norm: Number, skip: Tensor, columns: Any, segments: Tensor) -> tuple[Any, ...]:
            loss, terms, kl = self._objective.backward(select_segments(StepsWithTargets(**columns), segments))
            norm, not_finite = self._optimizer.clip_and_step(lr, max_norm, loss, skip)
            self._objective.clear_gradients()  # They lie in a graph's memory.
            return loss, terms, {"approx_kl": kl, "grad_norm": norm}, not_finite

        recorded.advance(lr, max_norm)
        taken: list[GradientStep] = []
        for segments in minibatches:
            before_step()
            skip = taken[-1].not_finite if taken else False
            taken.append(GradientStep(segments, *recorded.take(step, skip, vars(batch), segments)))
        self.path = recorded.path
        return taken

    def _ready_kernels(self) -> "FusedLearning | None":
        if self._fused is None and self._kernels is not None and self._kernels.are_ready():
            from simmaster.learn.fused import FusedLearning

            self._fused = FusedLearning(self._objective, self._optimizer, self._settings.minibatch_size)
        return self._fused

    def _not_finite(self, step: GradientStep) -> RunError:
        terms = "".join(f", {name} {value.item():.3g}" for name, value in step.terms.items())
        return RunError(
            f"the loss or its gradient in update {self.updates + 1} is not finite: {self._objective.loss_name} "
            f"gave {step.loss.item():.3g}{terms}. If its terms are sound, lower algorithm.lr or the rewards."
        )


def widen_uint16(array: NDArray[Any]) -> NDArray[Any]:
    """Cast a uint16 array, such as a depth image, to int32, so that it is not uploaded as float64."""
    return array.astype(np.int32) if array.dtype == np.uint16 else array


def _means(taken: list[GradientStep]) -> dict[str, float]:
    reports = defaultdict(list)
    for step in taken:
        theirs = {f"loss/{name}" if name in _OUR_METRICS else name: value for name, value in step.terms.items()}
        for name, value in (theirs | step.metrics).items():
            reports[name].append(value)
    means = torch.stack([torch.stack(values).mean() for values in reports.values()])
    return dict(zip(reports, means.tolist(), strict=True))


def _explained_variance(values: Tensor, returns: Tensor) -> float:
    variance, unexplained = (float(column.double().var(correction=0)) for column in (returns, returns - values))
    return 1 - unexplained / variance if variance > 0 else 0.0
