"""Validating what an algorithm's `loss` and `targets` return, with errors that name the faulty method."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from simmaster.errors import RunError, brief


def describe_method(method: Callable[..., Any]) -> str:
    """Return a method's name, with its file and line if it is the user's."""
    if not method.__module__.startswith("simmaster."):
        with suppress(TypeError, AttributeError):
            return f"{method.__qualname__} ({inspect.getfile(method)}, line {method.__code__.co_firstlineno})"
    return method.__qualname__


def check_loss(result: Any, method: Callable[..., Any]) -> tuple[Tensor, dict[str, Tensor]]:
    """Validate what an algorithm's `loss` returned, and detach its metrics."""
    if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[1], Mapping):
        raise RunError(f"{describe_method(method)} returned {_kind(result)}, not (loss, a dict of metrics).")
    if not (loss := check_scalar_loss(result[0], method)).requires_grad:
        problem = "gave a loss with no gradient. batch.now has one; the other columns do not."
        raise RunError(f"{describe_method(method)} {problem}")
    return loss, check_metrics(result[1], loss, method)


def check_scalar_loss(loss: Any, method: Callable[..., Any]) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        problem = f"gave a loss that is {_kind(loss)}, not a scalar tensor. Use batch.mean."
        raise RunError(f"{describe_method(method)} {problem}")
    return loss.reshape(())


def check_metrics(metrics: Mapping[Any, Any], like: Tensor, method: Callable[..., Any]) -> dict[str, Tensor]:
    """Return a method's metrics as detached scalars, on the device of `like`."""
    scalars = {}
    for name, value in metrics.items():
        try:
            scalar = value.detach() if isinstance(value, Tensor) else like.new_full((), float(value))
            scalars[str(name)] = scalar.reshape(()).to(like.device, torch.float32)
        except (TypeError, ValueError, RuntimeError):
            raise RunError(
                f"{describe_method(method)} gave the metric {name!r} as {_kind(value)}, not a scalar."
            ) from None
    return scalars


def check_targets(result: Any, shape: torch.Size, method: Callable[..., Any]) -> tuple[Tensor, Tensor]:
    """Check that an algorithm's `targets` returned two tensors of this shape, and detach them."""
    columns = result if isinstance(result, tuple | list) else [result]
    if len(columns) != 2 or any(not isinstance(column, Tensor) or column.shape != shape for column in columns):
        name, found = describe_method(method), " and ".join(map(_kind, columns))
        raise RunError(f"{name} returned {found}, not a pair (advantages, returns), each of shape {list(shape)}.")
    return columns[0].detach(), columns[1].detach()


def _kind(value: object) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else brief(value)
