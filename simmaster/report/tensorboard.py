"""Writing a run's metrics as TensorBoard events."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class EventFile:
    """Writes one TensorBoard event file in `folder`, flushing each event at once, with no background thread.

    `steps` is the step being resumed from: TensorBoard discards any later events in earlier files.
    """

    def __init__(self, folder: Path, steps: int) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        path = folder / f"events.out.tfevents.{time.time():.6f}"  # Files are read in the order of their names.
        self._records = RecordWriter(path.open("wb"))
        self._write(file_version="brain.Event:2")
        self._write(step=steps + 1, session_log={"status": "START"})

    def write(self, step: int, metrics: Mapping[str, Any]) -> None:
        values = [{"tag": k, "simple_value": v} for k, v in metrics.items() if isinstance(v, int | float)]
        self._write(step=step, summary={"value": values})

    def close(self) -> None:
        self._records.close()

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()
