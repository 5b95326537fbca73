"""The trainer service's server: it receives jobs, and sends back its workers' answers."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import zmq

from simmaster.config.addresses import bracketed, is_private
from simmaster.errors import ConfigError, brief
from simmaster.service import protocol
from simmaster.service.mailbox import Mailbox
from simmaster.service.protocol import BadJob, ServiceError
from simmaster.service.store import temporary_store
from simmaster.service.workers import Job, Limits, Workers
from simmaster.wire.auth import KeyAuthenticator
from simmaster.wire.codec import WireError
from simmaster.wire.connection_limit import ConnectionLimiter
from simmaster.wire.endpoints import Socket, open_socket
from simmaster.wire.keys import MasterKeys

_TURN_MILLISECONDS = 100
_MOST_UNREAD = 8  # Messages for each connection. Past it, the client's own queue fills.
_LONGEST_HEADER = 4096


class TrainerServer:
    """Binds the service's socket (port 0 picks a free one), and passes jobs to workers without decoding them."""

    def __init__(self, host: str, port: int, keys: MasterKeys | None, insecure: bool, limits: Limits) -> None:
        address = f"tcp://{bracketed(host)}:{port}"
        if keys is None and not insecure and not is_private(address):
            raise ConfigError(
                f"--host is {host}, so anyone who can reach this machine could give it work and disturb others' "
                "trainers. Add --keys, a folder from `simmaster keygen`; or on a network that you trust, --insecure."
            )
        with ExitStack() as self._sockets:
            context: zmq.Context[Socket] = zmq.Context()
            self._sockets.callback(context.destroy)
            self._auth = self._sockets.enter_context(closing(KeyAuthenticator(context, keys))) if keys else None
            options = {"rcvhwm": _MOST_UNREAD, "sndhwm": 2 * protocol.MOST_UNANSWERED}
            router = open_socket(context, zmq.ROUTER, **options, **self._auth.options if self._auth else {})
            self._router = self._sockets.enter_context(router)
            [self.address] = self._sockets.enter_context(
                closing(ConnectionLimiter([router], [address], self._auth))
            ).addresses
            self._sockets = self._sockets.pop_all()
        self._replies = Mailbox[tuple[bytes, bytes]]()
        self._storage = ExitStack()
        self._workers = Workers(
            limits,
            self._storage.enter_context(temporary_store()),
            deliver=lambda job, reply: self._replies.put((job.client, reply)),
            is_allowed=self._auth.admits if self._auth else lambda worker_id: True,
        )

    def serve(self, check: Callable[[], None]) -> None:
        """Serve clients, calling `check` several times a second, until it raises."""
        poller = zmq.Poller()
        for source in (self._router, self._replies.fileno()):
            poller.register(source, zmq.POLLIN)
        while True:
            check()
            if self._router in dict(poller.poll(_TURN_MILLISECONDS)):
                client, *frames = self._router.recv_multipart(copy=False)
                owner = self._auth.owner_of(frames[0]) if self._auth else b""
                if owner is not None and (reply := self._take(client.bytes, owner, [each.bytes for each in frames])):
                    self._router.send_multipart([client, reply])  # A ROUTER never blocks.
            for addressed in self._replies.take():
                self._router.send_multipart(addressed)
            self._workers.free_idle()
            self._workers.drop_revoked()

    def close(self) -> None:
        """Close the socket first, so that no client waits while the workers end."""
        self._sockets.close()
        self._workers.close()
        self._replies.close()
        self._storage.close()

    def _take(self, client: bytes, owner: bytes, frames: list[bytes]) -> bytes | None:
        """Queue a job and return None, or return the immediate reply to a hello or to a rejected message."""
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
            worker_id = owner.decode() + protocol.as_name(header.get("worker_id"), "worker_id")
            self._workers.submit(Job(client, number, worker_id, time.monotonic() + seconds, frames[1]))
        except WireError as error:
            return protocol.failure(number, BadJob(f"{error}."))
        except ServiceError as error:
            return protocol.failure(number, error)
        return None
