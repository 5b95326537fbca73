"""The entry point of the `simmaster` command. It imports little until the arguments are parsed, so help is quick."""

import io
import logging
import os
import select
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType

from simmaster.cli.arguments import parse
from simmaster.errors import ConfigError, Interrupted, SimmasterError


class _StderrHandler(logging.Handler):
    """A log handler that looks `sys.stderr` up each time, since the dashboard replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        _print_error(self.format(record))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    signal.signal(signal.SIGINT, _exit_at_once)  # A run takes over the first Ctrl-C, to stop in good order.
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a character such as µ.
        sys.stdout.reconfigure(errors="replace")
    logging.basicConfig(handlers=[_StderrHandler()], format="%(message)s")
    logging.getLogger("simmaster").setLevel(logging.INFO)
    try:
        _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except Interrupted as interruption:
        return _fail(interruption, 128 + interruption.signal)
    except KeyboardInterrupt:
        return _fail(Interrupted(signal.SIGINT), 128 + signal.SIGINT)
    except BrokenPipeError:  # Our reader has gone, as `head` does.
        return 1
    except SimmasterError as error:
        return _fail(error, 2 if isinstance(error, ConfigError) else 1)
    finally:
        _drop_unwritable_output()
    return 0


def _dispatch(arguments: list[str]) -> None:
    command, options = parse(arguments)
    from simmaster.cli import commands

    getattr(commands, "evaluate" if command == "eval" else command.replace("-", "_"))(options)


def _fail(error: BaseException, status: int) -> int:
    """Print the error and return `status`. After a signal, do not wait long for a terminal that is paused."""
    from simmaster.report.unblocked import output_unblocked

    with output_unblocked(patient=not isinstance(error, KeyboardInterrupt)):
        _print_error(error)
    return status


def _print_error(message: object) -> None:
    from simmaster.report.text import printable

    with suppress(OSError):
        print(f"simmaster: {printable(message)}", file=sys.stderr, flush=True)


def _exit_at_once(number: int, frame: FrameType | None) -> None:
    """Exit immediately on SIGINT, with no cleanup. Child processes are then killed by their reaper shells."""
    with suppress(OSError):
        show_cursor = b"\x1b[?25h\n" if os.isatty(2) else b""
        if select.select([], [2], [], 0)[1]:  # A terminal that is paused must not hold this up.
            os.write(2, show_cursor + b"simmaster: interrupted by SIGINT\n")
    os._exit(128 + number)


def _drop_unwritable_output() -> None:
    """Point stdout at /dev/null if its pipe is closed, so that Python's final flush cannot change the exit status."""
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
