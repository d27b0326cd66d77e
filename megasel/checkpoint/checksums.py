"""Writing a checkpoint's files durably, and checking them before they are loaded.

A file's CRC-32 is taken from memory while the file is written. It therefore also shows damage
that happened on the way to the disk.
"""

import errno
import io
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from megasel.errors import UserError

# A file is checked in reads of this size.
READ_BYTES = 1 << 22
# Below this size, handing a buffer to another thread costs more than computing its checksum.
THREADED_BYTES = 1 << 18
# A file goes to the disk in steps of this size, while more of it is being written.
WRITE_BACK_BYTES = 1 << 23


class Checksum(NamedTuple):
    """A file's size in bytes, and the CRC-32 of its contents."""

    size: int
    crc32: int


class ChecksummedFile(io.RawIOBase):
    """A new file that keeps the checksum of all that is written to it.

    Closing the file makes it durable. If any write has failed, closing raises that OSError.
    """

    def __init__(self, path: Path) -> None:
        self.checksum = Checksum(size=0, crc32=0)
        self._write_error: OSError | None = None
        self._bytes_since_write_back = 0
        self._crc_thread = ThreadPoolExecutor(1, thread_name_prefix="megasel-checksum")
        try:
            self._file = path.open("wb")
        except OSError:
            # Otherwise the finalizer would try to close a file that was never opened.
            super().close()
            raise

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.checksum.size

    def write(self, data: Any) -> int:
        """Write `data`. The checksum of a large buffer is computed meanwhile, in another thread."""
        size = memoryview(data).nbytes
        if size < THREADED_BYTES:
            self._write_to_file(data)
            crc = zlib.crc32(data, self.checksum.crc32)
        else:
            future_crc = self._crc_thread.submit(zlib.crc32, data, self.checksum.crc32)
            self._write_to_file(data)
            crc = future_crc.result()
        self.checksum = Checksum(self.checksum.size + size, crc)
        return size

    def _write_to_file(self, data: Any) -> None:
        if self._write_error is None:
            try:
                self._bytes_since_write_back += self._file.write(data)
            except OSError as error:
                # `close` raises it, since torch.save would turn "disk full" into "unexpected pos".
                self._write_error = error
        if self._bytes_since_write_back >= WRITE_BACK_BYTES:
            self._bytes_since_write_back = 0
            _start_write_back(self._file.fileno())

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        self._crc_thread.shutdown()
        with self._file:
            if self._write_error:
                raise self._write_error
            self._file.flush()
            os.fsync(self._file.fileno())


def _start_write_back(descriptor: int) -> None:
    """Have Linux start writing what is new in the file, and free the pages that it has written.

    The disk then works during the save rather than in its last sync, and the checkpoint does not
    push the dataset out of the page cache. This is only advice: the sync reports any failure.
    """
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def write_file(path: Path, data: bytes) -> Checksum:
    """Write `data` to `path`, wait until it is on the disk, and return its checksum."""
    with ChecksummedFile(path) as file:
        file.write(data)
    return file.checksum


def find_damage(path: Path, expected: Checksum) -> str | None:
    """Return a message that says how the file is damaged, or None if it matches `expected`."""
    crc = 0
    try:
        size = path.stat().st_size
        if size != expected.size:
            return f"{path} has {size:,} bytes instead of {expected.size:,}"
        with path.open("rb", buffering=0) as file:
            while data := file.read(READ_BYTES):
                crc = zlib.crc32(data, crc)
    except OSError as error:
        return describe_read_error(error, path)
    if crc != expected.crc32:
        return f"{path} does not match its checksum"
    return None


def describe_read_error(error: OSError, path: Path) -> str:
    """Return a message for the damage that `error`, from reading `path`, has revealed.

    Some errors, such as a missing permission, leave open whether the file is damaged. Those raise
    UserError, because falling back to an earlier checkpoint could throw good work away.
    """
    if error.errno in (errno.ENOENT, errno.ENOTDIR):
        return f"{path} is missing"
    if error.errno in (errno.EIO, errno.EISDIR):
        return f"{path} cannot be read ({error.strerror})"
    raise UserError(f"cannot read {path}: {error.strerror}; make it readable and start again")
