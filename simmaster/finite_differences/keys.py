"""The `algorithm:` keys of finite differences, and what it needs from the rest of a run."""

from typing import Annotated, ClassVar

from pydantic import Field, model_validator

from simmaster.config.algorithms import AlgorithmConfig, AlgorithmName, Coefficient
from simmaster.config.needs import Needs
from simmaster.config.values import OR_NULL, Count, Fraction, Natural, Positive, one_of
from simmaster.errors import ConfigError


class FiniteDifferencesNeeds(Needs["FiniteDifferencesConfig"]):
    method = "finite_differences.method:FiniteDifferences"
    simulator_kind = "finite_differences.kind:WorkerKind"
    unsupported = {
        "policies": "",
        "master": "",
        "policy.class": "It perturbs the actor alone, so it must know which weights those are. Use policy.network.",
        "demonstrations": "Clone them in a run of ppo with run.steps=0, and start from that with policy.load.",
        "run.deterministic": "",
        "run.precision=bf16": "",
        "simulators that are programs of your own": "",
        "several agents": "",
        "a tensor environment": "Use ppo or sac.",
        "several ranks": "It has one learner, so start one process, and add remote hosts or use Ray.",
    }
    fixed_keys = ("episode_timestep_limit",)
    presets = {"images": {"noise": "table", "max_strategy_history_size": 20, "zeta_size": 32}}
    ram_parts = {
        **Needs.ram_parts,
        "perturbations": ("perturbations", "Lower env.count or algorithm.batch_size."),
        "archive": ("the archive", "Lower algorithm.max_strategy_history_size."),
    }

    def check_vector_environment(self) -> None:
        if self.keys.episode_timestep_limit:
            raise ConfigError("algorithm.episode_timestep_limit cannot reach inside a vector environment. Set its own.")

    def speed_remedies(self) -> dict[str, list[str]]:
        """Suggest keys for each bottleneck. Workers act by themselves, so "predictor" means receiving returns."""
        keys = self.keys
        learner = {"algorithm.noise: table": keys.noise != "table", "a smaller algorithm.zeta_size": keys.novelty}
        return {
            "predictor": ["a larger algorithm.batch_size"],
            "learner": [remedy for remedy, applies in learner.items() if applies],
        }


class FiniteDifferencesConfig(AlgorithmConfig):
    """Workers play [perturbed copies of the policy](finite-differences.md) (Allen, Raisbeck and Lee 2022)."""

    _needs: ClassVar = FiniteDifferencesNeeds

    name: AlgorithmName = "finite_differences"
    lr: Coefficient = 0.01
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
    """The number of offsets in the noise table."""
    entropy_coef: Coefficient = 0.0
    """The weight of an episode's mean entropy in its fitness."""
    eval_prob: Annotated[Fraction, Field(lt=1)] = 0.05
    """The chance that an episode plays θ itself."""
    deterministic_evals: bool = False
    """Unperturbed episodes take the likeliest actions."""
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
    """Keep renewing the probe states from unperturbed episodes."""

    @model_validator(mode="after")
    def _check_novelty(self) -> "FiniteDifferencesConfig":
        if self.novelty and not self.eval_prob:
            raise ValueError("has novelty, whose weight follows unperturbed episodes, so eval_prob cannot be 0")
        return self
