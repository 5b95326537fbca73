"""A queue that a thread can poll together with its sockets."""

import socket
from collections import deque
from contextlib import suppress
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class Mailbox(Generic[_Item]):
    """A pollable queue. Any thread may `put` without blocking; the owner polls `fileno` and then calls `take`."""

    def __init__(self) -> None:
        self._items: deque[_Item] = deque()
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def put(self, item: _Item) -> None:
        self._items.append(item)
        with suppress(OSError):  # The socket is readable already, or closed.
            self._writer.send(b"!")

    def take(self) -> list[_Item]:
        with suppress(BlockingIOError):
            self._reader.recv(4096)
        return [self._items.popleft() for _ in range(len(self._items))]

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
