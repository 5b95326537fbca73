"""The worker processes of a `MultiprocessingEnv`, and the pool that calls them."""

import copy
import pickle
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from simmaster.config.references import Reference
from simmaster.envs.lookup import look_up
from simmaster.envs.old_gym import modernise
from simmaster.errors import explain
from simmaster.launch.child import CallPipe, ChildError, SupervisedChild
from simmaster.launch.pickling import pickle_for_child
from simmaster.launch.process import stop_all


class Fault(NamedTuple):
    """An exception that an environment raised."""

    environment: int
    traceback: str
    pickled: bytes | None
    """The exception itself, if it can be pickled."""


class Table(NamedTuple):
    """Rows of values by environment, stored as columns: one array pickles many times faster than its rows do."""

    indices: list[int]
    columns: list[Any]

    @classmethod
    def of(cls, rows: Mapping[int, Sequence[Any]]) -> "Table":
        return cls(list(rows), [_packed(column) for column in zip(*rows.values(), strict=True)])

    def rows(self) -> dict[int, tuple[Any, ...]]:
        return {row[0]: row[1:] for row in zip(self.indices, *self.columns, strict=True)}


def _packed(column: Sequence[Any]) -> Any:
    """Stack NumPy values of one type, dtype and shape into an array. Return any other column unchanged."""
    first = column[0]
    numeric = isinstance(first, np.number) or (type(first) is np.ndarray and first.ndim and first.dtype.kind in "biuf")
    alike = numeric and all(
        type(x) is type(first) and x.dtype == first.dtype and x.shape == first.shape for x in column
    )
    return np.array(column) if alike else column


class EnvWorker:
    """Holds a worker's environments. Each method that `answer` calls takes an index first, and returns a tuple."""

    def __init__(self, parent: CallPipe) -> None:
        self._envs: dict[int, gymnasium.Env[Any, Any]] = {}

    def answer(self, method: str, calls: Table) -> memoryview | Fault:
        """Call a method with each row of arguments. Return the pickled results, or the first exception."""
        results, function = {}, getattr(self, method)
        try:
            for index, arguments in calls.rows().items():
                results[index] = function(index, *arguments)
            try:
                return memoryview(pickle.dumps(Table.of(results)))
            except Exception:
                for index in results:  # One by one first, so that `index` names a result that cannot be pickled.
                    cloudpickle.dumps(results[index])
                return memoryview(cloudpickle.dumps(Table.of(results)))
        except Exception as error:
            pickled = None
            with suppress(Exception):
                pickled = cloudpickle.dumps(error)
            return Fault(index, explain(error), pickled)

    def build(self, index: int, name: Any) -> tuple[Any, ...]:
        source = look_up(name, "env")
        if isinstance(name, Reference):
            name.enter_its_folder()
        env = self._envs[index] = modernise(gymnasium.make(source) if isinstance(source, EnvSpec) else source())
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise TypeError("the callable must return a single environment, not a vector of them")
        render_mode = env.render_mode
        if render_mode == "human" and index > 0:
            _hide(env)
        return env.observation_space, env.action_space, dict(env.metadata), render_mode

    def reset(self, index: int, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, ...]:
        return self._envs[index].reset(seed=seed, options=options)

    def step(self, index: int, action: Any, restarts: bool, reset_if_over: bool) -> tuple[Any, ...]:
        """Step one environment, or reset it if `restarts`. Return Gymnasium's five values, and a sixth.

        The sixth is the episode's last (observation, info) if `reset_if_over` caused a reset, and otherwise None.
        """
        env = self._envs[index]
        if restarts:
            observation, info = env.reset()
            return observation, 0.0, False, False, info, None
        observation, reward, terminated, truncated, info = env.step(action)
        final = None
        if reset_if_over and (terminated or truncated):
            final = copy.deepcopy((observation, info))  # The reset may reuse their memory.
            observation, info = env.reset()
        return observation, float(reward), bool(terminated), bool(truncated), info, final

    def call(self, index: int, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any]:
        found = self._envs[index].get_wrapper_attr(name)
        return (found(*args, **kwargs) if callable(found) else found,)

    def set_attr(self, index: int, name: str, value: Any) -> tuple[()]:
        self._envs[index].set_wrapper_attr(name, value)
        return ()

    def close_one(self, index: int) -> tuple[()]:
        if index in self._envs:
            self._envs.pop(index).close()
        return ()

    def close(self) -> None:
        with ExitStack() as closings:
            for index in self._envs:
                closings.callback(self.close_one, index)


def _hide(env: Any) -> None:
    """Keep an environment in `human` mode from opening a window."""
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.HumanRendering):
            env._render_frame = lambda: None  # type: ignore[method-assign]
        env = env.env
    env.render = lambda: None
    if env.render_mode == "human":
        env.render_mode = None


class Pool:
    """Calls a method of `EnvWorker` for many environments at once."""

    def __init__(self, environments: int, size: int) -> None:
        self._workers: dict[SupervisedChild, list[int]] = {}  # The indices of each worker's environments.
        self.close = weakref.finalize(self, stop_all, self._workers)
        """End every worker. It is also called when the pool is collected, and at exit."""
        for number, indices in enumerate(np.array_split(np.arange(environments), size)):
            self._workers[SupervisedChild(f"worker {number}", EnvWorker)] = indices.tolist()

    def ask(self, method: str, calls: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Call `method` with each environment's arguments, wait for all workers, and return the results by index."""
        if not self.close.alive:
            raise RuntimeError("the workers have ended, after a close, a crash or an interrupt; make a new environment")
        dumps = pickle.dumps if method == "step" else pickle_for_child  # Only actions are sure to hold no code.
        shares = [(worker, {i: calls[i] for i in indices if i in calls}) for worker, indices in self._workers.items()]
        requests = [(worker, dumps(("answer", method, Table.of(share)))) for worker, share in shares if share]
        try:
            for worker, request in requests:
                worker.send(request)
            answers = [self._receive(worker) for worker, _ in requests]
        except BaseException:  # An answer may be half read, so no later one could be trusted.
            self.close()
            raise
        results: dict[int, Any] = {}
        for answer in map(pickle.loads, answers):
            if isinstance(answer, Fault):
                raise _rebuild(answer, method)
            results |= answer.rows()
        return results

    def _receive(self, worker: SupervisedChild) -> bytes:
        try:
            return worker.receive()
        except ChildError as error:
            first, last = self._workers[worker][0], self._workers[worker][-1]
            which = f"environment {first}" if first == last else f"environments {first} to {last}"
            raise RuntimeError(f"the worker of {which} has ended: {error}") from None


def _rebuild(fault: Fault, method: str) -> Exception:
    """Return a worker's exception, or a `RuntimeError` if it cannot be unpickled, with its traceback as text."""
    origin = f"environment {fault.environment} raised this in its worker, during {method}:\n{fault.traceback}"
    try:
        error: Exception = pickle.loads(fault.pickled or b"")
    except Exception:
        return RuntimeError(origin)
    if type(error).__str__ is BaseException.__str__ and len(error.args) < 2:
        error.args = (f"{error}\n\n{origin}".strip(),)
    else:
        error.add_note(origin)
    return error
