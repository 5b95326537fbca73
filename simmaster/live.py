"""`Live`: saving the parts of a running object that a deterministic run's future depends on.

Only the version of simmaster that saved a live state loads it, so its keys are simply the attributes' names.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray


class Live:
    """A base for classes that list such attributes. Each class lists only its own, and not those of its bases.

    An attribute holds plain data, a NumPy generator or another `Live`. The caller must serialise a state at once.
    """

    _live: ClassVar[Sequence[str]] = ()
    _live_by_client: ClassVar[Sequence[str]] = ()
    """Arrays with a row for every client that there could be. Only the rows up to the last nonzero one are saved."""

    def live_state(self) -> dict[str, Any]:
        whole = {name: _state_of(getattr(self, name)) for name in self._listed("_live")}
        return whole | {name: _used_rows(getattr(self, name)) for name in self._listed("_live_by_client")}

    def load_live_state(self, state: Mapping[str, Any]) -> None:
        for name in self._listed("_live"):
            match getattr(self, name):
                case Live() as part:
                    part.load_live_state(state[name])
                case np.random.Generator() as generator:  # Others may share it.
                    generator.bit_generator.state = state[name]
                case _:
                    setattr(self, name, state[name])
        for name in self._listed("_live_by_client"):
            rows, old = state[name], getattr(self, name)
            setattr(self, name, array := np.zeros((len(old), *rows.shape[1:]), rows.dtype))
            array[: len(rows)] = rows

    def _listed(self, kind: str) -> list[str]:
        return [name for base in type(self).__mro__ for name in vars(base).get(kind, ())]


def _state_of(value: Any) -> Any:
    if isinstance(value, Live):
        return value.live_state()
    return value.bit_generator.state if isinstance(value, np.random.Generator) else value


def _used_rows(array: NDArray[Any]) -> NDArray[Any]:
    used = np.flatnonzero(array.any(tuple(range(1, array.ndim))))
    return array[: used[-1] + 1 if len(used) else 0]
