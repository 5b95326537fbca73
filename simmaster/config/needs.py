"""`Needs`: what an algorithm declares to the rest of simmaster, such as its presets and its unsupported features."""

from collections.abc import Mapping
from typing import Any, ClassVar, Generic, Literal, TypeVar

from simmaster.config.section import Section, with_defaults
from simmaster.errors import ConfigError

Keys = TypeVar("Keys", bound=Section)
Feature = Literal[
    "policies",
    "master",
    "policy.class",
    "demonstrations",
    "run.deterministic",
    "run.precision=bf16",
    "simulators that are programs of your own",
    "several agents",
    "several ranks",
    "a tensor environment",
]


class Needs(Generic[Keys]):
    """An algorithm's needs, given its `keys`. They are kept apart from those, since a user's key may have any name."""

    method: ClassVar[str]
    """A reference to the `training.method.Method` that builds its learners and its master."""
    tensor_method: ClassVar[str]
    """The one that takes its place for a tensor environment, unless that is `unsupported`."""
    action_bound: ClassVar[float | None] = None
    """Its default for `env.action_bound`, if it cannot learn unbounded actions."""
    simulator_kind: ClassVar[str] = "simulators.kind:SimulatorKind"
    """A reference to the class that describes the processes which step its environments."""
    unsupported: ClassVar[Mapping[Feature, str]] = {}
    """The features that it cannot be used with, each with a sentence of advice for the user, or with ''."""
    fixed_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that a resume cannot change, since they say what the saved values or the optimiser's state mean."""
    resolved_once: ClassVar[tuple[str, ...]] = ()
    """The keys whose `auto` keeps, over any resumes, the value that it had at the run's first start."""
    environments: ClassVar[int | None] = None
    """Its default for `env.count`, if that is not the usual one."""
    extra_environments: ClassVar[int] = 0
    """How many instances of the environment its learner may build for itself."""
    is_scored_greedily: ClassVar[bool] = False
    """Whether its samples only serve to explore, so that `eval.greedy` is true by default."""
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Its defaults for environments with `images`, and otherwise for `discrete` or `continuous` actions."""
    ram_parts: ClassVar[Mapping[str, tuple[str, str]]] = {
        "master": ("Python and torch", ""),
        "steps": (
            "stored steps",
            "Lower algorithm.batch_size, env.count, algorithm.segment_steps or algorithm.max_lag.",
        ),
        "replay": ("the replay buffer", "Lower algorithm.replay_size."),
        "weights": ("weights", "Choose a smaller network."),
        "gradient_step": ("a gradient step", "Lower algorithm.minibatch_size."),
        "simulators": ("simulators", "Lower simulators.processes."),
        "evaluation": ("evaluation", ""),
    }
    """For each part of a run's estimate of RAM, its name in messages and how to make it smaller."""

    def __init__(self, keys: Keys, chosen: frozenset[str]) -> None:
        self.keys, self._chosen = keys, chosen
        self.steps_for_progress = 32
        """The steps that a simulator must complete for a later crash not to count as a failure to start."""
        self.learning_seconds = 50e-6
        """About the learner's CPU time for each step, with a small MLP. It errs high, as a lone environment's does."""
        self.keeps_a_core_busy = False
        """Whether the learner works for half of the time or more, even with a small MLP and steps like CartPole's."""

    def with_presets(self, *, images: bool, continuous: bool, clipped_rewards: bool = False) -> Keys:
        """Return the keys, with presets for this kind of environment where the user and their class have set none."""
        preset = self._preset("images" if images else "continuous" if continuous else "discrete", clipped_rewards)
        return self._with_defaults(preset)

    def sized_for(self, environments: int) -> Keys:
        """Return the keys, with those that follow from the number of environments, such as `batch_size`, resolved."""
        return self.keys

    def for_tensor_environment(self, copies: int) -> Keys:
        """Return the keys, with the defaults that suit this many copies which step together."""
        return self.keys

    def buffered_steps(self, environments: int) -> int:
        """Return the most steps that the master keeps in RAM at once."""
        return 0

    def updates_in(self, steps: int, environments: int) -> int | None:
        """Return about how many updates a new run makes in this many steps, if its resolved keys tell."""
        return None

    def for_more_updates(self, off_policy: str | None) -> str:
        """Advise a run with few updates. `off_policy` names the algorithm of that family that suits its actions."""
        if off_policy is None:
            return "Raise it, or lower env.count."
        return f"Raise it or, if steps are costly, use algorithm.name={off_policy}, which learns from each many times."

    def check_supports(self, feature: Feature, detail: str = "") -> None:
        """Raise a `ConfigError` if the algorithm cannot be used with a feature. `detail` follows the feature's name."""
        if (advice := self.unsupported.get(feature)) is not None:
            raise ConfigError(f"{dict(self.keys)['name']} cannot be used with {feature}{detail}. {advice}".strip())

    def check_vector_environment(self) -> None:
        """Raise a `ConfigError` for any setting, such as a time limit, that cannot apply to a vector environment."""

    def speed_remedies(self) -> dict[str, list[str]]:
        """Return the changes of keys that could speed a run up, by bottleneck (such as "learner")."""
        return {}

    def _with_defaults(self, defaults: Mapping[str, Any]) -> Keys:
        return with_defaults(self.keys, {key: value for key, value in defaults.items() if key not in self._chosen})

    def _preset(self, kind: str, clipped_rewards: bool) -> Mapping[str, Any]:
        return self.presets.get(kind, {})
