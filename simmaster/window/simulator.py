"""`WindowSimulator`: a simulator that samples its recent steps by priority, and asks the master to replay them."""

from typing import Any

import numpy as np

from simmaster.simulators.process import SimulatorProcess
from simmaster.window.ring import STEP_KEY, Ring


class WindowSimulator(SimulatorProcess):
    """A simulator for a `WindowMaster`, whose replies are `[action, value]`. Subclasses define `_build_player`."""

    def __init__(
        self, idx: int, pipe_c2s: str, pipe_s2c: str, *, gamma: float = 0.99, lam: float = 0.95, **options: Any
    ) -> None:
        super().__init__(idx, pipe_c2s, pipe_s2c, **options)
        self.__ring = Ring(gamma, lam, np.random.default_rng(self.idx))
        self.__value, self.__replies = 0.0, 0

    def _request_info(self) -> dict[str, Any]:
        return {STEP_KEY: self.__replies}

    def _on_reply(self, reply: Any) -> Any:
        action, self.__value = reply
        self.__replies += 1
        for draw in self.__ring.draw(self.__value):
            self._feed(*draw)
        return action

    def _on_step(self, reward: float, is_over: bool, truncated: bool) -> None:
        self.__ring.push(reward, self.__value)
        if is_over:
            # A time limit is not a death. The final state gets no reply, so the last value stands in for its own.
            for draw in self.__ring.drain(self.__value if truncated else 0.0):
                self._feed(*draw)
