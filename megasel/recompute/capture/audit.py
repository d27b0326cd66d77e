"""Looking for what the dispatcher does not show: hidden writes, and a block's own CUDA streams.

A write through `.data` or by a foreign kernel advances no version counter, so only a checksum can
show it. Checksums read whole tensors, and therefore only some calls of a block are audited. Code
that does these things usually does them in every call, and is found out in the first.
"""

from collections import defaultdict

import torch
from torch import Tensor

from megasel.recompute.capture.operators import Operator
from megasel.torch_private import without_modes

INTEGER_TYPES_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Audit:
    """What the audits of one block have found. Its calls 1, 2, 4, 8 and so on are audited."""

    def __init__(self) -> None:
        self._call_count = 0
        # Whether the running call is audited.
        self.is_due = False
        # By opaque function: the positions of the tensors that it has been seen to overwrite.
        self.overwritten = defaultdict[Operator, set[int]](set)
        # Whether the block computes on a CUDA stream of its own. Backward uses that stream too,
        # so a replay would race with it.
        self.uses_streams = False
        # The stream on which the running call started, if it is audited and on a GPU.
        self._stream: torch.cuda.Stream | None = None

    def start_call(self, device: torch.device) -> None:
        """Count a call of the block, and decide whether it is audited."""
        self._call_count += 1
        self.is_due = self._call_count.bit_count() == 1
        checks_streams = self.is_due and device.type == "cuda"
        self._stream = torch.cuda.current_stream(device) if checks_streams else None

    def check_stream(self) -> None:
        """Note whether the block has changed streams. Call this when autograd saves a tensor."""
        if self._stream is not None:
            self.uses_streams |= torch.cuda.current_stream(self._stream.device) != self._stream


class Checksum:
    """A checksum of a tensor's elements. It stays on their device, and holds no storage."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape = tensor.size()
        self._strides = tensor.stride()
        self._offset = tensor.storage_offset()
        if tensor.itemsize > 8:
            # No integer type is as wide as complex128, so each element is read as two halves.
            self._shape += torch.Size([2])
            self._strides = (*(2 * stride for stride in self._strides), 1)
            self._offset *= 2
        self._dtype = INTEGER_TYPES_BY_SIZE[min(8, tensor.itemsize)]
        self._expected = self._compute(tensor)

    def matches(self, tensor: Tensor) -> Tensor:
        """Return whether the same elements are unchanged in the storage that `tensor` has."""
        with without_modes():
            return (self._compute(tensor) == self._expected).all()

    def _compute(self, tensor: Tensor) -> Tensor:
        """Return the sum, the minimum and the maximum of the elements, read as integers.

        A sum alone would wrap around, and often miss a change such as `x *= 2`.
        """
        with without_modes():
            bits = torch.empty(0, dtype=self._dtype, device=tensor.device)
            bits = bits.set_(tensor.untyped_storage())
            if not self._shape.numel():
                return bits.new_zeros(3)
            bits = bits.as_strided(self._shape, self._strides, self._offset)
            return torch.stack([bits.sum(dtype=self._dtype), bits.amin(), bits.amax()])
