"""`TrainerClient`, which sends jobs to the trainer service and returns futures."""

import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, Self

from simmaster.config.addresses import Address
from simmaster.errors import ConfigError, brief
from simmaster.files import FilePath
from simmaster.service.columns import for_wire, read_columns
from simmaster.service.link import Answer, Link, PendingJob
from simmaster.service.protocol import LONGEST_SECONDS, BadJob, ServiceError, as_name
from simmaster.service.settings import SPACE_KEYS, read_settings
from simmaster.spaces.layout import as_numbers
from simmaster.wire.codec import MAX_MESSAGE_BYTES, compressed, dumps
from simmaster.wire.keys import ClientKeys

_DEFAULT_ADDRESS = "tcp://127.0.0.1:50001"


class TrainerClient:
    """Sends jobs to `simmaster serve-trainer`, from any thread. It holds nothing open once all are answered.

    A job that has no answer `timeout_seconds` after it was submitted fails. `keys` is a folder from `simmaster keygen`.
    """

    def __init__(
        self, address: str = _DEFAULT_ADDRESS, *, timeout_seconds: float = 600.0, keys: FilePath | None = None
    ) -> None:
        try:
            self._address = Address.of_server(address).pair[0]
        except ValueError:
            raise ConfigError(f"the address must be like {_DEFAULT_ADDRESS}, not {brief(address)}.") from None
        if not (isinstance(timeout_seconds, int | float) and timeout_seconds > 0):
            raise ConfigError(f"timeout_seconds must be a number above 0, not {brief(timeout_seconds)}.")
        self._seconds = min(float(timeout_seconds), LONGEST_SECONDS)
        self._keys = None if keys is None else ClientKeys.read(keys)
        self._link: Link | None = None
        self._lock = threading.Lock()

    def submit(
        self,
        worker_id: str | int,
        uid: str | int,
        rollouts: Mapping[str, Any],
        weights: Mapping[str, Any],
        config: Mapping[str, Any],
    ) -> Future[Answer]:
        """Request a PPO update of `weights`. The future gives `{"info": ..., "weights": ...}` or a `ServiceError`.

        A worker does its jobs in order, and keeps Adam's state for each `uid`. `config` has `observation_space`,
        `action_space` and any of PPO's keys. All three are copied before this returns.
        """
        future, label = Future[Answer](), f"the job for {brief(uid)} failed: "
        future.set_running_or_notify_cancel()
        try:
            body, deadline = _encode(uid, rollouts, weights, config), time.monotonic() + self._seconds
            request = PendingJob(future, label, as_name(worker_id, "worker_id"), body, self._seconds, deadline)
            with self._lock:
                if not (self._link and self._link.is_alive() and self._link.add(request)):  # No fork has its thread.
                    self._link = Link(self._address, self._keys, request)
        except ServiceError as error:
            future.set_exception(type(error)(f"{label}{error}"))
        return future

    def close(self) -> None:
        """Stop waiting: every job that is unanswered fails. The service may still do them."""
        if self._link is not None:
            self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _encode(uid: object, rollouts: object, weights: object, config: Any) -> bytes:
    """Check a job and encode it as plain data. The server checks it all again."""
    settings, spaces = read_settings(config)
    if not isinstance(weights, Mapping):
        raise BadJob(f"the weights are {brief(weights)}, not a dict of arrays.")
    arrays = {str(name): as_numbers(weight) for name, weight in weights.items()}
    for name in weights:
        if arrays[str(name)] is None:
            raise BadJob(f"the weight {brief(name)} is {brief(weights[name])}, not a NumPy array or numbers.")
    plain = {key: value for key, value in settings if key in settings.model_fields_set}
    plain |= dict(zip(SPACE_KEYS, spaces.describe().values(), strict=True))
    plain["policy"] = settings.policy.model_dump(exclude_unset=True)
    job = {"uid": as_name(uid, "uid"), "rollouts": for_wire(read_columns(rollouts, spaces), spaces)}
    try:
        body = dumps(job | {"weights": arrays, "config": plain}, compress=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise BadJob(f"{error}.") from None
    if len(body) > MAX_MESSAGE_BYTES:
        raise BadJob(f"it has {len(body):,} bytes, over the limit of {MAX_MESSAGE_BYTES:,}. Send fewer rows at once.")
    return compressed(body)
