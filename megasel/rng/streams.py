"""Seekable streams of random bits on the host."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Bounds the float64 scratch space of `fill_normal`, which counts against a memory budget.
NORMAL_BATCH = 1 << 15


class BitStream:
    """Reads any stretch of any key's stream. torch.Generator can neither seek nor take 128 bits."""

    def __init__(self) -> None:
        self._generator = np.random.PCG64DXSM(0)

    def read(self, key: int, start: int, count: int, dtype: type[np.unsignedinteger]) -> NDArray:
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


def fill_normal(piece: Tensor, key: int, offset: tuple[int, ...], columns: int, std: float) -> None:
    """Fill `piece`, the block at `offset` of a random matrix with `columns` columns."""
    stream = BitStream()
    rows, width = piece.shape
    step = max(1, NORMAL_BATCH // width)
    for row in range(0, rows, step):
        count = min(step, rows - row)
        start = (offset[0] + row) * columns + offset[1]
        if width == columns:
            bits = stream.read(key, start, count * width, np.uint32)
        else:
            starts = range(start, start + count * columns, columns)
            bits = np.concatenate([stream.read(key, at, width, np.uint32) for at in starts])
        values = torch.from_numpy((bits + 0.5) / 2**32).to(piece.device)
        torch.special.ndtri(values, out=values)
        piece[row : row + count] = values.mul_(std).view(count, width)
