"""Finding the user's callbacks, and calling them."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from simmaster.config.references import open_callable
from simmaster.config.schema import CallConfig
from simmaster.config.signatures import check_call
from simmaster.config.values import own_copy
from simmaster.errors import ConfigError, RunError, brief, explain, name_of
from simmaster.runtime.handle import Requests, Run

Callback = Callable[[Run, dict[str, Any]], object]


class CallbackFailure(RunError):
    """A callback raised, and that exception is the `__cause__`."""

    def __init__(self, callback: Callback, error: Exception) -> None:
        super().__init__(f"the callback {name_of(callback)} failed:\n{explain(error)}")
        self.callback = callback


def call_back(callbacks: Sequence[Callback], run: Run, requests: Requests, metrics: dict[str, Any]) -> None:
    """Give each a copy of the metrics, and add to them what it logs."""
    with requests.reporting(metrics):
        for callback in callbacks:
            try:
                callback(run, dict(metrics))
            except Exception as error:
                raise CallbackFailure(callback, error) from error
            finally:
                metrics |= requests.take_logged()


@contextmanager
def open_callbacks(named: Iterable[CallConfig], given: Iterable[Callback]) -> Iterator[list[Callback]]:
    """The config's callbacks and then the caller's. A class in the config is constructed with its `kwargs`."""
    with ExitStack() as importable:
        callbacks = []
        for index, item in enumerate(named):
            key = f"run.callbacks.{index}"
            callbacks.append(
                _prepare(importable.enter_context(open_callable(item.id, key)), own_copy(item.kwargs), key)
            )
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
