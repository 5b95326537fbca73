"""Parsing `tcp://HOST:PORT` addresses, such as `simulators.listen`."""

import ipaddress
import re
from typing import NamedTuple

from simmaster.errors import brief

HOST = r"[\w.*-]+|\[[\w:.%-]+\]"
"""A pattern for a name, an IPv4 address, `*`, or an IPv6 address in brackets."""


class Address(NamedTuple):
    """A master's host and port. Its PULL socket binds `port`, and its ROUTER the next one."""

    host: str
    """The host as written in an address, so an IPv6 one has its brackets."""
    port: int

    @classmethod
    def parse(cls, text: object, any_port: bool = False) -> "Address":
        """Parse `tcp://HOST:PORT`. With `any_port`, PORT may be 0."""
        match = re.fullmatch(rf"tcp://({HOST}):(\d{{1,5}})", str(text).strip(), re.ASCII)
        if match is None or not (0 if any_port else 1) <= int(match[2]) < 65535:
            raise ValueError(f"must be like tcp://127.0.0.1:5555, with a port from 1 to 65534, not {brief(text)}")
        if match[1].startswith("["):
            try:
                return cls(f"[{ipaddress.IPv6Address(match[1][1:-1])}]", int(match[2]))
            except ValueError:
                raise ValueError(f"must have an IPv6 address between its brackets, not {brief(text)}") from None
        return cls("127.0.0.1" if match[1] == "localhost" else match[1], int(match[2]))

    @classmethod
    def of_server(cls, text: object) -> "Address":
        """Parse an address to connect to. `tcp://` is optional, and a wildcard host becomes loopback."""
        return cls.parse(text if "://" in str(text) else f"tcp://{text}").local

    @property
    def is_everywhere(self) -> bool:
        return self.host in ("*", "0.0.0.0", "[::]")

    @property
    def is_ipv6(self) -> bool:
        return self.host.startswith("[")

    @property
    def local(self) -> "Address":
        """This address, with a wildcard host such as `*` replaced by loopback."""
        loopback = "[::1]" if self.is_ipv6 else "127.0.0.1"
        return self._replace(host=loopback) if self.is_everywhere else self

    @property
    def pair(self) -> tuple[str, str]:
        """The addresses of PULL and ROUTER."""
        return f"tcp://{self.host}:{self.port}", f"tcp://{self.host}:{self.port + 1}"


def bracketed(host: str) -> str:
    """Put a host in brackets if it is an IPv6 address, so that a port can follow."""
    return f"[{host}]" if ":" in host and not host.startswith("[") else host


def is_private(address: str) -> bool:
    """Whether only this machine can reach a ZeroMQ address."""
    if address.startswith(("ipc://", "inproc://")) or "://" not in address:  # Binding will refuse the last.
        return True
    host = address.partition("://")[2].rpartition(":")[0].strip("[]")
    try:
        return host in ("localhost", "lo") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
