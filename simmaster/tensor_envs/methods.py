"""The on-policy and off-policy methods as they are for a tensor environment: with its actors and its replay buffer."""

import logging

import torch

from simmaster.config.algorithms import OnPolicyConfig
from simmaster.config.off_policy import OffPolicyConfig
from simmaster.config.schema import Config
from simmaster.envs.goals import WITHOUT_HINDSIGHT, has_goals
from simmaster.errors import ConfigError, name_of
from simmaster.learn.handle import LearnerHandle
from simmaster.learn.learner import Learner
from simmaster.policy.actions import is_continuous
from simmaster.policy.predictor import Predictor
from simmaster.replay.buffer import ReplayBuffer
from simmaster.spaces.description import Spaces
from simmaster.tensor_envs.actors import SegmentsActor, TransitionsActor
from simmaster.tensor_envs.replay import DeviceReplayBuffer
from simmaster.training.actor import Actor
from simmaster.training.method import PolicySpec
from simmaster.training.off_policy import OffPolicy
from simmaster.training.on_policy import OnPolicy
from simmaster.training.pacing import Pacing


class TensorOnPolicy(OnPolicy):
    def with_own_defaults(self, config: Config, spaces: Spaces) -> Config:
        return config.model_copy(update={"algorithm": config.algorithm.model_copy(update={"batch_size": "auto"})})

    def build_learning_actor(
        self, spec: PolicySpec, learner: LearnerHandle, predictor: Predictor, steps: int, masked: bool
    ) -> Actor:
        config, own = spec.rank.share(spec.config), learner.learner
        keys = config.algorithm
        assert isinstance(keys, OnPolicyConfig)
        assert isinstance(own, Learner)
        shared = predictor, learner, Pacing(int(keys.batch_size), keys.max_lag, steps), config.run.deterministic, masked
        return SegmentsActor(*shared, info_keys=config.env.info_keys, keeps_next_observation=own.needs_next_observation)


class TensorOffPolicy(OffPolicy):
    def with_own_defaults(self, config: Config, spaces: Spaces) -> Config:
        keys = config.algorithm
        assert isinstance(keys, OffPolicyConfig)
        name, without = name_of(keys.name), f"To train without it, {WITHOUT_HINDSIGHT}."
        for feature, is_used, advice in (
            (f"{name} with discrete actions", not is_continuous(spaces.action), "Use ppo."),
            ("algorithm.hindsight", keys.hindsight is True, without),
            (f"demonstrations for {name}", config.demonstrations is not None, "Use ppo."),
        ):
            if is_used:
                raise ConfigError(f"{feature} cannot be used with a tensor environment. {advice}")
        if keys.hindsight == "auto" and has_goals(spaces.observation):
            message = "the observations have goals, but a tensor environment gets no hindsight. To accept that, %s."
            logging.getLogger("simmaster").warning(message, WITHOUT_HINDSIGHT)
        keys = keys.model_copy(update={"hindsight": False})
        return super().with_own_defaults(config.model_copy(update={"algorithm": keys}), spaces)

    def build_buffer(self, spec: PolicySpec, capacity: int, device: torch.device) -> ReplayBuffer:
        if capacity < spec.config.env.count:
            raise ConfigError(f"algorithm.replay_size is {capacity:,}, which cannot hold one step of env.count copies.")
        return DeviceReplayBuffer(spec.spaces, capacity, device)

    def build_learning_actor(
        self, spec: PolicySpec, learner: LearnerHandle, predictor: Predictor, steps: int, masked: bool
    ) -> Actor:
        config, keys = spec.config, spec.config.algorithm
        assert isinstance(keys, OffPolicyConfig)
        pacing, random_steps = Pacing(int(keys.update_every), keys.max_lag, steps), self.random_steps(spec, learner)
        shared = predictor, learner, pacing, config.run.deterministic, masked
        return TransitionsActor(*shared, info_keys=config.env.info_keys, keys=keys, random_steps=random_steps)
