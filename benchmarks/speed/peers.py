"""The peers: each in a virtual environment of its own, and at the settings that suit it best."""

import json
import os
import platform
import shutil
import subprocess
import sys
from functools import partial
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from simmaster.launch.limits import usable_cores

from speed.tables import Contender, note
from speed.watching import Failed, steady_rate

DEFAULT_HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "simmaster", "peers")


class Connection(NamedTuple):
    name: str
    script: str
    requirements: list[str]

    def python(self, home: Path) -> Path | None:
        """None unless it is installed, with these requirements."""
        folder = home / self.name.lower().replace(" ", "-")
        stamp = folder / "installed.txt"
        return folder / "bin" / "python" if stamp.exists() and stamp.read_text().split() == self.requirements else None

    def install(self, home: Path) -> None:
        if self.python(home):
            return
        folder = home / self.name.lower().replace(" ", "-")
        note(f"Installing {self.name} in {folder}")
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin" / "python", "-m", "pip", "install", "--quiet", *self.requirements], check=True)
        for roms in folder.glob("lib/*/site-packages/ale_py/roms"):  # An old ale-py comes without the games.
            for game in ("pong", "space_invaders"):
                shutil.copy(files("ale_py") / "roms" / f"{game}.bin", roms)
        (folder / "installed.txt").write_text("\n".join(self.requirements))


def _as_ours(*packages: str) -> list[str]:
    return [f"{package}=={version(package).partition('+')[0]}" for package in packages]


_OPENCV = "opencv-python-headless"
_OLD_ATARI = ["numpy<2", f"{_OPENCV}<4.12", "ale-py==0.8.1", "shimmy<1.0"]
SB3 = Connection(
    "Stable-Baselines3", "train_sb3.py", ["stable-baselines3==2.9.*", _OPENCV, *_as_ours("torch", "ale-py")]
)
SAMPLE_FACTORY = Connection(
    "Sample Factory", "train_sample_factory.py", ["sample-factory==2.1.1", *_OLD_ATARI, *_as_ours("torch")]
)
GYMNASIUM = Connection("AsyncVectorEnv", "sample_gymnasium.py", [_OPENCV, *_as_ours("gymnasium", "ale-py")])
ENVPOOL = Connection("EnvPool", "sample_envpool.py", ["envpool==1.2.*"])
PEERS = (SB3, SAMPLE_FACTORY, GYMNASIUM, ENVPOOL)


def candidates(peer: Connection, job: dict) -> list[dict]:
    """The settings that decide its speed."""
    cores, count = usable_cores(), job["environments"]
    threads = sorted({1, max(1, cores // 2), cores})
    if peer is SB3:
        return [{"vector_env": kind, "threads": n} for kind in ("DummyVecEnv", "SubprocVecEnv") for n in threads]
    if peer is SAMPLE_FACTORY:
        workers = sorted({max(n for n in range(1, most + 1) if count % (2 * n) == 0) for most in threads[-2:]})
        kinds = [*((n, True) for n in workers), (workers[-1], False)]
        apart = [{"serial": False, "workers": n, "batched": batched} for n, batched in kinds]
        return [*apart, *({"serial": True, "workers": 1, "batched": True, "threads": n} for n in sorted({1, cores}))]
    if peer is GYMNASIUM:
        counts = [cores, 4 * cores, 16 * cores]
        return [{"environments": n, "shared_memory": shared} for n in counts for shared in (True, False)]
    sizes = [(16 * cores, 8 * cores), (count, count // 2), (count, count)]
    return [{"environments": size, "batch": batch, "threads": n} for size, batch in sizes for n in threads[-2:]]


def best_settings(peer: Connection, home: Path, job: dict, seconds: float) -> dict:
    """By a trial of each. The winner is kept beside the peer, for this job on this machine."""
    job = job if job["game"] == "CartPole" else job | {"game": "Pong"}  # No peer's cost depends on what a screen shows.
    python, key = peer.python(home), json.dumps([platform.node(), usable_cores(), job])
    record = python.parents[1] / "best-settings.json"
    known = json.loads(record.read_text()) if record.exists() else {}
    if key not in known:
        rates, failure = [], None
        for settings in candidates(peer, job):
            try:
                rates.append((steady_rate(python, peer.script, job | settings, seconds).value, settings))
                note(f"Trial of {peer.name} with {describe(settings)}: {rates[-1][0]:,.0f}")
            except Failed as error:
                note(f"Trial of {peer.name} with {describe(settings)}: failed, {str(error).splitlines()[-1]}")
                failure = error
        if not rates:
            raise failure
        known[key] = max(rates, key=lambda trial: trial[0])[1]
        record.write_text(json.dumps(known))
    return known[key]


def enter(options, job: dict, *peers: Connection) -> dict[str, Contender | None]:
    """Those that are not installed are None. A quick run leaves them all out."""
    contenders = {}
    for peer in () if options.quick else peers:
        contenders[peer.name] = None
        if python := peer.python(options.peers):
            settings = best_settings(peer, options.peers, job, options.seconds / 2)
            measure = partial(steady_rate, python, peer.script, job | settings, options.seconds)
            contenders[peer.name] = Contender(measure, describe(settings))
    return contenders


def describe(settings: dict) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())
