"""`Collector`: the acting loop over all policies. It routes observations to actors, and their batches to learners."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from simmaster.envs.multiagent.policy_mapping import PAST
from simmaster.master.batch import Batch, environments_of
from simmaster.policy.tensors import Tensors
from simmaster.segments import Segments
from simmaster.spaces.layout import any_true
from simmaster.training.actor import Actor, PacedActor
from simmaster.training.episode_stats import EpisodeStats, Record
from simmaster.training.progress import Progress
from simmaster.training.rollout_buffer import Clients
from simmaster.training.self_play import SelfPlayActor


class Source(Protocol):
    """Where a collector's batches come from: the master's server, or a tensor environment with batches of its own."""

    def reply_batch(self, batch: Any, actions: Any) -> None:
        """Send each of a batch's clients its action."""

    def client_name(self, client: int) -> str:
        """Return the name under which a client's episodes are logged."""


class Hooks(NamedTuple):
    """The user's functions that a collector calls: to shape rewards, to edit segments, and at an episode's end."""

    shape_rewards: Callable[[Batch], Batch] = lambda batch: batch
    edit_segments: Callable[[str, Segments], Segments] = lambda policy, segments: segments
    on_episode: Callable[[Record], None] = lambda record: None


class Collector(Progress):
    """Runs an actor for each policy and self-play opponent, within `max_lag` and this rank's `budget` of steps.

    It uses no socket. One thread calls `step`, whenever batches have come and after each of a learner's updates.
    `idle_pools` are the saved snapshots of policies whose self-play is off for now, which checkpoints keep.
    """

    def __init__(
        self,
        actors: Mapping[str, Actor],
        stats: EpisodeStats,
        steps: int,
        budget: int,
        idle_pools: Mapping[str, Tensors] | None = None,
    ) -> None:
        self._actors, self._budget, self._idle_pools = actors, budget, dict(idle_pools or {})
        self.learning_actors = {role: each for role, each in actors.items() if isinstance(each, PacedActor)}
        self._self_play = {role: each for role, each in actors.items() if isinstance(each, SelfPlayActor)}
        super().__init__({name: actor.learner for name, actor in self.learning_actors.items()}, stats, steps)
        self.finished = steps >= budget
        self._refresh_self_play()

    def step(self, batches: Iterable[Any], source: Source, hooks: Hooks) -> None:
        """Process newly arrived batches: record rewards, choose and send actions, and submit full batches to learn."""
        with self.acting:
            # 1. Observe. Each reward completes a client's previous step, and each observation queues for an action.
            for batch in batches:
                self._observe(hooks.shape_rewards(batch) if batch.policy in self.learning else batch)
                self._record_episodes(batch, source, hooks)
            if self.stats.reached or self.stats.full:
                return
            if self._may_act(hooks):
                for actor in self._actors.values():
                    for batch, prediction in actor.predict():  # 2. Predict.
                        source.reply_batch(batch, prediction.env_action)  # 3. Reply, so that simulators can work.
                        actor.store(batch, prediction)  # 4. Store the action in the rollout buffer.
                        self.began = True
                self._refresh_self_play()
            is_behind = False
            for name, learning in self.learning_actors.items():
                learning.hand_over(partial(hooks.edit_segments, name))  # 5. Hand complete batches to the learner.
                is_behind |= learning.is_behind
        self.withholding.set_running(is_behind)
        is_over = self._steps >= self._budget and not self._in_flight
        self.finished = is_over and not any(learner.backlog for learner in self.learning.values())

    @property
    def is_paused(self) -> bool:
        """Whether acting waits for a learner or for the episode log, or has ended at the target return."""
        return self.withholding.running or self.stats.full or self.stats.reached

    def forget(self, clients: Clients) -> None:
        for actor in self._actors.values():
            actor.forget(clients)
        self.stats.forget(clients.tolist())

    def steps_here(self) -> dict[str, int]:
        return {role: actor.steps for role, actor in self._actors.items()}

    def masked(self, policy: str) -> bool:
        return self._actors[policy].masked

    def self_play_pools(self) -> dict[str, Tensors]:
        return self._idle_pools | {role.removesuffix(PAST): each.state_dict() for role, each in self._self_play.items()}

    def live_state(self) -> dict[str, Any]:
        return super().live_state() | {"actors": {role: each.live_state() for role, each in self._actors.items()}}

    def load_live_state(self, state: Mapping[str, Any]) -> None:
        super().load_live_state(state)
        for role, actor in self._actors.items():
            actor.load_live_state(state["actors"][role])
        self.finished &= not self._in_flight

    def close(self) -> None:
        for actor in self._actors.values():
            actor.predictor.close()

    @property
    def _in_flight(self) -> int:
        return sum([actor.in_flight for actor in self._actors.values()])

    def _observe(self, batch: Batch) -> None:
        owner = self._actors[batch.policy]
        before = owner.steps
        owner.observe(batch)
        taken = owner.steps - before
        self._steps += taken
        environments = batch.client if batch.environment is None else np.unique(batch.environment)
        for actor in self._actors.values():
            actor.clear_in_flight(environments)
            if actor is not owner and isinstance(actor, PacedActor):
                actor.steps_elsewhere += taken

    def _record_episodes(self, batch: Batch, source: Source, hooks: Hooks) -> None:
        if any_true(batch.first):
            self.stats.begin(environments_of(batch)[batch.first].tolist())
        for episode in batch.episodes:
            if episode.policy not in self.stats.episodes:  # A past snapshot's episodes are not its policy's.
                self.stats.end(episode.client, episode.policy, None)
                continue
            name = source.client_name(episode.client)
            record = {"steps": self.steps, "client": name, "return": episode.score, "length": episode.length}
            if episode.agent is not None:  # The agent's name takes the place of the environment's first seat, 0.
                record |= {"client": f"{name[:-1]}{episode.agent}", "agent": episode.agent, "policy": episode.policy}
            if episode.info:
                record["info"] = episode.info
            hooks.on_episode(record)
            self.stats.end(episode.client, episode.policy, record)

    def _may_act(self, hooks: Hooks) -> bool:
        """Cross any barrier that has been reached, and return whether no policy must still wait.

        All the actors act, or none does: a game stands still until each of its agents has an action.
        """
        total, must_wait = self._steps + self._in_flight, False
        for actor in self.learning_actors.values():
            own = actor.steps + actor.in_flight
            share = (own + 1) / (total + 1)  # It is expected to keep this share of the steps that are left.
            actor.pacing.budget = own + (self._budget - total) * share
            must_wait |= actor.at_barrier or actor.is_behind
        if not must_wait:
            return True
        self._cross_barriers(hooks)
        return not any(actor.at_barrier or actor.is_behind for actor in self.learning_actors.values())

    def _cross_barriers(self, hooks: Hooks) -> None:
        """Submit all the stored steps of each policy that has paused for its learner (see `Pacing`).

        This never waits: it submits nothing while an environment is still stepping. `hooks` may edit the segments.
        """
        actors = self.learning_actors
        if not self._in_flight and any(actor.at_barrier for actor in actors.values()):
            for name, actor in actors.items():  # All at once, so that no learner's speed decides the order of events.
                if actor.at_barrier:
                    actor.cross_barrier(partial(hooks.edit_segments, name))
                actor.hand_over(partial(hooks.edit_segments, name))

    def _refresh_self_play(self) -> None:
        for actor in self._self_play.values():
            actor.refresh(self.steps)
