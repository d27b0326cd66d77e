"""Writing and reading blocks in the format of torch's Distributed Checkpoint.

Each rank writes its blocks one after another into a file of its own. A pickle, `.metadata`, says
which block lies where. torch's own tools can read these files.

torch writes them, and works out which stored blocks a loading rank needs. The reading is done
here, for two reasons. torch's reader runs any code that `.metadata` names. It also holds each
stored block whole, however little of it a rank needs, which could exceed a memory budget.
"""

import io
import math
import os
import pickle
import struct
import sys
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    DefaultSavePlanner,
    Metadata,
    SavePlan,
    TensorStorageMetadata,
    WriteItem,
)
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from megasel.checkpoint.blocks import Block
from megasel.checkpoint.checksums import Checksum, ChecksummedFile
from megasel.checkpoint.manifest import METADATA, DamageError
from megasel.errors import UserError
from megasel.torch_private import place_in_checkpoint

# The names that `.metadata` may ask for, by module: records of plain values, and the look-up of a
# tensor layout by its name. Some are private to torch, but they are part of the stored format.
ALLOWED_IN_METADATA = {
    "torch": {"Size", "float32", "float64"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}
# Loaded values pass through a host buffer of this size. A memory map would need no buffer, but
# would turn a failing disk into SIGBUS.
READ_BUFFER_BYTES = 1 << 20
# The header of a zip entry ends with the lengths of the two fields between it and the data.
ZIP_ENTRY_HEADER = struct.Struct("<26xHH")


def _blocks_by_index(blocks: Sequence[Block]) -> dict[MetadataIndex, Block]:
    """Return `blocks` by the keys under which Distributed Checkpoint knows them."""
    return {MetadataIndex(block.key, block.offset): block for block in blocks}


def _as_chunk(block: Block) -> ChunkStorageMetadata:
    """Return the offset and size of `block`. Distributed Checkpoint calls a block a chunk."""
    return ChunkStorageMetadata(torch.Size(block.offset), block.tensor.shape)


def _stored_elements(tensor: TensorStorageMetadata) -> int:
    return sum(chunk.sizes.numel() for chunk in tensor.chunks)


# Writing


def write_blocks(
    folder: Path, blocks: Sequence[Block], group: dist.ProcessGroup
) -> dict[str, Checksum]:
    """Write this rank's `blocks`, and return the checksums of the files that it wrote, by name.

    Every rank of `group` must call this. Together, their blocks must hold each element of each
    tensor exactly once. An OSError on any rank is raised on all of them.
    """
    file_system = _ChecksummingFileSystem()
    writer = _Writer(folder, file_system)
    planner = _BlockSavePlanner(blocks)
    try:
        dcp.save({}, storage_writer=writer, planner=planner, process_group=group)
    except dcp.CheckpointException as error:
        first_failed_rank = min(error.failures)
        cause, _traceback = error.failures[first_failed_rank]
        raise cause from None
    return file_system.checksums


class _ChecksummingFileSystem(FileSystem):
    """The local file system, noting the checksum of each file that torch writes to it."""

    def __init__(self) -> None:
        self.checksums: dict[str, Checksum] = {}

    @contextmanager
    def create_stream(self, path: str | os.PathLike, mode: str) -> Iterator[io.IOBase]:
        with ChecksummedFile(Path(path)) as file:
            yield file
        self.checksums[Path(path).name] = file.checksum

    def rename(self, path: str | os.PathLike, new_path: str | os.PathLike) -> None:
        super().rename(path, new_path)
        self.checksums[Path(new_path).name] = self.checksums.pop(Path(path).name)


class _Writer(dcp.FileSystemWriter):
    """torch's writer, working through the given file system."""

    def __init__(self, folder: Path, file_system: FileSystem) -> None:
        # A ChecksummedFile syncs itself. Copying ahead would open a CUDA context on GPU 0 from a
        # new thread.
        super().__init__(folder, sync_files=False, per_thread_copy_ahead=0)
        self.fs = file_system

    def storage_meta(self) -> None:
        """Store nothing about the folder.

        torch would pickle the folder's temporary path, whose class varies with Python's version.
        """


class _BlockSavePlanner(DefaultSavePlanner):
    """Tells Distributed Checkpoint to save a list of blocks instead of a state dict."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._blocks = _blocks_by_index(blocks)

    def create_local_plan(self) -> SavePlan:
        items = []
        for index, block in self._blocks.items():
            properties = TensorProperties(block.tensor.dtype)
            data = TensorWriteData(_as_chunk(block), properties, torch.Size(block.shape))
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        """Join the ranks' plans, and check that their blocks add up to each tensor."""
        plans, metadata = create_default_global_save_plan(all_plans)
        for key, tensor in metadata.state_dict_metadata.items():
            assert isinstance(tensor, TensorStorageMetadata)
            held = _stored_elements(tensor)
            assert held == tensor.size.numel(), f"the ranks hold {held} elements of {key}"
        return plans, metadata

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        tensor = self._blocks[write_item.index].tensor
        # The writer would clone a view, and keep the clone to the end. A round trip through NumPy
        # makes the same memory a storage of its own, which is not cloned.
        return torch.from_numpy(tensor.numpy()) if tensor.is_cpu else tensor


# Reading the metadata


def read_metadata(folder: Path) -> Metadata:
    """Return a checkpoint's `.metadata`, without running any code that it names."""
    path = folder / METADATA
    try:
        with path.open("rb") as file:
            metadata = _RestrictedUnpickler(file).load()
    except Exception as error:  # A bad pickle can raise nearly anything.
        raise DamageError(f"{path} cannot be used ({error})") from None
    if not isinstance(metadata, Metadata):
        raise DamageError(f"{path} is not Distributed Checkpoint's metadata")
    return metadata


class _RestrictedUnpickler(pickle.Unpickler):
    """Refuses every class and function that is not in ALLOWED_IN_METADATA."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in ALLOWED_IN_METADATA.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not allowed")
        return super().find_class(module, name)


def check_metadata(folder: Path, files: Collection[str]) -> None:
    """Raise DamageError unless `.metadata` describes whole tensors that are stored in `files`.

    `files` are the names of those files whose checksums have been verified.
    """
    metadata = read_metadata(folder)
    try:
        for key in metadata.state_dict_metadata:
            _check_stored_tensor(metadata, key, files)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DamageError(f"{folder / METADATA} cannot be used ({error})") from None


def _check_stored_tensor(metadata: Metadata, key: str, files: Collection[str]) -> None:
    """Raise ValueError unless the blocks of `key` add up to it, and lie in it and in `files`."""
    tensor = metadata.state_dict_metadata[key]
    if not (isinstance(key, str) and isinstance(tensor, TensorStorageMetadata)):
        raise ValueError(f"{key} is not a tensor")
    if _stored_elements(tensor) != tensor.size.numel():
        raise ValueError(f"the blocks of {key} do not add up to it")
    if len({chunk.offsets for chunk in tensor.chunks}) < len(tensor.chunks):
        raise ValueError(f"it lists a block of {key} twice")
    for chunk in tensor.chunks:
        for start, length, size in zip(chunk.offsets, chunk.sizes, tensor.size, strict=True):
            if not 0 <= start <= start + length <= size:
                raise ValueError(f"a block of {key} lies outside it")
        name = _locate(metadata, MetadataIndex(key, chunk.offsets)).file_name
        if name not in files:
            raise ValueError(f"{key} is in {name!r}, which is no file of this checkpoint")


class _Location(NamedTuple):
    """The bytes of a file that hold one stored block."""

    file_name: str
    start: int
    length: int


def _locate(metadata: Metadata, block: MetadataIndex) -> _Location:
    return _Location(*place_in_checkpoint(metadata, block))


# Reading blocks


def read_blocks(folder: Path, metadata: Metadata, blocks: Sequence[Block]) -> None:
    """Fill the tensors of `blocks` in place. Each rank reads on its own, with no collective."""
    # For the error message: the file and the tensor that are being read.
    where = ""
    try:
        reads_by_file = defaultdict(list)
        for read in _plan_reads(blocks, metadata):
            reads_by_file[read.source.file_name].append(read)
        for name, reads in reads_by_file.items():
            where = f"{name}: "
            with (folder / name).open("rb") as file:
                for read in sorted(reads, key=lambda each: each.source.start):
                    where = f"{read.key} in {name}: "
                    stored = StoredBlock(file, read.source.start, read.source.length)
                    stored.copy_to(read.target, read.offset)
    except Exception as error:  # A bad archive or pickle can raise nearly anything.
        # Only the first sentence is shown, since torch goes on to advise `weights_only=False`.
        detail = str(error).split(". ")[0]
        raise UserError(f"cannot load {folder}: {where}{detail}; use another checkpoint") from None


class _Read(NamedTuple):
    """A copy of one part of a stored block into a view of a live tensor."""

    key: str
    source: _Location
    # Where the part starts within the stored block, in each dimension.
    offset: Sequence[int]
    target: Tensor


def _plan_reads(blocks: Sequence[Block], metadata: Metadata) -> Iterator[_Read]:
    """Yield the reads that fill `blocks`, or raise ValueError if the checkpoint lacks a part."""
    blocks_by_index = _blocks_by_index(blocks)
    blocks_by_key = defaultdict(list)
    for block in blocks_by_index.values():
        blocks_by_key[block.key].append(block)

    for key, wanted in blocks_by_key.items():
        stored = metadata.state_dict_metadata.get(key)
        shape = wanted[0].shape
        if not isinstance(stored, TensorStorageMetadata) or stored.size != shape:
            raise ValueError(f"it has no tensor {key} of shape {list(shape)}")
        # This is the resharding: each item is an overlap of a wanted block with a stored one.
        items = create_read_items_for_chunk_list(key, stored, [_as_chunk(each) for each in wanted])
        found_elements = sum(item.lengths.numel() for item in items)
        if found_elements != sum(block.tensor.numel() for block in wanted):
            raise ValueError(f"it has only a part of {key}")
        for item in items:
            part = _slices(item.dest_offsets, item.lengths)
            target = blocks_by_index[item.dest_index].tensor[part]
            yield _Read(key, _locate(metadata, item.storage_index), item.storage_offsets, target)


def _slices(offsets: Sequence[int], lengths: Sequence[int]) -> tuple[slice, ...]:
    """Return the index of the part of a tensor that starts at `offsets` and has `lengths`."""
    pairs = zip(offsets, lengths, strict=True)
    return tuple(slice(start, start + length) for start, length in pairs)


class StoredBlock:
    """One block in a checkpoint's file, of which any part can be read without holding it whole.

    A stored block is what `torch.save` writes: an uncompressed zip archive, in which one entry
    describes the tensor and another has its values. If the block is damaged, nearly any exception
    may be raised.
    """

    def __init__(self, file: io.BufferedIOBase, start: int, length: int) -> None:
        """Open the block that takes up `length` bytes of `file` from `start` on."""
        self._archive = _FileRange(file, start, length)
        with zipfile.ZipFile(self._archive) as entries:
            byte_order_entry = entries.getinfo("archive/byteorder")
            values_entry = entries.getinfo("archive/data/0")
        # This comes first, since torch.load crashes when it swaps the bytes of a meta tensor.
        if not self._holds(byte_order_entry, sys.byteorder.encode()):
            raise ValueError("it has another byte order than this machine")

        # Loading to the meta device gives the shape and the dtype, and reads no values.
        self._archive.seek(0)
        meta = torch.load(cast(IO[bytes], self._archive), map_location="meta", weights_only=True)
        is_plain = isinstance(meta, Tensor) and meta.is_contiguous() and not meta.storage_offset()
        if not is_plain or meta.nbytes != values_entry.file_size:
            raise ValueError("it is not one contiguous tensor")
        self._shape = meta.shape
        self._dtype = meta.dtype
        self._values_start = self._data_start(values_entry)

    def copy_to(self, target: Tensor, offset: Sequence[int]) -> None:
        """Fill `target` with the part of the block that starts at `offset`, some rows at a time."""
        part = _slices(offset, target.shape)
        if any(span.stop > size for span, size in zip(part, self._shape, strict=True)):
            raise ValueError("it is smaller than the metadata says")
        row_shape = self._shape[1:]
        row_bytes = math.prod(row_shape) * self._dtype.itemsize
        rows_per_read = max(1, READ_BUFFER_BYTES // row_bytes)
        columns = part[1:]
        for row in range(0, len(target), rows_per_read):
            target_rows = target[row : row + rows_per_read]
            start = self._values_start + (offset[0] + row) * row_bytes
            data = self._archive.read_exactly(start, len(target_rows) * row_bytes)
            stored_rows = torch.frombuffer(data, dtype=self._dtype).view(-1, *row_shape)
            # A blocking copy converts the dtype on the host. A GPU needs a temporary only if
            # `target_rows` is strided, and then only one of that size.
            target_rows.copy_(stored_rows[:, *columns])

    def _holds(self, entry: zipfile.ZipInfo, expected: bytes) -> bool:
        """Return whether the data of a zip entry is exactly `expected`."""
        if entry.file_size != len(expected):
            return False
        return self._archive.read_exactly(self._data_start(entry), len(expected)) == expected

    def _data_start(self, entry: zipfile.ZipInfo) -> int:
        """Return where the data of a zip entry starts within the archive."""
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it is compressed")
        header = self._archive.read_exactly(entry.header_offset, ZIP_ENTRY_HEADER.size)
        name_length, extra_length = ZIP_ENTRY_HEADER.unpack(header)
        return entry.header_offset + ZIP_ENTRY_HEADER.size + name_length + extra_length


class _FileRange(io.RawIOBase):
    """Presents `length` bytes of `file`, from `start` on, as a file of their own."""

    def __init__(self, file: io.BufferedIOBase, start: int, length: int) -> None:
        self._file = file
        self._start = start
        self._length = length
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += self._length
        self._position = max(0, offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        remaining = max(0, self._length - self._position)
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer)[:remaining])
        self._position += count
        return count

    def read_exactly(self, offset: int, size: int) -> bytearray:
        """Return `size` bytes from `offset` on, or raise ValueError if there are fewer."""
        data = bytearray(size)
        self.seek(offset)
        if self.readinto(data) < size:
            raise ValueError("it is cut short")
        return data
