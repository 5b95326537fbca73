"""Giving each batch to its role's actor, and deciding when the actors act."""

from collections.abc import Mapping

import numpy as np

from simmaster.envs.multiagent.policy_mapping import PAST
from simmaster.master.batch import Batch
from simmaster.policy.tensors import Tensors
from simmaster.stopwatch import Stopwatch
from simmaster.training.actor import Actor, LearningActor, Reply
from simmaster.training.progress import OtherRanks
from simmaster.training.rollout_buffer import Clients
from simmaster.training.self_play import SelfPlayActor


class Collector:
    """Keeps acting within each learner's lag, and within a `budget` of steps, which other ranks' do not count for.

    Either every actor answers all who wait, or none does. A game stands still until all of its agents have their
    actions, so a policy that held back alone could wait for ever on another that did the same.

    The master's thread calls every method. It must `advance` again after each of a learner's updates.
    """

    def __init__(self, actors: Mapping[str, Actor], steps: int, budget: int, withholding: Stopwatch) -> None:
        self.actors, self.other_ranks, self._steps = actors, OtherRanks({}, 0), steps
        self.trainers = {name: actor for name, actor in actors.items() if isinstance(actor, LearningActor)}
        self.learning = {name: trainer.learning for name, trainer in self.trainers.items()}
        self.acting, self.withholding = Stopwatch(), withholding
        self.began = False
        self.finished = steps >= budget
        self.idle_pools: dict[str, Tensors] = {}
        """Those of policies whose self-play is off for now."""
        self._budget = budget
        self._opponents = {
            role.removesuffix(PAST): each for role, each in actors.items() if isinstance(each, SelfPlayActor)
        }
        for opponents in self._opponents.values():
            opponents.refresh(steps)

    @property
    def steps(self) -> int:
        """See `Progress`."""
        return self._steps + sum(self.other_ranks.steps.values())

    def steps_of(self, role: str) -> int:
        """See `Progress`."""
        return self.actors[role].steps + self.other_ranks.steps.get(role, 0)

    @property
    def updates(self) -> int:
        """See `Progress`."""
        return sum(trainer.learning.updates for trainer in self.trainers.values())

    def masked(self, policy: str) -> bool:
        """See `Progress`."""
        return self.actors[policy].masked

    def counts(self) -> Mapping[str, int]:
        """See `Progress`."""
        return {}

    def observe(self, batch: Batch) -> None:
        """Take one role's rows."""
        with self.acting:
            owner = self.actors[batch.policy]
            before = owner.steps
            owner.observe(batch)
            self._steps += owner.steps - before
            environments = batch.client if batch.environment is None else np.unique(batch.environment)
            for actor in self.actors.values():
                actor.land(environments)
                if actor is not owner and isinstance(actor, LearningActor):
                    actor.steps_elsewhere += owner.steps - before

    def advance(self, reply: Reply) -> None:
        """Answer everyone who waits, unless a learner is too far behind, and hand over what is complete."""
        trainers = self.trainers.values()
        with self.acting:
            in_flight = sum(actor.in_flight for actor in self.actors.values())
            for trainer in trainers:
                trainer.pacing.budget = self._forecast(trainer.steps + trainer.in_flight, self._steps + in_flight)
            if not in_flight and any(trainer.at_barrier for trainer in trainers):
                for trainer in trainers:  # All at once, so that the order of events does not depend on a learner.
                    if trainer.at_barrier:
                        trainer.cross_barrier()
                    trainer.hand_over_batches()
            if not any(trainer.is_behind or trainer.at_barrier for trainer in trainers):
                for actor in self.actors.values():
                    self.began |= actor.act(reply)
                for opponents in self._opponents.values():
                    opponents.refresh(self.steps)
            for trainer in trainers:
                trainer.hand_over_batches()
        self.withholding.set_running(any(trainer.is_behind for trainer in trainers))
        self.finished = self._steps >= self._budget and not in_flight and not any(each.backlog for each in trainers)

    def forget(self, clients: Clients) -> None:
        """Drop the lost clients, whatever their roles."""
        for actor in self.actors.values():
            actor.forget(clients)

    def pools(self) -> dict[str, Tensors]:
        """See `Progress`."""
        return self.idle_pools | {name: opponents.state_dict() for name, opponents in self._opponents.items()}

    def close(self) -> None:
        """Destroy the predictors' CUDA graphs, once acting is over."""
        for actor in self.actors.values():
            actor.predictor.close()

    def _forecast(self, own: int, everyones: int) -> float:
        """A policy's steps at the end, if it keeps its share. It has taken that many just when the budget is spent."""
        return own + (self._budget - everyones) * ((own + 1) / (everyones + 1))
