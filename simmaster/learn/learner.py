"""The learner: segments in, better weights out."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from simmaster.config.values import value_at
from simmaster.errors import RunError
from simmaster.learn.algorithm import Algorithm, Minibatch, Steps
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors, to_device
from simmaster.segments import Segments
from simmaster.wire.nests import map_arrays


class Learner:
    """Trains `policy` in place, by Adam on the algorithm's loss."""

    def __init__(self, policy: Policy, algorithm: Algorithm, rng: np.random.Generator) -> None:
        self.policy = policy
        self.updates = 0
        self.steps = 0
        """The rows learned from, which is what schedules follow."""
        self._algorithm, self._settings, self._rng = algorithm, algorithm.settings, rng
        self._modules = torch.nn.ModuleDict({"policy": policy, "algorithm": algorithm})
        self._parameters = [parameter for parameter in self._modules.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.Adam(self._parameters, eps=self._settings.adam_epsilon, fused=True)

    def update(self, segments: Segments, before_step: Callable[[], None] = lambda: None) -> dict[str, float]:
        """Learn from one batch, and give its metrics. `before_step` runs before each gradient step."""
        self._optimizer.param_groups[0]["lr"] = lr = value_at(self._settings.lr, self.steps)
        steps = Steps(**to_device(vars(segments), self.policy.device))
        advantages, returns = self._algorithm.targets(steps)
        batch = Minibatch(**vars(steps), advantage=advantages, returns=returns)
        rows = _as_rows(batch)
        if not rows.returns.isfinite().all():  # Before they reach the statistics.
            raise RunError(f"the returns in update {self.updates + 1} are not finite. Scale the rewards down.")
        if self._settings.normalize_returns:
            self.policy.returns.update(rows.returns[0])

        reports: dict[str, list[Tensor]] = defaultdict(list)
        in_order = self._algorithm.whole_segments or self.policy.state_size
        for minibatch in self._minibatches(batch if in_order else rows, segments.rows):
            before_step()
            for name, value in self._step(minibatch).items():
                reports[name].append(value.detach())
        # Only now, so that without lag the loss sees each observation scaled as the acting policy did.
        self.policy.observe({path: column[0] for path, column in rows.observation.items()})

        metrics = {
            **{name: torch.stack(values).mean().item() for name, values in reports.items()},
            "explained_variance": _explained_variance(rows.value, rows.returns),
            "policy_lag": self.updates - float(rows.version.double().mean()),
            "lr": lr,
            "learned_steps": self.steps + segments.rows,
        }
        self.updates += 1
        self.steps += segments.rows
        return metrics

    def state_dict(self) -> Tensors:
        """A copy, on the CPU, of all that learning has changed: weights, statistics, Adam's moments and counters."""
        state = dict(self._modules.state_dict())
        for name, parameter in self._modules.named_parameters():
            state |= {
                f"optimizer.{name}.{key}": value for key, value in self._optimizer.state.get(parameter, {}).items()
            }
        state |= {"updates": torch.tensor(self.updates), "steps": torch.tensor(self.steps)}
        return {name: value.to("cpu", copy=True).contiguous() for name, value in state.items()}

    def _minibatches(self, batch: Minibatch, rows: int) -> Iterator[Minibatch]:
        """Equal parts of about `minibatch_size`: a small remainder would take a full step on little evidence."""
        segments = len(batch.state)
        parts = min(segments, max(1, round(rows / self._settings.minibatch_size)))
        for _ in range(self._settings.epochs):
            order = torch.from_numpy(self._rng.permutation(segments)).to(self.policy.device)
            for index in order.tensor_split(parts):
                yield _transform(batch, partial(torch.index_select, dim=1, index=index), batch.state[index])

    def _step(self, minibatch: Minibatch) -> dict[str, Tensor]:
        loss, metrics = self._algorithm.loss(self.policy, minibatch)
        self._optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._settings.max_grad_norm, foreach=True)
        if not norm.isfinite():  # Before the step, so that the weights stay finite.
            terms = ", ".join(f"{name} {value.item():.3g}" for name, value in metrics.items())
            raise RunError(
                f"the gradient in update {self.updates + 1} is not finite ({terms}). "
                "Try a lower algorithm.lr, or smaller rewards and observations."
            )
        self._optimizer.step()
        return {**metrics, "grad_norm": norm}


def _as_rows(batch: Minibatch) -> Minibatch:
    """Each valid step as a segment of its own. Without padding, nothing is copied."""
    rows, padded = int(batch.valid.sum()), not batch.valid.all()
    no_state = batch.state.new_zeros(rows, 0)
    return _transform(batch, lambda c: (c[batch.valid] if padded else c.flatten(0, 1)).unsqueeze(0), no_state)


def _transform(batch: Minibatch, function: Callable[[Tensor], Tensor], state: Tensor) -> Minibatch:
    """Apply `function` to every [time, segment, ...] column."""
    return Minibatch(**{**map_arrays(function, {**vars(batch), "state": None}), "state": state})


def _explained_variance(values: Tensor, returns: Tensor) -> float:
    variance, unexplained = (float(column.double().var(correction=0)) for column in (returns, returns - values))
    return 1 - unexplained / variance if variance > 0 else 0.0
