"""`OffPolicyAlgorithm`: the base class of SAC, DQN and the user's algorithms that learn from a replay buffer."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, TypeVar

from torch import Tensor, nn

from simmaster.algorithms.configured import Configured
from simmaster.algorithms.minibatch import InfoEntries, check_one_for_each_row
from simmaster.config.algorithms import GradientConfig
from simmaster.config.off_policy import OffPolicyConfig
from simmaster.policy.policy import Policy
from simmaster.replay.sampling import ReplayColumns, Sequences

Metrics = Mapping[str, Tensor | float]
_Module = TypeVar("_Module", bound=nn.Module)


@dataclass(eq=False)
class ReplayBatch(ReplayColumns[Tensor, Any]):
    """The rows of one update. Observations are preprocessed and nested, as `Policy.encode` takes them."""

    sequences: Sequences[Tensor, Any] | None = None
    """With a recurrent policy, the observations that lead up to the rows."""
    errors: Tensor | None = None

    def __post_init__(self) -> None:
        self.info = InfoEntries(self.info)

    def encode(self, policy: Policy, following: bool = False) -> Any:
        """Return a policy's features for each row's observation or, if `following`, for its next observation."""
        if self.sequences is None:
            seen = self.next_observation if following else self.observation
            return policy.encode(seen, self.reward.new_zeros(len(self.reward), 0))[0]
        observation, state, now, later, first = self.sequences
        return policy.encode_segments(observation, state, first)[0].index_select(0, later if following else now)

    def mean(self, column: Tensor) -> Tensor:
        """Average a number for each row, by the rows' importance weights."""
        check_one_for_each_row("mean", column, self.weight)
        return (column * self.weight).mean()

    def prioritize(self, errors: Tensor) -> None:
        """Report each row's error, whose size sets its priority if `algorithm.prioritized` is on."""
        check_one_for_each_row("prioritize", errors, self.weight)
        self.errors = errors.detach()


class Trainer(Protocol):
    """The part of the learner that an off-policy algorithm calls."""

    updates: int

    def minimize(self, loss: Tensor, parameters: Sequence[Tensor]) -> None: ...

    def noise(self, shape: Sequence[int]) -> Tensor: ...


class OffPolicyAlgorithm(Configured[OffPolicyConfig], ABC):
    """Defines one update from replayed steps. Modules that `setup` adds are checkpointed with the policy.

    With Box actions the policy is an actor with Q-functions, and with discrete ones a Q-network.
    An annotated class attribute, such as `actor_every: int = 2`, is a key of `algorithm:`. Every key is
    an attribute of the instance, and one with a schedule has its value for the current update.
    """

    actions: ClassVar[Literal["continuous", "discrete"] | None] = None
    """The kind of action space that the algorithm is limited to, or None if it can learn both."""
    _keys: ClassVar[type[GradientConfig]] = OffPolicyConfig
    _trainer: Trainer

    def __init__(self, settings: OffPolicyConfig) -> None:
        super().__init__(settings)
        self._targets: list[tuple[nn.Module, nn.Module]] = []

    # For subclasses to define.

    @classmethod
    def policy_defaults(cls, keys: Any) -> dict[str, Any]:
        """Return the algorithm's defaults for keys of `policy:`, given those of `algorithm:`."""
        return {}

    def setup(self, policy: Any) -> None:
        """Override this to create target networks and other modules and parameters. It runs once, before training."""

    @abstractmethod
    def update(self, policy: Any, batch: ReplayBatch) -> Metrics:
        """Learn from one minibatch, by calling `minimize` for each loss. Return a dict of scalars to report."""

    # For subclasses to call.

    @property
    def updates(self) -> int:
        """The number of updates before the current one, over all resumes."""
        return self._trainer.updates

    def target_of(self, source: _Module) -> _Module:
        """Return a copy of a module that follows it by `target_tau` and `target_every`. Call this in `setup`."""
        target = copy.deepcopy(source).requires_grad_(False)
        self._targets.append((target, source))
        return target

    def minimize(self, loss: Tensor, *parts: nn.Module | Tensor) -> None:
        """Take one step of the optimiser on a scalar loss, for these modules and parameters and no others.

        Each parameter has an optimiser's state of its own, so different parts may take steps at different times.
        """
        found = (each for part in parts for each in (part.parameters() if isinstance(part, nn.Module) else [part]))
        self._trainer.minimize(loss, list(dict.fromkeys(found)))

    def noise(self, *shape: int) -> Tensor:
        """Draw standard normal numbers on the policy's device, from the run's seed."""
        return self._trainer.noise(shape)
