"""The real command, for the scripts that ill-treat it."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil


class LiveRun:
    """It has its own simulators, and `listens` for others on loopback. It does not outlive its `with` block."""

    def __init__(
        self, folder: str | Path, *overrides: str, config: str = "cartpole.yaml", listens: bool = True, **options
    ) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.address = f"tcp://127.0.0.1:{probe.getsockname()[1] % 10_000 + 20_000}"
        ours = [f"run.dir={folder}", "run.steps=1e9", *[f"simulators.listen={self.address}"] * listens]
        command = [sys.executable, "-m", "simmaster.run", "--config", config, *ours, *overrides]
        self.process, self._folder = psutil.Popen(command, stdout=subprocess.DEVNULL, **options), Path(folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(psutil.NoSuchProcess):
            self.process.terminate()
        self.process.wait()

    def log(self, name: str = "metrics") -> list[dict]:
        """Its whole lines."""
        with suppress(FileNotFoundError):
            return [json.loads(line) for line in (self._folder / f"{name}.jsonl").read_text().split("\n")[:-1]]
        return []

    def summary(self) -> dict:
        return json.loads((self._folder / "summary.json").read_text())

    def wait_for(self, condition: Callable[[list[dict]], object], log: str = "metrics") -> list[dict]:
        deadline = time.monotonic() + 120
        while not condition(lines := self.log(log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"the run died or stalled; the last line of {log}.jsonl was {lines[-1:]}")
            time.sleep(0.2)
        return lines
