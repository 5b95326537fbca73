"""What `simulate --connect` names: an address, or a run folder that need not exist yet."""

import re
import socket
from pathlib import Path

from simmaster.config.addresses import HOST, Address
from simmaster.errors import ConfigError, brief
from simmaster.runtime import address_file
from simmaster.runtime.address_file import Whereabouts


class Target:
    """An address or a run folder. Text that could be neither is refused."""

    def __init__(self, text: str) -> None:
        path = Path(text).expanduser()
        self._text, self._folder = text, path.parent if path.name == address_file.NAME else path
        self._address: Address | None = None
        refusal = ConfigError(f"--connect must be a run folder, or like tcp://HOST:5555, not {brief(text)}.")
        if "://" in text or (re.fullmatch(rf"({HOST}):\d+|[\d.]+", text) and not path.is_dir()):
            try:
                self._address = Address.of_server(text)
            except ValueError:
                raise refusal from None
        elif not text or self._folder.is_file():
            raise refusal

    def masters(self) -> list[Whereabouts]:
        """Where to look for the run's masters now."""
        return [Whereabouts([self._address.pair[0]])] if self._address else address_file.read_masters(self._folder)

    def describe(self) -> str:
        """The text as given, with any sign that it is mistyped. The master may also just not have started."""
        if self._address is None:
            return self._text + ", which does not exist yet" * (not self._folder.exists())
        try:
            socket.getaddrinfo(self._address.host.strip("[]"), None)
        except (OSError, UnicodeError):
            return f"{self._text}, whose name does not resolve yet"
        return f"{self._text}, on ports {self._address.port} and {self._address.port + 1}"
