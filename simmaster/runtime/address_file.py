"""`address.json`: where a run's masters listen, for as long as they do."""

import json
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from simmaster.config.addresses import Address, is_private
from simmaster.errors import ConfigError
from simmaster.files import to_json, write_atomically

NAME = "address.json"


class Whereabouts(NamedTuple):
    """One master's."""

    addresses: list[str]
    """Any that can be reached will do."""
    run: str | None = None
    """What it calls itself. After a crash the file stays, and another master may take the port."""
    key: str | None = None
    """Its public one."""

    @classmethod
    def of(cls, bound: Address, run: str, key: bytes | None) -> "Whereabouts":
        """For every interface, each address that this machine has: nobody knows which one another machine can reach."""
        hosts = [bound.host]
        if bound.is_everywhere:
            up = [found for name, found in psutil.net_if_addrs().items() if getattr(_stats(name), "isup", False)]
            hosts = [each.address for found in up for each in found if each.family == socket.AF_INET]
        addresses = [bound._replace(host=host).pair[0] for host in hosts]
        addresses = [address for address in addresses if not is_private(address)] or [bound.local.pair[0]]
        return cls(addresses, run, key.decode() if key else None)


def _stats(interface: str) -> object:
    return psutil.net_if_stats().get(interface.partition(":")[0])


@contextmanager
def published(folder: Path, masters: Sequence[Whereabouts]) -> Iterator[None]:
    """With no masters, this only removes what a crash has left."""
    path = folder / NAME
    try:
        path.unlink(missing_ok=True)
        if masters:
            write_atomically(path, to_json({"masters": [each._asdict() for each in masters]}, indent=2))
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()


def read_masters(folder: Path) -> list[Whereabouts]:
    """One for each rank; or none, if no master listens now."""
    try:
        found = json.loads((folder / NAME).read_bytes())["masters"]
        return [Whereabouts([Address.parse(a).pair[0] for a in m["addresses"]], m["run"], m["key"]) for m in found]
    except PermissionError as error:
        raise ConfigError(f"cannot read {folder / NAME}: {error.strerror}.") from None
    except OSError:  # A network's file system has many ways to say that a file has just been replaced.
        return []
    except (ValueError, LookupError, TypeError):
        raise ConfigError(f"{folder / NAME} is damaged. Remove it, and start the master again.") from None
