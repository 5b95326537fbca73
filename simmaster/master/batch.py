"""`Batch`: the latest states, rewards and flags of some clients, one row each, as the master's hooks get them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simmaster.config.schema import DEFAULT_POLICY
from simmaster.spaces.layout import Arrays
from simmaster.spaces.nests import map_arrays, unflatten


class Episode(NamedTuple):
    """The result of a finished episode. Losing a life in an Atari game does not count as finishing one."""

    client: int
    """With several agents, the first client of its environment."""
    score: float
    """The sum of its rewards, before any clipping."""
    length: int
    info: dict[str, float]
    """The numbers in its last step's info."""
    agent: str | None = None
    policy: str = DEFAULT_POLICY


@dataclass
class Batch:
    """The latest observations, rewards and flags of several clients, with exactly one row for each.

    A row tells what the client's last action led to, and what it sees now. If that action ended an
    episode, `observation` is already the next episode's first, or else `needs_action` is false and
    that first observation comes in a later batch.
    """

    client: NDArray[np.int64]
    """Small numbers, fit to index arrays. A lost client's number is used again."""
    _serial: NDArray[np.int64]
    """Client numbers that are never reused, so that a late reply cannot reach the wrong client."""
    observation: Arrays
    """The observations as a flat map from path to array. `states` has them nested."""
    reward: NDArray[np.float32]
    """The reward for the last action, or 0 if there was none."""
    first: NDArray[np.bool_]
    """`observation` begins an episode."""
    terminated: NDArray[np.bool_]
    """The last action ended an episode, and nothing follows it."""
    truncated: NDArray[np.bool_]
    """A time limit ended an episode after the last action."""
    needs_action: NDArray[np.bool_]
    """The client waits for a reply to `observation`."""
    final_observation: Arrays | None = None
    """The ended episode's last observation, in the rows that ended. None if no row did."""
    action_mask: NDArray[np.bool_] | None = None
    """The legal actions. None if all are, in every row."""
    info: Arrays | None = None
    """The entries in `env.info_keys`, from the last action's info. None if no row has any."""
    environment: NDArray[np.int64] | None = None
    """With several agents, the first client of each row's environment."""
    game: NDArray[np.int64] | None = None
    """With several agents, a random number that the clients of one game share."""
    episodes: tuple[Episode, ...] = ()
    policy: str = DEFAULT_POLICY
    """The name of the policy that these clients use."""

    def __len__(self) -> int:
        return len(self.client)

    @property
    def ended(self) -> NDArray[np.bool_]:
        """Whether each row's last action ended an episode."""
        return self.terminated | self.truncated

    @property
    def acted(self) -> NDArray[np.bool_]:
        """Whether each row holds the result of an action, as opposed to only an episode's first observation."""
        return ~self.first | self.terminated | self.truncated

    @property
    def states(self) -> Any:
        """`observation` as the clients gave it: one array, or for nested states dicts and tuples of arrays."""
        return unflatten(self.observation)

    def select(self, keep: NDArray[np.bool_]) -> "Batch":
        return self if np.count_nonzero(keep) == len(keep) else _rows(self, keep)


_COLUMNS = [field.name for field in fields(Batch) if field.name not in ("episodes", "policy")]
_columns_of = attrgetter(*_COLUMNS)


# Users are handed batches, so what only the master needs is not a method.


def environments_of(batch: Batch) -> NDArray[np.int64]:
    """Return each row's environment, identified by the number of that environment's first client."""
    return batch.client if batch.environment is None else batch.environment


def by_client(batch: Batch) -> Batch:
    return _rows(batch, np.argsort(batch.client))


def can_join(batch: Batch, others: Sequence[Batch]) -> bool:
    """Whether a batch has the same shapes and dtypes as `others`, which all match each other."""
    if _form(batch.observation) != _form(others[0].observation) or (batch.game is None) != (others[0].game is None):
        return False
    masks = (other.action_mask for other in others if other.action_mask is not None)
    return batch.action_mask is None or next(masks, batch.action_mask).shape[1:] == batch.action_mask.shape[1:]


def join(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    sizes = [len(batch.client) for batch in batches]
    parts = zip(_COLUMNS, zip(*map(_columns_of, batches), strict=True), strict=True)
    columns = {name: _column(column, sizes, name == "action_mask") for name, column in parts}
    episodes = tuple([episode for batch in batches for episode in batch.episodes])
    return Batch(**columns, episodes=episodes, policy=batches[0].policy)


def _rows(batch: Batch, index: NDArray[Any]) -> Batch:
    columns = map_arrays(lambda column: column[index], {name: getattr(batch, name) for name in _COLUMNS})
    rows = Batch(**columns, policy=batch.policy)
    if batch.episodes:
        kept = set(environments_of(rows).tolist())
        rows.episodes = tuple(sorted((e for e in batch.episodes if e.client in kept), key=lambda e: e.client))
    return rows


def _form(arrays: Arrays) -> dict[str, object]:
    return {path: (array.dtype, array.shape[1:]) for path, array in arrays.items()}


def _column(parts: Sequence[Any], sizes: list[int], filler: bool) -> Any:
    """Concatenate one column. Where some batches lack it, their rows hold `filler`."""
    if not (given := [part for part in parts if part is not None]):
        return None
    if isinstance(like := given[0], dict):
        paths = {path: None for part in given for path in part}
        return {path: _column([(part or {}).get(path) for part in parts], sizes, filler) for path in paths}
    if len(given) < len(parts):
        given = [
            np.full((size, *like.shape[1:]), filler, like.dtype) if part is None else part
            for part, size in zip(parts, sizes, strict=True)
        ]
    return np.concatenate(given)
