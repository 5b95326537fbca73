"""Admitting only the keys on the allow-list. Without this, CURVE admits anyone who knows the master's public key."""

import logging

import zmq
from zmq.auth.thread import ThreadAuthenticator

from simmaster.wire.endpoints import Socket
from simmaster.wire.keys import OWN, MasterKeys

_MOST_STRANGERS_NAMED = 20


class Gate:
    """Guards each of a context's sockets that has its `options`. Close them first: unguarded, they admit anyone."""

    def __init__(self, context: zmq.Context[Socket], keys: MasterKeys) -> None:
        self.options: dict[str, int | bytes] = {"curve_server": 1, "curve_secretkey": keys.pair.secret}
        self._authenticator = _Authenticator(context, keys)
        self._authenticator.start()

    @staticmethod
    def owner_of(frame: zmq.Frame) -> bytes | None:
        """What goes in front of each name that its sender uses. None if it was not let in by a gate."""
        try:
            name = str(frame.get("User-Id"))
        except zmq.ZMQError:
            return None
        return b"" if name == OWN else f"{name}:".encode()

    def close(self) -> None:
        """End its thread."""
        self._authenticator.stop()


class _Authenticator(ThreadAuthenticator):
    def __init__(self, context: zmq.Context[Socket], keys: MasterKeys) -> None:
        super().__init__(context)
        self._keys, self._admitted, self._strangers = keys, "", set[bytes]()
        self.configure_curve_callback("*", self)

    def callback(self, domain: str, public: bytes) -> bool:
        self._admitted = self._keys.name_of(public) or ""
        if not self._admitted and public not in self._strangers and len(self._strangers) < _MOST_STRANGERS_NAMED:
            self._strangers.add(public)
            logging.getLogger("simmaster").warning("refused a client whose key is not allowed: %s", public.decode())
        return bool(self._admitted)

    def curve_user_id(self, client_public_key: bytes) -> str:
        """Asked just after `callback` has admitted that key."""
        return self._admitted
