"""The metrics as TensorBoard's events."""

import tempfile
import time
from pathlib import Path

from etils import epath
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from paceline.runs.metrics import Metrics
from policy.storage import is_remote, write_whole


class TensorBoard:
    def __init__(self, folder: epath.Path, start: int) -> None:
        self._folder = folder
        # A bucket cannot append, so there the file grows on this host and is copied whole.
        self._scratch = tempfile.TemporaryDirectory() if is_remote(str(folder)) else None
        local = Path(self._scratch.name if self._scratch else folder)
        local.mkdir(exist_ok=True)
        # Not SummaryWriter: on a full disk its thread dies, and the next call waits for ever.
        self._writer = EventsWriter(str(local / "events"))
        # Hides what an earlier attempt logged after the checkpoint.
        restart = SessionLog(status=SessionLog.START)
        self._writer.write_event(Event(wall_time=time.time(), step=start + 1 if start else 0, session_log=restart))

    def add(self, step: int, row: Metrics) -> None:
        for name, value in row.items():
            if value is not None:
                self._writer.write_event(Event(wall_time=time.time(), step=step, summary=scalar(name, value)))
        self._writer.flush()
        for file in Path(self._scratch.name).iterdir() if self._scratch else ():
            write_whole(self._folder / file.name, file.read_bytes())

    def close(self) -> None:
        self._writer.close()
        if self._scratch:
            self._scratch.cleanup()
