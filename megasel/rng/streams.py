"""Seekable streams of random bits on the host."""

from typing import Any

import numpy as np
import torch
from numpy.random.bit_generator import ISeedSequence
from numpy.typing import NDArray
from torch import Tensor

# The most values that `fill_normal` draws at once.
NORMAL_BATCH = 1 << 20
# The scratch space of each such value: its random bits, and a float64.
SCRATCH_BYTES = 4 + 8
# If fewer values than this lie between two rows, drawing and discarding them beats a jump.
SHORTEST_JUMP = 1 << 10
# The values between rows take memory too, so at most this many are drawn at once.
MOST_VALUES_PER_READ = 1 << 16


class _NoSeed(ISeedSequence):
    """A seed that takes no time. `BitStream.read` sets the generator's whole state anyway.

    Hashing a real seed would take as long as drawing a small mask.
    """

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> NDArray:
        return np.zeros(n_words, dtype)


class BitStream:
    """Reads any stretch of any key's stream.

    It uses NumPy, because a torch.Generator can neither seek nor take a 128-bit seed.
    """

    def __init__(self) -> None:
        self._generator = np.random.PCG64DXSM(_NoSeed())  # type: ignore[arg-type]

    def read(self, key: int, start: int, count: int, dtype: type[np.unsignedinteger]) -> NDArray:
        """Return `count` values of the stream `key`, from the value at `start` on."""
        per_word = 8 // np.dtype(dtype).itemsize
        first_word, skip = divmod(start, per_word)
        self._generator.state = {
            "bit_generator": "PCG64DXSM",
            "state": {"state": key, "inc": (key >> 64) * 2 + 1},
            "has_uint32": 0,
            "uinteger": 0,
        }
        self._generator.advance(first_word)
        words = self._generator.random_raw(-(-(skip + count) // per_word))
        return words.view(dtype)[skip : skip + count]

    def read_rows(self, key: int, start: int, stride: int, out: NDArray[np.uint32]) -> None:
        """Fill row r of `out` with the 32-bit values from `start + r * stride` on."""
        rows, width = out.shape
        if stride - width < SHORTEST_JUMP:
            step = max(1, MOST_VALUES_PER_READ // stride)
            for row in range(0, rows, step):
                count = min(step, rows - row)
                bits = self.read(key, start + row * stride, count * stride, np.uint32)
                out[row : row + count] = bits.reshape(count, stride)[:, :width]
            return
        out[0] = self.read(key, start, width, np.uint32)
        for row in range(1, rows):
            row_start = start + row * stride
            previous_end = row_start - stride + width
            # A word holds two values. Jump from the end of the row before, without seeding again.
            self._generator.advance(row_start // 2 - (previous_end + 1) // 2)
            skip = row_start % 2
            words = self._generator.random_raw((skip + width + 1) // 2)
            out[row] = words.view(np.uint32)[skip : skip + width]


def fill_normal(piece: Tensor, key: int, offset: tuple[int, ...], columns: int, std: float) -> None:
    """Fill `piece` with its part of a matrix of normal values, which the stream `key` decides.

    The whole matrix has `columns` columns, and the piece starts at the row and column in `offset`.
    """
    stream = BitStream()
    first_row, first_column = offset
    rows, width = piece.shape
    # Scratch space counts against a memory budget, so it takes a quarter of the piece at most.
    step = max(1, min(NORMAL_BATCH, piece.nbytes // 4 // SCRATCH_BYTES) // width)
    scratch = piece.new_empty((step, width), dtype=torch.float64)
    for row in range(0, rows, step):
        bits = np.empty((min(step, rows - row), width), np.uint32)
        stream.read_rows(key, (first_row + row) * columns + first_column, columns, bits)
        # This subtracts 2**31, since torch has little support for unsigned types.
        bits ^= np.uint32(1 << 31)
        values = scratch[: len(bits)]
        # The copy does not wait, so the host draws the next bits while the device works on these.
        values.copy_(torch.from_numpy(bits.view(np.int32)).to(piece.device, non_blocking=True))
        # Make them uniform between 0 and 1, which is exact, and then normal by the inverse CDF.
        values.add_(2**31 + 0.5).mul_(2**-32)
        torch.special.ndtri(values, out=values)
        piece[row : row + len(bits)] = values.mul_(std)
