"""Saying which environment failed, and when."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gymnasium.error import DependencyNotInstalled

from simmaster.errors import ConfigError, FatalError, SimmasterError, explain
from simmaster.simulators.environments import EnvironmentFault
from simmaster.wire.layout import RowError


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
