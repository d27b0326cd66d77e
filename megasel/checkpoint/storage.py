"""Blocks to and from Distributed Checkpoint's own files, which its own tools can read."""

import io
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from megasel.checkpoint.blocks import Block
from megasel.checkpoint.checksums import Checksum, SummedFile
from megasel.checkpoint.planners import BlockLoadPlanner, BlockSavePlanner
from megasel.errors import UserError


class _SummingFileSystem(FileSystem):
    def __init__(self) -> None:
        self.checksums: dict[str, Checksum] = {}

    @contextmanager
    def create_stream(self, path: str | os.PathLike, mode: str) -> Iterator[io.IOBase]:
        with SummedFile(Path(path)) as file:
            yield file
        self.checksums[Path(path).name] = file.checksum

    def rename(self, path: str | os.PathLike, new_path: str | os.PathLike) -> None:
        super().rename(path, new_path)
        self.checksums[Path(new_path).name] = self.checksums.pop(Path(path).name)


class _Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Path, files: FileSystem) -> None:
        # SummedFile syncs. Copying ahead would open a CUDA context on GPU 0 from a new thread.
        super().__init__(folder, sync_files=False, per_thread_copy_ahead=0)
        self.fs = files

    def storage_meta(self) -> None:
        """It would pickle the folder's temporary name, as a class that varies with Python."""


class _Reader(dcp.FileSystemReader):
    """Given its metadata, it unpickles nothing but tensors, with `weights_only`."""

    def __init__(self, folder: Path, metadata: dcp.Metadata) -> None:
        super().__init__(folder)
        self._metadata = metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata


def write_blocks(
    folder: Path, blocks: Sequence[Block], group: dist.ProcessGroup
) -> dict[str, Checksum]:
    """The files that this rank wrote. Any rank's OSError is raised on all of `group`."""
    files = _SummingFileSystem()
    writer, planner = _Writer(folder, files), BlockSavePlanner(blocks)
    try:
        dcp.save({}, storage_writer=writer, planner=planner, process_group=group)
    except dcp.CheckpointException as error:
        raise _first_cause(error) from None
    return files.checksums


def read_blocks(folder: Path, metadata: dcp.Metadata, blocks: Sequence[Block]) -> None:
    """Fill `blocks` in place. Each rank reads on its own."""
    reader, planner = _Reader(folder, metadata), BlockLoadPlanner(blocks, metadata)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load({}, storage_reader=reader, planner=planner, no_dist=True)
    except dcp.CheckpointException as error:
        cause = _first_cause(error)
        if not isinstance(cause, Exception):
            raise cause from None
        # torch's further sentences advise turning `weights_only` off.
        detail = str(cause).split(". ")[0]
        raise UserError(f"cannot load {folder}: {detail}; use another checkpoint") from None


def _first_cause(error: dcp.CheckpointException) -> BaseException:
    return error.failures[min(error.failures)][0]
