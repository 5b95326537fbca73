"""The keys of `algorithm:`, which depend on its `name`."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from simmaster.config.section import Section
from simmaster.config.values import Auto, Count, Fraction, Natural, NonNegative, Positive, Schedule, auto_or, one_of


class AlgorithmConfig(Section):
    """What every algorithm that learns from segments has."""

    name: Annotated[str, one_of("ppo", "impala", "ba3c")] = "ppo"
    lr: Schedule = 5e-4
    """Adam's rate: a number, or [[step, value], ...] with straight lines between the points."""
    adam_epsilon: Positive = 1e-5
    """Added to the denominator of Adam's step."""
    gamma: Fraction = 0.99
    """The discount."""
    segment_steps: Count = 32
    """Consecutive steps of one client that are learned from together."""
    batch_size: Annotated[int | Auto, auto_or(Count)] = "auto"
    """Rows for each update. `auto` is `env.count` × `segment_steps`."""
    minibatch_size: Count = 256
    """Rows for each gradient step."""
    epochs: Count = 1
    """Passes over each batch."""
    max_lag: Natural = 1
    """Complete batches that may wait to be learned while acting goes on. 0 takes turns with the learner."""
    entropy_coef: NonNegative = 0.01
    """The weight of the entropy bonus."""
    value_coef: NonNegative = 0.5
    """The weight of the value's squared error."""
    max_grad_norm: Positive = 0.5
    """The whole gradient is scaled down to this norm."""
    normalize_returns: bool = True
    """Learn values in units of the returns' running deviation. Off by default when rewards are clipped."""


class PPOConfig(AlgorithmConfig):
    """Proximal policy optimisation."""

    epochs: Count = 3
    gae_lambda: Fraction = 0.95
    """0 trusts the value function fully, 1 not at all."""
    clip: Positive = 0.2
    """The probability ratio gains nothing beyond 1 ± this."""


class ImpalaConfig(AlgorithmConfig):
    """An actor-critic with V-trace."""

    lr: Schedule = 1e-3
    segment_steps: Count = 16
    rho_clip: Positive = 1.0
    """The largest importance weight on a step's own error."""
    c_clip: Positive = 1.0
    """The largest importance weight on the trace."""


class BA3CConfig(AlgorithmConfig):
    """Batched A3C, with tensorpack's settings."""

    lr: Schedule = 1e-3
    adam_epsilon: Positive = 1e-3
    segment_steps: Count = 5
    minibatch_size: Count = 128
    rho_clip: Positive = 10.0
    """The largest importance weight on the policy's gradient."""


ALGORITHMS: dict[str, type[AlgorithmConfig]] = {"ppo": PPOConfig, "impala": ImpalaConfig, "ba3c": BA3CConfig}


def section_for(given: Any) -> type[AlgorithmConfig]:
    """The keys that go with the `name` in `given`. A wrong name is left for validation to report."""
    return ALGORITHMS.get(str(given.get("name") if isinstance(given, dict) else None).lower(), PPOConfig)


AnyAlgorithm = Annotated[AlgorithmConfig, BeforeValidator(lambda given: section_for(given).model_validate(given))]
