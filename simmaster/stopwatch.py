"""A stopwatch for the time spent in one activity."""

import time


class Stopwatch:
    """Adds up time. One thread starts and stops it, directly or with `with`, and any thread may read it."""

    def __init__(self) -> None:
        self._reading: tuple[float, float | None] = (0.0, None)  # The total so far, and when this lap began.

    @property
    def running(self) -> bool:
        return self._reading[1] is not None

    @property
    def seconds(self) -> float:
        total, began = self._reading
        return total if began is None else total + time.monotonic() - began

    def set_running(self, running: bool) -> None:
        total, began = self._reading
        if running and began is None:
            self._reading = total, time.monotonic()
        elif began is not None and not running:
            self._reading = total + time.monotonic() - began, None

    def __enter__(self) -> None:
        self.set_running(True)

    def __exit__(self, *exception: object) -> None:
        self.set_running(False)
