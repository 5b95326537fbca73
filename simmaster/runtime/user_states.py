"""Saving the `state_dict` of the user's callbacks, master and environments in checkpoints, and restoring it."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from simmaster.errors import ConfigError, FatalError
from simmaster.rundir.checkpoint_file import ENVIRONMENT_STATE
from simmaster.runtime.engine import Engine
from simmaster.state_codec import has_state, load_states, save_states

_CALLBACKS, _MASTER = "callbacks", "master"


class UserStates:
    """Collects the user's states on the caller's thread. It first restores those `saved`, but for environments'."""

    def __init__(self, callbacks: Sequence[Callable[..., object]], engine: Engine, saved: Mapping[str, bytes]) -> None:
        self._master, self._environments, self._watchdog = engine.master, engine.controls.env_states, engine.watchdog
        candidates = {
            _CALLBACKS: {id(owner): owner for owner in map(_owner, callbacks)}.values(),
            _MASTER: [engine.master],
        }
        self._holders = {name: found for name, each in candidates.items() if (found := list(filter(has_state, each)))}
        self._latest = {name: saved[name] for name in candidates if name in saved}
        try:
            for name in self._holders.keys() & self._latest.keys():
                load_states(self._holders[name], self._latest[name])
        except FatalError as error:
            raise ConfigError(str(error)) from error.__cause__

    def collect(self) -> dict[str, bytes]:
        """Return all the states by name. An object that fails is not asked again, so the weights can still be saved."""
        for name in list(self._holders):
            save = partial(save_states, holders := self._holders.pop(name))
            if (state := self._between_hooks(save) if name == _MASTER else save()) is not None:
                self._latest[name] = state
            self._holders[name] = holders
        return self._latest | {f"{ENVIRONMENT_STATE}{n}": state for n, state in self._environments.copy().items()}

    def _between_hooks(self, save: Callable[[], bytes]) -> bytes | None:
        """Call `save` on the master's thread, or here once that has ended. Return None if it is stuck."""
        future = Future[bytes]()

        def call() -> None:
            try:
                future.set_result(save())
            except FatalError as error:
                future.set_exception(error)

        if self._master.is_alive():
            self._master.call_soon(call)
            self._watchdog.wait(self._master, future.done)
        if future.done():
            return future.result()
        return None if self._master.is_alive() else save()


def _owner(callback: Any) -> object:
    """Return the object whose `__call__` or method a callback is."""
    while isinstance(callback, partial):
        callback = callback.func
    return getattr(callback, "__self__", callback)
