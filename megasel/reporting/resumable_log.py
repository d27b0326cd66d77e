"""The rule by which a log follows a run that resumes, or goes back to an earlier checkpoint.

A job that resumes after iteration N may find records of later iterations in its logs. They have
to make way for the new records, but they are never deleted. There are two cases.

Usually the later records are those of a job that was killed after its last checkpoint. They are
moved to another file when this job writes its first record.

A job may also resume from an older checkpoint while newer ones exist, which is called going back.
The later records then belong to work that is still stored, and must stay for as long as it does.
Replacing them takes two phases. The new records first go to a waiting file. When the job has saved
a checkpoint of its own, `take_over` moves the later records away and puts the new ones in their
place.
"""

import itertools
import os
import shutil
from abc import ABC, abstractmethod
from pathlib import Path
from typing import BinaryIO


class ResumableLog(ABC):
    """A log that continues after iteration `resumed_at`. It is unchanged until its first record.

    This class decides when records move. A subclass knows a file format, and moves them.
    """

    def __init__(self, resumed_at: int, goes_back: bool) -> None:
        self._resumed_at = resumed_at
        self._goes_back = goes_back
        # Where new records go. It is None until the first one.
        self._file: BinaryIO | None = None
        self._is_waiting = False

    def take_over(self) -> None:
        """Put any waiting records in place of the later ones. The job now has a checkpoint."""
        if self._file and self._is_waiting:
            self._set_aside_later_records()
            self._file = self._adopt_waiting_file(self._file)
            self._is_waiting = False

    def _file_for_records(self) -> BinaryIO:
        """Return the file that new records go to. The first call makes way for them."""
        if self._file is None:
            self._is_waiting = self._goes_back and self._may_hold_stored_work()
            if self._is_waiting:
                self._file = self._open_waiting_file()
            else:
                self._set_aside_later_records()
                self._file = self._open_log()
        return self._file

    @abstractmethod
    def _may_hold_stored_work(self) -> bool:
        """Return whether the log may have records of the checkpoints that the job goes back from.

        A log with no record up to `resumed_at` is another run's, and so has none.
        """

    @abstractmethod
    def _set_aside_later_records(self) -> None:
        """Move any records after `resumed_at` out of the log, and keep them in other files."""

    @abstractmethod
    def _open_log(self) -> BinaryIO:
        """Return a file that continues the log."""

    @abstractmethod
    def _open_waiting_file(self) -> BinaryIO:
        """Return a new file, outside the log, for the records that come before `take_over`."""

    @abstractmethod
    def _adopt_waiting_file(self, waiting: BinaryIO) -> BinaryIO:
        """Add the records in `waiting` to the log, and return the file to go on with."""


def next_numbered_path(path: Path) -> Path:
    """Return the first of `path.1`, `path.2` and so on that does not exist."""
    candidates = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    return next(candidate for candidate in candidates if not candidate.exists())


def move_tail(log: Path, length: int, target: Path) -> None:
    """Cut `log` to `length` bytes, once the rest is safely on disk in the new file `target`."""
    with log.open("r+b") as source, target.open("xb") as tail:
        source.seek(length)
        shutil.copyfileobj(source, tail)
        tail.flush()
        os.fsync(tail.fileno())
        source.truncate(length)
