"""`Method`: how a family of algorithms (on-policy, off-policy, finite differences) builds its learners and master."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from simmaster.config.algorithms import needs_of
from simmaster.config.policies import entry_for
from simmaster.config.registry import load
from simmaster.config.schema import DEFAULT_POLICY, Config, NamedPolicyConfig
from simmaster.envs.datasets import Demonstrations
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.errors import ConfigError, name_of
from simmaster.kernels.loading import Kernels
from simmaster.launch.ranks import Rank
from simmaster.learn.cloning import CloningProgress
from simmaster.learn.collectives import Collectives
from simmaster.learn.handle import LearnerHandle
from simmaster.policy.actions import is_continuous, is_discrete
from simmaster.policy.choices import kind_of, resolve_policy, sees_images
from simmaster.rundir.checkpoint_file import Checkpoint
from simmaster.simulators.placement import NO_SIMULATORS, Placement
from simmaster.spaces.description import Spaces
from simmaster.training.episode_stats import EpisodeStats
from simmaster.training.master import ClientLimits, MasterFactory
from simmaster.training.progress import Progress
from simmaster.wire.messages import Rows

_OUR_STREAM = 1 << 32  # No environment has this number, so no environment shares these seeds.


@dataclass(frozen=True)
class PolicySpec:
    """What is needed to build one policy. `config` is resolved, and written as if this were the only policy."""

    config: Config
    spaces: Spaces
    name: str = DEFAULT_POLICY
    resumes: int = 0
    rank: Rank = field(default_factory=Rank)
    placement: Placement = NO_SIMULATORS
    spare_environment: int = 0
    """A run-wide number that no simulator's environment has, for one that the learner builds."""
    has_several_agents: bool = False
    kernels: Kernels | None = None
    """The run's fused kernels, or None to compute with plain torch."""

    @property
    def entry(self) -> NamedPolicyConfig:
        """The policy's entry under `policies:`, with its `train` and `self_play`."""
        return entry_for(self.config, self.name)

    def acting_rng(self) -> np.random.Generator:
        """Make the generator from which this rank samples the policy's actions."""
        return np.random.default_rng(self._seeds(self.rank.number)[1])

    def learning_rng(self) -> np.random.Generator:
        """Make the generator with which this rank shuffles the policy's batches."""
        return np.random.default_rng(self._seeds(self.rank.number)[2])

    def cloning_rng(self) -> np.random.Generator:
        """Make the generator with which demonstrations are shuffled, which is the same on every rank."""
        return np.random.default_rng(self._seeds(0)[0].spawn(1)[0])

    @contextmanager
    def first_weights_seeded(self) -> Iterator[None]:
        """Seed torch inside the block, so that initial weights depend on the run's seed and not on the rank."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(self._seeds(0)[0].generate_state(1)[0]))
            yield

    def _seeds(self, rank: int) -> list[np.random.SeedSequence]:
        stream = (_OUR_STREAM,) if self.name == DEFAULT_POLICY else (_OUR_STREAM + 1, zlib.crc32(self.name.encode()))
        entropy = [self.config.run.seed, self.resumes]
        return np.random.SeedSequence(entropy, spawn_key=stream, n_children_spawned=3 * rank).spawn(3)


class RunPolicies(NamedTuple):
    """The specs of all of a run's policies, and its config with every `auto` resolved."""

    config: Config
    mapping: PolicyMapping
    specs: dict[str, PolicySpec]
    checkpoint: Checkpoint | None
    """The checkpoint that the run resumes from."""

    def with_kernels(self, kernels: Kernels) -> "RunPolicies":
        return self._replace(specs={name: replace(spec, kernels=kernels) for name, spec in self.specs.items()})


class Method(ABC):
    """Builds the learners, the collector and the master for one family of algorithms."""

    master: MasterFactory
    kernels = "on_policy"
    """Its family of kernels, in `kernels.loading.FAMILIES`."""

    def with_own_defaults(self, config: Config, spaces: Spaces) -> Config:
        """Return the config with any defaults of the policy and the algorithm that only this method can work out."""
        return config

    def can_train(self, config: Config, spaces: Spaces) -> bool:
        """Return whether its algorithm could be set up for this policy, which a frozen policy does not need."""
        return True

    @abstractmethod
    def build_learner(self, spec: PolicySpec, device: torch.device, collectives: Collectives | None) -> LearnerHandle:
        """Build a policy with fresh weights, and its learner."""

    @abstractmethod
    def footprint(self, spec: PolicySpec, learner: LearnerHandle) -> dict[str, int]:
        """Estimate the bytes of RAM that training this policy will take, by part."""

    @abstractmethod
    def build_progress(
        self,
        policies: RunPolicies,
        learners: Mapping[str, LearnerHandle],
        stats: EpisodeStats,
        collectives: Collectives | None,
    ) -> Progress:
        """Build the object that gathers experience, such as a `Collector`. The learners' weights are loaded already."""

    def client_limits(self, policies: RunPolicies, spare_bytes: int) -> ClientLimits:
        """Say how many clients the master can serve, given the RAM that is left over."""
        return ClientLimits()

    def with_cloning_presets(self, config: Config, spaces: Spaces) -> Config:
        """Return a resolved config with the defaults that suit a policy which has been cloned from demonstrations."""
        return config

    def clone(self, spec: PolicySpec, learner: LearnerHandle, data: Demonstrations) -> Iterator[CloningProgress]:
        """Fit the policy to demonstrations, yielding after each gradient step. `Needs` says whether a method can."""
        raise NotImplementedError

    def rehearse(self, spec: PolicySpec, learner: LearnerHandle, samples: Sequence[Rows]) -> list[str]:
        """Make one update from a few of the environment's steps, for `simmaster check`. Return any warnings."""
        return []


def method_for(config: Config) -> Method:
    needs = config.needs
    method: Method = load(needs.tensor_method if config.env.tensor is True else needs.method)()
    return method


def check_kind(spec: PolicySpec, wanted: str) -> None:
    """Refuse to train a policy of another kind than the algorithm needs, as `policy.load` may bring."""
    if spec.entry.train and (kind := kind_of(spec.config.policy)) != wanted:
        raise ConfigError(
            f"policy.kind is {kind}, but {name_of(spec.config.algorithm.name)} trains one of the kind {wanted}. "
            f"To start from the weights that fit, set policy.kind={wanted} and policy.load_strict=false."
        )


def resolve_for_spaces(config: Config, spaces: Spaces) -> Config:
    """Return the config with every `auto` and default resolved that depends on the observation or action space."""
    config = method_for(config).with_own_defaults(config, spaces)
    policy = resolve_policy(config.policy, spaces.observation)
    if is_discrete(spaces.action):  # Another policy's, or those that came with loaded weights, mean nothing here.
        policy = policy.model_copy(update={"distribution": "auto", "distribution_kwargs": {}, "log_std_init": 0.0})
    algorithm = config.needs.with_presets(
        images=sees_images(spaces.observation, policy),
        continuous=is_continuous(spaces.action),
        clipped_rewards=config.env.atari.clip_rewards,
    )
    config = config.model_copy(update={"policy": policy, "algorithm": needs_of(algorithm).sized_for(config.env.count)})
    return config if config.demonstrations is None else method_for(config).with_cloning_presets(config, spaces)
