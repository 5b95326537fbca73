"""`Connection`: the master's state for one simulator, which validates its reports and collects its actions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from simmaster.errors import brief
from simmaster.master.batch import Batch, Episode
from simmaster.spaces.description import SpaceError, Spaces
from simmaster.spaces.infos import InfoColumns, numbers_in
from simmaster.spaces.layout import Arrays, Layout, all_true, any_true
from simmaster.spaces.masks import MaskLayout
from simmaster.wire import messages
from simmaster.wire.codec import WireError
from simmaster.wire.remote_messages import SimulatorStatus
from simmaster.wire.tapes import Tape

Numbers = NDArray[np.int64]

_MAX_REWARD = np.array(messages.MAX_REWARD, np.float32)
# What each value of a row's flags means. Looking a row up is quicker than working it out.
_FLAGS = np.arange(256).astype(np.uint8)
_FIRST, _ENDED = _FLAGS & messages.FIRST > 0, _FLAGS & messages.ENDED > 0
_TERMINATED, _TRUNCATED = _FLAGS & messages.TERMINATED > 0, _FLAGS & messages.TRUNCATED > 0
_ASKS, _ONLY_BEGINS = messages.asking(_FLAGS), _FIRST & ~_ENDED


class NotOwed(Exception):
    """A reply went to a client that was not waiting for one."""


class TapeKeeper(Protocol):
    """Whatever records a deterministic run's tapes (see `wire/tapes.py`). Its keys are environments' numbers."""

    def tapes_for(self, numbers: Sequence[int]) -> dict[int, Tape]: ...
    def note_report(self, numbers: Numbers, report: messages.Report) -> None: ...
    def begin_anew(self, clients: Sequence[int], cause: str) -> None: ...


class Connection(ABC):
    """One connected simulator: its clients (environments or agents), and which are waiting for an action."""

    def __init__(self, name: bytes, clients: Numbers) -> None:
        self.name, self.clients = name, clients
        self.busy_seconds = 0.0  # Spent stepping.
        self.was_killed = False
        """Whether its process is known to have ended by SIGKILL."""
        self.quiet_seconds: float | None = None
        """How long neither side has sent anything, or None if one has since the last `count_quiet`."""

    @property
    @abstractmethod
    def awaited(self) -> bool:
        """Whether the master is waiting for this simulator, rather than the other way round."""

    @abstractmethod
    def newly_overdue(self, seconds: float, patience: float) -> list[int]:
        """Return the clients whose wait for an action came to exceed `patience` seconds in the last `seconds`."""

    @abstractmethod
    def answer(self, group: int, rows: Numbers, action: Arrays) -> bytes | None:
        """Store the actions for some rows of a group, and return the message to send once every row has one."""

    @abstractmethod
    def answer_one(self, group: int, row: int, action: object) -> bytes | None:
        """Store one row's action, in the form that its environment takes, and return any message to send."""

    def count_quiet(self, seconds: float) -> float:
        """Add `seconds` to the time for which neither side has sent anything, and return the total."""
        self.quiet_seconds = 0.0 if self.quiet_seconds is None else self.quiet_seconds + seconds
        return self.quiet_seconds


@dataclass
class GroupState:
    """The request-and-reply state of a group of clients that step together. Each array has a row per client."""

    clients: Numbers
    serials: Numbers
    owed: NDArray[np.bool_] = field(init=False)
    between: NDArray[np.bool_] = field(init=False)
    """The client has no episode under way, so its next state must begin one."""
    sequence: int = -1
    waited: float = 0.0
    """The seconds since the group's latest report."""
    stepping: bool = False
    """Its actions have been sent, and its next report has not come."""

    def __post_init__(self) -> None:
        self.owed, self.between = np.zeros_like(self.clients, bool), np.ones_like(self.clients, bool)


class BatchedConnection(Connection):
    """A built-in simulator. Each group of its environments sends one report a step, and gets one reply."""

    def __init__(self, name: bytes, incarnation: int, groups: Sequence[GroupState]) -> None:
        super().__init__(name, np.concatenate([group.clients for group in groups]))
        self.incarnation, self.groups = incarnation, groups
        self.new_params: dict[str, Any] = {}
        """Reset options to send with the next actions."""
        self.on_saved: Callable[[dict[int, bytes]], None] = lambda states: None
        self.tape_keeper: TapeKeeper | None = None
        """With one, a simulator may begin in the middle of its episodes."""
        self.episodes = self._own_steps = 0

    @property
    def awaited(self) -> bool:
        return any(group.stepping or group.sequence < 0 for group in self.groups)

    def status(self, lost: str | None = None) -> SimulatorStatus:
        """Return the simulator's step and episode counts. `lost` is the reason that it was dropped, if it was."""
        steps = max(self._own_steps // len(self.clients), *(group.sequence for group in self.groups))
        return SimulatorStatus(self.incarnation, steps, lost, self.episodes)

    def count_own_steps(self, steps: int, seconds: float) -> None:
        """Count the steps of a simulator that runs the policy itself, and the `seconds` that they took."""
        self._own_steps += steps
        self.quiet_seconds = None
        self._note_work(seconds)

    def newly_overdue(self, seconds: float, patience: float) -> list[int]:
        clients = []
        for group in self.groups:  # Each has its own wait, so that another's traffic cannot hide one that is stuck.
            group.waited += seconds
            if group.waited - seconds < patience <= group.waited:
                clients += group.clients[group.owed].tolist()
        return clients

    def receive(self, report: messages.Pulse) -> list[Batch]:
        """Check a report's sequence number and spaces, and return its rows as one batch per policy."""
        if isinstance(report, messages.Saved):
            self.on_saved(report.saved)
        if isinstance(report, messages.Diverged) and self.tape_keeper is not None:
            self.tape_keeper.begin_anew(self.clients.tolist(), report.cause)
        if not isinstance(report, messages.Report):
            self.quiet_seconds = None
            return []
        if not 0 <= report.group < len(self.groups):
            raise WireError(f"there is no group {report.group}")
        group = self.groups[report.group]
        if report.sequence != group.sequence + 1 or any_true(group.owed):
            raise WireError(f"group {report.group} sent states {report.sequence} out of turn")
        batches = self._read(report)
        group.sequence, group.stepping, group.waited, self.quiet_seconds = report.sequence, False, 0.0, None
        self._note_work(report.seconds)
        if self.tape_keeper is not None:
            self.tape_keeper.note_report(group.clients, report)
        self.episodes += len(report.episodes)
        return batches

    def answer(self, group: int, rows: Numbers, action: Arrays) -> bytes | None:
        if not all_true(self.groups[group].owed[rows]):
            raise NotOwed
        layout, arrays, places = self._action_slots(group, rows)
        layout.write_rows(arrays, places, action)
        return self._mark_answered(group, rows)

    def answer_one(self, group: int, row: int, action: object) -> bytes | None:
        if not self.groups[group].owed[row]:
            raise NotOwed
        layout, arrays, place = self._action_slots(group, row)
        layout.write(arrays, place, action)
        return self._mark_answered(group, row)

    @abstractmethod
    def _read(self, report: messages.Report) -> list[Batch]:
        """Validate all of a report, then update its group's `owed` and `between`, and return a batch per policy."""

    @abstractmethod
    def _action_slots(self, group: int, rows: Any) -> tuple[Layout, Arrays, Any]:
        """Return the layout, arrays and indices that hold the actions of these rows, which share a policy."""

    @abstractmethod
    def _checked_actions(self, group: int) -> dict[str, Any]:
        """Validate a group's stored actions against the action space, and return them."""

    def _note_work(self, seconds: float) -> None:
        self.busy_seconds += seconds if 0 < seconds < 1e9 else 0.0

    def _mark_answered(self, index: int, rows: Numbers | int) -> bytes | None:
        group = self.groups[index]
        group.owed[rows] = False
        return None if any_true(group.owed) else self._encode_actions(index, self._checked_actions(index))

    def _encode_actions(self, index: int, action: dict[str, Any]) -> bytes:
        """Return the message that sets a group stepping, and start waiting for its next report."""
        group = self.groups[index]
        group.stepping, self.quiet_seconds = True, None
        params, self.new_params = self.new_params, {}
        return messages.encode(messages.Actions(self.incarnation, index, group.sequence, action, params))


class StatesConnection(BatchedConnection):
    """A simulator whose environments have one agent each, and which sends `States`."""

    def __init__(
        self, name: bytes, incarnation: int, groups: Sequence[GroupState], spaces: Spaces, infos: InfoColumns
    ) -> None:
        super().__init__(name, incarnation, groups)
        self._reader, self._actions = RowReader(spaces, infos), Layout(spaces.action, "action")
        self._chosen = [self._actions.zeros(len(group.clients)) for group in groups]

    def answer_all(self, group: int, action: Arrays) -> bytes:
        """Return the message with a whole group's actions, as `answer` would, without storing them first."""
        owed = self.groups[group].owed
        if not all_true(owed):
            raise NotOwed
        action = self._actions.cast(action, len(owed))
        owed.fill(False)
        self._actions.check(action, len(owed))
        return self._encode_actions(group, action)

    def _read(self, report: messages.Report) -> list[Batch]:
        if not isinstance(report, messages.States):
            raise WireError("a simulator whose hello has no roles must send states")
        group = self.groups[report.group]
        batch = self._reader.read(report, group.clients, group.serials, None if self.tape_keeper else group.between)
        if report.episodes:
            batch.episodes = tuple([_episode(group, record) for record in report.episodes])
        if not any_true(batch.needs_action):
            raise WireError("every client has ended an episode, so they must begin their next ones in the same states")
        group.owed, group.between = batch.needs_action.copy(), ~batch.needs_action
        return [batch]

    def _action_slots(self, group: int, rows: Any) -> tuple[Layout, Arrays, Any]:
        return self._actions, self._chosen[group], rows

    def _checked_actions(self, group: int) -> Arrays:
        self._actions.check(self._chosen[group], len(self.groups[group].clients))
        return self._chosen[group]


class RowReader:
    """Checks the rows in a report against one pair of spaces, and makes a `Batch` of them."""

    def __init__(self, spaces: Spaces, infos: InfoColumns) -> None:
        self._observations, self._masks = Layout(spaces.observation, "observation"), MaskLayout(spaces)
        self._infos = infos

    def read(self, rows: messages.Rows, clients: Numbers, serials: Numbers, between: NDArray[np.bool_] | None) -> Batch:
        """Return these clients' rows as a batch. `between` marks those with no episode under way, if that is known."""
        size, reward, flags = len(clients), rows.reward, rows.flags
        if reward.shape != (size,) or reward.dtype != np.float32 or not all_true(np.abs(reward) <= _MAX_REWARD):
            raise WireError(f"the rewards are not {size} finite float32 numbers within ±{messages.MAX_REWARD:g}")
        if flags.shape != (size,) or flags.dtype != np.uint8:
            raise WireError(f"the flags are not {size} uint8 numbers")
        flags = flags.astype(np.intp)
        first, terminated, truncated, needs_action = _FIRST[flags], _TERMINATED[flags], _TRUNCATED[flags], _ASKS[flags]
        batch = Batch(clients, serials, rows.observation, reward, first, terminated, truncated, needs_action)
        try:
            self._observations.check(rows.observation, size)
            if rows.info:
                self._infos.check(rows.info, size)
                batch.info = rows.info
            if (mask := rows.action_mask).size:
                if mask.shape != (size, self._masks.width) or mask.dtype != bool:
                    raise WireError(f"the action mask is not bool{[size, self._masks.width]}")
                batch.action_mask = mask
            self._masks.check(batch.action_mask, rows.observation, batch.needs_action)
            if (ended := _ENDED[flags].nonzero()[0]).size:
                self._observations.check(rows.final_observation, ended.size)
                batch.final_observation = self._observations.zeros(size)
                for path, array in rows.final_observation.items():
                    batch.final_observation[path][ended] = array
        except SpaceError as error:
            raise WireError(str(error)) from None
        if between is not None and _ONLY_BEGINS[flags].tobytes() != between.tobytes():
            raise WireError("a client with no episode under way must begin one and end none, and no other client may")
        return batch


def is_valid_episode(score: object, length: object, shortest: int) -> bool:
    return isinstance(score, (float, int)) and abs(score) < 1e30 and isinstance(length, int) and length >= shortest


def _episode(group: GroupState, record: Any) -> Episode:
    match record:
        case [int(row), score, length, *info] if len(info) < 2:
            if 0 <= row < len(group.clients) and is_valid_episode(score, length, 1):
                return Episode(int(group.clients[int(row)]), float(score), length, numbers_in(info[0]) if info else {})
    raise WireError(f"{brief(record)} is not an episode's [row, return, length]")
