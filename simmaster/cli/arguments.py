"""The command line's parser: each command's arguments and help."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import simmaster
from simmaster.errors import ConfigError, misspelt, suggest

_COMMANDS = {
    "train": "train a policy",
    "check": "validate a config and try its environment",
    "eval": "play a run's policy, for a score, a video or a dataset",
    "export": "write a run's policy as an ONNX file",
    "sweep": "train many runs: a grid times seeds, a search or a population",
    "compare": "compare runs over their seeds, in tables and figures",
    "simulate": "run simulators here for a master elsewhere",
    "serve-trainer": "optimise policies for programs that do their own sampling",
    "keygen": "make keys for a master and its clients",
}
_EXAMPLES = {
    "train": [
        "--config atari.yaml",
        "--config atari.yaml env.id=ALE/Breakout-v5 run.stop_at_return=null",
        "env.id=my_env.py:MyEnv run.steps=1e6",
    ],
    "check": ["env.id=my_env.py:MyEnv", "--config my.yaml --json"],
    "eval": [
        "runs/my-run --episodes 100 --greedy",
        "runs/my-run --best --video best.gif env.kwargs.size=9",
        "runs/my-run --episodes 50 --record demos",
    ],
    "export": ["runs/my-run --onnx policy.onnx"],
    "sweep": [
        "--config cartpole.yaml --dir runs/epochs --grid 'algorithm.epochs=[2, 8]' --seeds 5",
        "--config my.yaml --dir runs/search --search ranges.yaml run.steps=1e5",
        "--config my.yaml --dir runs/population --pbt ranges.yaml",
    ],
    "compare": ["runs/* --out curves.png", "runs/my-sweep --metric eval/info/success --out figure.pdf --out table.md"],
    "simulate": [
        "--connect tcp://10.0.0.1:5555 --keys my-keys",
        "--connect runs/my-run --keys my-keys --allow my_env.py:MyEnv",
    ],
    "serve-trainer": ["--port 50001", "--serial"],
    "keygen": ["keys", "keys --client alice"],
}
_STATUS = "exit status: 0 finished, 1 failed, 2 bad usage, config or environment, 128 + N after signal N"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


def parse(arguments: Sequence[str]) -> tuple[str, argparse.Namespace]:
    if not arguments or arguments[0].startswith("-"):
        _parse_without_command(arguments)
    if (command := arguments[0]) not in _COMMANDS:
        raise ConfigError(f"there is no command {command!r}. {suggest(command, _COMMANDS)}")
    parser = _parser_for(command)
    options, unknown = parser.parse_known_intermixed_args(arguments[1:])
    if unknown:
        flag = unknown[0].partition("=")[0]
        options_there = [each.lstrip("-") for each in parser._option_string_actions if each.startswith("--")]
        match = misspelt(flag.lstrip("-"), options_there)
        example = {"--seed": "run.seed=1", "--env": "env.id=CartPole-v1", "--resume": "run.dir=runs/my-run"}
        hint = f"See `{parser.prog} --help`."
        if match:
            hint = f"Did you mean --{match}?"
        elif command in ("train", "check", "sweep"):
            hint = f"Config keys are set without dashes, as in {example.get(flag, 'run.steps=1e6')}."
        raise ConfigError(f"there is no option {flag}. {hint}")
    return command, options


def _parse_without_command(arguments: Sequence[str]) -> NoReturn:
    parser = _Parser(prog="simmaster", description="Actor-learner reinforcement learning.")
    parser.add_argument("--version", action="version", version=f"simmaster {simmaster.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, purpose in _COMMANDS.items():
        commands.add_parser(name, help=purpose)
    if "--config" not in arguments:
        parser.parse_args(arguments)
    parser.error("name a command first, as in `simmaster train --config atari.yaml`")


def _parser_for(command: str) -> _Parser:
    examples = "".join(f"  simmaster {command} {example}\n" for example in _EXAMPLES[command])
    parser = _Parser(
        prog=f"simmaster {command}",
        description=f"{_COMMANDS[command][0].upper()}{_COMMANDS[command][1:]}.",
        epilog=f"examples:\n{examples}\n{_STATUS}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    if command == "compare":
        add("runs", nargs="+", metavar="RUN_OR_SWEEP", help="folders; runs that differ only in seed become one group")
        add(
            "--metric", default="return_mean", metavar="NAME", help="any logged one, as eval/info/success (return_mean)"
        )
        add("--x", choices=("steps", "seconds"), default="steps", help="the curves' horizontal axis (steps)")
        files = "a figure (.png, .svg, .pdf), its numbers (.csv), the tables (.md, .tex, .json) or a page (.html)"
        files += "; repeatable"
        add("--out", action="append", metavar="FILE", help=files)
        add("--policy", metavar="NAME", help="the policy to compare, if the runs have several (the leading one)")
        add("--label", action="append", default=[], metavar="TEXT", help="a name for each variant in turn; repeatable")
        forms = parser.add_mutually_exclusive_group()
        forms.add_argument("--json", action="store_true", help="print the tables as one JSON object")
        forms.add_argument("--csv", action="store_true", help="print the tables as CSV")
        return parser
    if command == "keygen":
        add("folder", metavar="DIR", help="a new folder, or one from an earlier keygen")
        add("--client", action="append", metavar="NAME", help="a client to make keys for and allow (default)")
        return parser
    if command == "simulate":
        add("--connect", required=True, metavar="ADDRESS_OR_RUN", help="tcp://HOST:PORT, or the master's run folder")
        add("--keys", metavar="DIR", help="this client's folder from keygen")
        add("--allow", action="append", default=[], metavar="REFERENCE", help="code here that the master may name")
        add("--processes", type=_whole(1), metavar="N", help="simulators to run (by the time that a step takes)")
        add("--groups", type=_whole(1), default=2, metavar="N", help="in each simulator; more hide a longer delay (2)")
        add("--group-size", type=_whole(1), metavar="N", help="environments in each (env.count ÷ twice the processes)")
        return parser
    if command == "serve-trainer":
        add("--port", type=_whole(0, 65534), default=50001, metavar="P", help="0 takes any free one (50001)")
        add("--host", default="127.0.0.1", metavar="H", help="the address to listen on (127.0.0.1)")
        add("--keys", metavar="DIR", help="a folder from keygen; only the clients that it allows can connect")
        add("--insecure", action="store_true", help="allow a host beyond loopback with no keys, open to anyone")
        add("--serial", action="store_true", help="do all jobs in this process, one at a time")
        add("--workers", type=_whole(1), default=32, metavar="N", help="the most worker processes at once (32)")
        add("--idle-seconds", type=_whole(1), default=3600, metavar="S", help="free what is idle this long (3600)")
        return parser
    if command in ("train", "check", "sweep"):
        add("--config", metavar="FILE", help="a YAML file, or the name of a shipped one")
    else:
        add("run", metavar="RUN", help="a run folder, one of its checkpoints, or a file from policy.save")
        add("--best", action="store_true", help="take the best checkpoint, not the latest")
    add("overrides", nargs="*", default=[], metavar="key=value", help="a dotted config key and its value")
    add("--trust", action="store_true", help="run the code that someone else's run names, now and from now on")
    if command == "sweep":
        add("--dir", required=True, metavar="DIR", help="the sweep's folder; the same command carries on there")
        add("--grid", action="append", default=[], metavar="'KEY=[a, b]'", help="a key's values; repeatable")
        add("--seeds", type=_whole(1), metavar="N", help="for each combination (1), or to confirm a search (5)")
        add("--search", metavar="FILE", help="ranges for Optuna to choose from")
        add("--pbt", metavar="FILE", help="ranges for population-based training")
        add("--jobs", type=_whole(1), metavar="N", help="runs at once (as many as the cores, RAM and GPUs allow)")
        add("--ray", metavar="ADDRESS", help="run them on a Ray cluster: HOST:PORT, auto or local")
    if command == "eval":
        add("--episodes", type=_whole(1), default=10, metavar="N", help="whole games to play (10)")
        add("--greedy", action="store_true", help="take the likeliest action, not a sample")
        add("--seed", type=_whole(0), default=0, metavar="S", help="for the environments and the sampling (0)")
        add("--video", metavar="FILE", help="record the first episode, as a .gif or .mp4")
        add("--record", metavar="DIR_OR_ID", help="write the episodes as a new Minari dataset")
        add("--random", action="append", metavar="AGENTS", help="a pattern of agents that take random legal actions")
    if command in ("eval", "export"):
        add("--policy", metavar="NAME", help="one of the run's policies, if it has several")
    if command == "export":
        add("--onnx", required=True, metavar="FILE", help="the file to write")
        add("--sample", action="store_true", help="make the graph sample its actions, not take the greedy ones")
    if command in ("check", "eval"):
        add("--json", action="store_true", help="print one JSON object")
    return parser


def _whole(least: int, most: float = math.inf) -> Callable[[str], Any]:
    def whole_number(text: str) -> int:
        try:
            if least <= (value := int(text) if text.isdecimal() else float(text)) <= most and value == int(value):
                return int(value)
        except (ValueError, OverflowError):
            pass
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise argparse.ArgumentTypeError(f"must be a whole number {limits}, not {text!r}")

    return whole_number
