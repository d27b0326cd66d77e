"""Reading a part of one stored block without ever holding the block whole.

A stored block is what `torch.save` writes: an uncompressed zip archive, in which one record
describes the tensor and another has its values.
"""

import io
import math
import struct
import sys
import zipfile
from collections.abc import Sequence
from typing import IO, Any, cast

import torch
from torch import Tensor

# The host buffer that values pass through. A memory map would need none, but would turn a
# failing disk into SIGBUS.
BUFFER_BYTES = 1 << 20
# A zip record's header ends with the lengths of the two fields between it and the data.
RECORD_HEADER = struct.Struct("<26xHH")


class _Window(io.RawIOBase):
    """`length` bytes of `file` from `start` on, as a file of their own."""

    def __init__(self, file: io.BufferedIOBase, start: int, length: int) -> None:
        self._file, self._start, self._length, self._at = file, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._length)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._at)
        count = self._file.readinto(memoryview(buffer)[: max(0, self._length - self._at)])
        self._at += count
        return count

    def bytes_at(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self.seek(offset)
        if self.readinto(data) < size:
            raise ValueError("it is cut short")
        return data


class StoredBlock:
    """The block at `start` of `file`. If it is damaged, nearly any exception may be raised."""

    def __init__(self, file: io.BufferedIOBase, start: int, length: int) -> None:
        self._window = window = _Window(file, start, length)
        with zipfile.ZipFile(window) as archive:
            order, values = (archive.getinfo(f"archive/{name}") for name in ("byteorder", "data/0"))
        # First, since torch.load crashes when it swaps the bytes of a meta tensor.
        own = sys.byteorder.encode()
        if order.file_size != len(own) or window.bytes_at(self._start_of(order), len(own)) != own:
            raise ValueError("it has another byte order than this machine")
        window.seek(0)
        meta = torch.load(cast(IO[bytes], window), map_location="meta", weights_only=True)
        is_plain = isinstance(meta, Tensor) and meta.is_contiguous() and not meta.storage_offset()
        if not is_plain or meta.nbytes != values.file_size:
            raise ValueError("it is not one contiguous tensor")
        self._shape, self._dtype, self._values = meta.shape, meta.dtype, self._start_of(values)

    def copy_to(self, target: Tensor, offset: Sequence[int]) -> None:
        """Fill `target` with the part at `offset`."""
        ends = [at + size for at, size in zip(offset, target.shape, strict=True)]
        if any(end > size for end, size in zip(ends, self._shape, strict=True)):
            raise ValueError("it is smaller than the metadata says")
        row_bytes = math.prod(self._shape[1:]) * self._dtype.itemsize
        step = max(1, BUFFER_BYTES // row_bytes)
        columns = tuple(map(slice, offset[1:], ends[1:]))
        for row in range(0, len(target), step):
            part, start = target[row : row + step], self._values + (offset[0] + row) * row_bytes
            data = self._window.bytes_at(start, len(part) * row_bytes)
            rows = torch.frombuffer(data, dtype=self._dtype).view(-1, *self._shape[1:])
            # A blocking copy converts on the host. A GPU needs a temporary only for a strided
            # `part`, and of its size.
            part.copy_(rows[:, *columns])

    def _start_of(self, record: zipfile.ZipInfo) -> int:
        if record.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it is compressed")
        header = self._window.bytes_at(record.header_offset, RECORD_HEADER.size)
        return record.header_offset + RECORD_HEADER.size + sum(RECORD_HEADER.unpack(header))
