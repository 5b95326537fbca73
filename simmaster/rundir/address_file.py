"""`address.json`: the file that says where a run's masters listen, for as long as they do."""

import json
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from simmaster.config.addresses import Address, bracketed, is_private
from simmaster.errors import ConfigError
from simmaster.files import to_json, write_atomically

NAME = "address.json"


class MasterLocation(NamedTuple):
    """Where one master listens, and how to recognise it."""

    addresses: list[str]  # Any that can be reached will do.
    run: str | None = None
    """The master's id. After a crash the file stays, and another master may take the port."""
    key: str | None = None  # The master's public key.

    @classmethod
    def of(cls, bound: Address, run: str, key: bytes | None) -> "MasterLocation":
        """Build a master's location from its `bound` address and id, `run`. A wildcard host lists every interface."""
        hosts = [bound.host]
        if bound.is_everywhere:
            is_up = {name: stats.isup for name, stats in psutil.net_if_stats().items()}
            up = [found for name, found in psutil.net_if_addrs().items() if is_up.get(name.partition(":")[0])]
            families = (socket.AF_INET, socket.AF_INET6) if bound.is_ipv6 else (socket.AF_INET,)
            hosts = [bracketed(each.address) for found in up for each in found if each.family in families]
            hosts = [host for host in hosts if "%" not in host]  # A link-local one names this machine's interface.
        addresses = [bound._replace(host=host).pair[0] for host in hosts]
        addresses = [address for address in addresses if not is_private(address)] or [bound.local.pair[0]]
        return cls(addresses, run, key.decode() if key else None)


@contextmanager
def published(folder: Path, masters: Sequence[MasterLocation]) -> Iterator[None]:
    """Write `address.json` in the run folder, and remove it on exit. With no `masters`, only remove a stale one.

    A file of that name that no run wrote is never touched, and is a `ConfigError` if there are `masters`.
    """
    path, text = folder / NAME, _text_for(masters)
    try:
        if _is_from_a_run(path):
            path.unlink()
        if masters and os.path.lexists(path):
            raise ConfigError(
                f"{folder.resolve() / NAME} was not written by a run, but a run with simulators.listen keeps its "
                "address under that name. Move or rename the file."
            )
        if masters:
            write_atomically(path, text)
    except OSError as error:
        raise ConfigError(f"cannot write {folder.resolve() / NAME}: {error.strerror}.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            if masters and _is_from_a_run(path) and path.read_bytes() == text:
                path.unlink()


def _text_for(masters: Sequence[MasterLocation]) -> bytes:
    return to_json({"masters": [each._asdict() for each in masters]}, indent=2)


def _is_from_a_run(path: Path) -> bool:
    """Return whether the file is, to the byte, what a run would write for the masters that it lists."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        if path.is_file() and not path.is_symlink():
            text = path.read_bytes()
            masters = [MasterLocation(**each) for each in json.loads(text)["masters"]]
            return bool(masters) and text == _text_for(masters)
    return False


def read_masters(folder: Path) -> list[MasterLocation]:
    """Read the location of each rank's master from a run folder. The list is empty if none listens now."""
    try:
        found = json.loads((folder / NAME).read_bytes())["masters"]
        return [MasterLocation([Address.parse(a).pair[0] for a in m["addresses"]], m["run"], m["key"]) for m in found]
    except PermissionError as error:
        raise ConfigError(f"cannot read {folder / NAME}: {error.strerror}.") from None
    except OSError:  # A network's file system has many ways to say that a file has just been replaced.
        return []
    except (ValueError, LookupError, TypeError):
        raise ConfigError(
            f"{folder / NAME} does not hold a run's address. Move it, and start the master again."
        ) from None
