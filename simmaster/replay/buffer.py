"""`ReplayBuffer`: the latest steps of all clients in one ring, each linked to its neighbours in its episode.

Steps are numbered in the order of their arrival, and a step's row is its number modulo the capacity. Two steps are
linked only if one client took them one after the other in one episode. So whatever follows the links, be it an n-step
return, a sequence or a goal, never joins two episodes, two clients or two lives of a simulator.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simmaster.envs.stacks import Stack
from simmaster.live import Live
from simmaster.replay.frames import SPARE_FRAMES, SharedFrames
from simmaster.spaces.description import Spaces
from simmaster.spaces.layout import Arrays, Layout
from simmaster.spaces.leaves import Leaf, leaves

Numbers = NDArray[np.int64]
Flags = NDArray[np.bool_]

NONE = -1
"""In place of a step's number."""
SCALAR_BYTES = 40  # A step's reward, flags, age, links and priority.


@dataclass(eq=False)
class Transitions:
    """Steps to be stored, one to a row. Each client's are in the order in which it took them."""

    client: Numbers
    count: Numbers
    """How many steps that client had begun before. A gap shows that a step has been lost or dropped."""
    first: Flags
    observation: Arrays
    state: NDArray[np.float32]
    """The recurrent state before the step."""
    action: NDArray[Any]
    """The action as sampled, with its parts side by side."""
    reward: NDArray[np.float32]
    terminated: Flags
    truncated: Flags
    next_observation: Arrays
    """What the action led to, which is an ended episode's last observation."""
    action_mask: Flags | None
    next_action_mask: Flags | None
    info: Arrays


class SavedPart(NamedTuple):
    """Consecutive steps that `ReplayBuffer.export` gave, and that have yet to be read."""

    steps: int
    read: Callable[[], Arrays]


class ReplayBuffer(Live):
    """Holds the steps numbered from `oldest` up to `end`. `stacks` says which arrays of an observation are stacks.

    Nothing is allocated before the first step is added. One thread uses a buffer.
    """

    _live = ("_latest",)

    def __init__(self, spaces: Spaces, capacity: int, stacks: Mapping[str, Stack]) -> None:
        self.capacity, self.oldest, self.end = capacity, 0, 0
        self._spaces, self._leaves = spaces, {leaf.path: leaf for leaf in leaves(spaces.observation)}
        self._frames = {
            path: SharedFrames(leaf, stacks.get(path, Stack.of_one(leaf.shape)), capacity)
            for path, leaf in self._leaves.items()
        }
        # By row. `slots<path>` has the frames of the observation and then those of the next. Masks are stored as
        # `illegal` and `next_illegal`, so that zeros allow everything.
        self._columns: Arrays = {}
        self._latest: dict[int, tuple[int, int]] = {}
        """By client, the count and the number of its latest step, in an episode that goes on."""

    def __len__(self) -> int:
        return self.end - self.oldest

    def bytes_when_full(self, state_size: int) -> int:
        """Estimate the RAM that the full buffer takes, which is also its size on the disk."""
        frames = sum(_frame_bytes(self._leaves[path], each.stack) for path, each in self._frames.items())
        action = 2 * Layout(self._spaces.action, "").row_bytes
        return round(self.capacity * (frames + action + 4 * state_size + SCALAR_BYTES))

    def add(self, steps: Transitions) -> None:
        """Store steps, in place of the oldest once the buffer is full."""
        pairs = {
            path: np.concatenate([each.split(steps.observation[path]), each.split(steps.next_observation[path])], 1)
            for path, each in self._frames.items()
        }
        columns = {name: getattr(steps, name) for name in ("state", "action", "reward", "terminated", "truncated")}
        infos = {f"info/{key}": column for key, column in steps.info.items()}
        columns |= {name: each for name, each in infos.items() if each.any() or name not in self._columns}
        if steps.action_mask is not None and steps.next_action_mask is not None:
            columns |= {"illegal": ~steps.action_mask, "next_illegal": ~steps.next_action_mask}
        self._allocate(columns)
        ended = steps.terminated | steps.truncated
        places = zip(steps.client.tolist(), steps.count.tolist(), steps.first.tolist(), ended.tolist(), strict=True)
        for index, (client, count, is_first, has_ended) in enumerate(places):
            if len(self) == self.capacity:
                self._forget_oldest()
            last_count, last = self._latest.pop(client, (NONE, NONE))
            goes_on = last_count == count - 1 and last >= self.oldest and not is_first
            self._append({path: pair[index] for path, pair in pairs.items()}, last if goes_on else NONE)
            if not has_ended:
                self._latest[client] = count, self.end - 1
        self._write(columns, min(len(ended), self.capacity))

    # These take the numbers of steps that the buffer holds, in any shape unless they read observations.

    def column(self, name: str, numbers: Numbers) -> NDArray[Any]:
        """Return the steps' `state`, `action`, `reward`, `terminated`, `truncated` or `age` (in linked steps)."""
        return self._columns[name].take(numbers % self.capacity, 0)

    def observations(self, numbers: Numbers, following: bool = False, paths: Sequence[str] = ()) -> Arrays:
        """Return what the steps acted on or, if `following`, what they led to. `paths` selects some of the arrays."""
        return {
            path: self._frames[path].read(np.split(self.column(f"slots{path}", numbers), 2, axis=1)[following])
            for path in paths or self._frames
        }

    def masks(self, numbers: Numbers, following: bool = False) -> Flags | None:
        """Return the legal actions at the steps or, if `following`, after them. It is None if no info had a mask."""
        name = "next_illegal" if following else "illegal"
        return ~self.column(name, numbers) if name in self._columns else None

    def infos(self, numbers: Numbers) -> Arrays:
        names = [name for name in self._columns if name.startswith("info/")]
        return {name.removeprefix("info/"): self.column(name, numbers) for name in names}

    def ahead(self, numbers: Numbers, count: int) -> Numbers:
        """Return each step and those after it, as [time, step], padded with `NONE`. The time is `count` at most."""
        chain = [numbers]
        while len(chain) < count:
            following = np.where(chain[-1] == NONE, NONE, self.column("following", chain[-1]))
            if following.max() == NONE:
                break
            chain.append(following)
        return np.stack(chain)

    def behind(self, numbers: Numbers, counts: Numbers) -> Numbers:
        """Return the step that is `counts` before each, or else the earliest of its episode that is still held."""
        for done in range(counts.max()):
            previous = self.column("previous", numbers)
            numbers = np.where((previous >= self.oldest) & (counts > done), previous, numbers)
        return numbers

    # Saving and resuming.

    def export(self, first: int) -> Arrays:
        """Copy the steps from number `first` on, with every frame that they need."""
        numbers = np.arange(first, self.end)
        part = {name: self.column(name, numbers) for name in self._columns if name != "following"}
        for path, frames in self._frames.items():
            part[f"frames{path}"], part[f"slots{path}"] = frames.export(part[f"slots{path}"])
            part[f"stack{path}"] = np.array(frames.stack)
        return part | {"number": numbers}

    def restore(self, parts: Sequence[SavedPart], size: int, end: int) -> None:
        """Fill an empty buffer with the last `size` steps of `parts`, or as many as there are and as fit.

        They are numbered up to `end`. Some parts may be missing, and no step is linked across the gap.
        """
        available = sum(part.steps for part in parts)
        self.oldest = self.end = end - min(size, available, self.capacity)
        skipped, saved_numbers = available - (end - self.end), np.full(end - self.end, end)
        for steps, read in parts:
            if skipped < steps:
                self._restore_part(read(), skipped, saved_numbers)
            skipped = max(0, skipped - steps)

    def _restore_part(self, part: Arrays, skipped: int, saved_numbers: Numbers) -> None:
        """Append a part's steps but the first `skipped`. `saved_numbers` gathers the numbers that all were saved by."""
        columns = {name: each[skipped:] for name, each in part.items() if not name.startswith(("frames", "stack"))}
        numbers = np.arange(self.end, self.end + len(saved := columns.pop("number")))
        for path, leaf in self._leaves.items():
            if not len(self):  # The steps keep the stacks that they were stored by.
                self._frames[path] = SharedFrames(leaf, Stack(*part[f"stack{path}"].tolist()), self.capacity)
            columns[f"slots{path}"] = self._frames[path].restore(
                part[f"frames{path}"], columns[f"slots{path}"], numbers
            )
        saved_numbers[numbers - self.oldest] = saved
        places = np.searchsorted(saved_numbers, columns["previous"])
        linked = saved_numbers[places] == columns["previous"]
        columns |= {"previous": np.where(linked, self.oldest + places, NONE), "following": np.full(len(saved), NONE)}
        self._allocate(columns)
        self.end += len(numbers)
        self._write(columns, len(numbers))
        self._columns["following"][columns["previous"][linked] % self.capacity] = numbers[linked]

    def _allocate(self, like: Arrays) -> None:
        """Create any columns that are lacking. An info that had yet to be seen was 0, and now shows its shape."""
        if not self._columns:
            links = {name: np.zeros(1, np.int64) for name in ("previous", "following", "age")}
            slots = {
                f"slots{path}": np.zeros((1, 2 * each.stack.frames), np.int32) for path, each in self._frames.items()
            }
            like = links | slots | like
        for name, array in like.items():
            column = self._columns.get(name)
            if column is None or column.shape[1:] != array.shape[1:]:
                self._columns[name] = self._new_column(name, array)

    def _new_column(self, name: str, like: NDArray[Any]) -> NDArray[Any]:
        return np.zeros((self.capacity, *like.shape[1:]), like.dtype)

    def _write(self, columns: Arrays, count: int) -> None:
        """Write the last `count` rows of `columns` to the newest steps, and zeros to any optional column they lack."""
        rows = np.arange(self.end - count, self.end) % self.capacity
        for name, column in self._columns.items():
            if name in columns:
                column[rows] = columns[name][-count:]
            elif name.endswith("illegal") or name.startswith("info/"):
                column[rows] = 0

    def _append(self, frames: Arrays, previous: int) -> None:
        """Store one step's frames and links."""
        columns, row, before = self._columns, self.end % self.capacity, previous % self.capacity
        for path, pair in frames.items():
            slots = columns[f"slots{path}"]
            known = [] if previous == NONE else slots[before, len(pair) // 2 :].tolist()
            slots[row] = self._frames[path].store(list(pair), known, self.end)
        columns["previous"][row], columns["following"][row], columns["age"][row] = previous, NONE, 0
        if previous != NONE:
            columns["following"][before], columns["age"][row] = self.end, columns["age"][before] + 1
        self.end += 1

    def _forget_oldest(self) -> None:
        for path, frames in self._frames.items():
            frames.release(self._columns[f"slots{path}"][self.oldest % self.capacity].tolist(), self.oldest)
        self.oldest += 1


def _frame_bytes(leaf: Leaf, stack: Stack) -> float:
    """Return the bytes that a step takes for one array of its observation: a frame, its last user, and the slots."""
    return (1 + SPARE_FRAMES) * (stack.before * stack.after * leaf.dtype.itemsize + 8) + 8 * stack.frames
