"""Choosing the TCP ports at which a run's master listens, and its encryption keys."""

import errno
import secrets
import socket

import psutil

from simmaster.config.addresses import Address
from simmaster.config.schema import SimulatorsConfig
from simmaster.errors import ConfigError
from simmaster.launch.ranks import Rank
from simmaster.wire.endpoints import Pipes
from simmaster.wire.keys import MasterKeys

_PORTS = range(20_000, 32_766, 2)  # Any outgoing connection may take a higher one.
_TRIES = 200


def keys_for(settings: SimulatorsConfig) -> MasterKeys | None:
    """Return the master's encryption keys: the user's, temporary ones for Ray, or None if it needs none."""
    if settings.keys is None:
        return MasterKeys() if settings.launcher == "ray" else None
    try:
        keys = MasterKeys.read(settings.keys)
    except ConfigError as error:
        raise ConfigError(f"simulators.keys: {error}") from None
    return keys if settings.listen or settings.launcher == "ray" else None


def pipes_at(listen: str, rank: Rank) -> Pipes:
    """Return the two TCP addresses for this rank's master. Each further rank on a machine takes the next two ports."""
    address = Address.parse(listen, any_port=True)
    port = address.port + 2 * rank.local_number if address.port else _free_pair(address)
    return Pipes(*address._replace(port=port).pair)


def _free_pair(address: Address) -> int:
    """Find two consecutive free ports on the address's host, and return the first."""
    family, host = socket.AF_INET6 if address.is_ipv6 else socket.AF_INET, _numeric_host(address)
    for _ in range(_TRIES):
        port = secrets.choice(_PORTS)
        try:
            with socket.socket(family) as first, socket.socket(family) as second:
                first.bind((host, port))
                second.bind((host, port + 1))
                return port
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise ConfigError(f"cannot listen on {address.pair[0]}: {error.strerror}.") from None
    raise ConfigError(f"found no two free ports in a row from {_PORTS.start} up. Give one in simulators.listen.")


def _numeric_host(address: Address) -> str:
    """Convert a ZeroMQ host, which may be `*` or an interface's name, to one that Python's sockets accept."""
    for each in psutil.net_if_addrs().get(address.host, ()):
        if each.family == socket.AF_INET:
            return each.address
    return "" if address.host == "*" else address.host.strip("[]")
