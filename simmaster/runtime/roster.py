"""A run's policies: each one's settings, learner and actors."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from simmaster.config.policies import entry_for, for_policy, given, with_resolved
from simmaster.config.schema import Config
from simmaster.errors import ConfigError, name_of
from simmaster.evolve.evolver import Evolver, build_evolver
from simmaster.launch.ranks import Rank
from simmaster.learn.collectives import Collectives
from simmaster.learn.learner import Learner
from simmaster.policy.description import describe_policy
from simmaster.policy.devices import device_for
from simmaster.runtime.capacity import weights_kept_within_memory
from simmaster.runtime.changes import check_same_policies
from simmaster.runtime.checkpoint_file import Checkpoint
from simmaster.runtime.restoring import as_loaded, restore
from simmaster.simulators.cast import PAST, Cast
from simmaster.simulators.placement import placement_for
from simmaster.training.actor import Actor
from simmaster.training.dispatcher import Dispatcher
from simmaster.training.footprint import footprint
from simmaster.training.learner_thread import AnyLearner
from simmaster.training.opponents import Opponents, pool_in
from simmaster.training.setup import build_actor, build_learner, build_trainer, resolve_for_spaces, warn_of_lag
from simmaster.training.stopwatch import Stopwatch


class Roster(NamedTuple):
    """The policies of a config in which every `auto` has been decided."""

    config: Config
    cast: Cast
    configs: dict[str, Config]
    """By name, as `for_policy` gives them."""
    earlier: Checkpoint | None
    """What the run resumes from."""

    @classmethod
    def resolve(cls, config: Config, cast: Cast, earlier: Checkpoint | None, trust: bool = False) -> "Roster":
        """Decide all that follows from the spaces, from the runs that policies load, and from the run so far."""
        configs = {}
        if earlier is not None:
            check_same_policies(cast.spaces, earlier)
        for name, spaces in cast.spaces.items():
            with _naming(name, cast):
                own, entry = for_policy(config, name, cast.seats(name)), entry_for(config, name)
                if own.policy.load is None and own.policy.load_name is not None:
                    raise ConfigError("policy.load_name is set, but no `load` says which run has that policy.")
                if own.policy.load is not None and cast.several:
                    shared_keys = given(config.policy) if entry.load is None else {}
                    own = as_loaded(own, name, shared_keys | given(entry), earlier, trust)
                configs[name] = resolve_for_spaces(_carried_on(own, name, earlier), spaces)
                if entry.train:
                    warn_of_lag(configs[name])
        if not cast.several:
            return cls(configs[cast.lead], cast, configs, earlier)
        model = min(cast.spaces)  # Not the leading one, which a resume may change.
        shared = for_policy(config, "", cast.seats(model))
        shared = resolve_for_spaces(_carried_on(shared, "", earlier), cast.spaces[model])
        return cls(with_resolved(config, shared, configs), cast, configs, earlier)

    def device(self, rank: int | None = None) -> torch.device:
        """The device on which all the policies act and learn. `rank` is this process's number on its machine."""
        policies = [(self.configs[name].policy, spaces) for name, spaces in self.cast.spaces.items()]
        return device_for(self.config.run.device, policies, rank, bf16=self.config.run.precision == "bf16")

    def describe(self, name: str, device: torch.device) -> str:
        """One policy, in a line."""
        own, entry = self.configs[name], entry_for(self.config, name)
        method = name_of(own.algorithm.name) + " with self-play" * bool(entry.self_play) if entry.train else "frozen"
        if own.policy.load is not None:
            method += f", loaded from {Path(own.policy.load).name}"
        elif not entry.train and self.earlier is None:
            method += " and untrained"
        text = f"{method}, {describe_policy(own, self.cast.spaces[name].observation, device)}"
        return f"{name} ({self.cast.describe(name)}): {text}" if self.cast.several else text

    def build_learners(self, device: torch.device, resumes: int = 0, rank: int = 0) -> dict[str, AnyLearner]:
        """With fresh weights."""
        learners: dict[str, AnyLearner] = {}
        with weights_kept_within_memory():
            for name, spaces in self.cast.spaces.items():
                with _naming(name, self.cast):
                    if self.config.evolves:
                        learners[name] = build_evolver(self.config, spaces, device, resumes)
                    else:
                        learners[name] = build_learner(self.configs[name], spaces, device, resumes, name, rank)
        return learners

    def restore(self, learners: Mapping[str, AnyLearner]) -> None:
        """Give each its first state."""
        for name, learner in learners.items():
            with _naming(name, self.cast):
                restore(learner, self.configs[name], name, self.earlier)

    def footprint(self, learners: Mapping[str, AnyLearner], rank: Rank) -> dict[str, int]:
        """Bytes by part, over all the policies."""
        total: Counter[str] = Counter()
        for name, learner in learners.items():
            if isinstance(learner, Evolver):
                here = placement_for(self.config, rank.cores) if self.config.simulators.launcher == "local" else []
                total.update(learner.footprint(self.config.env.count * bool(here), len(here)))
            else:
                total.update(footprint(rank.share(self.configs[name]), learner.policy, entry_for(self.config, name)))
        return dict(total)

    def build_dispatcher(
        self, learners: Mapping[str, Learner], resumes: int, collectives: Collectives | None = None
    ) -> Dispatcher:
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
            pools[name] = pool_in(earlier.tensors(f"{name}/")) if earlier and self.cast.several else {}
            if name in self.cast.self_play:
                actors[name + PAST] = Opponents(actor.predictor, self.cast.self_play[name], pools.pop(name))
        steps = earlier.facts["steps"] if earlier else 0
        dispatcher = Dispatcher(actors, steps, steps - (steps - self.config.run.steps) // rank.of, withholding)
        dispatcher.idle_pools = pools
        return dispatcher


def _carried_on(config: Config, name: str, earlier: Checkpoint | None) -> Config:
    """A run decides its batch's size once and for all."""
    if earlier is None or config.algorithm.batch_size != "auto":
        return config
    algorithm = config.algorithm.model_copy(update={"batch_size": earlier.settings_of(name)["algorithm"]["batch_size"]})
    return config.model_copy(update={"algorithm": algorithm})


@contextmanager
def _naming(name: str, cast: Cast) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        if not cast.several:
            raise
        key, text = f"policies.{name}", str(error)
        own, renamed = re.subn(r"^policy\.|^(?=algorithm\.)", f"{key}.", text)
        raise ConfigError(own if renamed else f"{key}: {text}") from error.__cause__
