"""Installing and running Stable-Baselines3, in a virtual environment of its own."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from work import Work

DEFAULT_HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "simmaster", "peers")


class SB3Settings(NamedTuple):
    vector_env: str
    threads: int

    def __str__(self) -> str:
        return f"{self.vector_env}, {self.threads} torch thread(s)"


def install_sb3(home: Path) -> Path:
    """The peer's interpreter, with the same torch and emulator as ours. It is installed on first use."""
    folder = home / "stable-baselines3"
    same = [f"{package}=={version(package).partition('+')[0]}" for package in ("torch", "ale-py")]
    requirements = ["stable-baselines3==2.9.*", "opencv-python-headless", *same]
    python, stamp = folder / "bin" / "python", folder / "installed.txt"
    if not stamp.exists() or stamp.read_text().split() != requirements:
        print(f"Installing Stable-Baselines3 in {folder}", file=sys.stderr, flush=True)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        stamp.write_text("\n".join(requirements))
    return python


def sb3_settings(cores: int) -> list[SB3Settings]:
    """The settings that decide its speed."""
    return [
        SB3Settings(kind, n)
        for kind in ("DummyVecEnv", "SubprocVecEnv")
        for n in sorted({1, max(1, cores // 2), cores})
    ]


def measure_sb3(python: Path, work: Work, settings: SB3Settings, seconds: float) -> float:
    """Steps learned from each second."""
    job = json.dumps({**work._asdict(), **settings._asdict(), "seconds": seconds})
    script = Path(__file__).with_name("sb3_pong.py")
    result = subprocess.run([python, script, job], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"Stable-Baselines3 failed:\n{result.stderr}")
    return float(result.stdout.splitlines()[-1])
