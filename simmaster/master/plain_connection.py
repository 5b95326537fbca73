"""`PlainConnection`: the master's record of a client that sends a single observation in each message."""

import numpy as np
from numpy.typing import NDArray

from simmaster.errors import brief
from simmaster.master.batch import Batch, Episode
from simmaster.master.connection import Connection, NotOwed, Numbers
from simmaster.spaces.description import SpaceError, Spaces
from simmaster.spaces.infos import numbers_in
from simmaster.spaces.layout import Arrays, Layout, as_numbers
from simmaster.spaces.masks import MaskLayout
from simmaster.spaces.nests import flatten, unflatten
from simmaster.wire.codec import WireError, dumps
from simmaster.wire.plain import Request


class PlainConnection(Connection):
    """A client that sends one state at a time in a list. Its place in the episode is inferred from its requests."""

    def __init__(self, name: bytes, clients: Numbers, serials: Numbers) -> None:
        super().__init__(name, clients)
        self.compresses = False
        """The client has sent LZ4, so it can read it."""
        self.acted = False
        """Its latest request reported on an action."""
        self.lost_ending = False
        """Its latest message claimed to end an episode, and was dropped."""
        self.in_episode = False
        self._serials = serials
        self._owed = self._sends_arrays = False
        self._score, self._length = 0.0, 0
        self._last: Arrays = {}

    @property
    def awaited(self) -> bool:
        return not self._owed  # Also between episodes, when the client owes a first state.

    def newly_overdue(self, seconds: float, patience: float) -> list[int]:
        waited = self.quiet_seconds or 0.0
        return self.clients.tolist() if self._owed and waited - seconds < patience <= waited else []

    def count_quiet(self, seconds: float) -> float:
        if self.awaited:  # A plain client does not say how long it works, so that is sampled.
            self.busy_seconds += seconds
        return super().count_quiet(seconds)

    def has_restarted(self, request: Request) -> bool:
        """Whether the client must have restarted, since this request cannot follow from its last."""
        if self.in_episode and self.lost_ending and not request.is_over:
            return True
        return self._owed or (self.in_episode and request.reward is None)

    def receive(self, request: Request) -> None:
        """Record from a validated request whether the client is in an episode and is waiting for an action."""
        self.acted, self.quiet_seconds, self.lost_ending = self.in_episode, None, False
        self._owed = self.in_episode = not request.is_last
        if self._owed:
            self._sends_arrays = type(request.state) is np.ndarray

    def to_batch(self, request: Request, observation: Arrays, mask: NDArray[np.bool_] | None, info: Arrays) -> Batch:
        """Convert the request just passed to `receive` to a one-row `Batch`, and add to the episode's return."""
        reward, ended = (request.reward or 0.0, request.is_over) if self.acted else (0.0, False)
        first = self._owed and (ended or not self.acted)
        flags = np.array([[first], [ended and not request.truncated], [ended and request.truncated], [self._owed]])
        known = request.is_last and bool(observation)
        self._last = observation = observation or self._last  # A final state that was left out still needs a row.
        batch = Batch(self.clients, self._serials, observation, np.array([reward], np.float32), *flags)
        batch.action_mask, batch.info = mask, info or None
        self._score, self._length = self._score + reward, self._length + self.acted
        if ended:
            batch.final_observation = observation if known else None
            batch.episodes = (Episode(int(self.clients[0]), self._score, self._length, numbers_in(request.info)),)
            self._score, self._length = 0.0, 0
        return batch

    def answer(self, group: int, rows: Numbers, action: Arrays) -> bytes:
        # A client that sends lists gets lists, and need know nothing of arrays.
        row = {path: array[0] if self._sends_arrays else array[0].tolist() for path, array in action.items()}
        return self.answer_one(group, 0, unflatten(row))

    def answer_one(self, group: int, row: int, action: object) -> bytes:
        if not self._owed:
            raise NotOwed
        message = dumps(action, compress=self.compresses)
        self._owed, self.quiet_seconds = False, None
        return message


class PlainReader:
    """Converts a single request's state and action mask to one-row arrays, checked against the spaces if given."""

    def __init__(self, expected: Spaces | None) -> None:
        self._layout = None if expected is None else Layout(expected.observation, "state")
        self._masks = None if expected is None else MaskLayout(expected)

    def observation(self, request: Request) -> Arrays:
        """Return the request's state as one row. An invalid state raises, unless it is terminal, which gives {}."""
        try:
            if self._layout is None:
                return {path: array[None] for path, array in flatten(request.state).items()}
            rows = self._layout.zeros(1)
            self._layout.write(rows, 0, request.state)
            self._layout.check(rows, 1)
            return rows
        except SpaceError as error:
            if request.is_last and not request.truncated:
                return {}
            raise WireError(str(error)) from None

    def mask(self, request: Request, observation: Arrays) -> NDArray[np.bool_] | None:
        given = request.action_mask
        if request.is_last or (given is None and self._masks is None):
            return None
        if self._masks is None:
            if (flags := as_numbers(given)) is None or flags.ndim != 1 or not flags.any():
                raise WireError(f"the action mask is {brief(given)}, not a list of flags with at least one set")
            return flags[None].astype(bool)
        try:
            mask = None if given is None else self._masks.to_row(given, 0)[None]
            self._masks.check(mask, observation)
        except SpaceError as error:
            raise WireError(str(error)) from None
        return mask
