"""Dropout masks that depend on keys and positions only."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megasel.rng.streams import BitStream

# Each element of a mask is decided by 16 random bits.
LEVELS = 1 << 16


class Span(NamedTuple):
    """A stretch of the stream `key`, which has `length` elements from position `start` on."""

    key: int
    start: int
    length: int


@dataclass(frozen=True)
class DropoutRate:
    """A probability rounded to 16 bits, so that one 64-bit draw decides four elements."""

    probability: float

    @cached_property
    def threshold(self) -> int:
        """An element is dropped if its random bits are below this."""
        return min(round(self.probability * LEVELS), LEVELS - 1)

    @cached_property
    def scale(self) -> float:
        """The factor that keeps the mean unchanged, at the rounded probability."""
        return LEVELS / (LEVELS - self.threshold)

    def __bool__(self) -> bool:
        return self.threshold > 0


def keep_mask(
    spans: Sequence[Span], rate: DropoutRate, device: torch.device, shape: Sequence[int] = ()
) -> Tensor:
    """Draw the spans end to end, with 1 to keep an element and 0 to drop it.

    The mask's type is uint8, which converts to floating point faster than bool.
    """
    shape = shape or (sum(span.length for span in spans),)
    mask = torch.empty(shape, dtype=torch.uint8, device=device)
    if mask.is_cuda:
        from megasel.rng.triton_mask import fill_spans

        fill_spans(mask, spans, rate.threshold)
    elif mask.is_cpu:
        stream = BitStream()
        flat = mask.numpy().reshape(-1).view(np.bool_)
        filled = 0
        for span in spans:
            bits = stream.read(span.key, span.start, span.length, np.uint16)
            np.greater_equal(bits, rate.threshold, out=flat[filled : filled + span.length])
            filled += span.length
    return mask


def spans_across(keys: Sequence[int], per_key: int, start: int, length: int) -> list[Span]:
    """Lay `per_key` elements of each stream end to end, and return the spans of a range of them."""
    stop_index = -(-(start + length) // per_key)  # The division rounds up.
    spans = []
    for index in range(start // per_key, stop_index):
        first = max(start - index * per_key, 0)
        stop = min(start + length - index * per_key, per_key)
        spans.append(Span(keys[index], first, stop - first))
    return spans
