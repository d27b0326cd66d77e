"""A rank's weights and optimizer state, cut into blocks for saving and loading.

A block is a rectangular part of a whole, unpadded tensor. It says nothing of the parallel layout
that it came from, so a checkpoint can be loaded under any other.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megasel.device.kernels import synchronize
from megasel.errors import UserError
from megasel.parallel.layout import Weight
from megasel.sizes import format_size

WEIGHT_PREFIX = "model."
# Blocks are kept small, because a GPU's block is copied to the host whole to be saved, and
# torch's own tools read it whole.
MAX_BLOCK_BYTES = 32 << 20

# Adam's state, by the weight's name and then by the moment's, such as "exp_avg".
Moments = Mapping[str, Mapping[str, Tensor]]


@dataclass(frozen=True, eq=False)
class Block:
    """A rectangular part of one of a checkpoint's tensors."""

    # The name and the shape of the whole tensor.
    key: str
    shape: tuple[int, ...]
    # Where the part starts in each dimension, and its values.
    offset: tuple[int, ...]
    tensor: Tensor


def blocks_of(weights: Iterable[Weight], moments: Moments | None) -> list[Block]:
    """Return this rank's parts of `weights`, and of their `moments` if those are given.

    A buffer has no moments. The blocks are views of the live tensors. FSDP2 may move a shard, so do
    not keep them across a training step.
    """
    blocks: list[Block] = []
    for weight in weights:
        blocks += _cut_into_blocks(WEIGHT_PREFIX + weight.name, weight, weight.local)
        if moments:
            for moment_name, moment in moments.get(weight.name, {}).items():
                key = f"optimizer.{moment_name}.{weight.name}"
                blocks += _cut_into_blocks(key, weight, moment)
    return blocks


def _cut_into_blocks(key: str, weight: Weight, shard: Tensor) -> Iterator[Block]:
    """Cut a tensor that is sharded like `weight` between rows, into blocks of limited size."""
    for piece_offset, piece in weight.pieces(shard):
        rows_per_block = max(1, MAX_BLOCK_BYTES * len(piece) // piece.nbytes)
        for row in range(0, len(piece), rows_per_block):
            offset = (piece_offset[0] + row, *piece_offset[1:])
            yield Block(key, weight.layout.shape, offset, piece[row : row + rows_per_block])


class StagingBuffer:
    """Host memory for a copy of a rank's blocks, which is written out while training goes on.

    The memory is allocated and touched at the start, so that no save waits for pages or finds
    that there are none.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self._device = device
        self._is_pinned = False
        try:
            self._memory = np.ones(size, np.uint8)
        except MemoryError:
            raise _no_host_memory(size) from None
        if device.type == "cuda" and size:
            # torch's own pinned allocator would round the size up to a power of two.
            status = torch.cuda.cudart().cudaHostRegister(self._memory.ctypes.data, size, 0)
            if int(status) != 0:
                raise _no_host_memory(size)
            self._is_pinned = True

    def copy(self, blocks: Sequence[Block]) -> list[Block]:
        """Return copies of `blocks` in host memory. The next call overwrites them."""
        copies = []
        start = 0
        for block in blocks:
            source = block.tensor
            end = start + source.nbytes
            copy = torch.from_numpy(self._memory[start:end]).view(source.dtype).view(source.shape)
            copy.copy_(source, non_blocking=True)
            copies.append(dataclasses.replace(block, tensor=copy))
            start = end
        synchronize(self._device)
        return copies

    def close(self) -> None:
        if self._is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self._memory.ctypes.data)
            self._is_pinned = False


def _no_host_memory(size: int) -> UserError:
    return UserError(
        f"--async-save cannot get {format_size(size)} of host memory for this rank's copy of "
        "its state; ask for more memory, or drop the flag"
    )
