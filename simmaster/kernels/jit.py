"""The decorators that compile kernels with Numba: once for all shapes, into the cache that `loading.py` chooses."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar, cast, get_args, get_origin, get_type_hints

import numba
import numpy as np

from simmaster.kernels.loading import cache_folder
from simmaster.kernels.plans import table

_Function = TypeVar("_Function", bound=Callable[..., Any])
# Fusing a multiplication with an addition is the only liberty taken, so NaNs spread as they do in torch.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
_config: Any = numba.config
_typeof: Callable[[object], object] = numba.typeof

if _config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")


def kernel(function: _Function) -> _Function:
    """Compile a function that Python calls, now, for its annotated types. Any other argument is a `TypeError`.

    The functions that it calls must be defined above it.
    """
    hints = get_type_hints(function, include_extras=True)
    signature = tuple(_typeof(_example(hint)) for name, hint in hints.items() if name != "return")
    return _compile(function, signature)


def helper(function: _Function) -> _Function:
    """Let kernels call a function, which Python cannot. It is compiled when the first of them is."""
    return _compile(function, None, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def summing_helper(function: _Function) -> _Function:
    """Do as `helper` does, and let the function add in any order, so that a sum along a row is vectorised."""
    return _compile(function, None, no_cpython_wrapper=True, no_cfunc_wrapper=True, fastmath={"contract", "reassoc"})


def _compile(function: _Function, signature: Any, **options: Any) -> _Function:
    theirs, _config.CACHE_DIR = _config.CACHE_DIR, str(cache_folder())  # A function keeps the folder that it finds.
    try:
        return cast(_Function, numba.njit(signature, cache=True, **_OPTIONS | options)(function))
    finally:
        _config.CACHE_DIR = theirs


def _example(hint: Any) -> Any:
    """Return a value of an annotated type: an array, a table or a named tuple from `plans.py`, or a number."""
    if get_origin(hint) is Annotated:
        _, dtype, axes = get_args(hint)
        return np.zeros((1,) * axes, dtype)
    if get_origin(hint) is Sequence:
        return table(*get_args(hint))
    return hint(*map(_example, get_type_hints(hint, include_extras=True).values()))
