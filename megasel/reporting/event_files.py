"""TensorBoard's event files, written so that a resumed run shows each step once.

Each job adds one file to the folder, whose name ends with the iteration after which it begins.
Events that a job replaces move to files named `superseded.*`, which TensorBoard does not read.
TensorBoard's own `purge_step` would not do: it would also drop most of every `... vs samples`
curve, whose steps count samples.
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

from megasel.reporting.resumable_log import ResumableLog, move_tail, next_numbered_path

# TensorBoard reads only the files with this in their names.
FILE_PREFIX = "events.out.tfevents"
# A curve whose tag ends with this has consumed samples as its steps, instead of iterations.
VS_SAMPLES = " vs samples"
# A record is the length of an event, a checksum of that length, the event, and its checksum.
RECORD_HEADER = struct.Struct("<QI")
RECORD_FOOTER_BYTES = 4


class EventFile(ResumableLog):
    """This job's event file, which continues the curves in `folder` after iteration `resumed_at`.

    Nothing in the folder changes before the first `flush`. A job that goes back keeps its file in
    a subfolder, `unsaved.1` and so on, until it takes over.

    torch's SummaryWriter is not used, because it cannot sync its file, and because it meets a full
    disk in a thread of its own, with a traceback.
    """

    def __init__(self, folder: Path, resumed_at: int, goes_back: bool) -> None:
        super().__init__(resumed_at, goes_back)
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # This fails now if the folder is read-only.
        self._folder = folder
        self._unwritten = [Event(file_version="brain.Event:2", wall_time=time.time())]

    def add(self, summary: Summary, step: int) -> None:
        """Queue an event, which the next `flush` writes."""
        self._unwritten.append(Event(summary=summary, step=step, wall_time=time.time()))

    def flush(self) -> None:
        """Write the queued events to the file."""
        file = self._file_for_records()
        events = self._unwritten
        self._unwritten = []
        writer = RecordWriter(file)
        for event in events:
            writer.write(event.SerializeToString())
        file.flush()

    def sync(self) -> None:
        """Wait until all events are on the disk. A job that has never flushed writes nothing."""
        if self._file:
            self.flush()
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file:
            with self._file:
                self.flush()

    def _may_hold_stored_work(self) -> bool:
        return any(start < self._resumed_at for start in _starts_by_file(self._folder).values())

    def _set_aside_later_records(self) -> None:
        _supersede_events_after(self._folder, self._resumed_at)

    def _open_log(self) -> BinaryIO:
        return self._create_in(self._folder)

    def _open_waiting_file(self) -> BinaryIO:
        subfolder = next_numbered_path(self._folder / "unsaved")
        subfolder.mkdir()
        return self._create_in(subfolder)

    def _adopt_waiting_file(self, waiting: BinaryIO) -> BinaryIO:
        # The file stays open while it moves.
        path = Path(waiting.name)
        path.rename(self._folder / path.name)
        path.parent.rmdir()
        return waiting

    def _create_in(self, folder: Path) -> BinaryIO:
        # TensorBoard reads files in the order of their names, so the time comes first. The ending
        # marks a file as megasel's.
        writer = f"{socket.gethostname()}.{os.getpid()}"
        name = f"{FILE_PREFIX}.{int(time.time())}.{writer}.after-{self._resumed_at}"
        return (folder / name).open("xb")


def _starts_by_file(folder: Path) -> dict[Path, int]:
    """Return megasel's event files in `folder`, with the iteration after which each begins."""
    starts = {}
    for file in folder.glob(f"{FILE_PREFIX}.*"):
        match = re.search(r"\.after-(\d+)$", file.name)
        if match:
            starts[file] = int(match[1])
    return starts


def _supersede_events_after(folder: Path, iteration: int) -> None:
    """Move the events after `iteration` to files that TensorBoard does not read."""
    starts = _starts_by_file(folder)
    earlier_files = []
    for file, start in starts.items():
        if start >= iteration:
            file.rename(_superseded_path(file))
        else:
            earlier_files.append(file)
    if not earlier_files:
        return
    # Only the last can run past `iteration`. Each of the others was cut when the next one began.
    last = max(earlier_files, key=lambda file: starts[file])
    length = _length_through(last, iteration)
    if length < last.stat().st_size:
        move_tail(last, length, _superseded_path(last))


def _superseded_path(file: Path) -> Path:
    return next_numbered_path(file.with_name(file.name.replace(FILE_PREFIX, "superseded")))


def _length_through(file: Path, iteration: int) -> int:
    """Return how many bytes at the start of `file` are whole events up to `iteration`.

    tensorboard's RawEventFileLoader can read the records too. But it checks them in pure Python,
    which is several times slower, and all ranks wait for this when a long run resumes.
    """
    length = 0
    with file.open("rb") as records:
        file_size = os.fstat(records.fileno()).st_size
        while length + RECORD_HEADER.size <= file_size:
            event_size, _checksum = RECORD_HEADER.unpack(records.read(RECORD_HEADER.size))
            end = length + RECORD_HEADER.size + event_size + RECORD_FOOTER_BYTES
            if not event_size or end > file_size:  # A killed job may have left half a record.
                break
            try:
                event = Event.FromString(records.read(event_size))
            except DecodeError:
                break
            # An iteration's first event always has the iteration as its step, so the file can be
            # cut there.
            if event.step > iteration and not _counts_samples(event):
                break
            records.read(RECORD_FOOTER_BYTES)
            length = end
    return length


def _counts_samples(event: Event) -> bool:
    return any(value.tag.endswith(VS_SAMPLES) for value in event.summary.value)
