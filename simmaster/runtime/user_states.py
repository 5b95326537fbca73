"""`UserStates`: gathering the states of the user's callbacks, master and environments for each checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from simmaster.errors import ConfigError, FatalError
from simmaster.rundir.checkpoint_file import ENVIRONMENT_STATE
from simmaster.runtime.engine import Engine
from simmaster.state_codec import has_state, load_states, save_states

_CALLBACKS, _MASTER = "callbacks", "master"


class UserStates:
    """Collects the user's objects' states. On construction it restores the callbacks and the master from `saved`."""

    def __init__(self, callbacks: Sequence[Callable[..., object]], engine: Engine, saved: Mapping[str, bytes]) -> None:
        self._engine, self._environments = engine, engine.driver.env_states
        candidates = {
            _CALLBACKS: {id(owner): owner for owner in map(_owner, callbacks)}.values(),
            _MASTER: [engine.driver.master],
        }
        self._holders = {name: found for name, each in candidates.items() if (found := list(filter(has_state, each)))}
        self._latest = {name: saved[name] for name in candidates if name in saved}
        try:
            for name in self._holders.keys() & self._latest.keys():
                load_states(self._holders[name], self._latest[name])
        except FatalError as error:
            raise ConfigError(str(error)) from error.__cause__

    def note_callbacks(self) -> None:
        """Serialise the callbacks' states for the next `collect`, on the thread that calls them."""
        self._note(_CALLBACKS, lambda save: save())

    def collect(self) -> dict[str, bytes]:
        """Return each serialised state by name. One that raises is skipped from then on, so weights can be saved."""
        self._note(_MASTER, self._engine.between_steps)
        return self._latest | {f"{ENVIRONMENT_STATE}{n}": state for n, state in self._environments.copy().items()}

    @property
    def has_lost_master(self) -> bool:
        """Whether the master's state is being skipped, so that `collect` gives an old one."""
        return has_state(self._engine.driver.master) and _MASTER not in self._holders

    def _note(self, name: str, call: Callable[[Callable[[], bytes]], bytes | None]) -> None:
        if holders := self._holders.pop(name, None):
            if (state := call(partial(save_states, holders))) is not None:
                self._latest[name] = state
            self._holders[name] = holders


def _owner(callback: Any) -> object:
    """Return the object behind a callback: a bound method's instance, or else the callable, with no `partial`."""
    while isinstance(callback, partial):
        callback = callback.func
    return getattr(callback, "__self__", callback)
