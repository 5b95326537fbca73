"""The service's socket."""

import time
from collections.abc import Callable
from typing import Any

import zmq

from simmaster.config.addresses import Address
from simmaster.errors import ConfigError, brief
from simmaster.service import protocol
from simmaster.service.mailbox import Mailbox
from simmaster.service.protocol import BadJob, ServiceError
from simmaster.service.runners import Job
from simmaster.service.workers import Limits, Workers
from simmaster.wire.codec import WireError
from simmaster.wire.endpoints import open_socket

_TURN_MILLISECONDS = 100
_MOST_UNREAD = 8  # Messages for each connection. Past it, the client's own queue fills.
_LONGEST_HEADER = 4096


class Server:
    """Binds when constructed. Port 0 is any free one. It decodes no job's body, so it is always quick to answer."""

    def __init__(self, host: str, port: int, insecure: bool, limits: Limits) -> None:
        host = "127.0.0.1" if host == "localhost" else host
        if not insecure and not Address(host, port).is_loopback:
            raise ConfigError(
                f"--host is {host}, so anyone who can reach this machine could give it work and disturb others' "
                "trainers. Use 127.0.0.1, or on a network that you trust add --insecure."
            )
        self._context: zmq.Context[Any] = zmq.Context()
        self._router = open_socket(self._context, zmq.ROUTER, rcvhwm=_MOST_UNREAD, sndhwm=2 * protocol.MOST_UNANSWERED)
        try:
            self._router.bind(f"tcp://{host}:{port}")
        except zmq.ZMQError as error:
            self._context.destroy()
            raise ConfigError(f"cannot listen on tcp://{host}:{port}: {zmq.strerror(error.errno or 0)}.") from None
        self.address = self._router.getsockopt_string(zmq.LAST_ENDPOINT)
        self._replies = Mailbox[tuple[bytes, bytes]]()
        self._workers = Workers(limits, lambda job, reply: self._replies.put((job.client, reply)))

    def serve(self, check: Callable[[], None]) -> None:
        """Until `check`, which is called several times a second, raises."""
        poller = zmq.Poller()
        for source in (self._router, self._replies.fileno()):
            poller.register(source, zmq.POLLIN)
        while True:
            check()
            if self._router in dict(poller.poll(_TURN_MILLISECONDS)):
                client, *frames = self._router.recv_multipart()
                if (reply := self._take(client, frames)) is not None:
                    self._router.send_multipart([client, reply])  # A ROUTER never blocks.
            for addressed in self._replies.take():
                self._router.send_multipart(addressed)
            self._workers.free_idle()

    def close(self) -> None:
        """Clients learn of it first, so that none waits for the workers to end."""
        self._context.destroy()
        self._workers.close()
        self._replies.close()

    def _take(self, client: bytes, frames: list[bytes]) -> bytes | None:
        """The reply, if it is due at once."""
        number: Any = None
        try:
            if len(frames[0]) > _LONGEST_HEADER:
                raise WireError("the first frame is too long for a message of the trainer service's protocol")
            header = protocol.decode(frames[0])
            if (form := (str(header.get("kind")), len(frames))) == ("hello", 1):
                return protocol.encode("welcome")
            if form != ("job", 2) or type(header.get("id")) is not int:
                raise WireError(f"{brief(header)} is neither a hello, nor a job with an id and a body")
            number, seconds = header["id"], header.get("seconds")
            if not (isinstance(seconds, int | float) and 0 < seconds <= protocol.LONGEST_SECONDS):
                raise WireError(f"its seconds are {brief(seconds)}, not above 0 and up to {protocol.LONGEST_SECONDS:g}")
            worker_id = protocol.as_name(header.get("worker_id"), "worker_id")
            self._workers.submit(Job(client, number, worker_id, time.monotonic() + seconds, frames[1]))
        except WireError as error:
            return protocol.failure(number, BadJob(f"{error}."))
        except ServiceError as error:
            return protocol.failure(number, error)
        return None
