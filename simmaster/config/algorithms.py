"""The settings under `algorithm:` that all algorithms share, and those of PPO, IMPALA, BA3C and the user's own."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Self, get_args, get_origin

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    create_model,
    model_validator,
)

from simmaster.config.needs import Needs
from simmaster.config.references import open_callable
from simmaster.config.registry import ALGORITHMS, load
from simmaster.config.section import Section
from simmaster.config.values import (
    AS_LIST,
    OR_NULL,
    Auto,
    Count,
    Fraction,
    Kwargs,
    Natural,
    NonNegative,
    Patterns,
    Positive,
    Real,
    Scheduled,
    auto_or,
    is_reference,
    scheduled,
    shipped_or_reference,
)
from simmaster.errors import ConfigError, brief

Coefficient = Annotated[Scheduled, scheduled(NonNegative)]
ScheduledFraction = Annotated[Scheduled, scheduled(Fraction)]
Limit = Annotated[Scheduled, scheduled(Positive)]
_OPTIMIZERS = ("adam", "adamw", "rmsprop", "sgd", "muon")
_EPOCHS_THAT_FILL_A_CORE = 4
ALGORITHM_CODE_KEYS = {"name": "", "optimizer": "optimizer_kwargs"}
"""The keys of `algorithm:` that may name the user's code, each with the key that holds its arguments."""

AlgorithmName = Annotated[str | Callable[..., Any], shipped_or_reference(*ALGORITHMS)]


class AlgorithmConfig(Section):
    """The base class of every algorithm's keys. Any other attribute is private, so that no user's key can hide it."""

    _needs: ClassVar[type[Needs[Any]]]
    _chosen: ClassVar[frozenset[str]] = frozenset()  # The keys whose defaults a user's class has set.

    name: AlgorithmName


class OnPolicyNeeds(Needs["OnPolicyConfig"]):
    """The needs of an algorithm that learns from batches of segments, out of a rollout buffer."""

    method = "training.on_policy:OnPolicy"
    tensor_method = "tensor_envs.methods:TensorOnPolicy"
    fixed_keys = ("gamma", "normalize_returns", "optimizer")
    resolved_once = ("batch_size",)

    def __init__(self, keys: "OnPolicyConfig", chosen: frozenset[str]) -> None:
        super().__init__(keys, chosen)
        self.steps_for_progress, self.keeps_a_core_busy = keys.segment_steps, keys.epochs >= _EPOCHS_THAT_FILL_A_CORE

    def sized_for(self, environments: int) -> "OnPolicyConfig":
        return self.keys.model_copy(update={"batch_size": batch_rows(self.keys, environments)})

    def for_tensor_environment(self, copies: int) -> "OnPolicyConfig":
        """Default to no lag, since acting and learning share a device, and to minibatches that grow with the copies."""
        return self._with_defaults({"max_lag": 0, "minibatch_size": max(self.keys.minibatch_size, 8 * copies)})

    def buffered_steps(self, environments: int) -> int:
        keys = self.keys
        waiting = (keys.max_lag + 1) * batch_rows(keys, environments)  # Complete batches are copied out of the buffer.
        return buffer_segments(keys, environments) * keys.segment_steps + waiting

    def updates_in(self, steps: int, environments: int) -> int:
        return max(1, round(steps / batch_rows(self.keys, environments))) if steps else 0

    def speed_remedies(self) -> dict[str, list[str]]:
        fewer_epochs = ["fewer algorithm.epochs"] if self.keys.epochs > 1 else []
        return {"learner": [*fewer_epochs, "a larger algorithm.minibatch_size"]}

    def _preset(self, kind: str, clipped_rewards: bool) -> Mapping[str, Any]:
        return {**super()._preset(kind, clipped_rewards), "normalize_returns": not clipped_rewards}


def _without_lr(kwargs: dict[str, Any]) -> dict[str, Any]:
    if "lr" in kwargs:
        raise ValueError("cannot have lr. Set algorithm.lr, which also takes a schedule")
    return kwargs


class ParameterGroup(Section):
    """Some of the parameters, with any of the optimiser's arguments as further keys, such as `weight_decay`."""

    model_config = ConfigDict(extra="allow")

    params: Annotated[Patterns, Field(min_length=1)]
    """Patterns of the parameters' names."""
    lr: Annotated[Coefficient | None, OR_NULL] = None
    """Their learning rate or its schedule, in place of `algorithm.lr`."""
    adapt_lr: bool = True
    """Whether `kl_target` changes their learning rate."""

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        TypeAdapter(Kwargs).validate_python(self.model_extra)  # Torch would take the text `no` for true.
        return self


class GradientConfig(AlgorithmConfig):
    """The keys of every algorithm that descends a loss. The learning rate and coefficients take schedules."""

    lr: Coefficient = 5e-4
    """The learning rate."""
    optimizer: Annotated[str | Callable[..., Any], shipped_or_reference(*_OPTIMIZERS)] = "adam"
    """[`adam`, `adamw`, `rmsprop`, `sgd`, `muon`, or a reference](own-policy.md#optimisers) to any torch optimiser."""
    optimizer_kwargs: Annotated[Kwargs, AfterValidator(_without_lr)] = {}
    """The optimiser's arguments, as torch names them, such as `{weight_decay: 0.01}`."""
    parameter_groups: Annotated[list[ParameterGroup], AS_LIST] = []
    """[Parameters with options of their own](own-policy.md#parameter-groups). Each joins the first group that fits."""
    adam_epsilon: Positive = 1e-5
    """Added to the denominator of Adam's and AdamW's step."""
    gamma: ScheduledFraction = 0.99
    """The discount."""


class OnPolicyConfig(GradientConfig):
    """The keys of every algorithm that learns from each batch of segments once."""

    _needs: ClassVar = OnPolicyNeeds

    name: AlgorithmName = "ppo"
    kl_target: Annotated[Limit | None, OR_NULL] = None
    """After an update whose `final_kl` is over twice this, the learning rate is divided by 1.5, and after one under
    half it is multiplied, never further outside 1e-6 to 1e-2. The factor multiplies any schedule. 0.01 is usual."""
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
    entropy_coef: Coefficient = 0.01
    """The weight of the entropy bonus."""
    value_coef: Coefficient = 0.5
    """The weight of the value's squared error."""
    max_grad_norm: Limit = 0.5
    """The whole gradient is scaled down to this norm."""
    normalize_returns: bool = True
    """Learn values in units of the returns' running deviation. Off by default when rewards are clipped."""


def batch_rows(keys: OnPolicyConfig, environments: int) -> int:
    """Return `batch_size` as a number of steps, even if it is `auto`."""
    return environments * keys.segment_steps if keys.batch_size == "auto" else keys.batch_size


def buffer_segments(keys: OnPolicyConfig, environments: int) -> int:
    """Return the rollout buffer's capacity in segments: one being filled per environment, plus two batches."""
    return environments + 2 * math.ceil(batch_rows(keys, environments) / keys.segment_steps)


class PPONeeds(OnPolicyNeeds):
    presets = {
        "discrete": {"lr": 1e-3, "epochs": 10},
        "continuous": {"epochs": 10, "segment_steps": 64, "entropy_coef": 0.0},
    }


class PPOConfig(OnPolicyConfig):
    """Proximal policy optimisation (Schulman et al. 2017). It is the default, and the safest first choice."""

    _needs: ClassVar = PPONeeds

    epochs: Count = 3
    gae_lambda: ScheduledFraction = 0.95
    """GAE's λ: 0 trusts the value function fully, 1 not at all."""
    clip: Coefficient = 0.2
    """The probability ratio gains nothing beyond 1 ± this."""


class ImpalaConfig(OnPolicyConfig):
    """An actor-critic whose lag V-trace corrects (Espeholt et al. 2018)."""

    lr: Coefficient = 1e-3
    segment_steps: Count = 16
    rho_clip: Limit = 1.0
    """The largest importance weight on a step."""
    c_clip: Limit = 1.0
    """The largest importance weight on the trace."""


class BA3CConfig(OnPolicyConfig):
    """tensorpack's batched A3C: returns of up to `segment_steps` steps, with a clipped importance weight."""

    lr: Coefficient = 1e-3
    adam_epsilon: Positive = 1e-3
    segment_steps: Count = 5
    minibatch_size: Count = 128
    rho_clip: Limit = 10.0
    """The largest importance weight on a step."""


def shipped_keys(name: object) -> type[AlgorithmConfig]:
    """Return the config class of the built-in algorithm with this name, or PPO's if there is none."""
    keys: type[AlgorithmConfig] = load(ALGORITHMS.get(str(name).lower(), ALGORITHMS["ppo"]).keys)
    return keys


def needs_of(keys: AlgorithmConfig) -> Needs[Any]:
    """Return what the algorithm with these keys requires of the rest of a run."""
    return keys._needs(keys, keys._chosen)


def needs_of_saved(keys: Mapping[str, Any]) -> Needs[Any]:
    """Return `needs_of` for keys as plain data, without checking them or importing any class that they name."""
    section = shipped_keys(keys["name"])
    return needs_of(section.model_construct(**{key: keys[key] for key in section.model_fields if key in keys}))


def section_for(given: Any, key: str = "algorithm.name") -> type[AlgorithmConfig]:
    """Return the config class for the `name` in an `algorithm:` section, importing a custom algorithm if needed.

    A misspelt name is left for validation to report.
    """
    name = given.get("name") if isinstance(given, dict) else None
    if not is_reference(name):
        return shipped_keys(name)
    with open_callable(name, key) as found:
        keys = getattr(found, "_keys", None)
    if not (isinstance(found, type) and isinstance(keys, type) and issubclass(keys, GradientConfig)):
        raise ConfigError(
            f"{key}: {brief(found)} is not a subclass of simmaster.PPO, simmaster.Algorithm or "
            "simmaster.OffPolicyAlgorithm."
        )
    return keys


AnyAlgorithm = Annotated[AlgorithmConfig, BeforeValidator(lambda given: section_for(given).model_validate(given))]


def extend_keys(
    bases: tuple[type[GradientConfig], ...], name: str, hints: Mapping[str, Any], defaults: Mapping[str, Any]
) -> type[GradientConfig]:
    """Create a custom algorithm's config class: the fields of `bases`, one more per type hint, and new `defaults`."""
    fields: dict[str, Any] = {key: (_user_type(hint), defaults.get(key, ...)) for key, hint in hints.items()}
    inherited = {key: field for base in reversed(bases) for key, field in base.model_fields.items()}
    for key, field in inherited.items():  # An inherited key keeps its type.
        fields.pop(key, None)
        if key in defaults and key != "name":
            fields[key] = (field.rebuild_annotation(), defaults[key])
    keys = create_model(f"{name}Keys", __base__=bases, __cls_kwargs__={"validate_default": True}, **fields)
    keys._chosen = frozenset(fields).union(*(base._chosen for base in bases))
    return keys


def _user_type(hint: Any) -> Any:
    """Return the field type for a custom algorithm's annotation. A float is widened to accept a schedule too."""
    kind, *limits = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    if kind is not float:
        return hint
    validator: PlainValidator = scheduled(Annotated[Real, *limits] if limits else Real)
    return Annotated[Scheduled, validator]
