"""A run's policies: each one's settings, learner and actors."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from simmaster.config.policies import entry_for, for_policy, given, with_resolved
from simmaster.config.schema import Config
from simmaster.envs.multiagent.policy_mapping import PAST, PolicyMapping
from simmaster.errors import ConfigError, name_of
from simmaster.evaluation.environments import check_fit
from simmaster.finite_differences.learner import FiniteDifferenceLearner, build_evolver
from simmaster.launch.ranks import Rank
from simmaster.learn.collectives import Collectives
from simmaster.learn.handle import AnyLearner
from simmaster.learn.learner import Learner
from simmaster.policy.description import describe_policy
from simmaster.policy.devices import device_for
from simmaster.rundir.checkpoint_file import Checkpoint
from simmaster.rundir.resume import check_same_policies, policy_changes
from simmaster.rundir.saved_run import SavedRun
from simmaster.runtime.capacity import weights_kept_within_memory
from simmaster.simulators.placement import placement_for
from simmaster.spaces.description import Spaces
from simmaster.stopwatch import Stopwatch
from simmaster.training.actor import Actor
from simmaster.training.collector import Collector
from simmaster.training.footprint import footprint
from simmaster.training.self_play import SelfPlayActor, pool_in
from simmaster.training.setup import build_actor, build_learner, build_trainer, resolve_for_spaces, warn_of_lag


class RunPolicies(NamedTuple):
    """The policies of a config in which every `auto` has been decided."""

    config: Config
    mapping: PolicyMapping
    configs: dict[str, Config]
    """By name, as `for_policy` gives them."""
    earlier: Checkpoint | None
    """What the run resumes from."""

    @classmethod
    def resolve(
        cls, config: Config, mapping: PolicyMapping, earlier: Checkpoint | None, trust: bool = False
    ) -> "RunPolicies":
        """Decide all that follows from the spaces, from the runs that policies load, and from the run so far."""
        configs = {}
        if earlier is not None:
            check_same_policies(mapping.spaces, earlier)
        for name, spaces in mapping.spaces.items():
            with _naming(name, mapping):
                own, entry = for_policy(config, name, mapping.seats(name)), entry_for(config, name)
                if own.policy.load is None and own.policy.load_name is not None:
                    raise ConfigError("policy.load_name is set, but no `load` says which run has that policy.")
                if own.policy.load is not None and mapping.several:
                    shared_keys = given(config.policy) if entry.load is None else {}
                    own = as_loaded(own, name, shared_keys | given(entry), earlier, trust)
                configs[name] = resolve_for_spaces(_carried_on(own, name, earlier), spaces)
                if entry.train:
                    warn_of_lag(configs[name])
        if not mapping.several:
            return cls(configs[mapping.lead], mapping, configs, earlier)
        model = min(mapping.spaces)  # Not the leading one, which a resume may change.
        shared = for_policy(config, "", mapping.seats(model))
        shared = resolve_for_spaces(_carried_on(shared, "", earlier), mapping.spaces[model])
        return cls(with_resolved(config, shared, configs), mapping, configs, earlier)

    def device(self, rank: int | None = None) -> torch.device:
        """The device on which all the policies act and learn. `rank` is this process's number on its machine."""
        policies = [(self.configs[name].policy, spaces) for name, spaces in self.mapping.spaces.items()]
        return device_for(self.config.run.device, policies, rank, bf16=self.config.run.precision == "bf16")

    def describe(self, name: str, device: torch.device) -> str:
        """One policy, in a line."""
        own, entry = self.configs[name], entry_for(self.config, name)
        method = name_of(own.algorithm.name) + " with self-play" * bool(entry.self_play) if entry.train else "frozen"
        if own.policy.load is not None:
            method += f", loaded from {Path(own.policy.load).name}"
        elif not entry.train and self.earlier is None:
            method += " and untrained"
        text = f"{method}, {describe_policy(own, self.mapping.spaces[name].observation, device)}"
        return f"{name} ({self.mapping.describe(name)}): {text}" if self.mapping.several else text

    def build_learners(self, device: torch.device, resumes: int = 0, rank: int = 0) -> dict[str, AnyLearner]:
        """With fresh weights."""
        learners: dict[str, AnyLearner] = {}
        with weights_kept_within_memory():
            for name, spaces in self.mapping.spaces.items():
                with _naming(name, self.mapping):
                    if self.config.evolves:
                        learners[name] = build_evolver(self.config, spaces, device, resumes)
                    else:
                        learners[name] = build_learner(self.configs[name], spaces, device, resumes, name, rank)
        return learners

    def restore(self, learners: Mapping[str, AnyLearner]) -> None:
        """Give each its first state."""
        for name, learner in learners.items():
            with _naming(name, self.mapping):
                restore(learner, self.configs[name], name, self.earlier)

    def footprint(self, learners: Mapping[str, AnyLearner], rank: Rank) -> dict[str, int]:
        """Bytes by part, over all the policies."""
        total: Counter[str] = Counter()
        for name, learner in learners.items():
            if isinstance(learner, FiniteDifferenceLearner):
                here = placement_for(self.config, rank.cores) if self.config.simulators.launcher == "local" else []
                total.update(learner.footprint(self.config.env.count * bool(here), len(here)))
            else:
                total.update(footprint(rank.share(self.configs[name]), learner.policy, entry_for(self.config, name)))
        return dict(total)

    def build_dispatcher(
        self, learners: Mapping[str, Learner], resumes: int, collectives: Collectives | None = None
    ) -> Collector:
        """With an actor for each role."""
        actors: dict[str, Actor] = {}
        rank = collectives.rank if collectives else Rank()
        withholding, earlier, pools = Stopwatch(), self.earlier, {}
        for name, learner in learners.items():
            parts = self.configs[name], name, learner, earlier.facts_of(name)["steps"] if earlier else 0, resumes
            trained = entry_for(self.config, name).train
            actor = build_trainer(*parts, withholding, collectives) if trained else build_actor(*parts, rank.number)
            actors[name] = actor
            actor.masked = earlier is not None and earlier.facts["masked"][name]
            pools[name] = pool_in(earlier.tensors(f"{name}/")) if earlier and self.mapping.several else {}
            if name in self.mapping.self_play:
                actors[name + PAST] = SelfPlayActor(actor.predictor, self.mapping.self_play[name], pools.pop(name))
        steps = earlier.facts["steps"] if earlier else 0
        collector = Collector(actors, steps, steps - (steps - self.config.run.steps) // rank.of, withholding)
        collector.idle_pools = pools
        return collector


def _carried_on(config: Config, name: str, earlier: Checkpoint | None) -> Config:
    """A run decides its batch's size once and for all."""
    if earlier is None or config.algorithm.batch_size != "auto":
        return config
    algorithm = config.algorithm.model_copy(update={"batch_size": earlier.settings_of(name)["algorithm"]["batch_size"]})
    return config.model_copy(update={"algorithm": algorithm})


@contextmanager
def _naming(name: str, mapping: PolicyMapping) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        if not mapping.several:
            raise
        key, text = f"policies.{name}", str(error)
        own, renamed = re.subn(r"^policy\.|^(?=algorithm\.)", f"{key}.", text)
        raise ConfigError(own if renamed else f"{key}: {text}") from error.__cause__


def restore(learner: AnyLearner, config: Config, name: str, earlier: Checkpoint | None) -> None:
    """`load` is for a run's first start alone. `config` is the policy's own."""
    if earlier is not None:
        _resume(learner, name, earlier)
    elif config.policy.load is not None:
        with _source(config, name) as (saved, theirs):
            _load_weights(learner, config, saved, theirs)


def as_loaded(config: Config, name: str, entry: Mapping[str, Any], earlier: Checkpoint | None, trust: bool) -> Config:
    """A policy's own config, with the network that its weights were made for, but for any keys in its `entry`."""
    own = {key: value for key, value in config.policy if key in entry or key.startswith("load")}
    if earlier is not None:  # The run that it first loaded may be gone.
        return config.model_copy(update={"policy": SavedRun(earlier, trust).settings(name, own)})
    with _source(config, name, trust) as (saved, theirs):
        return config.model_copy(update={"policy": saved.settings(theirs, own)})


@contextmanager
def _source(config: Config, name: str, trust: bool = False) -> Iterator[tuple[SavedRun, str]]:
    assert config.policy.load is not None
    try:
        saved = SavedRun.open(config.policy.load, trust=trust)
        wanted = config.policy.load_name or (name if name in saved.names else None)
        yield saved, saved.choose(wanted, "Set load_name")
    except ConfigError as error:
        raise ConfigError(f"policy.load: {error}") from None


def _resume(learner: AnyLearner, name: str, checkpoint: Checkpoint) -> None:
    try:
        check_fit(learner.policy.spaces, Spaces.build(checkpoint.facts["spaces"][name]))
        learner.load_state_dict(checkpoint.tensors(f"{name}/"))
    except (ConfigError, RuntimeError) as error:
        raise ConfigError(f"{checkpoint.path} cannot be resumed, since your code has changed: {error}") from None
    learner.skipped = max(0, checkpoint.facts["steps"] - learner.steps)


def _load_weights(learner: AnyLearner, config: Config, saved: SavedRun, name: str) -> None:
    check_fit(learner.policy.spaces, Spaces.build(saved.facts["spaces"][name]))
    try:
        learner.policy.load_state_dict(saved.checkpoint.tensors(f"{name}/policy."))
    except RuntimeError as error:
        changes = "; ".join(map(str, policy_changes(config, saved.checkpoint, name)))
        cause = f"This config changes {changes}." if changes else str(error)
        raise ConfigError(f"the weights in {saved.path} do not fit this network. {cause}") from None
