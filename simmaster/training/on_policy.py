"""The on-policy method, which PPO, IMPALA and BA3C share: a collector, rollout buffers and gradient learners."""

import inspect
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from simmaster.algorithms.algorithm import Algorithm
from simmaster.algorithms.ppo import PPO
from simmaster.config.algorithms import OnPolicyConfig, ParameterGroup, batch_rows, buffer_segments
from simmaster.config.references import open_callable
from simmaster.config.registry import ALGORITHMS, load
from simmaster.config.schema import MAX_CLIENTS, Config
from simmaster.config.section import with_defaults
from simmaster.envs.datasets import Demonstrations
from simmaster.envs.multiagent.policy_mapping import PAST
from simmaster.errors import ConfigError, explain_call, name_of
from simmaster.learn.cloning import Cloning, CloningProgress
from simmaster.learn.collectives import Collectives
from simmaster.learn.core_sharing import Threads, opportunistic, planned
from simmaster.learn.handle import LearnerHandle
from simmaster.learn.learner import Learner
from simmaster.learn.rank_handle import RankLearnerHandle
from simmaster.policy.actions import is_discrete
from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.choices import is_shipped, shares_network
from simmaster.policy.devices import uses_bf16
from simmaster.policy.factory import build_policy
from simmaster.policy.fused.support import can_fuse
from simmaster.policy.policy import Policy
from simmaster.policy.predictor import Predictor
from simmaster.policy.trial import check_learnable
from simmaster.spaces.description import Spaces
from simmaster.training.actor import Actor, LearningActor
from simmaster.training.collector import Collector
from simmaster.training.episode_stats import EpisodeStats
from simmaster.training.footprint import footprint, gradient_row_bytes
from simmaster.training.master import ClientLimits, TrainingMaster
from simmaster.training.method import Method, PolicySpec, RunPolicies
from simmaster.training.pacing import Pacing
from simmaster.training.rehearsal import rehearsal_batch
from simmaster.training.rollout_buffer import RolloutBuffer, step_bytes
from simmaster.training.self_play import SelfPlayActor, pool_in
from simmaster.wire.messages import Rows

_KL_AFTER_CLONING = 0.01
_GROWTH = 6  # A client's segment in a buffer that has doubled, in the one that it replaces, and in the batches.


class OnPolicy(Method):
    """Learns from each batch of segments once, and keeps acting within `max_lag` batches of the learner."""

    master = TrainingMaster

    def build_learner(self, spec: PolicySpec, device: torch.device, collectives: Collectives | None) -> LearnerHandle:
        config = spec.config
        with spec.first_weights_seeded():
            policy = build_policy(spec.spaces, config.policy, uses_bf16(config)).to(device)
            if spec.entry.train and config.policy.encoding_version > 1:  # An older run must still resume.
                check_learnable(policy, partial(build_policy, spec.spaces, config.policy, policy.bf16))
            algorithm = build_algorithm(_keys(config), policy).to(device)
        learner = Learner(policy, algorithm, spec.learning_rng(), spec.kernels)
        if not spec.entry.train:
            return LearnerHandle(learner)
        if not any(each.requires_grad for each in (*policy.parameters(), *algorithm.parameters())):
            raise ConfigError("policy.freeze leaves no parameter to train.")
        _warn_of_lag(config)
        handle: LearnerHandle
        if collectives is not None:
            handle = RankLearnerHandle(learner, _threads_for(spec, policy), collectives)
        else:
            handle = LearnerHandle(learner, _threads_for(spec, policy), keep_all_weights=config.run.deterministic)
        wait = config.run.compile is True and collectives is None  # The other ranks would give this one up for lost.
        may_switch = not config.run.deterministic  # The moment of a switch follows the clock.
        if spec.kernels is not None and (wait or may_switch) and _is_worth_compiling(policy, algorithm):
            handle.resources.enter_context(closing(learner.use_compiler(wait, handle.keep_waiting)))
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
        config, mapping, specs, checkpoint = policies
        actors, idle_pools = {}, {}
        for name, handle in learners.items():
            if collectives is not None:  # Each rank has drawn or loaded its own weights.
                _learner(handle).match_first_rank(collectives)
            steps = checkpoint.facts_of(name)["steps"] if checkpoint else 0
            masked = checkpoint is not None and checkpoint.facts["masked"][name]
            actors[name] = build_actor(specs[name], handle, steps, masked)
            pool = pool_in(checkpoint.tensors(f"{name}/")) if checkpoint and mapping.several else {}
            if name in mapping.self_play:
                actors[name + PAST] = SelfPlayActor(actors[name].predictor, mapping.self_play[name], pool)
            else:
                idle_pools[name] = pool
        steps = checkpoint.facts["steps"] if checkpoint else 0
        share = math.ceil((config.run.steps - steps) / specs[mapping.lead].rank.of)  # Of the steps that are left.
        return Collector(actors, stats, steps, steps + share, idle_pools)

    def client_limits(self, policies: RunPolicies, spare_bytes: int) -> ClientLimits:
        mapping, lead = policies.mapping, policies.specs[policies.mapping.lead]
        client_bytes = _GROWTH * _keys(lead.config).segment_steps * step_bytes(lead.spaces)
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
        return Cloning(learner.policy, data, _keys(config), spec.cloning_rng()).run(config.demonstrations)

    def rehearse(self, spec: PolicySpec, learner: LearnerHandle, samples: Sequence[Rows]) -> None:
        learner.learner.update(rehearsal_batch(spec.config.env, _keys(spec.config), _learner(learner), samples))


def build_actor(spec: PolicySpec, learner: LearnerHandle, steps: int = 0, masked: bool = False) -> Actor:
    """Build the actor of a policy that has taken `steps` steps so far, with a rollout buffer unless it is frozen."""
    predictor = Predictor(learner.policy, spec.acting_rng(), learner.updates, spec.kernels)
    if not spec.entry.train:
        return Actor(predictor, steps, masked)
    config = spec.rank.share(spec.config)
    keys, environments = _keys(config), config.env.count
    buffer = RolloutBuffer(keys.segment_steps, buffer_segments(keys, environments), config.env.info_keys)
    pacing = Pacing(batch_rows(keys, environments), keys.max_lag, steps)
    keeps_next = _learner(learner).needs_next_observation
    return LearningActor(predictor, buffer, learner, pacing, config.run.deterministic, masked, keeps_next)


def build_algorithm(settings: OnPolicyConfig, policy: Policy) -> Algorithm:
    """Construct the algorithm that `settings` name, set it up for this policy, and refuse one that could not work."""
    names = policy.state_dict().keys()
    shipped = ALGORITHMS.get(str(settings.name))
    with open_callable(load(shipped.implementation) if shipped else settings.name, "algorithm.name") as kind:
        subject = f"algorithm.name: {name_of(kind)}"
        if inspect.isabstract(kind):
            raise ConfigError(f"{subject} needs the method loss(self, policy, batch).")
        try:
            algorithm: Algorithm = kind(settings)
            if "_settings" not in vars(algorithm):
                raise TypeError("its __init__ must call super().__init__(*args)")
            algorithm.setup(policy)
        except Exception as error:
            has_init = "__init__" in vars(kind)
            hint = " It needs no __init__: keys are annotated, and modules go in setup." if has_init else ""
            raise ConfigError(
                f"algorithm.name: building {name_of(kind)} failed.{hint}\n{explain_call(error)}"
            ) from error
    if policy.state_dict().keys() != names:
        raise ConfigError(f"{subject} changed the policy, which could then not be loaded. Add to self.")
    if any(map(is_lazy, algorithm.parameters())):
        raise ConfigError(f"{subject} has a lazy module. Size it in setup, by policy.feature_size.")
    return algorithm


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
            "env.count × algorithm.segment_steps completes %d batches at once, so the lag will exceed "
            "algorithm.max_lag. Raise algorithm.batch_size; the rows in a gradient step are algorithm.minibatch_size.",
            environments * keys.segment_steps // batch_rows(keys, environments),
        )
