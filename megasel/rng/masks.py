"""Dropout masks that depend on keys and positions only."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megasel.rng.streams import BitStream

LEVELS = 1 << 16


class Span(NamedTuple):
    """`length` elements of the stream `key`, from position `start`."""

    key: int
    start: int
    length: int


@dataclass(frozen=True)
class DropoutRate:
    """A probability rounded to 16 bits, so that one 64-bit draw decides four elements."""

    probability: float

    @property
    def threshold(self) -> int:
        return min(round(self.probability * LEVELS), LEVELS - 1)

    @property
    def scale(self) -> float:
        """What keeps the mean unchanged, at the rounded probability."""
        return LEVELS / (LEVELS - self.threshold)

    def __bool__(self) -> bool:
        return self.threshold > 0


def keep_mask(spans: Sequence[Span], rate: DropoutRate, device: torch.device) -> Tensor:
    """The spans end to end, as uint8: 1 to keep, 0 to drop. It converts faster than bool."""
    mask = torch.empty(sum(span.length for span in spans), dtype=torch.uint8, device=device)
    parts = zip(spans, mask.split([span.length for span in spans]), strict=True)
    if device.type == "cuda":
        from megasel.rng.triton_mask import fill_mask

        for span, part in parts:
            fill_mask(part, span.key, span.start, rate.threshold)
    elif device.type == "cpu":
        stream = BitStream()
        for span, part in parts:
            bits = stream.read(*span, np.uint16)
            np.greater_equal(bits, rate.threshold, out=part.numpy().view(np.bool_))
    return mask


def spans_across(keys: Sequence[int], per_key: int, start: int, length: int) -> list[Span]:
    """Cut a range out of streams laid end to end, `per_key` elements of each."""
    spans = []
    for index, key in enumerate(keys):
        first = max(start - index * per_key, 0)
        last = min(start + length - index * per_key, per_key)
        if first < last:
            spans.append(Span(key, first, last - first))
    return spans
