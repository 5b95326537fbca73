"""The off-policy method, which SAC and DQN share: a collector, and a learner that owns a replay buffer."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from simmaster.algorithms.off_policy import OffPolicyAlgorithm
from simmaster.config.off_policy import OffPolicyConfig
from simmaster.config.policies import given
from simmaster.config.schema import MAX_CLIENTS, Config, CriticsConfig, PolicyConfig, RunConfig
from simmaster.config.section import with_defaults
from simmaster.envs.datasets import Demonstrations
from simmaster.envs.goals import ACHIEVED, DESIRED, WITHOUT_HINDSIGHT, goals_are_alike, has_goals
from simmaster.envs.stacks import Stack, find_stacks
from simmaster.errors import ConfigError, brief, name_of
from simmaster.learn.cloning import Cloning, CloningProgress
from simmaster.learn.collectives import Collectives
from simmaster.learn.core_sharing import opportunistic, planned
from simmaster.learn.handle import LearnerHandle
from simmaster.learn.replayed.handle import ReplayLearnerHandle
from simmaster.learn.replayed.learner import ReplayLearner
from simmaster.learn.replayed.second_core import SecondCore
from simmaster.policy.actions import is_continuous, is_discrete
from simmaster.policy.choices import resolve_policy
from simmaster.policy.predictor import Predictor
from simmaster.replay.buffer import ReplayBuffer
from simmaster.replay.hindsight import Hindsight, JudgeProcess
from simmaster.replay.sampling import Sampler
from simmaster.simulators.probing import call_in_child
from simmaster.spaces.description import Spaces
from simmaster.spaces.layout import Layout
from simmaster.spaces.leaves import leaves
from simmaster.training.actor import Actor
from simmaster.training.collecting import (
    CollectingMethod,
    build_algorithm,
    build_checked_policy,
    check_some_trained,
    open_algorithm_class,
)
from simmaster.training.demonstrated import demonstrated_steps
from simmaster.training.exploration import Exploration
from simmaster.training.footprint import gradient_row_bytes, off_policy_footprint
from simmaster.training.master import ClientLimits
from simmaster.training.method import PolicySpec, RunPolicies, check_kind
from simmaster.training.pacing import Pacing
from simmaster.training.rehearsal import rehearsal_steps
from simmaster.training.replay_actor import ReplayActor
from simmaster.training.rollout_buffer import RolloutBuffer, step_bytes
from simmaster.wire.messages import FIRST, Rows

_MOST_STEPS, _MOST_OBSERVATION_BYTES = 1_000_000, 4 << 30
_MOST_RANDOM_STEPS, _RANDOM_STEPS_EACH, _RANDOM_SHARE = 5000, 10, 1 / 20
_LEAST_STACK_BYTES = 1024  # Smaller stacks are not worth building an environment to find.
_GROWTH = 6  # A client's step in a rollout buffer that has doubled, in the one that it replaces, and in the batches.
_MLP = {"hidden": [256, 256], "activation": "relu"}


class OffPolicy(CollectingMethod):
    """Keeps each step for replay, and keeps acting within `max_lag` batches of the updates that the steps earn."""

    kernels = "off_policy"

    def with_own_defaults(self, config: Config, spaces: Spaces) -> Config:
        keys, space = _keys(config), spaces.observation
        hindsight = has_goals(space) if keys.hindsight == "auto" else keys.hindsight
        most_random = max(_MOST_RANDOM_STEPS, _RANDOM_STEPS_EACH * config.env.count)
        automatic: dict[str, Any] = {
            "replay_size": max(1, min(_MOST_STEPS, _MOST_OBSERVATION_BYTES // Layout(space, "").row_bytes)),
            "learning_starts": min(most_random, round(_RANDOM_SHARE * config.run.steps)),
            "hindsight": hindsight,
            **({"n_step": 1} if hindsight else {}),  # The later steps were aimed at another goal.
        }
        keys = keys.model_copy(update={key: value for key, value in automatic.items() if getattr(keys, key) == "auto"})
        return config.model_copy(
            update={"algorithm": keys, "policy": _with_policy_defaults(config.policy, keys, spaces)}
        )

    def can_train(self, config: Config, spaces: Spaces) -> bool:
        with open_algorithm_class(_keys(config)) as kind:
            return _suits(kind, spaces) and config.policy.kind in ("auto", _kind_for(spaces))

    def build_learner(self, spec: PolicySpec, device: torch.device, collectives: Collectives | None) -> LearnerHandle:
        config, keys = spec.config, _keys(spec.config)
        if collectives is not None:
            config.needs.check_supports("several ranks")
        _check_fits(spec)
        with spec.first_weights_seeded():
            policy = build_checked_policy(spec, device)
            algorithm: OffPolicyAlgorithm = build_algorithm(keys, policy)
        if spec.entry.train:
            check_some_trained(policy, algorithm)
        if any(target not in list(algorithm.modules()) for target, _ in algorithm._targets):
            raise ConfigError(f"algorithm.name: {name_of(keys.name)} must keep each target network as an attribute.")
        with ExitStack() as resources:
            hindsight = second_core = None
            if keys.hindsight:
                judge = resources.enter_context(
                    closing(JudgeProcess(_environment_alone(config), spec.spare_environment))
                )
                hindsight = Hindsight(spec.spaces.observation, judge, keys.hindsight_share)
            if spec.rank.cores > 1 and hasattr(os, "sched_setaffinity"):  # It pins its threads, which macOS cannot.
                second_core = resources.enter_context(closing(SecondCore()))
            buffer, rng = self.build_buffer(spec, int(keys.replay_size), device), spec.learning_rng()
            sampler = Sampler(buffer, keys, rng, hindsight)
            learner = ReplayLearner(policy, algorithm, sampler, rng, config.run.steps, spec.kernels, second_core)
            threads = opportunistic(spec.rank.cores, spec.placement.busy_cores)
            if config.run.deterministic:
                rows = keys.minibatch_size
                threads = planned(spec.rank.cores, gradient_row_bytes(policy), rows, rows, overlapping=False)
            handle = ReplayLearnerHandle(learner, threads, keys.max_lag if config.run.deterministic else None)
            handle.resources.enter_context(resources.pop_all())
        if spec.kernels is not None and not config.run.deterministic:  # A resume would begin with plain steps again.
            learner.use_cuda_graphs(handle.resources)
        return handle

    def build_buffer(self, spec: PolicySpec, capacity: int, device: torch.device) -> ReplayBuffer:
        return ReplayBuffer(spec.spaces, capacity, _stacks(spec))

    def footprint(self, spec: PolicySpec, learner: LearnerHandle) -> dict[str, int]:
        return off_policy_footprint(spec.config, _learner(learner), spec.entry)

    def build_learning_actor(
        self, spec: PolicySpec, learner: LearnerHandle, predictor: Predictor, steps: int, masked: bool
    ) -> Actor:
        config, keys, own = spec.config, _keys(spec.config), _learner(learner)
        buffer = RolloutBuffer(1, config.env.count + 2 * int(keys.update_every), config.env.info_keys)
        pacing = Pacing(int(keys.update_every), keys.max_lag, steps)
        exploration = Exploration(own.policy, keys, spec.acting_rng().spawn(1)[0])
        deterministic, random_steps = config.run.deterministic, self.random_steps(spec, learner)
        return ReplayActor(
            predictor, buffer, learner, pacing, deterministic, masked, exploration, random_steps, own.position
        )

    def random_steps(self, spec: PolicySpec, learner: LearnerHandle) -> int:
        """Return how many of the next steps are taken at random, and warn if the run will end before it learns."""
        config, own = spec.config, _learner(learner)
        if 0 < config.run.steps - own.position <= own.steps_lacking:
            message = "the run ends before algorithm.learning_starts (%s), so it only fills the replay buffer."
            logging.getLogger("simmaster").warning(message, f"{_keys(config).learning_starts:,}")
        is_cloned = config.demonstrations is not None and config.demonstrations.clone_epochs != 0
        return 0 if own.updates or is_cloned or config.policy.load else own.steps_lacking

    def client_limits(self, policies: RunPolicies, spare_bytes: int) -> ClientLimits:
        lead = policies.specs[policies.mapping.lead]
        client_bytes = _GROWTH * step_bytes(lead.spaces, with_next_observation=True)
        return ClientLimits(min(MAX_CLIENTS, lead.config.env.count + spare_bytes // client_bytes))

    def clone(self, spec: PolicySpec, learner: LearnerHandle, data: Demonstrations) -> Iterator[CloningProgress]:
        """Fill the replay buffer with the demonstrations, and then fit the policy to them."""
        config, keys, settings = spec.config, _keys(spec.config), spec.config.demonstrations
        assert settings is not None
        for steps in demonstrated_steps(data, learner.policy, config.env):
            _learner(learner).store(steps)
        if settings.clone_epochs != 0:
            yield from Cloning(learner.policy, data, keys.minibatch_size, keys.sequence_steps, spec.cloning_rng()).run(
                settings
            )

    def rehearse(self, spec: PolicySpec, learner: LearnerHandle, samples: Sequence[Rows]) -> list[str]:
        own = _learner(learner)
        own.sampler.add(rehearsal_steps(spec.config.env, own.policy, samples))
        own.make_updates(1)
        if (hindsight := own.sampler.hindsight) is None:
            return []
        rewarded = (rows for rows in samples if not rows.flags[0] & FIRST)  # Each shows the goal that it had reached.
        problems = (hindsight.disagreement(rows.observation, rows.info, rows.reward) for rows in rewarded)
        return list(filter(None, problems))[:1]


def _keys(config: Config) -> OffPolicyConfig:
    assert isinstance(config.algorithm, OffPolicyConfig)
    return config.algorithm


def _learner(handle: LearnerHandle) -> ReplayLearner:
    assert isinstance(handle.learner, ReplayLearner)
    return handle.learner


def _actions_of(spaces: Spaces) -> str | None:
    return "continuous" if is_continuous(spaces.action) else "discrete" if is_discrete(spaces.action) else None


def _suits(algorithm: type[OffPolicyAlgorithm], spaces: Spaces) -> bool:
    return (found := _actions_of(spaces)) is not None and algorithm.actions in (None, found)


def _kind_for(spaces: Spaces) -> str:
    return "q_network" if is_discrete(spaces.action) else "actor_and_q"


def _with_policy_defaults(settings: PolicyConfig, keys: OffPolicyConfig, spaces: Spaces) -> PolicyConfig:
    """Give a policy the kind that suits its actions, and the algorithm's defaults. A loaded one has its own."""
    is_inherited = settings.load is not None and settings.kind != "auto"
    with open_algorithm_class(keys) as kind:
        defaults = dict(kind.policy_defaults(keys))
    settings = settings.model_copy(update={"kind": _kind_for(spaces) if settings.kind == "auto" else settings.kind})
    network, critics = {**_MLP, **defaults.pop("network_kwargs", {})}, defaults.pop("critics", {})
    settings = with_defaults(settings, given(PolicyConfig.model_validate(defaults)))
    changes: dict[str, Any] = {}
    if resolve_policy(settings, spaces.observation).network == "mlp" and not is_inherited:
        changes["network_kwargs"] = network | settings.network_kwargs
    if settings.kind == "actor_and_q":
        changes["critics"] = CriticsConfig.model_validate(critics | given(settings.critics or CriticsConfig()))
    return settings.model_copy(update=changes)


def _check_fits(spec: PolicySpec) -> None:
    """Refuse an algorithm, or one of its settings, that does not suit the spaces or the rest of the config."""
    config, keys, (observed, acted) = spec.config, _keys(spec.config), spec.spaces
    found = _actions_of(spec.spaces)
    with open_algorithm_class(keys) as kind:
        if not _suits(kind, spec.spaces):
            other = {"continuous": "sac or ppo", "discrete": "dqn or ppo", None: "ppo"}[found]
            raise ConfigError(
                f"algorithm.name: {name_of(keys.name)} needs {kind.actions or 'all continuous or all discrete'} "
                f"actions, but they are {brief(acted)}. Use {other}."
            )
    check_kind(spec, _kind_for(spec.spaces))
    if found == "continuous" and config.policy.recurrent != "none":
        raise ConfigError(
            f"{name_of(keys.name)} cannot be used with policy.recurrent. "
            "Use ppo, or stack observations with gymnasium.wrappers:FrameStackObservation."
        )
    if found == "discrete" and keys.action_noise:
        raise ConfigError("algorithm.action_noise is for Box actions. Discrete ones explore by algorithm.epsilon.")
    if not keys.hindsight:
        return
    if not has_goals(observed):
        problem = f"needs a Dict observation with {ACHIEVED} and {DESIRED}, but it is {brief(observed)}. Add them, or"
    elif not goals_are_alike(observed):
        problem = f"needs {ACHIEVED} and {DESIRED} of one shape. Make them alike, or"
    elif config.env.id is None:
        problem = "calls compute_reward on an instance of its own, so it needs env.id. Give that, or"
    elif config.policy.recurrent != "none":
        problem = (
            "cannot be used with policy.recurrent, whose stored states followed the first goal. Leave that out, or"
        )
    elif spec.has_several_agents:
        problem = "cannot be used with several agents, so"
    else:
        return
    raise ConfigError(f"algorithm.hindsight {problem} {WITHOUT_HINDSIGHT}.")


def _environment_alone(config: Config) -> Config:
    """Return a config that builds the run's environment, and names none of its other code."""
    policy = PolicyConfig(encoding_version=config.policy.encoding_version)
    named = {name: type(entry)(agents=entry.agents) for name, entry in config.policies.items()}
    return Config(
        env=config.env, simulators=config.simulators, policy=policy, policies=named, run=RunConfig(seed=config.run.seed)
    )


def _stacks(spec: PolicySpec) -> dict[str, Stack]:
    """Find the stacks among large observations. If the environment fails, that is left for its simulators to report."""
    sizes = [np.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves(spec.spaces.observation)]
    if spec.entry.train and spec.config.env.id is not None and max(sizes) >= _LEAST_STACK_BYTES:
        with suppress(ConfigError):
            find = partial(find_stacks, _environment_alone(spec.config), spec.name, spec.spare_environment)
            return call_in_child(find, spec.config.simulators, "the environment failed")
    return {}
