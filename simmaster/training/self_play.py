"""Self-play: an actor that plays the opponents with a pool of one policy's past snapshots."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from simmaster.config.schema import MAX_CLIENTS, SelfPlayConfig
from simmaster.master.batch import Batch, environments_of
from simmaster.policy.predictor import Predictor
from simmaster.policy.tensors import Tensors, cpu_copy
from simmaster.training.actor import Actor
from simmaster.training.rollout_buffer import Clients

_NOBODY = -1
_PREFIX = "pool."


def pool_in(saved: Tensors) -> Tensors:
    """Return the self-play snapshots among one policy's tensors in a checkpoint."""
    return {name: tensor for name, tensor in saved.items() if name.startswith(_PREFIX)}


class SelfPlayActor(Actor):
    """Acts with past weights of a policy. Each game draws a snapshot from the pool, and uses it to the end.

    A snapshot is known by the run's step at which it was copied from the policy's own `predictor`.
    """

    def __init__(self, predictor: Predictor, settings: SelfPlayConfig, pool: Tensors) -> None:
        super().__init__(predictor)
        self._settings = settings
        found: dict[int, Tensors] = defaultdict(dict)
        for name, tensor in pool.items():
            step, _, key = name.removeprefix(_PREFIX).partition(".")
            found[int(step)][key] = tensor
        self._pool = {step: predictor.frozen(found[step]) for step in sorted(found)[-settings.pool :]}
        self._playing = dict(self._pool)
        self._game, self._drawn = np.full((2, MAX_CLIENTS), _NOBODY)  # By environment.

    def refresh(self, steps: int) -> None:
        """Add the policy's current weights to the pool, if it is empty or `steps` has passed an `every_steps` mark."""
        every = self._settings.every_steps
        if self._pool and steps // every <= next(reversed(self._pool)) // every:
            return
        snapshots = [*self._pool.items(), (steps, self.predictor.frozen(self.predictor.weights()))]
        self._pool = dict(snapshots[-self._settings.pool :])  # A new dict, since another thread may be reading the old.
        self._playing = {step: each for step, each in self._playing.items() if step in self._drawn} | self._pool

    def state_dict(self) -> Tensors:
        """Copy the pool, as `pool.<step>.<weight>`, with no two tensors sharing memory. Any thread may call this."""
        return {
            f"{_PREFIX}{step}.{key}": cpu_copy(tensor)
            for step, snapshot in self._pool.items()
            for key, tensor in snapshot.weights().items()
        }

    def live_state(self) -> dict[str, Any]:
        """Return the snapshots too, since a game may still be using one that has left the pool."""
        games = {
            int(each): (int(self._game[each]), int(self._drawn[each]))
            for each in np.flatnonzero(self._drawn != _NOBODY)
        }
        snapshots = {step: each.weights() for step, each in self._playing.items()}
        return super().live_state() | {"games": games, "snapshots": snapshots, "pool": list(self._pool)}

    def load_live_state(self, state: Mapping[str, Any]) -> None:
        super().load_live_state(state)
        self._playing = {step: self.predictor.frozen(weights) for step, weights in state["snapshots"].items()}
        self._pool = {step: self._playing[step] for step in state["pool"]}
        for environment, (game, drawn) in state["games"].items():
            self._game[environment], self._drawn[environment] = game, drawn

    def observe(self, batch: Batch) -> None:
        assert batch.game is not None
        super().observe(batch)
        environments = environments_of(batch)
        is_new = batch.first & (self._game[environments] != batch.game)
        environments, games = environments[is_new], batch.game[is_new]
        self._game[environments], self._drawn[environments] = games, np.array(list(self._pool))[games % len(self._pool)]

    def forget(self, clients: Clients) -> None:
        super().forget(clients)
        self._game[clients] = self._drawn[clients] = _NOBODY

    def _predictors_for(self, batch: Batch) -> list[tuple[Predictor, Batch]]:
        drawn = self._drawn[environments_of(batch)]
        return [(self._playing[step], batch.select(drawn == step)) for step in np.unique(drawn).tolist()]
