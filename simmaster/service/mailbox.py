"""Passing things to a thread that waits on sockets."""

import socket
from collections import deque
from contextlib import suppress
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class Mailbox(Generic[_Item]):
    """Any thread may `put`. The owner polls `fileno`, and then takes."""

    def __init__(self) -> None:
        self._items: deque[_Item] = deque()
        self._bell, self._button = socket.socketpair()
        self._bell.setblocking(False)
        self._button.setblocking(False)

    def fileno(self) -> int:
        """It is readable once something has been put."""
        return self._bell.fileno()

    def put(self, item: _Item) -> None:
        """It never blocks."""
        self._items.append(item)
        with suppress(OSError):  # It is ringing already, or closed.
            self._button.send(b"!")

    def take(self) -> list[_Item]:
        """All that waits, in order."""
        with suppress(BlockingIOError):
            self._bell.recv(4096)
        return [self._items.popleft() for _ in range(len(self._items))]

    def close(self) -> None:
        """Free its descriptors."""
        self._bell.close()
        self._button.close()
