"""With keys: which DEALER gets a client's replies.

A ROUTER gives an identity to whoever connected with it last, whatever their key. So a DEALER's identity is its ident
and then a secret, and the master learns it from a message, whose key it can check.
"""

from collections import defaultdict

from simmaster.config.schema import MAX_CLIENTS
from simmaster.wire.endpoints import ROUTE_SEPARATOR

_SHORTEST_SECRET = 16
RULE = (
    f"with keys, a DEALER must set ZMQ_PROBE_ROUTER, and its identity must be its ident, `{ROUTE_SEPARATOR.decode()}` "
    f"and at least {_SHORTEST_SECRET} random characters"
)


class Routes:
    """By name: a key's owner and then an ident. Each key's oldest are forgotten once it has too many."""

    def __init__(self) -> None:
        self._identities: dict[bytes, bytes] = {}
        self._names: defaultdict[bytes, dict[bytes, None]] = defaultdict(dict)

    def learn(self, owner: bytes, identity: bytes) -> bytes | None:
        """The name of the DEALER that a message came from, or None if it breaks the `RULE`."""
        ident, _, secret = identity.rpartition(ROUTE_SEPARATOR)
        if not ident or len(secret) < _SHORTEST_SECRET:
            return None
        name, names = owner + ident, self._names[owner]
        names.pop(name, None)
        names[name], self._identities[name] = None, identity
        if len(names) > 2 * MAX_CLIENTS:
            del names[oldest := next(iter(names))], self._identities[oldest]
        return name

    def identity_of(self, name: bytes) -> bytes | None:
        """None until that DEALER has spoken."""
        return self._identities.get(name)
