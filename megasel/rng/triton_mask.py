"""The dropout mask on CUDA: one Philox block decides eight elements."""

import triton
import triton.language as tl
from torch import Tensor

COUNTERS_PER_PROGRAM = 512


@triton.jit(do_not_specialize=["seed", "first_counter", "threshold"])
def mask_kernel(  # type: ignore[no-untyped-def]
    mask, seed, first_counter, skip, length, threshold, COUNTERS: tl.constexpr
):
    counter = tl.program_id(0).to(tl.int64) * COUNTERS + tl.arange(0, COUNTERS)
    word0, word1, word2, word3 = tl.randint4x(seed, first_counter + counter)
    lane = tl.arange(0, 8)[None, :]
    low = tl.where(lane < 2, word0[:, None], word1[:, None])
    high = tl.where(lane < 6, word2[:, None], word3[:, None])
    word = tl.where(lane < 4, low, high)
    bits = tl.where(lane % 2 == 0, word, word >> 16) & 0xFFFF
    index = counter[:, None] * 8 + lane - skip
    keep = bits.to(tl.int32) >= threshold
    tl.store(mask + index, keep.to(tl.uint8), mask=(index >= 0) & (index < length))


def fill_mask(mask: Tensor, key: int, start: int, threshold: int) -> None:
    """Fill `mask` from position `start` of the stream `key`. Only scalars go to the device."""
    # With bit 62 set every seed is an int64, so that there is one compiled variant.
    seed = key % (1 << 62) + (1 << 62)
    first_counter, skip = divmod(start, 8)
    programs = triton.cdiv(skip + mask.numel(), 8 * COUNTERS_PER_PROGRAM)
    mask_kernel[(programs,)](
        mask, seed, first_counter, skip, mask.numel(), threshold, COUNTERS_PER_PROGRAM
    )
