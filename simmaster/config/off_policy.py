"""The settings under `algorithm:` for SAC, DQN and the user's own off-policy algorithms, with their defaults."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import Field

from simmaster.config.algorithms import Coefficient, GradientConfig, Limit, ScheduledFraction
from simmaster.config.needs import Needs
from simmaster.config.values import (
    OR_NULL,
    Auto,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Real,
    auto_or,
    one_of,
)

_Keys = TypeVar("_Keys", bound="OffPolicyConfig")
_Share = Annotated[Positive, Field(le=1)]
_ROW_SECONDS = 8e-6  # To replay one row of a small MLP.
_UPDATES_AT_ONCE = 16  # Enough that handing steps over and publishing weights cost little beside them.
_UPDATES_FOR_COPIES, _MOST_ROWS_FOR_COPIES = 4, 4096  # For one step of all a tensor environment's copies.


class OffPolicyNeeds(Needs[_Keys]):
    """The needs of an algorithm that learns from a replay buffer."""

    method = "training.off_policy:OffPolicy"
    tensor_method = "tensor_envs.methods:TensorOffPolicy"
    action_bound = 1.0
    unsupported = {
        "policy.class": "Its policy is the built-in one. Give your own layers as policy.network.",
        "several ranks": "Start one process. Simulators on other machines can still feed it.",
    }
    fixed_keys: ClassVar[tuple[str, ...]] = ("gamma", "optimizer")
    resolved_once = ("learning_starts",)
    environments = 4
    extra_environments = 1
    is_scored_greedily = True
    automatic: ClassVar[Mapping[str, Any]] = {"updates_per_step": 1.0, "n_step": 1, "prioritized": False}
    """What `auto` means for these keys, unless a preset says otherwise."""

    def __init__(self, keys: _Keys, chosen: frozenset[str]) -> None:
        super().__init__(keys, chosen)
        updates = self.automatic["updates_per_step"] if keys.updates_per_step == "auto" else keys.updates_per_step
        self.learning_seconds += updates * keys.minibatch_size * _ROW_SECONDS
        self.keeps_a_core_busy = True

    def with_presets(self, *, images: bool, continuous: bool, clipped_rewards: bool = False) -> _Keys:
        keys = super().with_presets(images=images, continuous=continuous)
        automatic = {**self.automatic, **self._preset("images" if images else "", clipped_rewards)}
        return keys.model_copy(update={key: value for key, value in automatic.items() if getattr(keys, key) == "auto"})

    def sized_for(self, environments: int) -> _Keys:
        return self.keys.model_copy(update={"update_every": self._update_every(environments)})

    def for_tensor_environment(self, copies: int) -> _Keys:
        """Default to minibatches that grow with the copies, and to a few updates for each step of them all."""
        rows = min(2 * copies, _MOST_ROWS_FOR_COPIES)
        keys = self._with_defaults({"minibatch_size": rows} if rows > self.keys.minibatch_size else {})
        rate = min(1, _UPDATES_FOR_COPIES / copies) if keys.updates_per_step == "auto" else keys.updates_per_step
        every = _UPDATES_AT_ONCE / rate if keys.update_every == "auto" else keys.update_every
        return keys.model_copy(update={"updates_per_step": rate, "update_every": copies * math.ceil(every / copies)})

    def buffered_steps(self, environments: int) -> int:
        return 2 * (environments + (self.keys.max_lag + 3) * self._update_every(environments))  # With what followed.

    def updates_in(self, steps: int, environments: int) -> int:
        return math.floor(max(0, steps - int(self.keys.learning_starts)) * float(self.keys.updates_per_step))

    def for_more_updates(self, off_policy: str | None) -> str:
        return "Raise it or algorithm.updates_per_step, or lower algorithm.learning_starts."

    def speed_remedies(self) -> dict[str, list[str]]:
        return {"learner": ["fewer algorithm.updates_per_step", "a smaller algorithm.minibatch_size"]}

    def _update_every(self, environments: int) -> int:
        keys = self.keys
        if keys.update_every != "auto":
            return keys.update_every
        updates_per_step = 1 if keys.updates_per_step == "auto" else keys.updates_per_step
        return max(environments, min(math.ceil(_UPDATES_AT_ONCE / updates_per_step), 1024))


class OffPolicyConfig(GradientConfig):
    """The keys of every algorithm that learns from [a replay buffer](off-policy.md). An update is a gradient step."""

    _needs: ClassVar = OffPolicyNeeds

    lr: Coefficient = 3e-4
    final_lr_share: Fraction = 1.0
    """Unless `lr` is a schedule, the learning rate falls linearly to this share of it at `run.steps`."""
    adam_epsilon: Positive = 1e-8
    replay_size: Annotated[int | Auto, auto_or(Count)] = "auto"
    """The steps that the replay buffer holds. `auto` is a million, or as many whole observations as take 4 GiB."""
    updates_per_step: Annotated[float | Auto, auto_or(Positive)] = "auto"
    """Updates for each step, [whatever the speeds](off-policy.md#acting-and-learning). `auto` is 1."""
    minibatch_size: Count = 256
    """Rows for each update."""
    learning_starts: Annotated[int | Auto, auto_or(Natural)] = "auto"
    """The steps in the replay buffer before the first update. An untrained policy takes them at random. `auto` is a
    twentieth of `run.steps`, up to 5,000 or, if that is more, 10 for each environment."""
    update_every: Annotated[int | Auto, auto_or(Count)] = "auto"
    """The steps that go to the learner together. `auto` is enough for 16 updates, and at least `env.count`."""
    max_lag: Natural = 1
    """Such batches that may wait to be learned while acting goes on. 0 takes turns with the learner."""
    n_step: Annotated[int | Auto, auto_or(Annotated[Count, Field(le=1000)])] = "auto"
    """The rewards that a target sums before it bootstraps. `auto` is 1."""
    prioritized: Annotated[bool | Auto, auto_or(bool)] = "auto"
    """Replay steps with large errors more often (Schaul et al. 2016). `auto` is false."""
    priority_exponent: Fraction = 0.5
    """A step's chance of being replayed is proportional to its error to this power."""
    priority_correction: ScheduledFraction = 0.4
    """How far importance weights undo that bias. Unless it is a schedule, it rises linearly to 1 at `run.steps`."""
    hindsight: Annotated[bool | Auto, auto_or(bool)] = "auto"
    """[Replay steps with the goals that were reached](off-policy.md#goals). `auto` does if the observation has
    `achieved_goal` and `desired_goal`."""
    hindsight_share: Fraction = 0.8
    """The share of rows whose goal is replaced."""
    sequence_steps: Count = 16
    """With a recurrent policy, the consecutive steps that are replayed together."""
    burn_in: Natural = 8
    """The steps before those that only bring the recurrent state up to date."""
    target_tau: _Share = 0.005
    """The share of the way that target networks move towards their sources. 1 is a copy."""
    target_every: Count = 1
    """The updates between those moves."""
    epsilon: ScheduledFraction = 0.0
    """The upper limit of the clients' chances that an action is replaced by a random legal one."""
    epsilon_spread: NonNegative = 2.0
    """Each client's chance is `epsilon` to a power between 1 and 1 plus this (Horgan et al. 2018)."""
    action_noise: Coefficient = 0.0
    """The deviation of Gaussian noise that is added to `Box` actions, in units where −1 to 1 spans the bounds."""
    max_grad_norm: Annotated[Limit | None, OR_NULL] = None
    """Each loss's gradient is scaled down to this norm."""


PLAIN_SAC = {"lr": 3e-4, "final_lr_share": 1.0, "minibatch_size": 256, "target_tau": 0.005}
PLAIN_SAC |= {"temperature": 1.0, "entropy_per_dimension": -1.0, "actor_every": 1}
"""The defaults of `variant: plain`, which are the paper's."""


class SACNeeds(OffPolicyNeeds["SACConfig"]):
    fixed_keys = (*OffPolicyNeeds.fixed_keys, "variant")

    def _preset(self, kind: str, clipped_rewards: bool) -> Mapping[str, Any]:
        return PLAIN_SAC if self.keys.variant == "plain" else {}


class SACConfig(OffPolicyConfig):
    """Soft actor-critic (Haarnoja et al. 2018), for `Box` actions."""

    _needs: ClassVar = SACNeeds

    variant: Annotated[str, one_of("xqc", "plain")] = "xqc"
    """[The defaults](off-policy.md#sac) of the other keys and of the networks: a small form of XQC, or SAC as it was
    published."""
    lr: Coefficient = 1e-3
    final_lr_share: Fraction = 0.1
    minibatch_size: Count = 128
    target_tau: _Share = 0.01
    temperature: Positive = 0.01
    """The first weight of the entropy bonus."""
    entropy_per_dimension: Annotated[Real | None, OR_NULL] = -0.5
    """The temperature is learned so that the entropy is this for each number of an action. `null` keeps it fixed."""
    actor_every: Count = 3
    """The updates of the critics for each one of the actor and the temperature."""


class DQNNeeds(OffPolicyNeeds["DQNConfig"]):
    unsupported = {**OffPolicyNeeds.unsupported, "a tensor environment": "Use ppo."}
    environments = 8
    automatic = {"updates_per_step": 0.25, "n_step": 5, "prioritized": True}
    presets = {"images": {"lr": 2.5e-4, "updates_per_step": 0.125, "minibatch_size": 64, "epsilon_spread": 7.0}}


class DQNConfig(OffPolicyConfig):
    """Deep Q-learning (Mnih et al. 2015), double and dueling, for discrete actions."""

    _needs: ClassVar = DQNNeeds

    lr: Coefficient = 1e-3
    final_lr_share: Fraction = 0.05
    updates_per_step: Annotated[float | Auto, auto_or(Positive)] = "auto"
    """Updates for each step. `auto` is 0.25, or with images 0.125."""
    minibatch_size: Count = 128
    n_step: Annotated[int | Auto, auto_or(Annotated[Count, Field(le=1000)])] = "auto"
    """The rewards that a target sums before it bootstraps. `auto` is 5, or with `hindsight` 1."""
    prioritized: Annotated[bool | Auto, auto_or(bool)] = "auto"
    """Replay steps with large errors more often. `auto` is true."""
    target_tau: _Share = 0.01
    epsilon: ScheduledFraction = 0.4
    max_grad_norm: Annotated[Limit | None, OR_NULL] = 10.0
