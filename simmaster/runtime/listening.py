"""Where a run's master listens, and with which keys."""

import secrets
import socket
from contextlib import suppress

from simmaster.config.addresses import Address
from simmaster.config.schema import SimulatorsConfig
from simmaster.errors import ConfigError
from simmaster.launch.ranks import Rank
from simmaster.wire.endpoints import Pipes
from simmaster.wire.keys import MasterKeys

_PORTS = range(20_000, 32_766, 2)  # Any outgoing connection may take a higher one.
_TRIES = 200


def keys_for(settings: SimulatorsConfig) -> MasterKeys | None:
    """The user's; or for Ray, some that last as long as the run."""
    if settings.keys is None:
        return MasterKeys() if settings.launcher == "ray" else None
    try:
        keys = MasterKeys.read(settings.keys)
    except ConfigError as error:
        raise ConfigError(f"simulators.keys: {error}") from None
    return keys if settings.listen or settings.launcher == "ray" else None


def pipes_at(listen: str, rank: Rank) -> Pipes:
    """Each further rank on a machine takes the next two ports."""
    address = Address.parse(listen, any_port=True)
    port = address.port + 2 * rank.local_number if address.port else _free_pair()
    return Pipes(*address._replace(port=port).pair)


def _free_pair() -> int:
    for _ in range(_TRIES):
        port = secrets.choice(_PORTS)
        with socket.socket() as first, socket.socket() as second, suppress(OSError):
            first.bind(("", port))
            second.bind(("", port + 1))
            return port
    raise ConfigError(f"found no two free ports in a row from {_PORTS.start} up. Give one in simulators.listen.")
