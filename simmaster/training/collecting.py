"""`CollectingMethod`: what the on-policy and off-policy methods share, which is a collector and its master."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from simmaster.config.algorithms import GradientConfig
from simmaster.config.references import open_callable
from simmaster.config.registry import ALGORITHMS, load
from simmaster.envs.multiagent.policy_mapping import PAST
from simmaster.errors import ConfigError, explain_call, name_of
from simmaster.learn.collectives import Collectives
from simmaster.learn.handle import LearnerHandle
from simmaster.policy.devices import uses_bf16
from simmaster.policy.factory import build_policy
from simmaster.policy.policy import Policy
from simmaster.policy.predictor import Predictor
from simmaster.policy.trial import check_learnable
from simmaster.training.actor import Actor
from simmaster.training.collector import Collector
from simmaster.training.episode_stats import EpisodeStats
from simmaster.training.master import TrainingMaster
from simmaster.training.method import Method, PolicySpec, RunPolicies, method_for
from simmaster.training.self_play import SelfPlayActor, pool_in


class CollectingMethod(Method):
    """A method whose simulators send observations, for the master to act on. One run's policies may mix several."""

    master = TrainingMaster

    @abstractmethod
    def build_learning_actor(
        self, spec: PolicySpec, learner: LearnerHandle, predictor: Predictor, steps: int, masked: bool
    ) -> Actor:
        """Build the actor that feeds this learner, for a policy that has taken `steps` steps so far."""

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


def build_actor(spec: PolicySpec, learner: LearnerHandle, steps: int = 0, masked: bool = False) -> Actor:
    """Build the actor of a policy that has taken `steps` steps so far. A frozen policy's stores nothing."""
    predictor = Predictor(learner.policy, spec.acting_rng(), learner.batches, spec.kernels)
    if not spec.entry.train:
        return Actor(predictor, steps, masked)
    method = method_for(spec.config)
    assert isinstance(method, CollectingMethod)
    return method.build_learning_actor(spec, learner, predictor, steps, masked)


def build_checked_policy(spec: PolicySpec, device: torch.device) -> Policy:
    """Build a policy, and refuse any code of the user's in it that could not be trained."""
    config = spec.config
    policy = build_policy(spec.spaces, config.policy, uses_bf16(config)).to(device)
    if spec.entry.train and config.policy.encoding_version > 1:  # An older run must still resume.
        check_learnable(policy, partial(build_policy, spec.spaces, config.policy, policy.bf16))
    return policy


def check_some_trained(*modules: torch.nn.Module) -> None:
    if not any(each.requires_grad for module in modules for each in module.parameters()):
        raise ConfigError("policy.freeze leaves no parameter to train.")


def open_algorithm_class(settings: GradientConfig) -> Any:
    """Return a context manager that yields the class that `settings` name, while its code is importable."""
    shipped = ALGORITHMS.get(str(settings.name))
    return open_callable(load(shipped.implementation) if shipped else settings.name, "algorithm.name")


def build_algorithm(settings: GradientConfig, policy: Policy) -> Any:
    """Construct the algorithm that `settings` name, set it up for this policy, and refuse one that could not work."""
    names = policy.state_dict().keys()
    with open_algorithm_class(settings) as kind:
        subject = f"algorithm.name: {name_of(kind)}"
        if inspect.isabstract(kind):
            raise ConfigError(f"{subject} needs the method {min(kind.__abstractmethods__)}(self, policy, batch).")
        try:
            algorithm = kind(settings)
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
    return algorithm.to(policy.device)
