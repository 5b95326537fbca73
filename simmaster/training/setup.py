"""Building the parts of training from a config."""

import inspect
import logging
import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from simmaster.algorithms.algorithm import Algorithm
from simmaster.algorithms.ba3c import BA3C
from simmaster.algorithms.impala import Impala
from simmaster.algorithms.ppo import PPO
from simmaster.config.algorithms import AlgorithmConfig
from simmaster.config.defaults import algorithm_for_spaces
from simmaster.config.policies import entry_for
from simmaster.config.references import open_callable
from simmaster.config.schema import DEFAULT_POLICY, Config
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.errors import ConfigError, explain_call, name_of
from simmaster.launch.ranks import Rank
from simmaster.learn.collectives import Collectives
from simmaster.learn.core_sharing import opportunistic, planned
from simmaster.learn.handle import AnyLearner, LearnerHandle
from simmaster.learn.learner import Learner
from simmaster.learn.rank_handle import RankLearnerHandle
from simmaster.policy.choices import resolve_policy, sees_images
from simmaster.policy.devices import uses_bf16
from simmaster.policy.heads import is_continuous
from simmaster.policy.policy import Policy
from simmaster.policy.predictor import Predictor
from simmaster.simulators.placement import placement_for
from simmaster.spaces.description import Spaces
from simmaster.stopwatch import Stopwatch
from simmaster.training.actor import Actor, LearningActor
from simmaster.training.collector import Collector
from simmaster.training.episode_stats import EpisodeStats
from simmaster.training.footprint import gradient_row_bytes
from simmaster.training.pacing import Pacing
from simmaster.training.progress import Progress
from simmaster.training.rollout_buffer import RolloutBuffer
from simmaster.training.storage import batch_rows, pool_segments
from simmaster.wire.keys import MasterKeys

_ALGORITHMS: dict[str, type[Algorithm]] = {"ppo": PPO, "impala": Impala, "ba3c": BA3C}
_OUR_STREAM = 1 << 32  # No environment has this number, so no environment shares these seeds.


_Progress = TypeVar("_Progress", bound=Progress, covariant=True)


@dataclass(frozen=True)
class Setup(Generic[_Progress]):
    """What any run's master works with."""

    mapping: PolicyMapping
    learners: Mapping[str, AnyLearner]
    """By policy name. A frozen policy's holds its state, and is never used."""
    progress: _Progress
    stats: EpisodeStats
    timeout_seconds: float
    keys: MasterKeys | None


@dataclass(frozen=True)
class TrainingSetup(Setup[Collector]):
    """What a `TrainingMaster` works with."""

    info_keys: list[str]
    most_clients: int
    crowd: float
    """With more clients than this, the user should hear that the batch is too small for them."""
    teams: list[range] | None
    """In a deterministic run, the environments that take turns."""


def resolve_for_spaces(config: Config, spaces: Spaces) -> Config:
    """The config, with all that follows from the spaces decided."""
    policy = resolve_policy(config.policy, spaces.observation)
    algorithm = algorithm_for_spaces(
        config.algorithm,
        images=sees_images(spaces.observation, policy),
        continuous=is_continuous(spaces.action),
        clipped_rewards=config.env.atari.clip_rewards,
    )
    config = config.model_copy(update={"policy": policy, "algorithm": algorithm})
    if config.evolves:
        return config
    return config.model_copy(update={"algorithm": algorithm.model_copy(update={"batch_size": batch_rows(config)})})


def most_clients_within_lag(config: Config) -> float:
    """Their segments all close together, and more clients would make more batches than may wait."""
    settings = config.on_segments
    return ((settings.max_lag + 2) * batch_rows(config) - 1) // settings.segment_steps if settings.max_lag else math.inf


def warn_of_lag(config: Config) -> None:
    """If the run's own clients are too many."""
    if not config.evolves and config.env.count > most_clients_within_lag(config):
        logging.getLogger("simmaster").warning(
            "env.count × algorithm.segment_steps completes %d batches at once, so the lag will exceed "
            "algorithm.max_lag. Raise algorithm.batch_size; the rows in a gradient step are algorithm.minibatch_size.",
            config.env.count * config.on_segments.segment_steps // batch_rows(config),
        )


def build_algorithm(settings: AlgorithmConfig, policy: Policy) -> Algorithm:
    """The algorithm that `settings` name, set up for this policy."""
    names = policy.state_dict().keys()
    with open_callable(_ALGORITHMS.get(str(settings.name), settings.name), "algorithm.name") as kind:
        if inspect.isabstract(kind):
            raise ConfigError(f"algorithm.name: {name_of(kind)} needs the method loss(self, policy, batch).")
        try:
            algorithm: Algorithm = kind(settings)
            if "_settings" not in vars(algorithm):
                raise TypeError("its __init__ must call super().__init__(*args)")
            algorithm.setup(policy)
        except Exception as error:
            hint = " It needs no __init__: keys are annotated, and modules go in setup." * ("__init__" in vars(kind))
            raise ConfigError(
                f"algorithm.name: building {name_of(kind)} failed.{hint}\n{explain_call(error)}"
            ) from error
    if policy.state_dict().keys() != names:
        raise ConfigError(
            f"algorithm.name: {name_of(kind)} changed the policy, which could then not be loaded. Add to self."
        )
    if any(map(is_lazy, algorithm.parameters())):
        raise ConfigError(
            f"algorithm.name: {name_of(kind)} has a lazy module. Size it in setup, by policy.feature_size."
        )
    return algorithm


def build_learner(
    config: Config, spaces: Spaces, device: torch.device, resumes: int = 0, name: str = DEFAULT_POLICY, rank: int = 0
) -> Learner:
    """A new policy and its learner, from a resolved config."""
    with first_weights_seeded(config, resumes, name):
        policy = Policy(spaces, config.policy, uses_bf16(config)).to(device)
        if entry_for(config, name).train and config.policy.encoding_version > 1:  # An older run must still resume.
            policy.actor.encoder.check_learnable()
        algorithm = build_algorithm(config.on_segments, policy).to(device)
    return Learner(policy, algorithm, np.random.default_rng(_seeds(config, resumes, name, rank)[2]))


@contextmanager
def first_weights_seeded(config: Config, resumes: int, name: str) -> Iterator[None]:
    """Modules that are built in the block depend on the run's seed, and not on the rank."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(_seeds(config, resumes, name, 0)[0].generate_state(1)[0]))
        yield


def build_actor(config: Config, name: str, learner: Learner, steps: int, resumes: int, rank: int) -> Actor:
    """For a frozen policy that has taken so many steps."""
    return Actor(Predictor(learner.policy, np.random.default_rng(_seeds(config, resumes, name, rank)[1])), steps)


def build_trainer(
    config: Config,
    name: str,
    learner: Learner,
    steps: int,
    resumes: int,
    withholding: Stopwatch,
    collectives: Collectives | None = None,
) -> LearningActor:
    """All that feeds the learner of a policy that has taken so many steps."""
    rank = collectives.rank if collectives else Rank()
    config = rank.share(config)
    settings, deterministic = config.on_segments, config.run.deterministic
    cores, rows = rank.cores, batch_rows(config)
    if deterministic:
        threads = planned(
            cores, gradient_row_bytes(learner.policy), rows, settings.minibatch_size, settings.max_lag > 0
        )
    else:
        threads = opportunistic(cores, len(placement_for(config, cores)) * (config.simulators.launcher == "local"))
    rng = np.random.default_rng(_seeds(config, resumes, name, rank.number)[1])
    predictor = Predictor(learner.policy, rng, learner.updates, keep_all=deterministic)
    thread = partial(RankLearnerHandle, collectives) if collectives else LearnerHandle
    return LearningActor(
        name,
        predictor,
        RolloutBuffer(settings.segment_steps, pool_segments(config), config.env.info_keys),
        thread(learner, predictor.publish, lambda step: threads(step, withholding.running)),
        Pacing(rows, settings.max_lag, steps),
        deterministic,
    )


def _seeds(config: Config, resumes: int, name: str, rank: int) -> list[np.random.SeedSequence]:
    """For one policy's first weights, for its acting and for its learning."""
    stream = (_OUR_STREAM,) if name == DEFAULT_POLICY else (_OUR_STREAM + 1, zlib.crc32(name.encode()))
    return np.random.SeedSequence([config.run.seed, resumes], spawn_key=stream, n_children_spawned=3 * rank).spawn(3)
