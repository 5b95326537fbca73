"""`Tape`: all that a deterministic run's master keeps of an environment, from which a simulator can rebuild it.

A *bookmark* is a point that an environment can be put back to, such as the start of its episode. Only simulators look
inside one. A tape is an environment's latest bookmark and its actions since then.
"""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simmaster.spaces.description import Spaces
from simmaster.spaces.layout import Arrays
from simmaster.spaces.leaves import leaves

SEAT = "seat"


class Tape(NamedTuple):
    """One environment's way back to where it was. Its actions are `ActionRecords`, end to end."""

    bookmark: bytes
    """It is empty in the environment's first episode, which needs none."""
    actions: bytes
    checksum: int | None
    """That of the observations and the return which those actions led to, or None if the master has yet to see any."""
    pending: bytes
    """The actions of one more step, if the master has sent them and has yet to see their results."""


class ActionRecords:
    """Turns actions into records of one size, whichever of these `roles` takes them. Each has its agent's seat too."""

    def __init__(self, roles: Mapping[str, Spaces]) -> None:
        self._paths = {role: [leaf.path for leaf in leaves(spaces.action)] for role, spaces in roles.items()}
        fields = {
            role: [(SEAT, np.uint16), *((f"action{leaf.path}", leaf.dtype, leaf.shape) for leaf in leaves(each.action))]
            for role, each in roles.items()
        }
        size = max(np.dtype(each).itemsize for each in fields.values())
        self._dtypes = {
            role: np.dtype([*each, ("padding", np.uint8, size - np.dtype(each).itemsize)])
            for role, each in fields.items()
        }
        self.dtype = np.dtype((np.void, size))

    def encode(self, role: str, action: Arrays, seats: NDArray[np.int64] | None = None) -> NDArray[np.void]:
        records = np.zeros(len(next(iter(action.values()))), self._dtypes[role])
        for path, array in action.items():
            records[f"action{path}"] = array
        if seats is not None:
            records[SEAT] = seats
        return records.view(self.dtype)

    def decode(self, role: str, records: NDArray[np.void]) -> Arrays:
        fields = records.view(self._dtypes[role])
        return {path: fields[f"action{path}"].copy() for path in self._paths[role]}

    def split(self, data: bytes) -> NDArray[np.void]:
        return np.frombuffer(data, self.dtype)

    def seat_of(self, record: np.void) -> int:
        return int(np.frombuffer(record.tobytes(), np.uint16, 1)[0])


def add_checksums(
    totals: NDArray[np.int64], places: NDArray[Any], observation: Arrays, asks: NDArray[np.bool_]
) -> None:
    """Add the CRC-32 of each observation that `asks` for an action to the total at its row's place."""
    for row in np.flatnonzero(asks).tolist():
        totals[places[row]] += zlib.crc32(b"".join(observation[path][row].tobytes() for path in sorted(observation)))


def checksums_of_returns(returns: bytes) -> list[int]:
    return [zlib.crc32(each.tobytes()) for each in np.frombuffer(returns, np.float64)]
