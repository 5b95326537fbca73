"""Kill runs with SIGKILL at random moments, give the same command again each time, and see what they come to.

python benchmarks/resumes.py [CASE ...] [--kills 10] [--seed 0]

The `ordinary` run must learn CartPole, with logs that never go back. In the others, which are deterministic, a kill
falls on the master or a simulator, and the number of simulators changes from life to life. Each must end with the
weights and the episodes of an unbroken run. All take about 15 minutes on two cores, and a miss gives status 1.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
from live_run import LiveRun

from simmaster import evaluate
from simmaster.rundir.checkpoint_file import read_newest
from simmaster.simulators.loop import NICENESS

LEARNED = 475
EXACT = {  # A config, its steps, and other overrides.
    "cartpole": ("cartpole.yaml", 300_000),
    "recurrent": ("memory.yaml", 200_000),
    "self-play": ("tictactoe.yaml", 100_000, "eval=null"),
    "prioritised-dqn": (
        "dqn-lunarlander.yaml",
        20_000,
        "algorithm.prioritized=true",
        "algorithm.replay_size=8000",
        "eval=null",
    ),
    "sac-hopper": ("sac-mujoco.yaml", 12_000, "env.id=Hopper-v5", "env.count=4", "eval=null"),
    "pong": ("atari.yaml", 80_000),
}
_STEPS_A_KILL = 25_000
_RISING = {"metrics": ("steps", "seconds", "updates", "episodes", "learned_steps"), "episodes": ("steps",)}


def kill_at_random(run: LiveRun, folder: Path, rng: random.Random) -> None:
    """One time in four while it starts, and otherwise once it has trained a little."""
    if rng.random() > 0.25:
        before = saved(folder)["seconds"]
        run.wait_for(lambda _: saved(folder)["seconds"] > before)
    time.sleep(rng.uniform(0, 2))
    kill_master(run)


def kill_master(run: LiveRun) -> None:
    family = run.process.children(recursive=True)
    if run.process.poll() is not None:
        sys.exit(f"the run ended by itself, with status {run.process.returncode}")
    run.process.kill()
    run.process.wait()
    deadline = time.monotonic() + 5
    for process in family:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    sys.exit(f"{process} outlived its master")
                time.sleep(0.01)


def saved(folder: Path) -> dict:
    checkpoint = read_newest(folder / "checkpoints")
    return checkpoint.facts if checkpoint else {"steps": 0, "seconds": 0}


def check_logs(run: LiveRun) -> None:
    for log, keys in _RISING.items():
        lines = run.log(log)
        for key in keys:
            if (column := [line[key] for line in lines]) != sorted(column):
                sys.exit(f"{key} goes back in {log}.jsonl")


def ordinary(folder: Path, kills: int, seed: int) -> bool:
    rng, lost, steps = random.Random(seed), [0], max(100_000, kills * _STEPS_A_KILL)
    overrides = [f"run.steps={steps}", f"run.seed={seed}", "run.checkpoint_seconds=1"]
    for _ in range(kills):
        with LiveRun(folder, *overrides) as run:
            kill_at_random(run, folder, rng)
        check_logs(run)
        kept = saved(folder)["steps"]
        lost.append(max([kept, *(line["steps"] for line in run.log("episodes"))]) - kept)
    run = finish(LiveRun(folder, *overrides))
    summary, episodes = run.summary(), len(run.log("episodes"))
    score = evaluate(folder, episodes=100)["return_mean"]
    print(f"ended at {summary['steps']:,} steps; {episodes:,} of {summary['episodes']:,} episodes logged")
    print(f"mean return: {summary['return_mean']:.0f} in training at the end, and {score:.0f} in evaluation")
    print(f"most lost to one kill: {max(lost):,} steps, or {max(lost) / summary['steps_per_second']:.1f} s of training")
    return score >= LEARNED and episodes == summary["episodes"]


def exact(name: str, folder: Path, kills: int, seed: int) -> bool:
    config, steps, *overrides = EXACT[name]
    overrides += [f"run.steps={steps}", f"run.seed={seed}", "run.deterministic=true"]
    start = partial(LiveRun, config=config, listens=False, stderr=subprocess.DEVNULL)
    rng = random.Random(f"{name} {seed}")
    whole, victims = finish(start(folder / "whole", *overrides)), Counter()
    moments, overrides = sorted(rng.sample(range(int(0.85 * steps)), kills)), [*overrides, "run.checkpoint_seconds=1"]
    while True:
        run = start(folder / "broken", *overrides, f"simulators.processes={rng.randint(1, 3)}")
        with run:
            while moments and run.process.poll() is None:
                since, moment = run.log()[-1:], moments.pop(0)
                run.wait_for(lambda log, since=since, at=moment: log and log[-1:] != since and log[-1]["steps"] >= at)
                time.sleep(rng.uniform(0, 0.1))
                victims[victim := rng.choice(["master", "simulator"])] += 1
                if victim == "master":
                    kill_master(run)
                else:
                    run.wait_for(lambda _, run=run: simulators_of(run))
                    rng.choice(simulators_of(run)).kill()
            if run.process.poll() is None:
                broken = finish(run)
                break
    ours, theirs = (each.summary()["weights_sha256"] for each in (whole, broken))
    are_alike = episodes_of(whole) == episodes_of(broken)
    print(f"Killed {dict(victims)}. Weights {ours[:12]} and {theirs[:12]}.", end=" ")
    print(f"The {len(episodes_of(whole)):,} episodes {'are equal' if are_alike else 'differ'}.")
    return ours == theirs and are_alike and broken.summary()["exact"]


def simulators_of(run: LiveRun) -> list[psutil.Process]:
    """Those of its children that have lowered their priority as far as simulators do."""
    return [each for each in run.process.children() if each.nice() == run.process.nice() + NICENESS]


def episodes_of(run: LiveRun) -> list[dict]:
    return [line | {"client": None} for line in run.log("episodes")]


def finish(run: LiveRun) -> LiveRun:
    with run:
        if status := run.process.wait():
            sys.exit(f"the run ended with status {status}: {run.summary()['error']}")
    check_logs(run)
    return run


def main() -> None:
    cases = {"ordinary": ordinary} | {name: partial(exact, name) for name in EXACT}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=[[], *cases], metavar="CASE", help=", ".join(cases))
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0, help="of the runs and of the moments (0)")
    options, missed = parser.parse_args(), []
    for name in options.cases or cases:
        print(f"{name}:", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            missed += [] if cases[name](Path(folder), options.kills, options.seed) else [name]
    sys.exit(f"Missed: {', '.join(missed)}." if missed else 0)


if __name__ == "__main__":
    main()
