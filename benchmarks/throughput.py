"""Measure how fast simmaster is, beside what it could be replaced with and beside an earlier commit.

Run it on an idle machine. Only the ratios within one run mean anything; docs/performance.md has the method.
"""

import argparse
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from simmaster import ConfigError
from simmaster.config.loading import parse_override

from speed import peers, versions
from speed.codec import codec
from speed.diagnosis import diagnose
from speed.earlier import features, ram
from speed.learning import first_result, learning, peer_learning
from speed.network import network
from speed.off_policy import replay_ram, sac
from speed.requests_served import requests
from speed.results import Results
from speed.sampling import acting, capacity, sampling
from speed.scaling import scaling
from speed.slow_envs import slow_envs
from speed.tables import note
from speed.tensor_envs import tensor
from speed.training import busy_game, deterministic, find_peers_settings, mlp, pong, precision
from speed.vector_env import vector
from speed.watching import Failed
from speed.workers import workers

_HEADLINE = (mlp, pong, features, first_result, slow_envs, ram)
_OTHERS = (busy_game, precision, deterministic, codec, sampling, acting, scaling, capacity, network, requests, vector)
_LAST = (sac, replay_ram, tensor, workers, learning, peer_learning)
SUITES = {suite.__name__: suite for suite in (*_HEADLINE, *_OTHERS, *_LAST)}
_PRESETS = {
    "full": {"suite": list(SUITES), "epochs": [1, 4], "rounds": 3, "seconds": 15},
    "headline": {"suite": [suite.__name__ for suite in _HEADLINE], "epochs": [1], "rounds": 3, "seconds": 6},
    "quick": {"suite": ["mlp", "pong"], "epochs": [1], "rounds": 1, "seconds": 4},
}


class Options(argparse.Namespace):
    @property
    def quick(self) -> bool:
        return self.preset == "quick"

    def as_text(self) -> str:
        """Return the options that would repeat this run on another machine."""
        words = [] if self.preset == "full" else [f"--{self.preset}"]
        for key, usual in (_PRESETS[self.preset] | {"device": "cpu"}).items():
            if (value := vars(self)[key]) != usual:
                words += [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
        return " ".join(words)

    def shortened(self, factor: float) -> "Options":
        """Return options with shorter measurements, for work whose rate shows sooner."""
        return Options(**vars(self) | {"seconds": self.seconds / factor})


def parse_options() -> Options:
    suites = "suites:\n" + "\n".join(f"  {name:<14} {suite.__doc__}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=suites, formatter_class=argparse.RawTextHelpFormatter)
    add, presets = parser.add_argument, parser.add_mutually_exclusive_group()
    for preset, meaning in {
        "quick": "a first look at CartPole and Pong in about a minute, with no peers and no earlier commit",
        "headline": f"the first {len(_HEADLINE)} suites in short rounds, which give the README's figures",
    }.items():
        presets.add_argument(f"--{preset}", dest="preset", action="store_const", const=preset, help=meaning)
    parser.set_defaults(preset="full")
    add("--suite", choices=SUITES, nargs="+", metavar="NAME", help="run only these")
    add("--config", metavar="FILE", help="measure this config instead, and say what bounds it")
    add("overrides", nargs="*", metavar="key=value", help="changes to that config")
    add("--earlier", metavar="REVISION", help=f"the commit to compare with (the last release, {versions.RELEASE})")
    add("--install-peers", action="store_true", help="install those that are missing, each in its own environment")
    add("--peers", type=Path, default=peers.DEFAULT_HOME, metavar="DIR", help="where they are (%(default)s)")
    add("--trials-only", action="store_true", help="find the peers' best settings for mlp and pong, and stop")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="for the suites that train (cpu)")
    add("--epochs", type=int, nargs="+", metavar="N", help="of PPO on Pong (1 4)")
    add("--rounds", type=int, metavar="N", help="measurements of each contender, or seeds on Pong (3)")
    add("--seconds", type=float, help="the length of one measurement on Pong; cheaper work takes less (15)")
    add("--out", type=Path, default=Path("runs/benchmark"), metavar="DIR", help="for JSON and a chart (%(default)s)")
    options = parser.parse_args(namespace=Options())
    if options.config and options.suite:
        parser.error("give either --config or --suite")
    if options.overrides and not options.config:
        parser.error(f"{options.overrides[0]} needs --config")
    vars(options).update({key: usual for key, usual in _PRESETS[options.preset].items() if vars(options)[key] is None})
    if not all(number > 0 for number in (*options.epochs, options.rounds, options.seconds)):
        parser.error("--epochs, --rounds and --seconds must be positive")
    options.peers = options.peers.resolve()
    if revision := options.earlier:
        options.earlier = versions.unpack(revision)
        if options.earlier.folder is None:
            parser.error(f"git cannot find {revision} in {versions.PROJECT}. --earlier needs a clone with its history.")
    elif not (options.quick or options.config):
        options.earlier = versions.unpack(versions.RELEASE)
    return options


def run_suites(options: Options, results: Results) -> None:
    """Run every suite, even after a contender has failed in one, and then raise if any did."""
    failed = []
    for name in options.suite:
        try:
            results.add_suite(name, SUITES[name](options))
        except Failed as error:
            note(f"The {name} suite cannot go on: {error}")
            failed.append(name)
    if failed:
        raise Failed(f"a contender failed in {', '.join(failed)}. Its output is above.")


def main() -> None:
    options = parse_options()
    for number in (signal.SIGTERM, signal.SIGHUP):  # The contenders must be ended too.
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    for peer in peers.PEERS if options.install_peers else ():
        peer.install(options.peers)
    with closing(Results(options.out, options.as_text())) as results:  # An hour's figures outlive a Ctrl-C.
        if options.config:
            results.add_suite("config", [diagnose(options, dict(map(parse_override, options.overrides)))])
        elif options.trials_only:
            find_peers_settings(options)
        else:
            run_suites(options, results)


if __name__ == "__main__":
    try:
        main()
    except (ConfigError, Failed, OSError, subprocess.CalledProcessError) as error:
        print(f"The benchmark failed: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
