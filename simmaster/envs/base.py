"""What a simulator needs from a group of environments, whatever kind they are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from gymnasium import Space
from gymnasium.error import DependencyNotInstalled
from numpy.typing import NDArray

from simmaster.envs.saved_states import SavedStates
from simmaster.errors import ConfigError, FatalError, SimmasterError, brief, explain
from simmaster.spaces.description import SpaceError, Spaces
from simmaster.spaces.layout import Arrays, Layout, RowError
from simmaster.spaces.masks import MaskLayout

Mode = Literal["train", "eval", "probe"]


@dataclass(frozen=True)
class Context:
    """What a factory with a parameter named `context` is told. `context["index"]` works too."""

    index: int
    """Unique among the run's environments that are alive at once."""
    seed: int
    """What its first reset will get."""
    mode: Mode

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


@dataclass(slots=True)
class Outcome:
    """One step of every environment in a group. One that ended has been reset already, unless it is `resetting`.

    The next step may reuse its arrays.
    """

    observation: Arrays
    reward: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    final_observation: Arrays
    """Meaningful only in the rows that ended. It may be empty if none did."""
    lives: NDArray[np.integer]
    """In the game that `observation` belongs to; 0 where there is no such thing."""
    action_mask: NDArray[np.bool_] | None = None
    """From the infos. None if they hold none."""
    final_info: dict[int, dict[str, float]] = field(default_factory=dict)
    """By row, the numbers in the info of the last step that ended an episode."""
    info: Arrays = field(default_factory=dict)
    """The entries in `env.info_keys`, from the infos that came with the rewards."""
    resetting: NDArray[np.bool_] | None = None
    """Rows that ended and will spend their next step on the reset, ignoring its action. Never all rows."""
    raw_reward: NDArray[np.float64] | None = None
    """What counts toward the score, if a wrapper has normalised `reward`."""


class Environments(Protocol):
    """Environments that step together. They may reuse the arrays that they return."""

    spaces: Spaces
    """The first environment's. The others' may have other bounds."""
    action_spaces: Sequence[Space[Any]]
    """Each environment's, or one for all."""
    saved_states: SavedStates
    observation_clip: float | None
    """As `hand_normalization_to_policy` gives it."""
    is_vector: bool
    """They are stepped and reset by one call, with no pulse in between."""

    @property
    def fixed_size(self) -> int | None:
        """How many environments there are, if that does not follow the number of contexts."""

    def reset(self) -> Outcome:
        """Start new episodes, from the seeds given at construction."""

    def step(self, action: Arrays) -> Outcome:
        """Take one action in each."""

    def set_params(self, params: dict[str, Any]) -> None:
        """Give these options to every reset from now on."""

    def close(self) -> None:
        """Free what the environments hold."""


class EnvBuilder(Protocol):
    """How to build environments. It is picklable, and holds none itself."""

    def __call__(self, contexts: Sequence[Context], pulse: Callable[[], None]) -> Environments | list[Any]:
        """One environment for each context, as a list of `Game`s if they have several agents.

        `pulse` is to be called after each piece of work that may be slow.
        """


class EnvironmentFault(Exception):
    """The environment in one row of a group raised, or broke the interface. That exception is the `__cause__`.

    The row is None if a vector environment failed as a whole.
    """

    def __init__(self, row: int | None, doing: str) -> None:
        super().__init__(row, doing)
        self.row, self.doing = row, doing


def write_last(layout: Layout, outcome: Outcome, row: int, observation: object) -> None:
    """Write an episode's last observation. After a termination nothing is computed from it, so it may be anything."""
    try:
        layout.write(outcome.final_observation, row, observation)
    except SpaceError:
        if not outcome.terminated[row]:
            raise
        for path, blank in layout.blanks(1).items():
            outcome.final_observation[path][row] = blank[0]


def add_mask(masks: MaskLayout, outcome: Outcome, row: int, mask: object) -> None:
    """Allow one row only the actions that this mask allows too, if there is one."""
    if mask is not None:
        if outcome.action_mask is None:
            outcome.action_mask = np.ones((len(outcome.reward), masks.width), bool)
        outcome.action_mask[row] &= masks.to_row(mask, row)


def as_reward(reward: Any) -> float:
    """From any number, or an array or a tensor of one."""
    try:
        return float(reward.item() if hasattr(reward, "item") else reward)
    except (TypeError, ValueError):
        raise SimmasterError(f"the reward is {brief(reward)}, not a number.") from None


def supported_spaces(observation: Any, action: Any) -> Spaces:
    """The two spaces, or a `SpaceError` that says what to do about them."""
    spaces = Spaces(observation, action)
    spaces.describe()
    return spaces


@contextmanager
def naming_faults(numbers: Sequence[int], steps: int) -> Iterator[None]:
    """Turn a fault in one row of the group with these environments into an error for the user."""
    try:
        yield
    except EnvironmentFault as fault:
        cause = fault.__cause__ or fault
        if isinstance(
            cause, ConfigError | FatalError
        ):  # It says where the fault lies, which is not in the environment.
            raise cause from cause.__cause__
        where = f"{_who(numbers, fault.row)} failed in {fault.doing}{_when(steps)}"
        if isinstance(cause, DependencyNotInstalled):  # Its message has the install command.
            raise SimmasterError(f"{where}: {cause}") from cause
        separator = ": " if isinstance(cause, SimmasterError) else ":\n"
        raise SimmasterError(where + separator + explain(cause)) from cause
    except RowError as error:
        raise SimmasterError(f"{_who(numbers, error.row)}{_when(steps)}: {error}") from None


def _who(numbers: Sequence[int], row: int | None) -> str:
    if row is None:
        return f"the vector environment that begins with environment {numbers[0]}"
    return f"environment {numbers[row] if row < len(numbers) else numbers[0] + row}"


def _when(steps: int) -> str:
    return f" at its step {steps}" if steps else ""
