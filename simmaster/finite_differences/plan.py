"""The settings that a finite-difference worker is started with."""

from dataclasses import dataclass, replace

from gymnasium.wrappers import TimeLimit

from simmaster.config.schema import Config, PolicyConfig
from simmaster.envs.from_config import with_wrapper
from simmaster.envs.group import Experiment
from simmaster.finite_differences.keys import FiniteDifferencesConfig
from simmaster.policy.choices import resolve_policy, sees_images


@dataclass(frozen=True)
class WorkerPlan:
    """All that a worker needs, but θ. It is picklable."""

    experiment: Experiment
    policy: PolicyConfig
    settings: FiniteDifferencesConfig

    @classmethod
    def of(cls, config: Config, experiment: Experiment) -> "WorkerPlan":
        """Make a run's plan. Workers learn from whole games' raw scores, so lost lives and clipping are turned off."""
        assert isinstance(config.algorithm, FiniteDifferencesConfig)
        assert experiment.mapping is not None
        space = experiment.mapping.spaces[experiment.mapping.lead].observation
        images = sees_images(space, resolve_policy(config.policy, space))
        settings = config.algorithm.with_defaults_for(images=images, continuous=False)
        builder, limit = experiment.builder, settings.episode_timestep_limit
        builder = builder if limit is None else with_wrapper(builder, TimeLimit, {"max_episode_steps": limit})
        experiment = replace(experiment, builder=builder, clip_rewards=False, life_loss=False)
        return cls(experiment, config.policy, settings)
