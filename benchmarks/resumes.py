"""Kill a run with SIGKILL at random moments, give the same command again each time, and see what it comes to.

python benchmarks/resumes.py [--kills 20] [--seed 0]

It exits with status 1 if the run fails, leaves a process, does not learn CartPole, or has a log that goes back.
"""

import argparse
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from live_run import LiveRun

from simmaster import evaluate
from simmaster.rundir.checkpoint_file import read_newest

LEARNED = 475
_STEPS_A_KILL = 25_000
_RISING = {"metrics": ("steps", "seconds", "updates", "episodes", "learned_steps"), "episodes": ("steps",)}


def kill_at_random(run: LiveRun, folder: Path, rng: random.Random) -> None:
    """One time in four while it starts, and otherwise once it has trained a little."""
    if rng.random() > 0.25:
        before = saved(folder)["seconds"]
        run.wait_for(lambda _: saved(folder)["seconds"] > before)
    time.sleep(rng.uniform(0, 2))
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="of the run and of the moments (0)")
    options = parser.parse_args()
    rng, lost, steps = random.Random(options.seed), [0], max(100_000, options.kills * _STEPS_A_KILL)
    overrides = [f"run.steps={steps}", f"run.seed={options.seed}", "run.checkpoint_seconds=1"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kill in range(options.kills):
            with LiveRun(folder, *overrides) as run:
                kill_at_random(run, folder, rng)
            check_logs(run)
            kept = saved(folder)["steps"]
            lost.append(max([kept, *(line["steps"] for line in run.log("episodes"))]) - kept)
            print(f"kill {kill + 1}: {kept:,} steps kept, and {lost[-1]:,} logged ones lost", flush=True)
        with LiveRun(folder, *overrides) as run:
            if status := run.process.wait():
                sys.exit(f"the run ended with status {status}")
        check_logs(run)
        summary, episodes = run.summary(), len(run.log("episodes"))
        score = evaluate(folder, episodes=100)["return_mean"]
    print(f"ended at {summary['steps']:,} steps; {episodes:,} of {summary['episodes']:,} episodes logged")
    print(f"mean return: {summary['return_mean']:.0f} in training at the end, and {score:.0f} in evaluation")
    print(f"most lost to one kill: {max(lost):,} steps, or {max(lost) / summary['steps_per_second']:.1f} s of training")
    if score < LEARNED or episodes != summary["episodes"]:
        sys.exit(1)


if __name__ == "__main__":
    main()
