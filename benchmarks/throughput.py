"""How fast simmaster is, beside what it could be replaced with.

Run it on an idle machine. Only the ratios within one run mean anything; docs/performance.md has the method.
"""

import argparse
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from simmaster import ConfigError
from simmaster.config.loading import parse_override

from speed import peers
from speed.codec import codec
from speed.diagnosis import diagnose
from speed.learning import learning
from speed.network import network
from speed.requests_served import requests
from speed.sampling import acting, capacity, sampling
from speed.scaling import scaling
from speed.showing import as_text, write_chart, write_json
from speed.tables import Table
from speed.training import busy_game, deterministic, training
from speed.vector_env import vector
from speed.watching import Failed
from speed.workers import workers

_ALL = (codec, sampling, acting, training, busy_game, scaling, capacity, network)
_ALL += (deterministic, requests, vector, workers, learning)
SUITES = {suite.__name__: suite for suite in _ALL}
QUICK_SUITES = ["codec", "training"]


class Options(argparse.Namespace):
    def shortened(self, factor: float) -> "Options":
        """For work whose rate shows sooner."""
        return Options(**vars(self) | {"seconds": self.seconds / factor})


def parse_options() -> Options:
    suites = "suites:\n" + "\n".join(f"  {name:<14} {suite.__doc__}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=suites, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--suite", choices=SUITES, nargs="+", metavar="NAME", help="run only these")
    add("--quick", action="store_true", help="a first look in under a minute, with no peers")
    add("--config", metavar="FILE", help="measure this config instead, and say what bounds it")
    add("overrides", nargs="*", metavar="key=value", help="changes to that config")
    add("--install-peers", action="store_true", help="install those that are missing, each in its own environment")
    add("--peers", type=Path, default=peers.DEFAULT_HOME, metavar="DIR", help="where they are (%(default)s)")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="for the suites that train (cpu)")
    add("--epochs", type=int, nargs="+", metavar="N", help="of PPO on Pong (1 4)")
    add("--rounds", type=int, metavar="N", help="measurements of each contender, or seeds (3)")
    add("--peer-seeds", type=int, default=3, metavar="N", help="the most seeds for a peer's time to a score (3)")
    add("--seconds", type=float, help="the length of one measurement of training (15)")
    add("--out", type=Path, default=Path("runs/benchmark"), metavar="DIR", help="for JSON and a chart (%(default)s)")
    options = parser.parse_args(namespace=Options())
    usual = {"suite": list(SUITES), "epochs": [1, 4], "rounds": 3, "seconds": 15}
    if options.config and options.suite:
        parser.error("give either --config or --suite")
    if options.overrides and not options.config:
        parser.error(f"{options.overrides[0]} needs --config")
    quick = {"suite": QUICK_SUITES, "epochs": [1], "rounds": 1, "seconds": 3}
    vars(options).update({k: v for k, v in (quick if options.quick else usual).items() if getattr(options, k) is None})
    if not all(number > 0 for number in (*options.epochs, options.rounds, options.peer_seeds, options.seconds)):
        parser.error("--epochs, --rounds, --peer-seeds and --seconds must be positive")
    options.peers = options.peers.resolve()
    return options


def measure(options: Options) -> Iterator[Table]:
    if options.config:
        yield diagnose(options, dict(map(parse_override, options.overrides)))
        return
    for peer in peers.PEERS if options.install_peers else ():
        peer.install(options.peers)
    for name in options.suite:
        yield from SUITES[name](options)


def main() -> None:
    options, tables = parse_options(), []
    for number in (signal.SIGTERM, signal.SIGHUP):  # The contenders must be ended too.
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    options.out.mkdir(parents=True, exist_ok=True)
    try:
        for table in measure(options):
            print(f"\n{as_text(table)}\n", flush=True)
            write_json(tables := [*tables, table], options.out / "results.json")
    finally:  # An hour's figures outlive a failure in the last suite.
        if tables:
            write_chart(tables, options.out / "results.png")
            print(f"Wrote results.json and results.png in {options.out}")


if __name__ == "__main__":
    try:
        main()
    except (ConfigError, Failed, OSError, subprocess.CalledProcessError) as error:
        print(f"The benchmark cannot go on: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
