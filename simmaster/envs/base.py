"""`Environments`, the interface for stepping a batch of Gymnasium, vector or Atari environments, and its errors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from gymnasium import Space
from gymnasium.error import DependencyNotInstalled
from numpy.typing import NDArray

from simmaster.envs.bookmarks import Bookmarks
from simmaster.envs.saved_states import SavedStates
from simmaster.errors import ConfigError, FatalError, SimmasterError, brief, explain
from simmaster.spaces.description import SpaceError, Spaces
from simmaster.spaces.layout import Arrays, Layout, RowError
from simmaster.spaces.masks import MaskLayout

Mode = Literal["train", "eval", "probe"]


@dataclass(frozen=True)
class Context:
    """What an environment factory receives if it has a parameter named `context`. `context["index"]` works too."""

    index: int
    """Unique among the run's environments that are alive at once."""
    seed: int
    """The seed of the environment's first reset."""
    mode: Mode

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


@dataclass(slots=True)
class Outcome:
    """The raw results of one step, with a row for each environment. The next step may reuse its arrays.

    An environment that ended has been reset already, unless it is `resetting`.
    """

    observation: Arrays
    reward: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    final_observation: Arrays
    """Meaningful only in the rows that ended. It may be empty if none did."""
    lives: NDArray[np.integer]
    """The lives left in the game that `observation` shows; 0 if it has none."""
    action_mask: NDArray[np.bool_] | None = None
    """The masks from the infos, or None if they hold none."""
    final_info: dict[int, dict[str, float]] = field(default_factory=dict)
    """By row, the numbers in the info of the last step that ended an episode."""
    info: Arrays = field(default_factory=dict)
    """The entries in `env.info_keys`, from the infos that came with the rewards."""
    resetting: NDArray[np.bool_] | None = None
    """Rows that ended and will spend their next step on the reset, ignoring its action. Never all rows."""
    raw_reward: NDArray[np.float64] | None = None
    """What counts toward the score, if a wrapper has normalised `reward`."""


class Environments(Protocol):
    """Single-agent environments that step together. They may reuse the arrays that they return."""

    spaces: Spaces  # The first environment's. The others may have other bounds.
    action_spaces: Sequence[Space[Any]]  # One for each environment, or one for all.
    saved_states: SavedStates
    observation_clip: float | None = None  # See `hand_normalization_to_policy`.
    is_vector: bool = False
    """Whether one call steps or resets them all, with no pulse in between."""
    fixed_size: int | None = None
    """How many environments there are, if that does not follow the number of contexts."""
    restarts_episodes: bool = True
    """If not, `reset` only returns the observations of episodes that are under way."""
    seeds: Sequence[int]
    """Those with which `reset` starts the episodes. A vector environment has one."""
    bookmarks: Bookmarks | None = None
    """While it is set, each episode has a seed of its own, wherever that is possible."""

    def reset(self) -> Outcome:
        """Start new episodes, from `seeds`."""

    def step(self, action: Arrays) -> Outcome:
        """Take one action in each environment, and reset those that end."""

    def set_params(self, params: dict[str, Any]) -> None:
        """Pass `params` as the `options` of every later reset."""

    def close(self) -> None: ...

    # For deterministic runs.

    def keep_bookmarks(self) -> None:
        """Set `bookmarks`. Call it before the first reset."""
        raise TypeError(f"{type(self).__name__} cannot keep bookmarks")

    def restart(self, rows: Sequence[int]) -> Outcome:
        """Reset only these environments, which are at bookmarks from the starts of their episodes."""
        raise TypeError(f"{type(self).__name__} makes no such bookmarks")

    def hold(self, rows: NDArray[np.bool_]) -> None:
        """Have `step` leave these environments as they are, with no reward."""
        raise TypeError(f"{type(self).__name__} moves as one")


class EnvBuilder(Protocol):
    """Builds environments in any process. It is picklable, and holds no environment itself."""

    def __call__(self, contexts: Sequence[Context], pulse: Callable[[], None]) -> Environments | list[Any]:
        """Build one environment for each context. Multi-agent ones are returned as a list of `Game`s.

        `pulse` is a heartbeat callback, which the environments call after each piece of work that may be slow.
        """


class EnvironmentFault(Exception):
    """The environment at index `row` of a batch raised, or broke the interface. That error is the `__cause__`.

    The row is None if a vector environment failed as a whole.
    """

    def __init__(self, row: int | None, doing: str) -> None:
        super().__init__(row, doing)
        self.row, self.doing = row, doing


def write_last(layout: Layout, outcome: Outcome, row: int, observation: object) -> None:
    """Write an episode's last observation into `outcome`. If the episode terminated, an invalid one is blanked."""
    try:
        layout.write(outcome.final_observation, row, observation)
    except SpaceError:
        if not outcome.terminated[row]:
            raise
        layout.clear(outcome.final_observation, row)


def add_mask(masks: MaskLayout, outcome: Outcome, row: int, mask: object) -> None:
    """Intersect the action mask of one environment (`row`) in `outcome` with `mask`, unless that is None."""
    if mask is not None:
        if outcome.action_mask is None:
            outcome.action_mask = np.ones((len(outcome.reward), masks.width), bool)
        outcome.action_mask[row] &= masks.to_row(mask, row)


def as_reward(reward: Any) -> float:
    """Convert a number, or an array or tensor of one number, to a float."""
    try:
        return float(reward.item() if hasattr(reward, "item") else reward)
    except (TypeError, ValueError):
        raise SimmasterError(f"the reward is {brief(reward)}, not a number.") from None


def supported_spaces(observation: Any, action: Any) -> Spaces:
    """Return the two spaces as `Spaces`. If either is unsupported, raise a `SpaceError` that says how to fix it."""
    spaces = Spaces(observation, action)
    spaces.describe()
    return spaces


@contextmanager
def as_fault(doing: str, row: int | None = None) -> Iterator[None]:
    """Re-raise any exception as an `EnvironmentFault` in `doing` (such as "step"), at `row` or a `RowError`'s row."""
    try:
        yield
    except Exception as error:
        raise EnvironmentFault(error.row if row is None and isinstance(error, RowError) else row, doing) from error


@contextmanager
def naming_faults(numbers: Sequence[int] | None, steps: int) -> Iterator[None]:
    """Re-raise an `EnvironmentFault` or `RowError` with the environment's number, `numbers[row]`, and the step.

    A tensor environment fails as a whole, and has no `numbers`.
    """
    try:
        yield
    except EnvironmentFault as fault:
        cause = fault.__cause__ or fault
        if isinstance(cause, ConfigError | FatalError):  # Its message already names the cause.
            raise cause from cause.__cause__
        where = f"{_name_row(numbers, fault.row)} failed in {fault.doing}{_when(steps)}"
        if isinstance(cause, DependencyNotInstalled):  # Its message has the install command.
            raise SimmasterError(f"{where}: {cause}") from cause
        separator = ": " if isinstance(cause, SimmasterError) else ":\n"
        raise SimmasterError(where + separator + explain(cause)) from cause
    except RowError as error:
        raise SimmasterError(f"{_name_row(numbers, error.row)}{_when(steps)}: {error}") from None


def _name_row(numbers: Sequence[int] | None, row: int | None) -> str:
    if numbers is None:
        return "the environment"
    if row is None:
        return f"the vector environment that begins with environment {numbers[0]}"
    return f"environment {numbers[row] if row < len(numbers) else numbers[0] + row}"


def _when(steps: int) -> str:
    return f" at its step {steps}" if steps else ""
