"""The rules of `make gpu-check`. Its real steps are rehearsed by `make gpu-check ARGS=--device=cpu`."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

PROJECT = Path(__file__).parents[1]
script = SimpleNamespace(**runpy.run_path(PROJECT / "scripts" / "gpu_check.py"))


def test_the_time_limits_add_up_to_under_eight_minutes():
    assert sum(step.limit + script.GRACE_SECONDS for step in script.steps_for("cuda")) < 8 * 60


def test_it_goes_on_past_a_failure_a_hang_and_a_missing_package_and_reports_each():
    steps = [
        script.Step("First", ["-c", "pass"], 60),
        script.Step("Raises", ["-c", "raise OSError('planted')"], 60),
        script.Step("Hangs", ["-c", "import os, signal; os.fork(); signal.pause()"], 0.5),
        script.Step("Lacks", ["-c", "pass"], 60, ("no_such_package",)),
        script.Step("Last", ["-c", "print(6 * 7)"], 60),
    ]
    assert not script.check(steps, "cuda", Path("report.md"))
    report = Path("report.md").read_text()
    assert "| Raises | FAILED with exit status 1 |" in report
    assert "| Hangs | FAILED to end within 0.5 s |" in report
    assert "| Lacks | skipped: this Python lacks no_such_package |" in report
    assert all(text in report for text in ("| Last | passed |", "OSError: planted", "\n42\n"))
    assert script.check([steps[0], *steps[3:]], "cuda", Path("report.md"))


def test_it_fails_without_a_gpu_and_says_so():
    command = ["make", "-C", PROJECT, "gpu-check", f"PYTHON={sys.executable}", f"ARGS=--out={Path.cwd()}"]
    assert subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True).returncode
    report = Path("report.md").read_text()
    assert "There is no GPU" in report
    assert "passed" not in report
