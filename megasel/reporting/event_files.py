"""TensorBoard's files, without the events that a killed job wrote after its last checkpoint.

TensorBoard's own `purge_step` would also drop most of every `... vs samples` curve, whose steps
are samples.
"""

import os
import re
import socket
import struct
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from megasel.reporting.tails import move_tail, numbered

PREFIX = "events.out.tfevents"
VS_SAMPLES = " vs samples"
# A record is its length, a checksum of that, an event, and a checksum of the event.
HEADER = struct.Struct("<QI")
FOOTER_BYTES = 4


class EventFile:
    """A new file that continues the curves in `folder` after iteration `resumed_at`.

    Nothing in the folder changes before the first `flush`. If the run `goes_back` and these are
    its curves, the file waits in a folder of its own until `take_over`.

    SummaryWriter cannot sync its file, and meets a full disk in a thread, with a traceback.
    """

    def __init__(self, folder: Path, resumed_at: int, goes_back: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # Fails now if the folder is read-only.
        self._folder, self._resumed_at, self._goes_back = folder, resumed_at, goes_back
        self._file: BinaryIO | None = None
        self._waiting: Path | None = None
        self._events: list[Event] = []
        self._append(Event(file_version="brain.Event:2"))

    def add(self, summary: Summary, step: int) -> None:
        self._append(Event(summary=summary, step=step))

    def _append(self, event: Event) -> None:
        event.wall_time = time.time()
        self._events.append(event)

    def flush(self) -> None:
        self._file = self._file or self._begin()
        events, self._events = self._events, []
        for event in events:
            RecordWriter(self._file).write(event.SerializeToString())
        self._file.flush()

    def sync(self) -> None:
        if self._file:
            self.flush()
            os.fsync(self._file.fileno())

    def take_over(self) -> None:
        if self._waiting:
            _take_back(self._folder, self._resumed_at)
            self._waiting.rename(self._folder / self._waiting.name)
            self._waiting.parent.rmdir()
            self._waiting = None

    def close(self) -> None:
        if self._file:
            with self._file:
                self.flush()

    def _begin(self) -> BinaryIO:
        folder, start = self._folder, self._resumed_at
        # TensorBoard reads files in the order of their names. The end marks them as megasel's.
        name = f"{PREFIX}.{int(time.time())}.{socket.gethostname()}.{os.getpid()}.after-{start}"
        if self._goes_back and any(each < start for each in _starts(folder).values()):
            self._waiting = numbered(folder / "unsaved") / name
            self._waiting.parent.mkdir()
            return self._waiting.open("xb")
        _take_back(folder, start)
        return (folder / name).open("xb")


def _starts(folder: Path) -> dict[Path, int]:
    """megasel's files, with the iteration after which each begins."""
    return {
        file: int(match[1])
        for file in folder.glob(f"{PREFIX}.*")
        if (match := re.search(r"\.after-(\d+)$", file.name))
    }


def _take_back(folder: Path, iteration: int) -> None:
    """Move the events after `iteration` to files that TensorBoard does not read."""
    starts = _starts(folder)
    for file, start in starts.items():
        if start >= iteration:
            file.rename(_superseded(file))
    earlier = [file for file, start in starts.items() if start < iteration]
    if not earlier:
        return
    # Each of the others was cut to length when the next one began.
    last = max(earlier, key=starts.__getitem__)
    with last.open("rb") as events:
        length = _length_through(events, iteration)
    if length < last.stat().st_size:
        move_tail(last, length, _superseded(last))


def _superseded(file: Path) -> Path:
    return numbered(file.with_name(file.name.replace(PREFIX, "superseded")))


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
