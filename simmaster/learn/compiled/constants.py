"""Listing the Python values that a traced graph holds as constants, so that a change in any of them is noticed."""

import dis
import logging
import sys
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from enum import Enum
from functools import cache, partial
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from numpy.typing import NDArray
from torch import Tensor

from simmaster.config.section import Section
from simmaster.errors import SimmasterError
from simmaster.learn.objective import Objective
from simmaster.policy.layers import has_hooks

Constants = list[tuple[str, Hashable]]
"""The path of each value, such as `algorithm.clip`, and a description of it that is the same in any process."""

_LIBRARIES = {"simmaster", "torch", "numpy", "gymnasium", "pydantic", *sys.stdlib_module_names}
_SCALARS = (int, float, str, type(None), complex, bytes, slice, range, Enum, PurePath, np.generic, torch.dtype)
_IGNORED = (Section, Space, logging.Logger)
_MOST_VALUES, _MOST_BYTES = 10_000, 1 << 20  # All are read again at each update.


class NotCompilable(SimmasterError):
    """An objective has to run in plain torch. The error's text says why."""


def constants_of(objective: Objective, inputs: Iterable[Tensor]) -> Constants:
    """Describe all that the loss could read: attributes, hooks, and the classes, globals and closures of user code.

    The scheduled keys and the numbers in `inputs` are left out, since the graph is given those at each step.
    """
    walk = _Walk(inputs, {f"algorithm.{key}" for key in objective.algorithm._scheduled_keys})
    walk.visit("policy", objective.policy)
    walk.visit("algorithm", objective.algorithm)
    return [*walk.found, ("torch's global hooks", has_hooks([]))]


def difference(ours: Constants, theirs: Constants) -> str | None:
    """Return the path of a value that differs, if any does."""
    if ours == theirs:
        return None
    path = min((path for path, _ in set(ours) ^ set(theirs)), key=len, default="the order of its attributes")
    return path.replace("._modules", "").replace("._parameters", "").replace("._buffers", "")


class _Walk:
    def __init__(self, inputs: Iterable[Tensor], skipped: set[str]) -> None:
        self.found: Constants = []
        self._inputs, self._skipped = set(map(id, inputs)), skipped
        self._seen: dict[int, tuple[str, object]] = {}  # Holding an object keeps its id from being used again.

    def visit(self, path: str, value: Any, names: Sequence[str] = ()) -> None:
        """Describe `value` and all that it holds. Of a Python module, only scalars and `names` are read."""
        if len(self.found) > _MOST_VALUES:
            raise NotCompilable(f"it can reach too many Python values to watch, such as {path}")
        if path in self._skipped:
            return
        if isinstance(value, _SCALARS):
            self.found.append((path, repr(value)))
        elif isinstance(value, tuple):
            self._visit_all(path, enumerate(value))
        elif isinstance(value, ModuleType):
            self._visit_module(path, value, names)
        elif id(value) in self._seen:
            self.found.append((path, self._seen[id(value)][0]))
        else:
            self._seen[id(value)] = path, value
            self.found.append((path, self._describe(path, value)))
            self._visit_contents(path, value)

    def _describe(self, path: str, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            is_hooked = bool(value._backward_hooks or value._post_accumulate_grad_hooks)
            numbers = None if id(value) in self._inputs else _numbers(path, value.numpy(force=True))
            return value.shape, value.stride(), value.dtype, value.requires_grad, is_hooked, numbers
        if isinstance(value, np.ndarray):
            return value.shape, value.dtype, _numbers(path, value)
        return (value if isinstance(value, (type, FunctionType, BuiltinFunctionType)) else type(value)).__name__

    def _visit_contents(self, path: str, value: Any) -> None:
        if isinstance(value, dict):
            self._visit_all(path, value.items())
        elif isinstance(value, (list, deque)):
            self._visit_all(path, enumerate(value))
        elif isinstance(value, (set, frozenset)):
            self._visit_all(path, enumerate(sorted(value, key=repr)))
        elif isinstance(value, FunctionType):
            self._visit_function(path, value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif not isinstance(value, (Tensor, np.ndarray, *_IGNORED)):
            if _is_users(type(value).__module__):
                self.visit(f"{path}.__class__", type(value))
            self._visit_all(path, _attributes(value).items())

    def _visit_all(self, path: str, items: Iterable[tuple[object, Any]]) -> None:
        for key, value in list(items):  # A callback's thread may be adding to them.
            is_empty = value is None or (type(value) in (OrderedDict, dict, set) and not value)
            if not is_empty:  # Most of a layer's attributes are.
                self.visit(f"{path}.{key}", value)

    def _visit_module(self, path: str, module: ModuleType, names: Sequence[str]) -> None:
        self.found.append((path, module.__name__))
        if _is_users(module.__name__):
            for name, value in sorted(vars(module).items()):
                if name in names or (isinstance(value, _SCALARS) and not name.startswith("__")):
                    self.visit(f"{module.__name__}.{name}", value, [other for other in names if other != name])

    def _visit_class(self, kind: type) -> None:
        if _is_users(kind.__module__) and not issubclass(kind, _IGNORED):
            own = [(name, each) for name, each in vars(kind).items() if name[:2] != "__" or callable(each)]
            own = [item for item in own if item[0] != "__annotate_func__"]  # Python 3.14 adds it, and no loss calls it.
            self._visit_all(kind.__name__, [*sorted(own), ("__bases__", kind.__bases__)])

    def _visit_function(self, path: str, function: FunctionType) -> None:
        code, cells = function.__code__, [cell.cell_contents for cell in function.__closure__ or ()]
        self.found.append((path, code.co_firstlineno))  # It tells two lambdas apart.
        self._visit_all(path, zip(code.co_freevars, cells, strict=True))
        if _is_users(function.__module__):
            self.visit(path, (function.__defaults__, function.__kwdefaults__, vars(function)))
            loaded, imported, names = _names_in(code)
            for name in loaded:
                self.visit(f"{function.__module__}.{name}", function.__globals__.get(name), names)
            for name in imported:
                self.visit(name, sys.modules.get(name) if _is_users(name) else None, names)


def _is_users(module: str | None) -> bool:
    return module is not None and module.partition(".")[0] not in _LIBRARIES


def _numbers(path: str, array: NDArray[Any]) -> bytes:
    if array.nbytes > _MOST_BYTES:
        raise NotCompilable(f"{path} is too large to watch. Keep it with register_buffer")
    return array.tobytes()


def _attributes(value: object) -> Mapping[str, Any]:
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, (MethodType, staticmethod, classmethod)):
        return {"__func__": value.__func__, "__self__": getattr(value, "__self__", None)}
    if isinstance(value, property):
        return {"fget": value.fget}
    state: Any = object.__getstate__(value)
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    return {**(attributes or {}), **slots}


@cache
def _names_in(code: CodeType) -> tuple[list[str], list[str], list[str]]:
    """Return the globals that code loads, the modules that it imports, and every name that it uses."""
    uses = sorted(_instructions(code))
    loaded, imported = ([name for op, name in uses if op == wanted] for wanted in ("LOAD_GLOBAL", "IMPORT_NAME"))
    return loaded, imported, sorted({name for _, name in uses})


def _instructions(code: CodeType) -> set[tuple[str, str]]:
    own = {(each.opname, each.argval) for each in dis.get_instructions(code) if each.opcode in dis.hasname}
    return own.union(*(_instructions(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
