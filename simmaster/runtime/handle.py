"""The `run` that a callback is given, and what has been asked of it."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from simmaster.config.secrets import register_secrets
from simmaster.errors import brief
from simmaster.runtime.claim import Claim


class Requests:
    """The run's side of a `Run`."""

    def __init__(
        self, save: Callable[[], Path], send_params: Callable[[dict[str, Any]], None], env_params: dict[str, Any]
    ) -> None:
        self.save, self.send_params = save, send_params
        self.stopping = False
        self.env_params = env_params
        self.logged: dict[str, Any] = {}
        self.own_metrics: set[str] = set()
        self.reporter: threading.Thread | None = None
        """The thread that is calling the callbacks just now."""
        self.lock = threading.Lock()

    @contextmanager
    def reporting(self, own_metrics: Iterable[str]) -> Iterator[None]:
        """While the callbacks are called."""
        self.own_metrics, self.reporter = set(own_metrics), threading.current_thread()
        try:
            yield
        finally:
            self.reporter = None

    def take_logged(self) -> dict[str, Any]:
        """What has been logged since the last call."""
        with self.lock:
            logged, self.logged = self.logged, {}
        return logged


class Run:
    """A run under way. `save` belongs to callbacks; any thread may call the rest."""

    def __init__(self, folder: Claim, config: dict[str, Any], requests: Requests) -> None:
        self._folder = folder
        self.config = config
        """The resolved config, as plain data."""
        self._requests = requests

    @property
    def dir(self) -> Path:
        """The run folder, wherever it is now."""
        return self._folder.path

    def stop(self) -> None:
        """Finish the run, as if it had met a stopping rule."""
        self._requests.stopping = True

    def save(self) -> Path:
        """Write a checkpoint that is never deleted, and give its path."""
        if threading.current_thread() is not self._requests.reporter:
            raise RuntimeError("run.save() must be called by a callback, on the thread that called train")
        return self._requests.save()

    def log(self, values: Mapping[str, Any]) -> None:
        """Add to this report's line of `metrics.jsonl`, and to TensorBoard and the page."""
        plain = _as_plain_data(values, "run.log", exact=False)
        for name in plain.keys() & self._requests.own_metrics:
            raise ValueError(f"run.log cannot replace the run's own metric {name!r}")
        with self._requests.lock:
            self._requests.logged |= plain

    def set_env_params(self, params: Mapping[str, Any]) -> None:
        """Give these, with any set earlier, to each environment's `reset(options=)` from its next episode on."""
        plain, requests = _as_plain_data(params, "run.set_env_params", exact=True), self._requests
        with requests.lock:
            if (merged := requests.env_params | plain) != requests.env_params:
                register_secrets(merged)
                requests.env_params = merged
                requests.send_params(merged)


def _as_plain_data(values: Mapping[str, Any], method: str, exact: bool) -> dict[str, Any]:
    """A copy that JSON and the wire can both hold. Unless it must be `exact`, a number that is not finite is None."""

    def plain(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, Mapping) and all(isinstance(name, str | int | float if exact else str) for name in value):
            return {name: plain(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if value is None or isinstance(value, str) or (isinstance(value, int) and abs(value) < 2**63):
            return value
        if isinstance(value, float) and (math.isfinite(value) or not exact):
            return value if math.isfinite(value) else None
        raise TypeError(f"{method} takes a dict of numbers, text, lists and dicts, not {brief(value)}")

    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise TypeError(f"{method} takes a dict, as in {method}({{'level': 2}}), not {brief(values)}")
    return dict(plain(values))
