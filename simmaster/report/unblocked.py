"""Non-blocking standard output and error, so that a paused terminal or a stalled link cannot hold up a run."""

import io
import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

_MOST_WAITING_BYTES = 8 << 20
_PARTING_SECONDS = 1.0


class _WriterThread:
    """A thread that writes queued output to one terminal, pipe or file. Beyond 8 MiB, the oldest is dropped."""

    def __init__(self) -> None:
        self._waiting, self._size = deque[tuple[int, bytes]](), 0
        self._changed, self._is_closed, self._owner = threading.Condition(), False, os.getpid()
        self._thread = threading.Thread(target=self._serve, name="simmaster-output", daemon=True)
        self._thread.start()

    def put(self, descriptor: int, data: bytes) -> None:
        if self._is_closed or os.getpid() != self._owner:  # Someone has kept the stream, or has forked.
            _write(descriptor, data)
            return
        with self._changed:
            self._waiting.append((descriptor, data))
            self._size += len(data)
            while self._size > _MOST_WAITING_BYTES and len(self._waiting) > 1:
                self._size -= len(self._waiting.popleft()[1])
            self._changed.notify()

    def close(self, patience: float | None) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join(patience)

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                if not self._waiting:
                    return
                descriptor, data = self._waiting.popleft()
                self._size -= len(data)
            _write(descriptor, data)


class _QueuedStream(io.RawIOBase):
    def __init__(self, writer: _WriterThread, descriptor: int) -> None:
        self._writer, self._descriptor = writer, descriptor

    def write(self, data: Any) -> int:
        self._writer.put(self._descriptor, bytes(data))
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)


@contextmanager
def output_unblocked(patient: bool = True) -> Iterator[None]:
    """Have a thread do all the writing for `sys.stdout`, `sys.stderr` and the log handlers that use them.

    If `patient`, the block ends once all is written. Otherwise, or after an interruption, it waits for a second
    at most. A stream that someone else has replaced, as a notebook does, is left alone.
    """
    # By device and inode, so that two streams to one file share a writer and keep their order.
    writers: dict[tuple[int, int], _WriterThread] = {}
    try:
        with ExitStack() as undo:
            stream: Any
            for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
                if stream is not None and stream in (sys.__stdout__, sys.__stderr__):
                    with suppress(OSError):
                        stream.flush()
                    status = os.fstat(stream.fileno())
                    if (file := (status.st_dev, status.st_ino)) not in writers:
                        writers[file] = _WriterThread()
                    raw: Any = _QueuedStream(writers[file], stream.fileno())
                    queued = io.TextIOWrapper(raw, stream.encoding, stream.errors, write_through=True)
                    for handler in (*logging.root.handlers, *logging.getLogger("simmaster").handlers):
                        if type(handler) is logging.StreamHandler and handler.stream is stream:
                            undo.callback(handler.setStream, handler.setStream(queued))
                    undo.enter_context(redirect(queued))
            yield
    except KeyboardInterrupt:
        patient = False
        raise
    finally:
        for writer in writers.values():
            writer.close(None if patient else _PARTING_SECONDS)


def _write(descriptor: int, data: bytes) -> None:
    with suppress(OSError):  # A closed pipe or terminal is no reason to lose a run.
        while data:
            data = data[os.write(descriptor, data) :]
