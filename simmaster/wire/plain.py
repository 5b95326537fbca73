"""Parsing single-state requests such as tensorpack's `[ident, state, reward, is_over]` (see `docs/protocol.md`)."""

import math
from typing import Any, NamedTuple

import numpy as np

from simmaster.errors import brief
from simmaster.wire.codec import WireError
from simmaster.wire.messages import MAX_REWARD

MAX_DEPTH = 32
"""The limit on lists and maps inside one another in a state or its info."""


class Request(NamedTuple):
    """One state from one client, parsed from tensorpack's 4-element list or from a "request" list."""

    ident: bytes
    state: Any
    reward: float | None
    is_over: bool
    restarts: bool
    """tensorpack's form: with `is_over`, `state` is the next episode's first rather than this one's last."""
    truncated: bool = False
    action_mask: Any = None
    info: Any = None

    @property
    def is_last(self) -> bool:
        """Whether `state` is an episode's last, and so needs no action."""
        return self.is_over and not self.restarts


class Feed(NamedTuple):
    """A client's request to replay one step of its sliding window."""

    ident: bytes
    idx: int
    weight: float
    value: float
    gaelam: float


def parse(message: list[Any], owner: bytes = b"") -> Request | Feed:
    """Validate a decoded list, and return it as a `Request` or a `Feed`. `owner` is prefixed to its ident."""
    if not 4 <= len(message) <= 6:
        raise WireError(f"the message is a list of {len(message)} elements; the plain forms have 4, 5 or 6")
    if (ident := sender_of(message, owner)) is None:
        raise WireError(f"the ident is {brief(message[0])}, not 1 to 255 bytes that start with a non-zero one")
    if len(message) == 4:
        if type(message[1]) is str and message[1] == "request" and type(message[2]) in (list, dict, np.ndarray):
            raise WireError('a request needs 5 elements: [ident, "request", state, reward, is_over]')
        return _request(ident, *message[1:], restarts=True)
    kind = message[1].decode(errors="replace") if type(message[1]) is bytes else message[1]
    if type(kind) is str and kind == "request":
        return _request(ident, *message[2:], restarts=False)
    if type(kind) is str and kind == "feed" and len(message) == 6:
        idx, weight, value, gaelam = message[2:]
        if not isinstance(idx, int | np.integer):
            raise WireError(f"a feed's idx is {brief(idx)}, not a whole number")
        return Feed(ident, int(idx), _number(weight, "weight"), _number(value, "value"), _number(gaelam, "gaelam"))
    raise WireError(f'a list of {len(message)} has {brief(kind)} second; a "request" has 5 or 6 and a "feed" has 6')


def sender_of(message: list[Any], owner: bytes = b"") -> bytes | None:
    """Return `owner` plus the client name that begins a list, or None if that is not a valid ZeroMQ identity."""
    ident = message[0] if message else None
    ident = ident.encode() if type(ident) is str else ident
    return owner + ident if type(ident) is bytes and 0 < len(ident) < 256 and ident[0] else None


def claims_ending(message: object) -> bool:
    """Whether a possibly malformed request seems to end an episode: its `is_over` is anything other than false."""
    match message:
        case [_, _, _, is_over] | [_, str("request") | bytes(b"request"), _, _, is_over, *_]:
            return not isinstance(is_over, int | np.integer | np.bool_) or bool(is_over)
    return False


def _request(ident: bytes, state: Any, reward: Any, is_over: Any, extras: Any = None, *, restarts: bool) -> Request:
    if type(state) in (list, dict):
        _check_depth(state)
    reward = None if reward is None else _number(reward, "reward")
    is_over = _flag(is_over, "is_over")
    if extras is None:
        return Request(ident, state, reward, is_over, restarts)
    if type(extras) is not dict:
        raise WireError(f"a request's sixth element is {brief(extras)}, not a map")
    _check_depth(extras)
    truncated = extras.get("truncated") is not None and _flag(extras["truncated"], "truncated")
    if truncated and is_over and state is None:
        raise WireError("a truncated episode needs its last state, to bootstrap from")
    if truncated and not is_over:
        raise WireError("truncated is true but is_over is not; at a time limit set both")
    return Request(ident, state, reward, is_over, restarts, truncated, extras.get("action_mask"), extras.get("info"))


def _number(value: Any, name: str) -> float:
    if type(value) is not float:
        scalar = value.item() if isinstance(value, np.ndarray | np.generic) and value.size == 1 else value
        value = float(scalar) if isinstance(scalar, int | float) else value
    if type(value) is not float or not math.fabs(value) <= MAX_REWARD:
        raise WireError(f"the {name} is {brief(value)}, not a number within ±{MAX_REWARD:g}")
    return value


def _flag(value: Any, name: str) -> bool:
    if type(value) is bool:
        return value
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise WireError(f"{name} is {brief(value)}, not true or false")
    return bool(value)


def _check_depth(container: list[Any] | dict[Any, Any], depth: int = 1) -> None:
    if depth > MAX_DEPTH:
        raise WireError(f"lists and maps are nested more than {MAX_DEPTH} deep")
    for item in container.values() if isinstance(container, dict) else container:
        if type(item) is list or type(item) is dict:
            _check_depth(item, depth + 1)
