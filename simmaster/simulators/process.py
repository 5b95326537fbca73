"""`SimulatorProcess`: tensorpack's base class for the user's own simulator, with one environment per process."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import zmq

from simmaster.envs.base import as_reward
from simmaster.envs.old_gym import modern_reset, modern_step
from simmaster.envs.wrappers import mask_method
from simmaster.errors import SimmasterError, brief, explain
from simmaster.files import FilePath
from simmaster.launch.bootstrap import close_all, end_if_asked
from simmaster.launch.process import Process, stop_all
from simmaster.spaces.masks import MASK_KEY
from simmaster.wire.client import ClientSockets, MasterEndpoint
from simmaster.wire.codec import dumps, loads
from simmaster.wire.endpoints import Pipes
from simmaster.wire.keys import ClientKeys
from simmaster.wire.messages import refusal_in


class Move(NamedTuple):
    """The result of one action. If the episode is over, `state` is its last, or None if that is not known."""

    state: Any
    reward: float
    is_over: bool
    truncated: bool
    info: Mapping[Any, Any]


def adapt(player: Any) -> "_Gym | _SelfRestarting":
    """Wrap a Gym-style environment, or a tensorpack player with `current_state`, in one `start`/`play` interface."""
    if hasattr(type(player), "current_state") and hasattr(type(player), "action"):
        return _SelfRestarting(player)
    if hasattr(player, "reset") and hasattr(player, "step"):
        return _Gym(player)
    raise TypeError(
        f"_build_player returned {brief(player)}, which has neither reset and step nor current_state and action"
    )


class _Gym:
    def __init__(self, env: Any) -> None:
        self._env, self._mask_method = env, mask_method(env)

    def start(self) -> tuple[Any, Mapping[Any, Any]]:
        state, info = modern_reset(self._env.reset())
        return state, self._with_mask(info)

    def play(self, action: Any) -> Move:
        space = getattr(self._env, "action_space", None)
        if getattr(space, "shape", None) and getattr(space, "dtype", None) is not None:
            action = np.asarray(action, space.dtype)  # type: ignore[union-attr]
        state, reward, terminated, truncated, info = modern_step(self._env.step(action))
        info = info if terminated or truncated else self._with_mask(info)
        return Move(state, as_reward(reward), bool(terminated or truncated), bool(truncated and not terminated), info)

    def _with_mask(self, info: Any) -> Any:
        return info if self._mask_method is None else {MASK_KEY: self._mask_method(), **(info or {})}


class _SelfRestarting:
    def __init__(self, player: Any) -> None:
        self._player = player

    def start(self) -> tuple[Any, Mapping[Any, Any]]:
        return self._player.current_state(), {}

    def play(self, action: Any) -> Move:
        reward, is_over = self._player.action(action)
        return Move(None if is_over else self._player.current_state(), as_reward(reward), bool(is_over), False, {})


_NUMBERS = (int, float, np.integer, np.floating, np.bool_)
_running: set[Process] = set()  # Keeps started processes from being collected, and so reaped.


class SimulatorProcessBase(ABC):
    """Calls `run` in a fresh interpreter, never a fork, which ends when its parent does.

    The instance is copied there by cloudpickle when it starts, so build anything heavy in `_build_player`.
    """

    def __init__(self, idx: int) -> None:
        self.idx = int(idx)
        self.name = f"simulator-{self.idx}"
        self.identity = self.name.encode()
        self.__process: Process | None = None

    @abstractmethod
    def _build_player(self) -> Any:
        """Build the environment. It is called in the new process."""

    def run(self) -> None:
        """The body of the new process. A subclass must override it."""
        raise NotImplementedError(f"{type(self).__name__} must override run, or subclass SimulatorProcess")

    def start(self) -> None:
        if self.__process is not None:
            raise RuntimeError(f"{self.name} has been started already; make a new one")
        self.__process = Process(self.name, self._run_and_report)
        _running.add(self.__process)

    def is_alive(self) -> bool:
        self.join(0)
        return self.__process in _running

    def join(self, timeout: float | None = None) -> None:
        if self.__process in _running and self.__process.wait(math.inf if timeout is None else timeout):
            self.terminate()

    def terminate(self) -> None:
        """End the process, and any that it started. Its environment is closed first."""
        if self.__process is not None:
            stop_all([self.__process])
            _running.discard(self.__process)

    def kill(self) -> None:
        if self.__process is not None:
            self.__process.kill()
            _running.discard(self.__process)

    @property
    def pid(self) -> int | None:
        """The process's id, or None until it starts."""
        return None if self.__process is None else self.__process.pid

    @property
    def exitcode(self) -> int | None:
        """The exit status: None until the process ends, and -N if signal N killed it."""
        return None if self.__process is None or self.is_alive() else self.__process.exit_code

    def _run_and_report(self) -> None:
        try:
            self.run()
        except Exception as error:
            print(f"{self.name} failed: {explain(error)}", file=sys.stderr)
            raise


class SimulatorProcessStateExchange(SimulatorProcessBase):
    """Plays one environment for ever, asking the master at `pipe_c2s` and `pipe_s2c` for each action.

    `_build_player` returns a Gymnasium environment, an old Gym one, or an object with `current_state()` and
    `action(a) -> (reward, is_over)` that restarts itself. `keys` is a folder from `simmaster keygen`.
    """

    def __init__(self, idx: int, pipe_c2s: str, pipe_s2c: str, *, keys: FilePath | None = None) -> None:
        super().__init__(idx)
        self.c2s, self.s2c = pipe_c2s, pipe_s2c
        self.__keys = None if keys is None else ClientKeys.read(keys)

    def _request_info(self) -> dict[str, Any]:
        """Hook that returns extra numbers to send in the `info` of the next state. By default there are none."""
        return {}

    def _on_reply(self, reply: Any) -> Any:
        """Hook that converts the master's reply into the action to take. By default the reply is the action."""
        return reply

    def _on_step(self, reward: float, is_over: bool, truncated: bool) -> None:
        """Hook called after each step, once its result has been sent to the master. By default it does nothing."""

    def _feed(self, idx: int, weight: float, value: float, gaelam: float) -> None:
        """Ask the master to replay step `idx`: it passes these arguments to its `_window_sample` hook."""
        self.__sockets.send(dumps([self.identity, "feed", idx, weight, value, gaelam]))

    def run(self) -> None:
        """Send a state, wait for an action, take it, and so on."""
        with ExitStack() as resources:
            built = self._build_player()
            resources.callback(close_all, [built] if hasattr(built, "close") else [])
            context: zmq.Context[Any] = zmq.Context()
            resources.callback(context.destroy)
            master = MasterEndpoint(Pipes(self.c2s, self.s2c), self.__keys)
            self.__sockets = ClientSockets(context, master, self.identity)
            self.__play(adapt(built))

    def __play(self, player: _Gym | _SelfRestarting) -> None:
        first_reward = None  # None tells the master that this client is new.
        while True:
            state, info = player.start()
            self.__request(Move(state, 0.0, False, False, info), first_reward)
            first_reward, is_over = 0.0, False
            while not is_over:
                while (data := self.__sockets.receive(1)) is None:
                    end_if_asked()
                end_if_asked()
                reply = loads(data)
                if error := refusal_in(reply):
                    raise SimmasterError(f"the master refused a message: {error}")
                move = player.play(self._on_reply(reply))
                self.__request(move, move.reward)
                self._on_step(move.reward, is_over := move.is_over, move.truncated)

    def __request(self, move: Move, reward: float | None) -> None:
        message = [self.identity, "request", move.state, reward, move.is_over]
        extras = _extras({**(move.info or {}), **self._request_info()})
        if move.truncated:
            extras["truncated"] = True
        self.__sockets.send(dumps([*message, extras] if extras else message))


SimulatorProcess = SimulatorProcessStateExchange


def _extras(info: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the action mask and the scalar entries of an info, to send with a request. The rest is dropped."""
    numbers = {key: value for key, value in info.items() if type(key) is str and isinstance(value, _NUMBERS)}
    extras = {"action_mask": info.get(MASK_KEY), "info": numbers or None}
    return {key: value for key, value in extras.items() if value is not None}
