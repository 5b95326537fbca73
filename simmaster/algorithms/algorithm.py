"""`Algorithm`: the base class of PPO, IMPALA, BA3C and user-defined algorithms, which define targets and a loss."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, get_args, get_origin, get_type_hints

import torch
from torch import Tensor, nn

from simmaster.algorithms.minibatch import Minibatch, Steps
from simmaster.algorithms.returns import gae
from simmaster.config.algorithms import OnPolicyConfig, extend_keys
from simmaster.config.values import Schedule, value_at
from simmaster.policy.policy import Policy

LARGEST_LOG_RATIO = 20.0  # Beyond this, only overflow is left to gain.
_FLAGS = ("whole_segments", "needs_next_observation")
Loss = tuple[Tensor, Mapping[str, Tensor | float]]


class Algorithm(nn.Module, ABC):
    """Defines targets and a loss. Parameters that `setup` adds are trained and checkpointed with the policy's.

    An annotated class attribute, such as `aux_coef: float = 0.5`, is a key of `algorithm:`. Every key is
    an attribute of the instance, and one with a schedule has its value for the current update.
    """

    whole_segments: ClassVar[bool] = False
    """Whether the loss needs consecutive steps."""
    needs_next_observation: ClassVar[bool] = False
    """Whether batches must have `next_observation`, which doubles the RAM that their observations take."""
    _keys: ClassVar[type[OnPolicyConfig]] = OnPolicyConfig

    gamma: float
    entropy_coef: float
    value_coef: float

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_keys" not in vars(cls):  # The shipped keys lie in `config`, to be checked before torch is imported.
            bases = tuple(dict.fromkeys(base._keys for base in cls.__bases__ if issubclass(base, Algorithm)))
            cls._keys = extend_keys(bases, cls.__name__, _declared_keys(cls), vars(cls))

    def __init__(self, settings: OnPolicyConfig) -> None:
        super().__init__()
        self._settings = settings
        vars(self).update({key: value_at(value, 0) for key, value in settings})

    def setup(self, policy: Policy) -> None:
        """Override this to create the algorithm's own modules and parameters. It runs once, before training."""

    def targets(self, steps: Steps) -> tuple[Tensor, Tensor]:
        """Return a batch's advantages and returns, once per update. The default is n-step, to each segment's end."""
        advantages = gae(steps.reward, steps.value, steps.next_value, *self.discounts(steps), lam=1.0)
        return advantages, advantages + steps.value

    @abstractmethod
    def loss(self, policy: Policy, batch: Minibatch) -> Loss:
        """Return the scalar to minimise, and a dict of scalars to report."""

    def discounts(self, steps: Steps) -> tuple[Tensor, Tensor]:
        """Return `discounts` and `continues`, both [time, segment], as `gae` and `vtrace` take them.

        The discount is `gamma`, or 0 on termination; a truncated step keeps it, and so bootstraps. `continues` is
        false at the last step of a segment or of an episode, whether terminated or truncated.
        """
        followed = torch.cat([steps.valid[1:], torch.zeros_like(steps.valid[:1])])
        return self.gamma * ~steps.terminated, followed & ~(steps.terminated | steps.truncated)

    def actor_critic_loss(self, batch: Minibatch, policy_loss: Tensor, returns: Tensor) -> Loss:
        """Return `policy_loss` plus the weighted value loss against `returns`, minus an entropy bonus; and metrics."""
        value_loss = batch.mean(((batch.now.value - returns) * batch.return_scale).square())
        entropy = batch.mean(batch.now.entropy)
        loss = policy_loss + self.value_coef * value_loss - self.entropy_coef * entropy
        return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}

    def _advance_to(self, steps: int) -> None:
        vars(self).update({key: value_at(value, steps) for key, value in self._settings if isinstance(value, Schedule)})


def _declared_keys(kind: type[Algorithm]) -> dict[str, Any]:
    """Return the config keys that a class annotates, skipping private names, class variables, modules and tensors."""
    own = inspect.get_annotations(kind)
    alone = type("_", (), {"__annotations__": own, "__module__": kind.__module__})
    keys = {}
    for name, hint in get_type_hints(alone, include_extras=True).items():
        is_state = any(
            isinstance(part, type) and issubclass(part, nn.Module | Tensor) for part in (hint, *get_args(hint))
        )
        if name[0] != "_" and name not in _FLAGS and get_origin(hint) is not ClassVar and not is_state:
            if name in ("name", "training") or hasattr(Algorithm, name):
                raise TypeError(f"{kind.__name__} cannot have the key {name!r}, which every algorithm uses already")
            keys[name] = hint
    return keys
