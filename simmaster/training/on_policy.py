"""The on-policy method, which PPO, IMPALA and BA3C share: a collector, rollout buffers and gradient learners."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch

from simmaster.algorithms.algorithm import Algorithm
from simmaster.algorithms.ppo import PPO
from simmaster.config.algorithms import OnPolicyConfig, ParameterGroup, batch_rows, buffer_segments
from simmaster.config.schema import MAX_CLIENTS, Config
from simmaster.config.section import with_defaults
from simmaster.envs.datasets import Demonstrations
from simmaster.errors import ConfigError
from simmaster.learn.cloning import Cloning, CloningProgress
from simmaster.learn.collectives import Collectives
from simmaster.learn.core_sharing import Threads, opportunistic, planned
from simmaster.learn.handle import LearnerHandle
from simmaster.learn.learner import Learner
from simmaster.learn.rank_handle import RankLearnerHandle
from simmaster.policy.actions import is_discrete
from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.choices import is_shipped, shares_network
from simmaster.policy.fused.support import can_fuse
from simmaster.policy.policy import Policy
from simmaster.policy.predictor import Predictor
from simmaster.spaces.description import Spaces
from simmaster.training.actor import Actor, LearningActor
from simmaster.training.collecting import (
    CollectingMethod,
    build_algorithm,
    build_checked_policy,
    check_some_trained,
    open_algorithm_class,
)
from simmaster.training.collector import Collector
from simmaster.training.episode_stats import EpisodeStats
from simmaster.training.footprint import footprint, gradient_row_bytes
from simmaster.training.master import ClientLimits
from simmaster.training.method import PolicySpec, RunPolicies, check_kind
from simmaster.training.pacing import Pacing
from simmaster.training.rehearsal import rehearsal_batch
from simmaster.training.rollout_buffer import RolloutBuffer, step_bytes
from simmaster.wire.messages import Rows

_KL_AFTER_CLONING = 0.01
_GROWTH = 6  # A client's segment in a buffer that has doubled, in the one that it replaces, and in the batches.


class OnPolicy(CollectingMethod):
    """Learns from each batch of segments once, and keeps acting within `max_lag` batches of the learner."""

    def build_learner(self, spec: PolicySpec, device: torch.device, collectives: Collectives | None) -> LearnerHandle:
        config = spec.config
        check_kind(spec, "actor_critic")
        if config.demonstrations is not None and config.demonstrations.clone_epochs == 0:
            raise ConfigError("demonstrations.clone_epochs is 0, but this algorithm has no replay buffer to fill.")
        with spec.first_weights_seeded():
            policy = build_checked_policy(spec, device)
            algorithm: Algorithm = build_algorithm(_keys(config), policy)
        learner = Learner(policy, algorithm, spec.learning_rng(), spec.kernels)
        if not spec.entry.train:
            return LearnerHandle(learner)
        check_some_trained(policy, algorithm)
        _warn_of_lag(config)
        handle: LearnerHandle
        if collectives is not None:
            handle = RankLearnerHandle(learner, _threads_for(spec, policy), collectives)
        else:
            handle = LearnerHandle(
                learner, _threads_for(spec, policy), _keys(config).max_lag if config.run.deterministic else None
            )
        wait = config.run.compile is True and collectives is None  # The other ranks would give this one up for lost.
        may_switch = not config.run.deterministic  # The moment of a switch follows the clock.
        if spec.kernels is not None and (wait or may_switch) and _is_worth_compiling(policy, algorithm):
            handle.resources.enter_context(closing(learner.use_compiler(wait, handle.keep_waiting)))
        if spec.kernels is not None and may_switch:
            learner.use_cuda_graphs(handle.resources)
        return handle

    def footprint(self, spec: PolicySpec, learner: LearnerHandle) -> dict[str, int]:
        config = spec.rank.share(spec.config)
        return footprint(config, _keys(config), _learner(learner), spec.entry)

    def build_progress(
        self,
        policies: RunPolicies,
        learners: Mapping[str, LearnerHandle],
        stats: EpisodeStats,
        collectives: Collectives | None,
    ) -> Collector:
        if collectives is not None:
            for handle in learners.values():  # Each rank has drawn or loaded its own weights.
                _learner(handle).match_first_rank(collectives)
        return super().build_progress(policies, learners, stats, collectives)

    def build_learning_actor(
        self, spec: PolicySpec, learner: LearnerHandle, predictor: Predictor, steps: int, masked: bool
    ) -> Actor:
        config = spec.rank.share(spec.config)
        keys, environments = _keys(config), config.env.count
        buffer = RolloutBuffer(keys.segment_steps, buffer_segments(keys, environments), config.env.info_keys)
        pacing = Pacing(batch_rows(keys, environments), keys.max_lag, steps)
        keeps_next = _learner(learner).needs_next_observation
        return LearningActor(predictor, buffer, learner, pacing, config.run.deterministic, masked, keeps_next)

    def client_limits(self, policies: RunPolicies, spare_bytes: int) -> ClientLimits:
        mapping, lead = policies.mapping, policies.specs[policies.mapping.lead]
        with open_algorithm_class(_keys(lead.config)) as kind:
            stored = step_bytes(lead.spaces, kind.needs_next_observation)
        client_bytes = _GROWTH * _keys(lead.config).segment_steps * stored
        most = min(MAX_CLIENTS, lead.config.env.count + spare_bytes // lead.rank.local_of // client_bytes)
        share = lead.rank.share(lead.config)
        # Only the leading policy's agents count. `_warn_of_lag` has dealt with the run's own clients.
        if policies.config.simulators.listen and (within_lag := _most_clients_within_lag(share)) >= share.env.count:
            agents = sum(map(mapping.seats, mapping.spaces))
            return ClientLimits(most, within_lag * agents / mapping.seats(mapping.lead))
        return ClientLimits(most)

    def with_cloning_presets(self, config: Config, spaces: Spaces) -> Config:
        """Slow a cloned Box's learning to what `kl_target` allows, and leave its critic at the full learning rate.

        A clone's actions have little spread, so at the usual rate one update would move them by many deviations.
        """
        if is_discrete(spaces.action):
            return config
        presets: dict[str, Any] = {"kl_target": _KL_AFTER_CLONING}
        if config.policy.class_ is None:
            critic = ["value_head"] if shares_network(config.policy) else ["critic", "value_head"]
            presets["parameter_groups"] = [ParameterGroup(params=critic, adapt_lr=False)]
        return config.model_copy(update={"algorithm": with_defaults(config.algorithm, presets)})

    def clone(self, spec: PolicySpec, learner: LearnerHandle, data: Demonstrations) -> Iterator[CloningProgress]:
        config = spec.config
        assert config.demonstrations is not None
        _learner(learner).learning_rate.start_low()
        keys = _keys(config)
        cloning = Cloning(learner.policy, data, keys.minibatch_size, keys.segment_steps, spec.cloning_rng())
        return cloning.run(config.demonstrations)

    def rehearse(self, spec: PolicySpec, learner: LearnerHandle, samples: Sequence[Rows]) -> list[str]:
        learner.learner.update(rehearsal_batch(spec.config.env, _keys(spec.config), _learner(learner), samples))
        return []


def _learner(handle: LearnerHandle) -> Learner:
    assert isinstance(handle.learner, Learner)
    return handle.learner


def _keys(config: Config) -> OnPolicyConfig:
    assert isinstance(config.algorithm, OnPolicyConfig)
    return config.algorithm


def _is_worth_compiling(policy: Policy, algorithm: Algorithm) -> bool:
    """Return whether torch's compiler could beat the kernels and the CNNs' own fast paths."""
    if policy.device.type != "cpu" or policy.bf16 or policy.state_size:  # An unrolled recurrence takes far too long.
        return False
    if not is_shipped(policy.settings):
        return True
    if policy.settings.network == "mlp":  # The kernels do PPO's own loss on a plain MLP.
        is_plain = isinstance(policy, ActorCritic) and policy.actor.encoder.plain_mlp is not None and can_fuse(policy)
        return not is_plain or type(algorithm).loss is not PPO.loss
    return not algorithm.loss.__module__.startswith("simmaster.")  # A built-in loss is a small part of a CNN's step.


def _threads_for(spec: PolicySpec, policy: Policy) -> Threads:
    config, cores = spec.rank.share(spec.config), spec.rank.cores
    if not config.run.deterministic:
        return opportunistic(cores, spec.placement.busy_cores)
    keys = _keys(config)
    rows = batch_rows(keys, config.env.count)
    return planned(cores, gradient_row_bytes(policy), rows, keys.minibatch_size, overlapping=keys.max_lag > 0)


def _most_clients_within_lag(config: Config) -> float:
    """Return the most clients that can all finish a segment at once without exceeding `max_lag` queued batches."""
    keys = _keys(config)
    rows = batch_rows(keys, config.env.count)
    return ((keys.max_lag + 2) * rows - 1) // keys.segment_steps if keys.max_lag else math.inf


def _warn_of_lag(config: Config) -> None:
    keys, environments = _keys(config), config.env.count
    if environments > _most_clients_within_lag(config):
        logging.getLogger("simmaster").warning(
            "algorithm.batch_size is the steps of a whole update, and the environments collect %s at once, so the lag "
            "will exceed algorithm.max_lag. Raise it, or if you meant a gradient step's rows, set minibatch_size.",
            f"{environments * keys.segment_steps:,}",
        )
