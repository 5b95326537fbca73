"""What a master and its workers must agree on."""

from dataclasses import dataclass, replace

from gymnasium.wrappers import TimeLimit

from simmaster.config.algorithms import FiniteDifferencesConfig
from simmaster.config.defaults import algorithm_for_spaces
from simmaster.config.schema import Config, PolicyConfig
from simmaster.policy.choices import resolve_policy, sees_images
from simmaster.simulators.group import Experiment
from simmaster.simulators.recipes import with_wrapper


@dataclass(frozen=True)
class Plan:
    """All that a worker needs, but θ. It is picklable."""

    experiment: Experiment
    policy: PolicyConfig
    settings: FiniteDifferencesConfig

    @classmethod
    def of(cls, config: Config, experiment: Experiment) -> "Plan":
        """It learns from whole games' raw scores, so lives and clipping mean nothing to it."""
        assert isinstance(config.algorithm, FiniteDifferencesConfig)
        assert experiment.cast is not None
        space = experiment.cast.spaces[experiment.cast.lead].observation
        images = sees_images(space, resolve_policy(config.policy, space))
        settings = algorithm_for_spaces(config.algorithm, images=images, continuous=False)
        recipe, limit = experiment.recipe, settings.episode_timestep_limit
        recipe = recipe if limit is None else with_wrapper(recipe, TimeLimit, {"max_episode_steps": limit})
        experiment = replace(experiment, recipe=recipe, clip_rewards=False, life_loss=False)
        return cls(experiment, config.policy, settings)
