"""One function per `simmaster` subcommand, which runs it with the parsed options and prints its results."""

import faulthandler
import itertools
import json
import logging
import os
import re
import shlex
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import simmaster
from simmaster.cli.findings import describe_findings
from simmaster.config.loading import Source, parse_override, shipped_configs
from simmaster.errors import ConfigError, RunError
from simmaster.report.text import counted, number, printable

_MOST_EPISODES_SHOWN = 50


def train(options: Namespace) -> None:
    simmaster.train(_config(options), _overrides(options), progress=True, trust=options.trust)


def check(options: Namespace) -> None:
    source, overrides = _config(options), _overrides(options)
    with _stdout_to_stderr():
        from simmaster.tools.check import check

        findings = check(source, overrides, options.trust)
    _say(json.dumps(findings) if options.json else describe_findings(findings))


def evaluate(options: Namespace) -> None:
    overrides = _overrides(options)
    from simmaster.tools.evaluation import EvalOptions, play_saved

    request = EvalOptions(*(getattr(options, name) for name in EvalOptions._fields))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The environments are in this process, and must close.
    faulthandler.enable(all_threads=False)  # A crash in their native code would otherwise leave no trace.
    if options.json:
        with _stdout_to_stderr():
            result = play_saved(options.run, overrides, request, lambda game: None)
        _say(json.dumps(result))
        return

    ended = itertools.count(1)

    def show(game: Any) -> None:
        if options.episodes <= _MOST_EPISODES_SHOWN:
            scores = [
                (f"{name} " if game.agents else "") + f"return {number(round(score, 9))}, length {length:,}"
                for name, (score, length, _) in sorted(game.policies.items())
            ]
            _say(f"{next(ended)} of {options.episodes}: {'; '.join(scores)}")

    result = play_saved(options.run, overrides, request, show)
    for name, own in result.get("policies", {None: result}).items():
        if count := len(own["returns"]):
            played = counted(count, "greedy episode" if options.greedy else "episode")
            title = "Mean return" if name is None else f"Mean return of {name}"
            _say(f"{title} {number(own['return_mean'])} (deviation {number(own['return_std'])}) over {played}")
    for title, means in (("Mean info", result["info"]), ("By agent", result.get("agents"))):
        if means:
            _say(f"{title}: " + ", ".join(f"{name} {number(mean)}" for name, mean in means.items()))
    _say(f"Checkpoint {result['checkpoint']}, at {result['steps']:,} steps")
    if options.video:
        _say(f"Video {options.video}")
    if options.record:
        _say(f"Dataset {result['dataset']}")


def export(options: Namespace) -> None:
    overrides = _overrides(options)
    chosen = {name: getattr(options, name) for name in ("best", "policy", "sample", "trust")}
    ports = simmaster.export(options.run, options.onnx, overrides, **chosen)
    _say(f"Wrote {options.onnx}")
    for role, lines in ports.items():
        _say(f"  {role:<8}" + "\n          ".join(lines))


def sweep(options: Namespace) -> None:
    from simmaster.sweeps.grid import parse_grid

    if cut := [word for word in options.overrides if "=" not in word and word.rstrip(",").endswith("]")]:
        raise ConfigError(f"{cut[0]!r} is not an override. Quote each grid whole: --grid 'algorithm.lr=[1e-4, 1e-3]'.")
    grid = parse_grid(options.grid)
    config = {} if options.config is None and grid else _config(options)
    chosen = {name: getattr(options, name) for name in ("dir", "seeds", "search", "pbt", "jobs", "ray", "trust")}
    result = simmaster.sweep(config, _overrides(options), grid=grid, progress=True, **chosen)
    if failed := [run for run in result["runs"] if run["status"] == "failed" and not run["is_trial"]]:
        raise RunError(f"{counted(len(failed), 'run')} failed. {failed[0]['name']}: {failed[0]['error']}")


def compare(options: Namespace) -> None:
    from simmaster.comparison.compare import write_comparison
    from simmaster.comparison.tables import as_plain_text, finals_as_csv, tables_of

    comparison = write_comparison(options.runs, options.out, options.metric, options.x, options.policy, options.label)
    if options.json or options.csv:
        _say(json.dumps(comparison.as_data()) if options.json else "\n".join(finals_as_csv(comparison).splitlines()))
        for note in comparison.notes:
            logging.getLogger("simmaster").warning("%s", note)
        return
    _say(as_plain_text(tables_of(comparison), comparison.notes))
    for file in options.out or ():
        _say(f"Wrote {file}")


def simulate(options: Namespace) -> None:
    from simmaster.remote.host import HostOptions, RemoteHost
    from simmaster.runtime.signals import Signals
    from simmaster.wire.keys import ClientKeys

    keys = None if options.keys is None else ClientKeys.read(options.keys)
    offer = HostOptions(*(getattr(options, name) for name in HostOptions._fields))
    with Signals() as signals:
        RemoteHost(options.connect, keys, offer, signals.check).serve()


def keygen(options: Namespace) -> None:
    from simmaster.wire.keys import keygen

    clients = keygen(options.folder, options.client or ())
    _say(f"For the master: simulators.keys={shlex.quote(options.folder)}")
    for name, folder in clients.items():
        _say(f"For the client {name}: copy {shlex.quote(str(folder))} to its machine, and give that as --keys")


def serve_trainer(options: Namespace) -> None:
    from simmaster.runtime.signals import Signals
    from simmaster.service.server import TrainerServer
    from simmaster.service.workers import Limits
    from simmaster.wire.keys import MasterKeys

    keys = None if options.keys is None else MasterKeys.read(options.keys)
    limits = Limits(options.serial, options.workers, options.idle_seconds)
    server = TrainerServer(options.host, options.port, keys, options.insecure, limits)
    with closing(server), Signals() as signals:
        _say(f"Serving trainers at {server.address}")
        server.serve(signals.check)


def _config(options: Namespace) -> Source:
    """Return the config to load: `--config`, else the one saved in `run.dir` if no environment is given, else {}."""
    if options.config is not None:
        return str(options.config)
    if not options.overrides:
        raise ConfigError(f"give --config FILE, or env.id=ID. The shipped configs are: {', '.join(shipped_configs())}.")
    if "=" not in "".join(options.overrides):
        word = options.overrides[0]
        is_env = ":" in word or re.search(r"-v\d+$", word)
        raise ConfigError(f"{word!r} is not an override. Did you mean {'env.id=' if is_env else '--config '}{word}?")
    given = _overrides(options)
    names_env = given.keys() & {"env", "env.id", "env.observation_space"}
    if not names_env and isinstance(folder := given.get("run.dir"), str):
        from simmaster.rundir.trust import is_runs_config

        saved = Path(folder, "config.yaml").expanduser()
        return saved if is_runs_config(saved) else {}
    return {}


def _overrides(options: Namespace) -> dict[str, object]:
    overrides: dict[str, object] = {}
    for key, value in map(parse_override, options.overrides):
        overrides.pop(key, None)  # A repeated key takes its last value, and is applied last.
        overrides[key] = value
    return overrides


def _say(text: str) -> None:
    print(printable(text), flush=True)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Send what an environment prints, from Python, native code or a child process, to standard error."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
