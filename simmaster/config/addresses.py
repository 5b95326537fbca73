"""`simulators.listen`: where outside simulators find the master."""

import ipaddress
import re
from typing import NamedTuple

from simmaster.errors import brief


class Address(NamedTuple):
    """PULL binds `port`, and ROUTER the next one."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: object) -> "Address":
        """From `tcp://HOST:PORT`."""
        match = re.fullmatch(r"tcp://([\w.*-]+):(\d{1,5})", str(text).strip(), re.ASCII)
        if match is None or not 0 < int(match[2]) < 65535:
            raise ValueError(f"must be like tcp://127.0.0.1:5555, with a port from 1 to 65534, not {brief(text)}")
        return cls("127.0.0.1" if match[1] == "localhost" else match[1], int(match[2]))

    @property
    def is_loopback(self) -> bool:
        """Whether only this machine can reach it."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    @property
    def pair(self) -> tuple[str, str]:
        """The addresses of PULL and ROUTER."""
        return f"tcp://{self.host}:{self.port}", f"tcp://{self.host}:{self.port + 1}"

    @property
    def local_pair(self) -> tuple[str, str]:
        """The same, for connecting from this machine."""
        return (self._replace(host="127.0.0.1") if self.host in ("*", "0.0.0.0") else self).pair
