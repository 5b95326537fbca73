"""The user's callbacks, and the `run` that they are given."""

import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from simmaster.config.references import open_callable
from simmaster.config.schema import CallConfig
from simmaster.config.signatures import check_call
from simmaster.errors import ConfigError, RunError, brief, explain, name_of

Callback = Callable[["Run", dict[str, Any]], object]


class CallbackFailure(RunError):
    """A callback raised, and that exception is the `__cause__`."""

    def __init__(self, message: str, callback: Callback) -> None:
        super().__init__(message)
        self.callback = callback


class Run:
    """A run under way. `save` belongs to callbacks; any thread may call the rest."""

    def __init__(
        self, folder: Path, config: dict[str, Any], save: Callable[[], Path], send: Callable[[dict[str, Any]], None]
    ) -> None:
        self.dir = folder
        self.config = config
        """The resolved config, as plain data."""
        self._save, self._send = save, send
        self._thread, self._lock = threading.current_thread(), threading.Lock()
        self._stopping = self._in_callback = False
        self._logged: dict[str, Any] = {}
        self._taken: set[str] = set()
        self._env_params: dict[str, Any] = {}

    def stop(self) -> None:
        """Finish the run, as if it had met a stopping rule."""
        self._stopping = True

    def save(self) -> Path:
        """Write a checkpoint that is never deleted, and give its path."""
        if threading.current_thread() is not self._thread or not self._in_callback:
            raise RuntimeError("run.save() must be called by a callback, on the thread that called train")
        return self._save()

    def log(self, values: Mapping[str, Any]) -> None:
        """Add to this report's line of `metrics.jsonl`, and to TensorBoard and the page."""
        plain = _as_plain_data(values, "run.log", finite=False)
        for name in plain.keys() & self._taken:
            raise ValueError(f"run.log cannot replace the run's own metric {name!r}")
        with self._lock:
            self._logged |= plain

    def set_env_params(self, params: Mapping[str, Any]) -> None:
        """Give these, with any set earlier, to each environment's `reset(options=)` from its next episode on."""
        plain = _as_plain_data(params, "run.set_env_params", finite=True)
        with self._lock:
            if (merged := self._env_params | plain) != self._env_params:
                self._env_params = merged
                self._send(merged)

    def _report(self, callbacks: Iterable[Callback], metrics: dict[str, Any]) -> None:
        """Call each with the metrics, and add what it logs to them."""
        self._taken, self._in_callback = set(metrics), True
        try:
            for callback in callbacks:
                try:
                    callback(self, dict(metrics))
                except Exception as error:
                    raise CallbackFailure(
                        f"the callback {name_of(callback)} failed:\n{explain(error)}", callback
                    ) from error
                finally:
                    with self._lock:
                        metrics |= self._logged
                        self._logged = {}
        finally:
            self._in_callback = False


@contextmanager
def open_callbacks(named: Iterable[CallConfig], given: Iterable[Callback]) -> Iterator[list[Callback]]:
    """The config's callbacks and then the caller's. A class in the config is constructed with its `kwargs`."""
    with ExitStack() as importable:
        callbacks = [
            _prepare(importable.enter_context(open_callable(item.id, key)), item.kwargs, key)
            for index, item in enumerate(named)
            if (key := f"run.callbacks.{index}")
        ]
        for callback in given:
            if not callable(callback) or isinstance(callback, type):
                raise ConfigError(f"callbacks: {brief(callback)} is not a function or an object to call.")
            check_call(callback, ["run", "metrics"], {}, "callbacks")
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
    check_call(found, ["run", "metrics"], kwargs, key)
    return partial(found, **kwargs)


def _as_plain_data(values: Mapping[str, Any], method: str, finite: bool) -> dict[str, Any]:
    """A copy that JSON and the wire can both hold. Arrays and tensors become lists and numbers."""
    try:
        if isinstance(values, Mapping) and all(isinstance(name, str) for name in values):
            return dict(json.loads(json.dumps(dict(values), default=lambda x: x.tolist(), allow_nan=not finite)))
    except (AttributeError, TypeError, ValueError):
        pass
    numbers = "finite numbers" if finite else "numbers"
    raise TypeError(f"{method} takes a dict from names to {numbers}, text, lists and dicts, not {brief(values)}")
