"""Check the CUDA path on this machine's GPU in under eight minutes, and write one report.

Each step has a process and a time limit of its own, so one that fails or hangs does not stop the others. Nothing is
installed or downloaded: the steps use this interpreter and this checkout. The exit status is 1 if any step failed.
"""

import argparse
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import suppress
from importlib import import_module
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

PROJECT = Path(__file__).resolve().parents[1]
GRACE_SECONDS = 3  # Between SIGTERM and SIGKILL.
REHEARSAL_PATIENCE = 3  # A rehearsal's time limits are so many times longer, since it may have only two cores.
REPORTED_LINES = 400  # Of each step's output.
PONG_STEPS, PONG_RETURN = 400_000, -10  # Random play scores -20, and `atari.yaml` is far past this by then.
TROT_RETURN = 60  # Standing still scores about 20, and `legged.yaml` is past this in half of its steps.


class Step(NamedTuple):
    """The arguments for Python, a time limit in seconds, and the modules without which the step is skipped."""

    name: str
    arguments: list[str]
    limit: float
    needs: tuple[str, ...] = ()


class Outcome(NamedTuple):
    name: str
    verdict: str
    seconds: float = 0.0
    output: str = ""

    @property
    def failed(self) -> bool:
        return self.verdict.startswith("FAILED")


def steps_for(device: str) -> list[Step]:
    """The first step shows that there is a device to check."""
    rehearsing = device == "cpu"
    tests = [PROJECT / "tests" / "cuda", PROJECT / "tests" / "learn" / "test_learner.py"]
    pytest = ["-m", "pytest", *map(str, tests), "-k", "cuda", "--numprocesses", "auto", "--maxprocesses", "8"]
    pytest += ["-v", "-rs", "--tb=short", "--timeout=90", "-p", "no:cacheprovider"]
    benchmark = [str(PROJECT / "benchmarks" / "throughput.py"), "--quick", "--device", device]
    benchmark += [] if rehearsing else ["--epochs", "1", "4"]

    def part(*arguments: object) -> list[str]:
        return [str(Path(__file__).resolve()), "--device", device, "--part", *map(str, arguments)]

    steps = [
        Step("The machine", part("machine"), 25),
        Step("The CUDA tests", pytest, 140, ("pytest", "pytest_timeout", "xdist", "hypothesis")),
        Step("Two train calls in one process", part("twice"), 35),
        Step("Pong with atari.yaml", part("pong", 5 if rehearsing else 60), 85),
        Step("Two ranks with atari-nature.yaml", part("ranks"), 50),
        Step("A tensor environment with legged.yaml", part("trot", 5 if rehearsing else 15), 35),
        Step("The benchmark's training suite", benchmark, 85, ("matplotlib",)),
    ]
    return [step._replace(limit=step.limit * REHEARSAL_PATIENCE) for step in steps] if rehearsing else steps


def machine(device: str) -> None:
    """Say what is installed, and fail unless a kernel runs on the device."""
    print(f"Python {platform.python_version()} at {sys.executable}, {len(os.sched_getaffinity(0))} cores")
    for requirement in tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]:
        found = next(iter(distributions(name=re.match(r"[\w.-]+", requirement)[0])), None)
        print(f"{requirement}: {found.version if found else 'ABSENT'}")
    try:
        for module in ("simmaster.runtime.train", "simmaster.runtime.build"):
            import_module(module)
    except ImportError as error:
        sys.exit(f"This Python cannot train: {error}. Install simmaster's dependencies, or name another with PYTHON=.")
    import torch

    from simmaster.policy.devices import choose_device

    print(f"torch {torch.__version__}, CUDA {torch.version.cuda}, {torch.cuda.device_count()} GPUs")
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no GPU that torch can use. To rehearse without one, add --device=cpu.")
    if choose_device(device).type == "cuda":
        print(torch.cuda.get_device_properties(0))


def twice(device: str) -> None:
    """Learn CartPole twice, so that the second run captures its graphs after the first has made and dropped its own."""
    import simmaster

    for seed in (0, 1):
        settings = {"run.device": device, "run.seed": seed, "run.steps": 50_000, "run.stop_at_return": 100}
        summary = simmaster.train("cartpole.yaml", settings)
        judge(summary, device)
        if summary["stop_reason"] != "stop_at_return":
            sys.exit("It did not learn.")


def pong(device: str, seconds: str) -> None:
    """Train with the real command, until +18 or the time is up."""
    settings = [f"run.device={device}", f"run.seconds={seconds}", "run.stop_at_return=18", "run.dir=out"]
    subprocess.run([sys.executable, "-m", "simmaster.run", "--config", "atari.yaml", *settings], check=True)
    judge(summary := json.loads(Path("out/summary.json").read_text()), device)
    if summary["steps"] >= PONG_STEPS and summary["return_mean"] < PONG_RETURN:
        sys.exit("It did not learn.")


def ranks(device: str) -> None:
    """Train briefly under `torchrun`. With two GPUs the ranks use NCCL, and with one they share it through Gloo."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    settings = [f"run.device={device}", "run.seconds=8", "run.dir=out"]
    subprocess.run([*torchrun, "-m", "simmaster.run", "--config", "atari-nature.yaml", *settings], check=True)
    judge(json.loads(Path("out/summary.json").read_text()), device)


def trot(device: str, seconds: str) -> None:
    """Train on 4,096 copies that never leave the device, until they walk or the time is up."""
    import simmaster

    settings = {"run.device": device, "run.seconds": float(seconds), "run.stop_at_return": TROT_RETURN}
    judge(summary := simmaster.train("legged.yaml", settings), device)
    if summary["stop_reason"] == "steps":
        sys.exit("It did not learn.")


def judge(summary: dict, device: str) -> None:
    print(*(f"{key}={summary[key]}" for key in ("device", "steps", "steps_per_second", "updates", "return_mean")))
    if summary["status"] != "finished" or not summary["device"].startswith(device) or not summary["updates"]:
        sys.exit(f"The run should have finished on {device}, with some updates.")


PARTS = {part.__name__: part for part in (machine, twice, pong, ranks, trot)}


def run(step: Step, device: str) -> Outcome:
    """Run the step in an empty folder, and end whatever is left of its process group."""
    if missing := ", ".join(name for name in step.needs if find_spec(name) is None):
        return Outcome(step.name, f"skipped: this Python lacks {missing}")
    inherited = [Path(path).resolve() for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    paths = os.pathsep.join(map(str, [PROJECT, *inherited]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""  # So that the tests take the stand-in.
    began = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, tempfile.TemporaryFile() as output:
        options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT, "cwd": folder}
        process = subprocess.Popen([sys.executable, *step.arguments], env=environment, process_group=0, **options)
        try:
            status = process.wait(step.limit)
            verdict = f"FAILED with exit status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            verdict = f"FAILED to end within {step.limit:g} s"
        finally:
            with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(GRACE_SECONDS)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        lines = output.read().decode(errors="replace").splitlines()
    return Outcome(step.name, verdict, time.monotonic() - began, "\n".join(lines[-REPORTED_LINES:]))


def as_markdown(outcomes: list[Outcome], device: str) -> str:
    title = "GPU check" if device == "cuda" else "Rehearsal of the GPU check, which used no GPU"
    lines = [f"# {title}", "", "| Step | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {each.name} | {each.verdict} | {each.seconds:.0f} |" for each in outcomes]
    lines += [f"\n## {each.name}\n\n```text\n{each.output}\n```" for each in outcomes if each.output]
    return "\n".join(lines) + "\n"


def check(steps: list[Step], device: str, report: Path) -> bool:
    """Run the steps, and say whether none failed. The report is rewritten after each, in case this is interrupted."""
    outcomes = [Outcome(step.name, "not run") for step in steps]
    report.parent.mkdir(parents=True, exist_ok=True)
    for index, step in enumerate(steps):
        outcome = outcomes[index] = run(step, device)
        report.write_text(as_markdown(outcomes, device))
        print(f"{step.name}: {outcome.verdict} ({outcome.seconds:.0f} s)", flush=True)
        if outcome.failed:
            print(*(f"    {line}" for line in outcome.output.splitlines()[-15:]), sep="\n", flush=True)
        if outcomes[0].failed:  # With no GPU the tests would pass on the stand-in, which would mislead.
            break
    print(f"The report is {report}")
    return not any(outcome.failed for outcome in outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses every step briefly")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), metavar="DIR", help="for report.md")
    parser.add_argument("--part", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        PARTS[options.part[0]](options.device, *options.part[1:])
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The step under way must be ended too.
    sys.exit(0 if check(steps_for(options.device), options.device, options.out / "report.md") else 1)


if __name__ == "__main__":
    main()
