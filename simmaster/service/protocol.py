"""The trainer service's messages and errors, between a client's DEALER and the server's ROUTER.

    client ── hello ─────────────▶ service
    client ◀─ welcome ──────────── service
    client ── job, and its body ─▶ service     two frames, so that only a worker need decode the body
    client ◀─ answer or failure ── service     with the job's `id`

Each message is a map of its fields, plus `kind` and `service`, the protocol's version.
"""

from numbers import Integral
from typing import Any

from simmaster.errors import SimmasterError, brief
from simmaster.wire.codec import WireError, dumps, loads

VERSION = 1
MOST_UNANSWERED = 256
"""The limit on one client's unanswered jobs. The service has room for that many answers."""
LONGEST_SECONDS = 1e6
_LONGEST_NAME = 200


class ServiceError(SimmasterError, RuntimeError):
    """The trainer service did not complete a job."""


class BadJob(ServiceError, ValueError):
    """The job is invalid, so sending it again will not help."""


class Overdue(ServiceError, TimeoutError):
    """The job timed out."""


class Unreachable(ServiceError, ConnectionError):
    """No service answers, or it has gone."""


_CAUSES: dict[str, type[ServiceError]] = {"job": BadJob, "time": Overdue}


def encode(kind: str, **fields: Any) -> bytes:
    return dumps({"kind": kind, "service": VERSION, **fields})


def decode(data: bytes) -> dict[str, Any]:
    """Decode an untrusted message to a dict. Raise a `WireError` if it is of another protocol or version."""
    if type(message := loads(data)) is not dict or type(version := message.get("service")) is not int:
        raise WireError(f"the message is {brief(message)}, which is not of the trainer service's protocol")
    if version != VERSION:
        raise WireError(f"the message has version {version} of the protocol, but this side speaks version {VERSION}")
    return message


def failure(job: int | None, error: Exception | str) -> bytes:
    """Encode the message that makes a client raise this error."""
    cause = next((name for name, kind in _CAUSES.items() if isinstance(error, kind)), "service")
    return encode("failure", id=job, cause=cause, error=str(error))


def error_in(message: dict[str, Any], prefix: str) -> ServiceError:
    """Return the exception that a `failure` message describes, with `prefix` in front of its text."""
    return _CAUSES.get(str(message.get("cause")), ServiceError)(f"{prefix}{message.get('error')}")


def as_name(value: object, key: str) -> str:
    """Return a `worker_id` or a `uid` as text. The number 1 and the text "1" are the same name."""
    if not isinstance(value, str | Integral):
        raise BadJob(f"the {key} is {brief(value)}, not text or a whole number.")
    if len(name := str(value)) > _LONGEST_NAME:
        raise BadJob(f"the {key} is longer than {_LONGEST_NAME} characters.")
    return name
