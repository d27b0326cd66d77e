"""TensorBoard's files, without the events that a killed job wrote after its last checkpoint.

TensorBoard's own `purge_step` would also drop most of every `... vs samples` curve, whose steps
are samples.
"""

import os
import re
import shutil
import socket
import struct
import time
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

VS_SAMPLES = " vs samples"
# A record is its length, a checksum of that, an event, and a checksum of the event.
HEADER = struct.Struct("<QI")
FOOTER_BYTES = 4


class EventFile:
    """A new file that continues the curves in `folder` after iteration `resumed_at`.

    SummaryWriter cannot sync its file, and meets a full disk in a thread, with a traceback.
    """

    def __init__(self, folder: Path, resumed_at: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        _take_back(folder, resumed_at)
        # TensorBoard reads files in the order of their names. The end marks them as megasel's.
        name = f"{int(time.time())}.{socket.gethostname()}.{os.getpid()}.after-{resumed_at}"
        self._file = (folder / f"events.out.tfevents.{name}").open("wb")
        self._records = RecordWriter(self._file)
        self._append(Event(file_version="brain.Event:2"))

    def add(self, summary: Summary, step: int) -> None:
        self._append(Event(summary=summary, step=step))

    def _append(self, event: Event) -> None:
        event.wall_time = time.time()
        self._records.write(event.SerializeToString())

    def flush(self) -> None:
        self._file.flush()

    def sync(self) -> None:
        self.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _take_back(folder: Path, iteration: int) -> None:
    """Move the events after `iteration` to files that TensorBoard does not read."""
    starts = {
        file: int(match[1])
        for file in folder.glob("events.out.tfevents.*")
        if (match := re.search(r"\.after-(\d+)$", file.name))
    }
    for file, start in starts.items():
        if start >= iteration:
            file.rename(_superseded(file))
    earlier = [file for file, start in starts.items() if start < iteration]
    if not earlier:
        return
    # Each of the others was cut to length when the next one began.
    last = max(earlier, key=starts.__getitem__)
    with last.open("r+b") as events:
        length = _length_through(events, iteration)
        if length < last.stat().st_size:
            events.seek(length)
            with _superseded(last).open("ab") as rest:
                shutil.copyfileobj(events, rest)
            events.truncate(length)


def _superseded(file: Path) -> Path:
    return file.with_name(file.name.replace("events.out.tfevents", "superseded"))


def _length_through(events: BinaryIO, iteration: int) -> int:
    """An iteration's first event always counts iterations, so the file can be cut there."""
    length, total = 0, os.fstat(events.fileno()).st_size
    while length + HEADER.size <= total:
        size = HEADER.unpack(events.read(HEADER.size))[0]
        end = length + HEADER.size + size + FOOTER_BYTES
        if not size or end > total:
            break
        try:
            event = Event.FromString(events.read(size + FOOTER_BYTES)[:size])
        except DecodeError:
            break
        tags = (value.tag for value in event.summary.value)
        if event.step > iteration and not any(tag.endswith(VS_SAMPLES) for tag in tags):
            break
        length = end
    return length
