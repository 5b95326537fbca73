"""Bringing a new simulator's environments to where they were, by replaying their tapes (see `wire/tapes.py`)."""

from collections.abc import Sequence

import numpy as np

from simmaster.envs.building import AnyGroup, AnyStep
from simmaster.errors import SimmasterError
from simmaster.wire.messages import Seats, asking
from simmaster.wire.tapes import Tape, add_checksums, checksums_of_returns


def replay(group: AnyGroup, numbers: Sequence[int], tapes: Sequence[Tape], first: AnyStep) -> AnyStep:
    """Return the step to report to the master, for a group that has been built and reset, which gave `first`.

    Raise `SimmasterError` if an environment fails, or does not show what it showed before.
    """
    if tapes[0].checksum is None:
        return first
    step = group.replay(tapes) or first
    checksums = np.array(checksums_of_returns(group.returns_so_far()))
    for rows in step.roles.values():
        places = rows.environment if isinstance(rows, Seats) else np.arange(group.size)
        add_checksums(checksums, places, rows.observation, asking(rows.flags))
    for number, tape, checksum in zip(numbers, tapes, checksums.tolist(), strict=True):
        if checksum != tape.checksum:
            raise SimmasterError(
                f"environment {number} gave another observation or return when its episode was replayed. It may draw "
                "from a generator that reset does not seed, or carry something between episodes that no state_dict() "
                "holds. `simmaster check` with this config looks for both."
            )
    group.take_bookmarks()  # The master has had these.
    pending = [tape.pending for tape in tapes]
    return group.replay_step(pending) if any(pending) else step
