"""How fast simmaster is, beside what it could be replaced with.

    training       Pong at equal work: simmaster, Stable-Baselines3 and this machine's limit
    deterministic  Pong with run.deterministic and without
    requests       single-state requests: a trivial subclass and a bare pyzmq loop
    vector         64 CartPoles: MultiprocessingEnv and Gymnasium's vector environments

Run it on an idle machine. Only the ratios within one run mean anything; docs/performance.md has the method.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import limit
import peers
import requests_served
import vector_env
from work import CONFIG, Work

from simmaster.launch.limits import usable_cores

OURS, PEER, LIMIT = "simmaster", "Stable-Baselines3", "limit"
SUITES = ("training", "deterministic", "requests", "vector")
WARM_UP_UPDATES = 2


def measure_simmaster(seconds: float, config: str, *overrides: str) -> float:
    """Steps learned from each second by the real command, between two updates after the warm-up."""
    with tempfile.TemporaryDirectory() as folder:
        ours = [f"run.seconds={seconds}", f"run.dir={folder}", "run.device=cpu"]
        command = [sys.executable, "-m", "simmaster.run", "--config", config, *overrides, *ours]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        reports = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    steady = [report for report in reports[:-1] if report["updates"] >= WARM_UP_UPDATES]  # The last is at the stop.
    if len(steady) < 2:
        sys.exit(f"simmaster made too few updates in {seconds:g} s to be measured. Raise --seconds.")
    return (steady[-1]["learned_steps"] - steady[0]["learned_steps"]) / (steady[-1]["seconds"] - steady[0]["seconds"])


def compare(work: Work, python: Path, rounds: int, seconds: float) -> dict:
    """Find the peer's best settings, then measure all three in turn, `rounds` times."""
    trials = {}
    for settings in peers.sb3_settings(usable_cores()):
        trials[settings] = peers.measure_sb3(python, work, settings, seconds / 3)
        note(f"{work.epochs} epochs, trial: {PEER} with {settings}: {trials[settings]:.0f}")
    best = max(trials, key=trials.get)
    rates, parts = defaultdict(list), []
    for index in range(rounds):
        rates[OURS].append(measure_simmaster(seconds, CONFIG, f"algorithm.epochs={work.epochs}"))
        rates[PEER].append(peers.measure_sb3(python, work, best, seconds))
        parts.append(limit.measure_parts(usable_cores(), seconds / 10))
        rates[LIMIT].append(parts[-1].steps_per_second(usable_cores(), work.epochs))
        note(f"{work.epochs} epochs, round {index + 1}: " + ", ".join(f"{k} {v[-1]:.0f}" for k, v in rates.items()))
    medians = {name: statistics.median(values) for name, values in rates.items()}
    return {
        "epochs": work.epochs,
        "steps_per_second": rates,
        "medians": medians,
        "ratio_to_peer": medians[OURS] / medians[PEER],
        "share_of_limit": medians[OURS] / medians[LIMIT],
        "peer_settings": str(best),
        "microseconds_per_step": {
            name: 1e6 * statistics.median(getattr(part, name) for part in parts) for name in limit.Parts._fields
        },
    }


def compare_modes(arguments: list[str], rounds: int, seconds: float) -> dict:
    """One config, with and without `run.deterministic`, in turn."""
    rates = defaultdict(list)
    for _ in range(rounds):
        for mode in ("normal", "deterministic"):
            rates[mode].append(measure_simmaster(seconds, *arguments, f"run.deterministic={mode != 'normal'}"))
    medians = {mode: statistics.median(values) for mode, values in rates.items()}
    share = medians["deterministic"] / medians["normal"]
    return {"config": " ".join(arguments), "steps_per_second": rates, "medians": medians, "share_of_normal": share}


def show_rates(title: str, result: dict, key: str) -> None:
    print(f"\n{title} a second on {usable_cores()} cores, median (range)")
    for name, values in result[key].items():
        print(f"  {name:<18} {result['medians'][name]:>7,.0f}  ({min(values):,.0f} to {max(values):,.0f})")


def show(result: dict) -> None:
    show_rates(f"Pong, Nature CNN, {result['epochs']} epoch(s): steps", result, "steps_per_second")
    print(f"  {OURS} makes {result['ratio_to_peer']:.2f}× {PEER} ({result['peer_settings']})")
    parts = ", ".join(f"{name} {value:.0f}" for name, value in result["microseconds_per_step"].items())
    print(f"  and {result['share_of_limit']:.0%} of the limit (µs a step: {parts})", flush=True)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--suite", choices=SUITES, help="run only this one")
    parser.add_argument("--epochs", type=int, nargs="+", default=[1, 4], help="PPO epochs to compare at (1 4)")
    parser.add_argument("--rounds", type=int, default=3, help="measurements of each (3)")
    parser.add_argument("--seconds", type=float, default=18, help="length of one measurement (18)")
    parser.add_argument("--peers", type=Path, default=peers.DEFAULT_HOME, help="where the peer is installed")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    options = parser.parse_args()
    if min(*options.epochs, options.rounds, options.seconds) <= 0:
        parser.error("--epochs, --rounds and --seconds must be positive")

    results = defaultdict(list)
    if options.suite in (None, "vector"):
        result = vector_env.compare(2 * options.rounds + 1, options.seconds / 18)
        results["vector"].append(result)
        show_rates(f"{vector_env.ENVIRONMENTS} CartPoles, random actions: steps", result, "steps_per_second")
        print(f"  {vector_env.OURS} makes {result['ratio_to_peer']:.2f}× {vector_env.PEER}", flush=True)
    if options.suite in (None, "requests"):
        result = requests_served.compare(2 * options.rounds + 1, options.seconds / 12)
        results["requests"].append(result)
        show_rates(f"{requests_served.CLIENTS} clients, one state a message: requests", result, "requests_per_second")
        print(f"  {OURS} serves {result['ratio_to_bare']:.2f}× the bare loop", flush=True)
    if options.suite in (None, "deterministic"):
        for arguments in (["atari.yaml"], *([CONFIG, f"algorithm.epochs={epochs}"] for epochs in options.epochs)):
            result = compare_modes(arguments, options.rounds, options.seconds)
            results["deterministic"].append(result)
            show_rates(f"{result['config']}: steps", result, "steps_per_second")
            print(f"  a deterministic run keeps {result['share_of_normal']:.0%} of the speed", flush=True)
    if options.suite in (None, "training"):
        python = peers.install_sb3(options.peers)
        for epochs in options.epochs:
            results["training"].append(compare(Work.from_config(epochs), python, options.rounds, options.seconds))
            show(results["training"][-1])
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
