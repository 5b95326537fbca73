"""Measure what sweeps gain: in time, in RAM, by a population and by a search. docs/results.md has the figures.

python benchmarks/sweeps.py [speed] [ram] [population] [search]

All four take about half an hour on two cores. It exits with status 1 if one misses its mark.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import simmaster

_COMMAND = [sys.executable, "-m", "simmaster"]
_SOLVED, _TRIES = 475, 5


def timed(*arguments: object) -> float:
    began = time.monotonic()
    subprocess.run([*_COMMAND, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - began


def speed(folder: Path) -> bool:
    """Two variants on five seeds, against the same runs one after another."""
    config, variants = ["--config", "sac-reach.yaml", "run.steps=1e4"], ("true", "false")
    timed("train", *config, "run.steps=100", "run.compile=true", f"run.dir={folder}/warm-up")
    grid = f"algorithm.hindsight=[{', '.join(variants)}]"
    swept, in_turn = timed("sweep", *config, "--dir", folder / "sweep", "--grid", grid, "--seeds", 5), {}
    subprocess.run([*_COMMAND, "compare", folder / "sweep", "--metric", "eval/info/success"], check=True)
    for cores in (1, "auto"):
        runs = [[f"algorithm.hindsight={each}", f"run.seed={seed}"] for each in variants for seed in range(5)]
        own = [[f"run.cores={cores}", f"run.dir={folder}/{cores}-{index}", *run] for index, run in enumerate(runs)]
        in_turn[cores] = sum(times := [timed("train", *config, *run) for run in own])
        print(f"In turn with run.cores={cores}: {sum(times):.0f} s, and {min(times):.0f} s for the quickest run.")
        print(f"The sweep took {swept:.0f} s, which is {swept / in_turn[cores]:.2f} of that.")
    return swept <= 0.6 * in_turn[1] and swept <= in_turn["auto"]


def ram(folder: Path) -> bool:
    """The RAM and open files of the sweep's own process, early and late in 200 tiny runs."""
    tiny = ["env.id=CartPole-v1", "env.count=2", "run.steps=64", "simulators.processes=0", "run.compile=false"]
    readings = {}
    line = [*_COMMAND, "sweep", "--dir", folder / "sweep", "--seeds", "200", *tiny]
    with psutil.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        for index, _ in enumerate((each for each in process.stdout if each.endswith("running\n")), 1):
            readings[index] = process.memory_info().rss / 2**20, process.num_fds()
    for index in (20, 100, 200):
        print("At run {}: {:.1f} MiB and {} open files.".format(index, *readings[index]))
    return not process.returncode and readings[200][0] <= 1.05 * readings[20][0]


def population(folder: Path) -> bool:
    """Four learning rates that are far too small for CartPole, as a population and alone, in equal steps."""
    rates, wins = [1e-6, 2e-6, 4e-6, 8e-6], 0
    for attempt in range(_TRIES):
        settings, seed = {"run.steps": 200_000, "run.stop_at_return": _SOLVED}, len(rates) * attempt
        alone = [
            simmaster.train("cartpole.yaml", settings | {"algorithm.lr": lr, "run.seed": n, "run.dir": folder / str(n)})
            for n, lr in enumerate(rates, seed)
        ]
        how = {"grid": {"algorithm.lr": rates}, "pbt": {"ranges": {"algorithm.lr": {"low": 1e-6, "high": 1e-2}}}}
        result = simmaster.sweep("cartpole.yaml", settings | {"run.seed": seed}, dir=folder / f"try-{attempt}", **how)
        best = result["best"]
        lone = max(each["return_mean"] for each in alone)
        print(f"The best member has {best['score']:.0f}, with {best['settings']}. Alone, {lone:.0f}.")
        wins += best["score"] >= _SOLVED > lone
    print(f"Only the population solved it in {wins} of {_TRIES} tries.")
    return wins > _TRIES / 2


def search(folder: Path) -> bool:
    """Twenty trials on CartPole from poor settings, and then five fresh seeds."""
    poor = {"algorithm.lr": 2e-5, "algorithm.epochs": 1, "run.steps": 60_000}
    ranges = {"algorithm.lr": {"low": 1e-5, "high": 1e-2}, "algorithm.epochs": {"low": 1, "high": 10}}
    result = simmaster.sweep("cartpole.yaml", poor, dir=folder / "sweep", search={"ranges": ranges, "trials": 20})
    pruned = statistics.fmean(run["status"] == "pruned" for run in result["runs"] if run["is_trial"])
    print(f"The best has {result['best']['score']:.0f}, with {result['best']['settings']}. {pruned:.0%} were pruned.")
    start, best = groups = simmaster.compare(folder / "sweep")["groups"]
    for group in groups:
        print("{name} on fresh seeds: {mean:.0f} ({low:.0f} to {high:.0f})".format(**group))
    return best["low"] > start["high"]


def main() -> None:
    parts = {part.__name__: part for part in (speed, ram, population, search)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=[[], *parts], metavar="PART")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs in this new folder")
    options, missed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.parts or parts:
            print(f"{name}: {parts[name].__doc__}", flush=True)
            missed += [] if parts[name](Path(options.keep or temporary, name)) else [name]
    sys.exit(f"Missed: {', '.join(missed)}." if missed else 0)


if __name__ == "__main__":
    main()
