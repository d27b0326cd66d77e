"""Blocks to and from Distributed Checkpoint's own files, which its own tools can read."""

import io
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from megasel.checkpoint.blocks import Block
from megasel.checkpoint.checksums import Checksum, SummedFile
from megasel.checkpoint.planners import BlockSavePlanner, plan_reads
from megasel.checkpoint.stored import StoredBlock
from megasel.errors import UserError
from megasel.torch_private import place_in_checkpoint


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


def write_blocks(
    folder: Path, blocks: Sequence[Block], group: dist.ProcessGroup
) -> dict[str, Checksum]:
    """The files that this rank wrote. Any rank's OSError is raised on all of `group`."""
    files = _SummingFileSystem()
    writer, planner = _Writer(folder, files), BlockSavePlanner(blocks)
    try:
        dcp.save({}, storage_writer=writer, planner=planner, process_group=group)
    except dcp.CheckpointException as error:
        raise error.failures[min(error.failures)][0] from None
    return files.checksums


def read_blocks(folder: Path, metadata: dcp.Metadata, blocks: Sequence[Block]) -> None:
    """Fill `blocks` in place. Each rank reads on its own.

    torch's reader would load each stored block whole, however little of it this rank needs.
    """
    where = ""
    try:
        by_file = defaultdict(list)
        for read in plan_reads(blocks, metadata):
            name, start, length = place_in_checkpoint(metadata, read.source)
            by_file[name].append((start, length, read))
        for name, reads in by_file.items():
            where = f"{name}: "
            with (folder / name).open("rb") as file:
                for start, length, read in sorted(reads, key=itemgetter(0)):
                    where = f"{read.source.fqn} in {name}: "
                    StoredBlock(file, start, length).copy_to(read.target, read.offset)
    except Exception as error:  # A bad archive or pickle can raise nearly anything.
        # torch's further sentences advise turning `weights_only` off.
        detail = str(error).split(". ")[0]
        raise UserError(f"cannot load {folder}: {where}{detail}; use another checkpoint") from None
