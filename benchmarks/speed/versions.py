"""simmaster's code as a contender: this checkout, or an earlier commit."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from speed.tables import OURS, Contender, Missing, Sample

PROJECT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "simmaster")
RELEASE = "18bf19a"
"""The last release. The marks for an earlier commit are set against this one."""


class Version(NamedTuple):
    """A tree with the package and its shipped configs. An earlier commit that could not be had has no folder."""

    name: str
    folder: Path | None

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables with which Python imports this version."""
        return {"PYTHONPATH": os.pathsep.join(filter(None, [str(self.folder), os.environ.get("PYTHONPATH")]))}

    def mark(self, value: float) -> float | None:
        """Return the mark, if this is the version that it was set against."""
        return value if self.name == f"commit {RELEASE}" else None


TODAY = Version(OURS, PROJECT)


def git(*arguments: str) -> bytes | None:
    """Return what git prints in this checkout, or None if it fails, is not installed or has no history here."""
    if not (PROJECT / ".git").exists():
        return None
    try:
        return subprocess.run(["git", "-C", PROJECT, *arguments], capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        return None


def unpack(revision: str) -> Version:
    """Find a git revision, and unpack it into the cache unless it is there already."""
    if not (found := git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")):
        return Version(f"commit {revision}", None)
    commit = found.decode().strip()
    if not (folder := CACHE / "commits" / commit).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            subprocess.run(["tar", "-x", "-C", scratch], input=git("archive", "--prefix=tree/", commit), check=True)
            Path(scratch, "tree").rename(folder)  # So a folder of that name is always whole.
    return Version(f"commit {commit[:7]}", folder)


def both(earlier: Version | None, measure: Callable[[Version], Sample]) -> dict[str, Contender | Missing]:
    """Enter this checkout, and the earlier commit if there is to be one."""
    return {
        version.name: _why_missing(version) or Contender(partial(measure, version))
        for version in filter(None, [TODAY, earlier])
    }


@cache
def _why_missing(version: Version) -> Missing | None:
    if version.folder is None:
        return Missing("Git cannot find it here. It takes a clone with its history (git fetch --unshallow).")
    if version == TODAY:
        return None
    settings = ["env.id=CartPole-v1", "env.count=1", "run.steps=1", "run.device=cpu", "simulators.processes=0"]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "simmaster", "train", *settings]
        trial = subprocess.run(command, cwd=folder, env=os.environ | version.variables, capture_output=True, text=True)
    cause = trial.stderr.strip().rpartition("\n")[2]
    return Missing(f"It cannot train with this environment's packages: {cause}") if trial.returncode else None
