"""The `simmaster` command. It imports little until the arguments are sound, so that help is quick."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType
from typing import NoReturn

import simmaster
from simmaster.errors import ConfigError, Interrupted, SimmasterError, nearest, suggest

_COMMANDS = ("train",)
_TRAIN_EXAMPLES = """examples:
  simmaster train --config atari.yaml
  simmaster train --config atari.yaml env.id=ALE/Breakout-v5 run.stop_at_return=null
  simmaster train env.id=my_env.py:MyEnv run.steps=1e6

exit status: 0 finished, 1 failed, 2 bad usage, config or environment, 130 and 143 after SIGINT and SIGTERM"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status."""
    signal.signal(signal.SIGINT, _exit_at_once)  # A run takes over the first Ctrl-C, to stop in good order.
    logging.basicConfig(format="simmaster: %(message)s")
    try:
        _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except Interrupted as interruption:
        return _fail(interruption, 128 + interruption.signal)
    except SimmasterError as error:
        return _fail(error, 2 if isinstance(error, ConfigError) else 1)
    finally:
        _drop_unwritable_output()
    return 0


def _dispatch(arguments: list[str]) -> None:
    if arguments[:1] == ["train"]:
        _train(arguments[1:])
        return
    if arguments and not arguments[0].startswith("-"):
        raise ConfigError(f"there is no command {arguments[0]!r}. {suggest(arguments[0], _COMMANDS)}")
    parser = _Parser(prog="simmaster", description="Actor-learner reinforcement learning.")
    parser.add_argument("--version", action="version", version=f"simmaster {simmaster.__version__}")
    parser.add_subparsers(title="commands").add_parser("train", help="train a policy")
    if "--config" not in arguments:
        parser.parse_args(arguments)
    parser.error("name a command first, as in `simmaster train --config atari.yaml`")


def _train(arguments: list[str]) -> None:
    parser = _Parser(
        prog="simmaster train",
        description="Train a policy.",
        epilog=_TRAIN_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML file, or the name of a shipped one")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="a dotted config key and its value")
    options, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        flag = unknown[0].partition("=")[0]
        match = nearest(flag, ["--config", "--help"])
        hint = f"Did you mean {match}?" if match else "Config keys are set without dashes, as in run.steps=1e6."
        raise ConfigError(f"there is no option {flag}. {hint}")

    from simmaster.config.loading import parse_override, shipped_configs

    if options.config is None and not any("=" in override for override in options.overrides):
        if options.overrides:
            raise ConfigError(f"a config follows --config. Did you mean --config {options.overrides[0]}?")
        raise ConfigError(f"give --config FILE, or env.id=ID. The shipped configs are: {', '.join(shipped_configs())}.")
    overrides: dict[str, object] = {}
    for key, value in map(parse_override, options.overrides):
        overrides.pop(key, None)  # The last word counts, and counts last.
        overrides[key] = value
    simmaster.train({} if options.config is None else options.config, overrides, progress=True)


def _fail(error: BaseException, status: int) -> int:
    from simmaster.report.text import printable

    with suppress(OSError):
        print(f"simmaster: {printable(error)}", file=sys.stderr)
    return status


def _exit_at_once(number: int, frame: FrameType | None) -> None:
    """Each child's reaper ends it when this process goes."""
    with suppress(OSError):
        show_cursor = b"\x1b[?25h\n" if os.isatty(2) else b""
        os.write(2, show_cursor + b"simmaster: interrupted by SIGINT\n")
    os._exit(128 + number)


def _drop_unwritable_output() -> None:
    """If our reader has gone, Python's last flush would change the exit status."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
