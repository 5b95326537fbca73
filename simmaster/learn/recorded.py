"""`RecordedSteps`: replaying a shipped algorithm's whole gradient steps from CUDA graphs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from simmaster.algorithms.ba3c import BA3C
from simmaster.algorithms.configured import Configured, is_unchanged
from simmaster.algorithms.dqn import DQN
from simmaster.algorithms.impala import Impala
from simmaster.algorithms.ppo import PPO
from simmaster.algorithms.sac import SAC
from simmaster.learn.optimizer import Adam, Optimizer
from simmaster.policy.cuda.recording import RecordedCalls
from simmaster.policy.layers import has_hooks
from simmaster.policy.policy import Policy

_PATIENCE_SECONDS = 0.2  # The thread that holds a capture off may itself be waiting for the learner.


def can_record(policy: Policy, algorithm: Configured[Any], optimizer: Optimizer) -> bool:
    """Return whether a gradient step is on a GPU and runs only simmaster's code, which is safe to capture."""
    return (
        policy.device.type == "cuda"
        and not policy.settings.code
        and isinstance(optimizer, Adam)
        and any(is_unchanged(algorithm, shipped) for shipped in (PPO, Impala, BA3C, SAC, DQN))
    )


class RecordedSteps:
    """Takes gradient steps through `RecordedCalls`. The numbers that change during a run reach them as tensors."""

    def __init__(self, policy: Policy, algorithm: Configured[Any]) -> None:
        self._algorithm, self._device, self._layers = algorithm, policy.device, list(policy.modules())
        self._calls = RecordedCalls(policy.device, _PATIENCE_SECONDS)
        self._numbers: tuple[Any, ...] = ()

    @property
    def path(self) -> str:
        return "CUDA graph" if self._calls.mostly_replays else "torch"

    @property
    def is_usable(self) -> bool:
        """A replay would call no hook."""
        return not has_hooks(self._layers)

    def advance(self, lr: float, max_norm: float) -> None:
        """Give later steps these numbers, and the present values of the algorithm's scheduled keys."""
        keys = self._algorithm._scheduled_keys
        numbers = [lr, max_norm, *(getattr(self._algorithm, key) for key in keys)]
        tensors = torch.tensor(numbers, dtype=torch.float32, device=self._device).unbind()
        self._numbers = dict(zip(keys, tensors[2:], strict=True)), *tensors[:2]

    def take(self, step: Callable[..., Any], skip: Tensor | bool, *arguments: Any) -> Any:
        """Return `step(lr, max_norm, skip, *arguments)`, which must do as `RecordedCalls` asks."""
        if not isinstance(skip, Tensor):
            skip = torch.full((), skip, device=self._device)
        return self._calls(partial(self._with_keys, step), *self._numbers, skip, *arguments)

    def close(self) -> None:
        self._calls.close()

    def _with_keys(self, step: Callable[..., Any], keys: dict[str, Tensor], *arguments: Any) -> Any:
        attributes = vars(self._algorithm)
        numbers = {key: attributes[key] for key in keys}
        attributes.update(keys)
        try:
            return step(*arguments)
        finally:
            attributes.update(numbers)
