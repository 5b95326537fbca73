"""The user's callbacks: the `Run` object that they get, and finding and calling them."""

import inspect
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from simmaster.config.references import open_callable
from simmaster.config.schema import CallConfig
from simmaster.config.secrets import register_secrets
from simmaster.config.signatures import check_call
from simmaster.config.values import own_copy
from simmaster.errors import ConfigError, RunError, brief, explain, name_of
from simmaster.rundir.lock import LockedFolder


class Requests:
    """What callbacks have asked of a `Run`, for the run loop to act on."""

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


class Run:
    """A run under way, as a callback sees it. Only a callback may call `save`; any thread may call the rest."""

    def __init__(self, folder: LockedFolder, config: dict[str, Any], requests: Requests) -> None:
        self._folder = folder
        self.config = config
        """The resolved config, as plain data."""
        self._requests = requests

    @property
    def dir(self) -> Path:
        """The run folder's current path, even if it has been moved."""
        return self._folder.path

    def stop(self) -> None:
        """Finish the run, as if it had met a stopping rule."""
        self._requests.stopping = True

    def save(self) -> Path:
        """Write a checkpoint that is never deleted, and return its path."""
        if threading.current_thread() is not self._requests.reporter:
            raise RuntimeError("run.save() must be called by a callback, on the thread that called train")
        return self._requests.save()

    def log(self, values: Mapping[str, Any]) -> None:
        """Add values to the current line of `metrics.jsonl`, and to TensorBoard and `report.html`."""
        plain = _as_plain_data(values, "run.log", exact=False)
        if taken := plain.keys() & self._requests.own_metrics:
            raise ValueError(f"run.log cannot replace the run's own metric {min(taken)!r}")
        with self._requests.lock:
            self._requests.logged |= plain

    def set_env_params(self, params: Mapping[str, Any]) -> None:
        """Merge `params` into the `options` that each environment's `reset` gets, from its next episode on."""
        plain, requests = _as_plain_data(params, "run.set_env_params", exact=True), self._requests
        with requests.lock:
            if (merged := requests.env_params | plain) != requests.env_params:
                register_secrets(merged)
                requests.env_params = merged
                requests.send_params(merged)


def _as_plain_data(values: Mapping[str, Any], method: str, exact: bool) -> dict[str, Any]:
    """Copy values as JSON-like data. A non-finite number becomes None, or with `exact` is a `TypeError`."""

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


Callback = Callable[[Run, dict[str, Any]], object]


class CallbackFailure(RunError):
    """A callback has raised the exception in `__cause__`."""

    def __init__(self, callback: Callback, error: Exception) -> None:
        super().__init__(f"the callback {name_of(callback)} failed:\n{explain(error)}")
        self.callback = callback


def call_back(callbacks: Sequence[Callback], run: Run, requests: Requests, metrics: dict[str, Any]) -> None:
    """Call each callback with a copy of the metrics, and add what it logs to the metrics."""
    requests.own_metrics = set(metrics)
    for callback in callbacks:
        requests.reporter = threading.current_thread()
        try:
            callback(run, dict(metrics))
        except Exception as error:
            raise CallbackFailure(callback, error) from error
        finally:
            with requests.lock:
                metrics |= requests.logged
                requests.logged, requests.reporter = {}, None


@contextmanager
def open_callbacks(named: Iterable[CallConfig], given: Iterable[Callback]) -> Iterator[list[Callback]]:
    """Yield the config's callbacks (`named`), imported and constructed, then the caller's (`given`), all checked."""
    with ExitStack() as importable:
        callbacks = []
        for index, item in enumerate(named):
            key = f"run.callbacks.{index}"
            found = importable.enter_context(open_callable(item.id, key))
            callbacks.append(_prepare(found, own_copy(item.kwargs), key))
        for callback in given:
            if not callable(callback) or isinstance(callback, type):
                hint = f" Write {callback.__name__}()." if isinstance(callback, type) else ""
                raise ConfigError(f"callbacks: {brief(callback)} is not a function or an object to call.{hint}")
            _check(callback, {}, "callbacks")
            callbacks.append(callback)
        yield callbacks


def _prepare(found: Callable[..., Any], kwargs: Mapping[str, Any], key: str) -> Callback:
    if isinstance(found, type):
        check_call(found, [], kwargs, key)
        try:
            found, kwargs = found(**kwargs), {}
        except Exception as error:
            raise ConfigError(f"{key}: constructing {name_of(found)} failed.\n{explain(error)}") from error
        if not callable(found):
            raise ConfigError(f"{key}: {name_of(found)} needs the method __call__(self, run, metrics).")
    _check(found, kwargs, key)
    return partial(found, **kwargs)


def _check(callback: Callable[..., Any], kwargs: Mapping[str, Any], key: str) -> None:
    check_call(callback, ["run", "metrics"], kwargs, key)
    if inspect.iscoroutinefunction(callback) or inspect.isgeneratorfunction(callback):
        raise ConfigError(f"{key}: {name_of(callback)} would never run. Make it a plain function: no async, no yield.")
