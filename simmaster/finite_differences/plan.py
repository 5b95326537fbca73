"""What a master and its workers must agree on."""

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
        """It learns from whole games' raw scores, so lives and clipping mean nothing to it."""
        assert isinstance(config.algorithm, FiniteDifferencesConfig)
        assert experiment.mapping is not None
        space = experiment.mapping.spaces[experiment.mapping.lead].observation
        images = sees_images(space, resolve_policy(config.policy, space))
        settings = config.algorithm.with_defaults_for(images=images, continuous=False)
        build_envs, limit = experiment.build_envs, settings.episode_timestep_limit
        build_envs = build_envs if limit is None else with_wrapper(build_envs, TimeLimit, {"max_episode_steps": limit})
        experiment = replace(experiment, build_envs=build_envs, clip_rewards=False, life_loss=False)
        return cls(experiment, config.policy, settings)
