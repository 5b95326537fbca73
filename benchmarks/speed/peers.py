"""The peers: each in a virtual environment of its own, and at the settings that suit it best."""

import itertools
import json
import platform
import shutil
import subprocess
import sys
from functools import partial
from importlib.metadata import distributions
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from simmaster.launch.limits import usable_cores

from speed.tables import Contender, Missing, note
from speed.versions import CACHE
from speed.watching import Failed, steady_rate

DEFAULT_HOME = CACHE / "peers"
_TRIAL_SECONDS = 2.5
_DECIDE_SPEED = ("game", "environments", "network", "frame_size", "segment_steps", "minibatch_size", "epochs", "device")


class Peer(NamedTuple):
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
    """Pin packages to the versions that simmaster runs with. One that it lacks is left out."""
    found = [each for package in packages for each in itertools.islice(distributions(name=package), 1)]
    return [f"{each.name.lower()}=={each.version.partition('+')[0]}" for each in found]


_OPENCV = "opencv-python-headless"
_OLD_ATARI = ["numpy<2", f"{_OPENCV}<4.12", "ale-py==0.8.1", "shimmy<1.0"]
_SB3 = ["stable-baselines3==2.9.*", "imageio", *_as_ours("torch", "gymnasium", "mujoco")]
SB3 = Peer("Stable-Baselines3", "train_sb3.py", [*_SB3, _OPENCV, *_as_ours("ale-py")])
SBX = Peer("SBX", "train_sbx.py", ["sbx-rl==0.28.*", *_SB3])
SAMPLE_FACTORY = Peer(
    "Sample Factory",
    "train_sample_factory.py",
    ["sample-factory==2.1.1", *_OLD_ATARI, "imageio", *_as_ours("torch", "mujoco")],
)
GYMNASIUM = Peer("AsyncVectorEnv", "sample_gymnasium.py", [_OPENCV, *_as_ours("gymnasium", "ale-py")])
ENVPOOL = Peer("EnvPool", "sample_envpool.py", ["envpool==1.2.*"])
RSL_RL = Peer("rsl_rl", "train_trot.py", ["rsl-rl-lib==6.1.*", *_as_ours("torch", "gymnasium")])
PEERS = (SB3, SBX, SAMPLE_FACTORY, GYMNASIUM, ENVPOOL, RSL_RL)


def candidates(peer: Peer, job: dict) -> list[dict]:
    """List the combinations of the settings that decide a peer's speed."""
    cores, count = usable_cores(), job["environments"]
    threads = sorted({1, max(1, cores // 2), cores})
    torch_threads = threads if job["device"] == "cpu" else sorted({1, cores})  # They do little beside a GPU.
    # A CartPole's step takes less time than a message to a worker, so on no machine can workers help it.
    vector_envs = ["DummyVecEnv"] if job["game"] == "CartPole" else ["DummyVecEnv", "SubprocVecEnv"]
    if peer is SB3:
        return [{"vector_env": kind, "threads": n} for kind in vector_envs for n in torch_threads]
    if peer is SBX:
        modes = [(cores, True), (cores, False), (1, False)]
        return [
            {"vector_env": kind, "threads": n, "async_dispatch": later} for kind in vector_envs for n, later in modes
        ]
    if peer is SAMPLE_FACTORY:
        workers = sorted({max(n for n in range(1, most + 1) if count % (2 * n) == 0) for most in threads[-2:]})
        kinds = [*((n, True) for n in workers), (workers[-1], False)]
        apart = [{"serial": False, "workers": n, "batched": batched} for n, batched in kinds]
        return [*apart, *({"serial": True, "workers": 1, "batched": True, "threads": n} for n in sorted({1, cores}))]
    if peer is RSL_RL:
        return [{"threads": n} for n in torch_threads]
    if peer is GYMNASIUM:
        counts = [cores, 4 * cores, 16 * cores]
        return [{"environments": n, "shared_memory": shared} for n in counts for shared in (True, False)]
    sizes = [(16 * cores, 8 * cores), (count, count // 2), (count, count)]
    return [{"environments": size, "batch": batch, "threads": n} for size, batch in sizes for n in threads[-2:]]


def best_settings(peer: Peer, home: Path, job: dict) -> dict:
    """Return the candidate that wins a trial. It is kept for this job and machine, unless the machine was busy."""
    if job["game"] == "SpaceInvaders":  # No peer's cost depends on what a screen shows.
        job = job | {"game": "Pong", "env_id": "ALE/Pong-v5"}
    python, choices = peer.python(home), candidates(peer, job)
    key = json.dumps([platform.node(), usable_cores(), [job.get(name) for name in _DECIDE_SPEED], choices])
    record = python.parents[1] / "best-settings.json"
    known = json.loads(record.read_text()) if record.exists() else {}
    if key in known:
        return known[key]
    trials, failure = [], None
    for settings in choices:
        title = f"Trial of {peer.name} on {job['game']} with {describe(settings)}"
        try:
            trials.append((steady_rate(python, peer.script, job | settings, _TRIAL_SECONDS), settings))
            note(f"{title}: {trials[-1][0].value:,.0f} steps a second")
        except Failed as error:
            note(f"{title}: failed, {str(error).splitlines()[-1]}")
            failure = error
    if not trials:
        raise failure
    _, best = max(trials, key=lambda trial: trial[0].value)
    if any(sample.is_disturbed for sample, _ in trials):
        note("Other programs were busy during these trials, so the next run will repeat them.")
    else:
        record.write_text(json.dumps(known | {key: best}))
    return best


def enter(options, job: dict, *peers: Peer) -> dict[str, Contender | Missing]:
    """Enter each peer at its best settings. A quick run leaves them all out."""
    contenders = {}
    for peer in () if options.quick else peers:
        contenders[peer.name] = Missing("Add --install-peers.")
        if python := peer.python(options.peers):
            settings = best_settings(peer, options.peers, job)
            measure = partial(steady_rate, python, peer.script, job | settings, options.seconds)
            contenders[peer.name] = Contender(measure, describe(settings))
    return contenders


def describe(settings: dict) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())
