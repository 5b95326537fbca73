"""Authentication by an allow-list of keys. Without it, CURVE admits anyone who knows the master's public key."""

import logging

import zmq
from zmq.auth.thread import ThreadAuthenticator

from simmaster.wire.endpoints import Socket, connection_of
from simmaster.wire.keys import OWN, MasterKeys

_MOST_REFUSALS_LOGGED = 20
_log = logging.getLogger("simmaster")


class KeyAuthenticator:
    """Authenticates clients on sockets opened with its `options`. Close those sockets first, or they admit anyone."""

    def __init__(self, context: zmq.Context[Socket], keys: MasterKeys) -> None:
        self.options: dict[str, int | bytes] = {"curve_server": 1, "curve_secretkey": keys.pair.secret}
        self._keys = keys
        self._owners: dict[str, bytes] = {}  # By user id, for each key that has been admitted and is still allowed.
        self._users: dict[int, str] = {}  # The user id last heard on each descriptor.
        self._authenticator = _Authenticator(context, keys, self._owners)
        self._authenticator.start()

    def owner_of(self, frame: zmq.Frame) -> bytes | None:
        """Return the namespace of the sender's key, a prefix for its clients' names. None if the key is not allowed."""
        try:
            user = str(frame.get("User-Id"))
        except zmq.ZMQError:
            return None
        self._users[connection_of(frame)] = user
        return self._owners.get(user)

    def admits(self, name: str) -> bool:
        """Whether a client's name has the prefix of a key that is still allowed."""
        return name.encode().startswith(tuple(self._owners.copy().values()))

    def review(self) -> list[int]:
        """Reload the allow-list, and return the file descriptors of connections whose keys have been revoked."""
        admitted = self._owners.copy()  # First, so that a key that is added and admitted meanwhile is left alone.
        try:
            allowed = {_user_id(name, public) for public, name in self._keys.names().items()}
        except OSError:  # A disk that fails for a moment revokes nobody.
            return []
        for user in admitted.keys() - allowed:
            if owner := self._owners.pop(user):
                _log.warning("cut off the client %s, whose key is no longer allowed.", owner.decode().removesuffix(":"))
        revoked = [descriptor for descriptor, user in self._users.copy().items() if user not in self._owners]
        for descriptor in revoked:
            del self._users[descriptor]
        return revoked

    def forget(self, descriptor: int) -> None:
        """Forget which key used a closed connection, since its file descriptor will be reused."""
        self._users.pop(descriptor, None)

    def close(self) -> None:
        self._authenticator.stop()


class _Authenticator(ThreadAuthenticator):
    def __init__(self, context: zmq.Context[Socket], keys: MasterKeys, owners: dict[str, bytes]) -> None:
        super().__init__(context)
        self._keys, self._owners, self._admitted, self._refused = keys, owners, "", set[bytes]()
        self.configure_curve_callback("*", self)

    def callback(self, domain: str, public: bytes) -> bool:
        if (name := self._keys.name_of(public)) is not None:
            self._admitted = _user_id(name, public)
            self._owners[self._admitted] = b"" if name == OWN else f"{name}:".encode()
        elif public not in self._refused and len(self._refused) < _MOST_REFUSALS_LOGGED:
            self._refused.add(public)
            _log.warning("refused a client whose key is not allowed: %s", public.decode())
        return name is not None

    def curve_user_id(self, client_public_key: bytes) -> str:
        """Return the id of the key that `callback` has just admitted."""
        return self._admitted


def _user_id(name: str, public: bytes) -> str:
    """Join a client's name and public key into a user id, since the name may later be given to a new key."""
    return f"{name} {public.decode()}"
