"""The keys of `algorithm:`, which depend on its `name`, and what each algorithm needs from the rest of a run."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import BeforeValidator, PlainValidator, create_model

from simmaster.config.references import open_callable
from simmaster.config.registry import ALGORITHMS, load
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
    scheduled,
    shipped_or_reference,
)
from simmaster.errors import ConfigError, brief

Coefficient = Annotated[Scheduled, scheduled(NonNegative)]
_Fraction = Annotated[Scheduled, scheduled(Fraction)]
_Limit = Annotated[Scheduled, scheduled(Positive)]


AlgorithmName = Annotated[str | Callable[..., Any], shipped_or_reference(*ALGORITHMS)]
Feature = Literal[
    "policies",
    "master",
    "run.deterministic",
    "run.precision=bf16",
    "simulators that are programs of your own",
    "several agents",
    "several ranks",
]

_STEPS_FOR_PROGRESS = 32


class AlgorithmConfig(Section):
    """The base of every algorithm's keys. The rest of simmaster asks it what the algorithm needs, never its name."""

    method_reference: ClassVar[str]
    """The `training.method.Method` that builds its learners and its master."""
    simulator_reference: ClassVar[str] = "simulators.kind:SimulatorKind"
    """The kind of process that steps its environments."""
    unsupported_features: ClassVar[Mapping[Feature, str]] = {}
    """The features that it cannot be used with, each with any advice for the user."""
    env_presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Its defaults for environments with `images`, and otherwise for `discrete` or `continuous` actions."""
    chosen: ClassVar[frozenset[str]] = frozenset()
    """The keys whose defaults a user's class has set, which no preset may change."""

    name: AlgorithmName

    @property
    def steps_for_progress(self) -> int:
        """The steps that a simulator must complete for a later crash not to count as a failure to start."""
        return _STEPS_FOR_PROGRESS

    def with_defaults_for(self, *, images: bool, continuous: bool, clipped_rewards: bool = False) -> Self:
        """Return a copy with its unset keys filled in from the presets for this kind of environment."""
        preset = self.env_presets.get("images" if images else "continuous" if continuous else "discrete", {})
        return self.with_defaults({key: value for key, value in preset.items() if key not in self.chosen})

    def sized_for(self, environments: int) -> Self:
        """Return the settings with keys that depend on the number of environments, such as `batch_size`, resolved."""
        return self

    def buffered_steps(self, environments: int) -> int:
        """Return the most steps that the master keeps in RAM at once."""
        return 0

    @classmethod
    def check_supports(cls, feature: Feature, detail: str = "") -> None:
        """Raise a `ConfigError` if the algorithm cannot be used with a feature. `detail` follows the feature's name."""
        if (advice := cls.unsupported_features.get(feature)) is not None:
            raise ConfigError(f"{cls.model_fields['name'].default} cannot be used with {feature}{detail}{advice}")

    def check_vector_environment(self) -> None:
        """Raise a `ConfigError` if these settings cannot apply to a vector environment."""

    @classmethod
    def speed_remedies(cls, keys: Mapping[str, Any]) -> dict[str, list[str]]:
        """Return advice for speeding up a run with the settings `keys`, by bottleneck (such as "learner")."""
        return {}


class OnPolicyConfig(AlgorithmConfig):
    """The keys of every algorithm that learns from segments. The learning rate and coefficients take schedules."""

    method_reference = "training.on_policy:OnPolicy"

    name: AlgorithmName = "ppo"
    lr: Coefficient = 5e-4
    """Adam's learning rate."""
    kl_target: Annotated[_Limit | None, OR_NULL] = None
    """After an update whose `final_kl` is over twice this, the learning rate is divided by 1.5, and after one under
    half it is multiplied, never further outside 1e-6 to 1e-2. The factor multiplies any schedule. 0.01 is usual."""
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
    entropy_coef: Coefficient = 0.01
    """The weight of the entropy bonus."""
    value_coef: Coefficient = 0.5
    """The weight of the value's squared error."""
    max_grad_norm: _Limit = 0.5
    """The whole gradient is scaled down to this norm."""
    normalize_returns: bool = True
    """Learn values in units of the returns' running deviation. Off by default when rewards are clipped."""

    @property
    def steps_for_progress(self) -> int:
        return self.segment_steps

    def with_defaults_for(self, *, images: bool, continuous: bool, clipped_rewards: bool = False) -> Self:
        keys = super().with_defaults_for(images=images, continuous=continuous)
        is_chosen = "normalize_returns" in self.chosen
        return keys if is_chosen else keys.with_defaults({"normalize_returns": not clipped_rewards})

    def sized_for(self, environments: int) -> Self:
        return self.model_copy(update={"batch_size": self.batch_rows(environments)})

    def batch_rows(self, environments: int) -> int:
        """Return `batch_size` as a number of steps, even if it is `auto`."""
        return environments * self.segment_steps if self.batch_size == "auto" else self.batch_size

    def buffer_segments(self, environments: int) -> int:
        """Return the rollout buffer's capacity in segments: one being filled per environment, plus two batches."""
        return environments + 2 * math.ceil(self.batch_rows(environments) / self.segment_steps)

    def buffered_steps(self, environments: int) -> int:
        waiting = (self.max_lag + 1) * self.batch_rows(environments)  # Complete batches are copied out of the buffer.
        return self.buffer_segments(environments) * self.segment_steps + waiting

    @classmethod
    def speed_remedies(cls, keys: Mapping[str, Any]) -> dict[str, list[str]]:
        fewer_epochs = ["fewer algorithm.epochs"] if keys["epochs"] > 1 else []
        return {"learner": [*fewer_epochs, "a larger algorithm.minibatch_size"]}


class PPOConfig(OnPolicyConfig):
    """Proximal policy optimisation (Schulman et al. 2017). It is the default, and needs the fewest steps."""

    env_presets = {
        "discrete": {"lr": 1e-3, "epochs": 10},
        "continuous": {"epochs": 10, "segment_steps": 64, "entropy_coef": 0.0},
    }

    epochs: Count = 3
    gae_lambda: _Fraction = 0.95
    """GAE's λ: 0 trusts the value function fully, 1 not at all."""
    clip: Coefficient = 0.2
    """The probability ratio gains nothing beyond 1 ± this."""


class ImpalaConfig(OnPolicyConfig):
    """An actor-critic whose lag V-trace corrects (Espeholt et al. 2018)."""

    lr: Coefficient = 1e-3
    segment_steps: Count = 16
    rho_clip: _Limit = 1.0
    """The largest importance weight on a step."""
    c_clip: _Limit = 1.0
    """The largest importance weight on the trace."""


class BA3CConfig(OnPolicyConfig):
    """tensorpack's batched A3C: returns of up to `segment_steps` steps, with a clipped importance weight."""

    lr: Coefficient = 1e-3
    adam_epsilon: Positive = 1e-3
    segment_steps: Count = 5
    minibatch_size: Count = 128
    rho_clip: _Limit = 10.0
    """The largest importance weight on a step."""


def shipped_keys(name: object) -> type[AlgorithmConfig]:
    """Return the config class of the built-in algorithm with this name, or PPO's if there is none."""
    keys: type[AlgorithmConfig] = load(ALGORITHMS.get(str(name).lower(), ALGORITHMS["ppo"]).keys)
    return keys


def section_for(given: Any, key: str = "algorithm.name") -> type[AlgorithmConfig]:
    """Return the config class for the `name` in an `algorithm:` section, importing a custom algorithm if needed.

    A misspelt name is left for validation to report.
    """
    name = given.get("name") if isinstance(given, dict) else None
    if not is_reference(name):
        return shipped_keys(name)
    with open_callable(name, key) as found:
        keys = getattr(found, "_keys", None)
    if not (isinstance(found, type) and isinstance(keys, type) and issubclass(keys, OnPolicyConfig)):
        raise ConfigError(f"{key}: {brief(found)} is not a subclass of simmaster.PPO or simmaster.Algorithm.")
    return keys


AnyAlgorithm = Annotated[AlgorithmConfig, BeforeValidator(lambda given: section_for(given).model_validate(given))]


def extend_keys(
    bases: tuple[type[OnPolicyConfig], ...], name: str, hints: Mapping[str, Any], defaults: Mapping[str, Any]
) -> type[OnPolicyConfig]:
    """Create a custom algorithm's config class: the fields of `bases`, one more per type hint, and new `defaults`."""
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
    """Return the field type for a custom algorithm's annotation. A float is widened to accept a schedule too."""
    kind, *limits = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    if kind is not float:
        return hint
    validator: PlainValidator = scheduled(Annotated[Real, *limits] if limits else Real)
    return Annotated[Scheduled, validator]
