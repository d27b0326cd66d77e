"""A copy of a rank's blocks in host memory, which is written out while training goes on."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from megasel.checkpoint.blocks import Block
from megasel.config.sizes import format_size
from megasel.device.kernels import synchronize
from megasel.errors import UserError


class Staging:
    """Allocated and touched at the start, so that no save waits for pages or finds none."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._device, self._is_pinned = device, False
        problem = UserError(
            f"--async-save cannot get {format_size(size)} of host memory for this rank's copy of "
            "its state; ask for more memory, or drop the flag"
        )
        try:
            self._memory = np.ones(size, np.uint8)
        except MemoryError:
            raise problem from None
        if device.type == "cuda" and size:
            # torch's own pinned allocator would round the size up to a power of two.
            if int(torch.cuda.cudart().cudaHostRegister(self._memory.ctypes.data, size, 0)):
                raise problem
            self._is_pinned = True

    def copy(self, blocks: Sequence[Block]) -> list[Block]:
        """Valid until the next call."""
        copies, start = [], 0
        for block in blocks:
            source, end = block.tensor, start + block.tensor.nbytes
            copy = torch.from_numpy(self._memory[start:end]).view(source.dtype).view(source.shape)
            copies.append(dataclasses.replace(block, tensor=copy.copy_(source, non_blocking=True)))
            start = end
        synchronize(self._device)
        return copies

    def close(self) -> None:
        if self._is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self._memory.ctypes.data)
            self._is_pinned = False
