"""The learner: segments in, better weights out."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simmaster.config.values import value_at
from simmaster.errors import RunError
from simmaster.learn.algorithm import Algorithm, Minibatch
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors, map_arrays, to_device
from simmaster.segments import Segments

_ADAM_EPSILON = 1e-5


class Learner:
    """Trains `policy` in place, by Adam on the algorithm's loss."""

    def __init__(self, policy: Policy, algorithm: Algorithm, rng: np.random.Generator) -> None:
        self.policy = policy
        self.updates = 0
        self.steps = 0
        """The rows learned from, which is what schedules follow."""
        self._algorithm, self._settings, self._rng = algorithm, algorithm.settings, rng
        self._modules = torch.nn.ModuleDict({"policy": policy, "algorithm": algorithm})
        self._parameters = list(self._modules.parameters())
        self._optimizer = torch.optim.Adam(self._parameters, eps=_ADAM_EPSILON, fused=True)

    def update(self, segments: Segments, before_step: Callable[[], None] = lambda: None) -> dict[str, float]:
        """Learn from one batch, and give its metrics. `before_step` runs before each gradient step."""
        self._optimizer.param_groups[0]["lr"] = lr = value_at(self._settings.lr, self.steps)
        advantages, returns = self._algorithm.targets(segments)
        if not np.isfinite(returns[segments.valid]).all():  # Before they reach the statistics.
            raise RunError(f"the returns in update {self.updates + 1} are not finite. Scale the rewards down.")
        rows = _as_rows(segments, advantage=advantages.astype(np.float32), returns=returns.astype(np.float32))
        columns = to_device(rows, self.policy.device)
        if self._settings.normalize_returns:
            self.policy.returns.update(columns["returns"])

        reports: dict[str, list[Tensor]] = defaultdict(list)
        for minibatch in self._minibatches(columns, segments.rows):
            before_step()
            for name, value in self._step(minibatch).items():
                reports[name].append(value.detach())
        # Only now, so that without lag the loss sees each observation scaled as the acting policy did.
        self.policy.observe(columns["observation"])

        metrics = {
            **{name: torch.stack(values).mean().item() for name, values in reports.items()},
            "explained_variance": _explained_variance(rows["value"], rows["returns"]),
            "policy_lag": float(self.updates - rows["version"].mean()),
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

    def _minibatches(self, columns: dict[str, Any], rows: int) -> Iterator[Minibatch]:
        """Equal parts of about `minibatch_size`: a small remainder would take a full step on little evidence."""
        parts = max(1, round(rows / self._settings.minibatch_size))
        for _ in range(self._settings.epochs):
            order = torch.from_numpy(self._rng.permutation(rows)).to(self.policy.device)
            for index in order.tensor_split(parts):
                picked = map_arrays(lambda column, index=index: column.index_select(0, index).unsqueeze(0), columns)
                yield Minibatch(**picked, state=torch.zeros(len(index), 0, device=index.device))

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


def _as_rows(segments: Segments, **targets: Any) -> dict[str, Any]:
    """Every [time, segment, ...] column as [valid row, ...]. Without padding, nothing is copied."""
    columns = {name: column for name, column in vars(segments).items() if name != "state"} | targets
    padded = not segments.valid.all()
    rows: dict[str, Any] = map_arrays(lambda c: c[segments.valid] if padded else c.reshape(-1, *c.shape[2:]), columns)
    return rows


def _explained_variance(values: Any, returns: Any) -> float:
    variance = float(returns.var(dtype=np.float64))
    return 1 - float((returns - values).var(dtype=np.float64)) / variance if variance > 0 else 0.0
