"""The keys of `algorithm:`, which depend on its `name`."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, get_args, get_origin

from pydantic import BeforeValidator, Field, PlainValidator, create_model, model_validator

from simmaster.config.references import open_callable
from simmaster.config.section import Section
from simmaster.config.values import (
    OR_NULL,
    Auto,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Real,
    Scheduled,
    auto_or,
    is_reference,
    one_of,
    scheduled,
    shipped_or_reference,
)
from simmaster.errors import ConfigError, brief

_Rate = Annotated[Scheduled, scheduled(NonNegative)]
_Fraction = Annotated[Scheduled, scheduled(Fraction)]
_Limit = Annotated[Scheduled, scheduled(Positive)]


_Name = Annotated[str | Callable[..., Any], shipped_or_reference("ppo", "impala", "ba3c", "finite_differences")]


class AlgorithmConfig(Section):
    """What every algorithm that learns from segments has. Each rate and coefficient also takes a schedule."""

    chosen: ClassVar[frozenset[str]] = frozenset()
    """The keys whose defaults a user's class has set, so that no preset may."""

    name: _Name = "ppo"
    lr: _Rate = 5e-4
    """Adam's rate."""
    kl_target: Annotated[_Limit | None, OR_NULL] = None
    """After an update whose `final_kl` is over twice this the rate is divided by 1.5, and after one under half it is
    multiplied, never further outside 1e-6 to 1e-2. The factor multiplies any schedule. 0.01 is usual."""
    adam_epsilon: Positive = 1e-5
    """Added to the denominator of Adam's step."""
    gamma: _Fraction = 0.99
    """The discount."""
    segment_steps: Count = 32
    """Consecutive steps of one client that are learned from together."""
    batch_size: Annotated[int | Auto, auto_or(Count)] = "auto"
    """Rows for each update, rounded up to whole segments. `auto` is `env.count` × `segment_steps`; much less than that
    adds lag."""
    minibatch_size: Count = 256
    """Rows for each gradient step. A batch is split into equal parts of about this size."""
    epochs: Count = 1
    """Passes over each batch."""
    max_lag: Natural = 1
    """Complete batches that may wait to be learned while acting goes on. 0 takes turns with the learner."""
    entropy_coef: _Rate = 0.01
    """The weight of the entropy bonus."""
    value_coef: _Rate = 0.5
    """The weight of the value's squared error."""
    max_grad_norm: _Limit = 0.5
    """The whole gradient is scaled down to this norm."""
    normalize_returns: bool = True
    """Learn values in units of the returns' running deviation. Off by default when rewards are clipped."""


class PPOConfig(AlgorithmConfig):
    """Proximal policy optimisation (Schulman et al. 2017). It is the default, and needs the fewest steps."""

    epochs: Count = 3
    gae_lambda: _Fraction = 0.95
    """GAE's λ: 0 trusts the value function fully, 1 not at all."""
    clip: _Rate = 0.2
    """The probability ratio gains nothing beyond 1 ± this."""


class ImpalaConfig(AlgorithmConfig):
    """An actor-critic whose lag V-trace corrects (Espeholt et al. 2018)."""

    lr: _Rate = 1e-3
    segment_steps: Count = 16
    rho_clip: _Limit = 1.0
    """The largest importance weight on a step."""
    c_clip: _Limit = 1.0
    """The largest importance weight on the trace."""


class BA3CConfig(AlgorithmConfig):
    """tensorpack's batched A3C: returns of up to `segment_steps` steps, with a clipped importance weight."""

    lr: _Rate = 1e-3
    adam_epsilon: Positive = 1e-3
    segment_steps: Count = 5
    minibatch_size: Count = 128
    rho_clip: _Limit = 10.0
    """The largest importance weight on a step."""


class FiniteDifferencesConfig(Section):
    """Workers play [perturbed copies of the policy](finite-differences.md) (Allen, Raisbeck and Lee 2022)."""

    name: _Name = "finite_differences"
    lr: _Rate = 0.01
    """How far each parameter moves in an update, at most."""
    optimizer: Annotated[str, one_of("normalized", "adam")] = "normalized"
    """`normalized` takes steps of a set length, which grows with ω."""
    batch_size: Annotated[Count, Field(ge=2)] = 40
    """Returns for each update."""
    max_age: Natural = 10
    """A return from more epochs ago than this is dropped."""
    noise_std: Positive = 0.02
    """σ, the size of a perturbation."""
    noise: Annotated[str, one_of("generator", "table")] = "generator"
    """ε is rebuilt from a generator's seed, or from an offset into a table, which is quicker for a large network."""
    noise_table_size: Annotated[Count, Field(ge=1 << 16, le=1 << 28)] = 1 << 23
    """The offsets in that table."""
    entropy_coef: _Rate = 0.0
    """The weight of an episode's mean entropy in its fitness."""
    eval_prob: Annotated[Fraction, Field(lt=1)] = 0.05
    """The chance that an episode plays θ itself."""
    deterministic_evals: bool = False
    """Such an episode takes the likeliest actions."""
    episode_timestep_limit: Annotated[Count | None, OR_NULL] = None
    """A training episode that lasts this long is scored as it stands."""
    obs_stats_update_chance: Fraction = 0.01
    """The chance that an observation enters the running statistics."""
    novelty: bool = False
    """[Reward behaviour unlike any earlier](finite-differences.md#novelty), for as long as the reward does not rise."""
    max_strategy_history_size: Annotated[Count, Field(ge=2)] = 200
    """The earlier policies that novelty is measured against."""
    zeta_size: Count = 200
    """The probe states, ζ, on which policies are compared."""
    collect_zeta: bool = True
    """Keep renewing them from unperturbed episodes."""

    @model_validator(mode="after")
    def _check_novelty(self) -> "FiniteDifferencesConfig":
        if self.novelty and not self.eval_prob:
            raise ValueError("has novelty, whose weight follows unperturbed episodes, so eval_prob cannot be 0")
        return self


AnyKeys = AlgorithmConfig | FiniteDifferencesConfig
ALGORITHMS: dict[str, type[AnyKeys]] = {
    "ppo": PPOConfig,
    "impala": ImpalaConfig,
    "ba3c": BA3CConfig,
    "finite_differences": FiniteDifferencesConfig,
}


def section_for(given: Any, key: str = "algorithm.name") -> type[AnyKeys]:
    """The keys that go with the `name` in `given`, which is imported if it is the user's.

    A misspelt name is left for validation to report.
    """
    name = given.get("name") if isinstance(given, dict) else None
    if not is_reference(name):
        return ALGORITHMS.get(str(name).lower(), PPOConfig)
    with open_callable(name, key) as found:
        keys = getattr(found, "_keys", None)
    if not (isinstance(found, type) and isinstance(keys, type) and issubclass(keys, AlgorithmConfig)):
        raise ConfigError(f"{key}: {brief(found)} is not a subclass of simmaster.PPO or simmaster.Algorithm.")
    return keys


AnyAlgorithm = Annotated[AnyKeys, BeforeValidator(lambda given: section_for(given).model_validate(given))]


def extend_keys(
    bases: tuple[type[AlgorithmConfig], ...], name: str, hints: Mapping[str, Any], defaults: Mapping[str, Any]
) -> type[AlgorithmConfig]:
    """The keys of `bases` and one for each of the `hints`, with new `defaults` for any of them."""
    fields: dict[str, Any] = {key: (_user_type(hint), defaults.get(key, ...)) for key, hint in hints.items()}
    inherited = {key: field for base in reversed(bases) for key, field in base.model_fields.items()}
    for key, field in inherited.items():  # An inherited key keeps its type.
        fields.pop(key, None)
        if key in defaults and key != "name":
            fields[key] = (field.rebuild_annotation(), defaults[key])
    keys = create_model(f"{name}Keys", __base__=bases, __cls_kwargs__={"validate_default": True}, **fields)
    keys.chosen = frozenset(fields).union(*(base.chosen for base in bases))
    return keys


def _user_type(hint: Any) -> Any:
    """A float also takes a schedule."""
    kind, *limits = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    if kind is not float:
        return hint
    validator: PlainValidator = scheduled(Annotated[Real, *limits] if limits else Real)
    return Annotated[Scheduled, validator]
