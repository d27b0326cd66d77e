"""Dropout masks on CUDA, each in one launch.

Philox turns a seed and a counter into 128 bits, which decide eight elements. A mask is ALIGNED if
all of its spans start and end at multiples of eight, so that each counter fills one 64-bit word.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

COUNTERS_PER_PROGRAM = 512
# An attention mask is filled row by row, and short rows would leave most of a larger program idle.
COUNTERS_PER_ROW_PROGRAM = 128


@triton.jit
def _decide(first, second, threshold):  # type: ignore[no-untyped-def]
    """Return a byte for each 16 bits of two words: 1 to keep, 0 to drop."""
    return (
        tl.where((first & 0xFFFF).to(tl.int32) >= threshold, 1, 0)
        | tl.where((first >> 16).to(tl.int32) >= threshold, 1 << 8, 0)
        | tl.where((second & 0xFFFF).to(tl.int32) >= threshold, 1 << 16, 0)
        | tl.where((second >> 16).to(tl.int32) >= threshold, 1 << 24, 0)
    ).to(tl.int64)


@triton.jit
def _fill(mask, seed, start, length, threshold, ALIGNED: tl.constexpr, COUNTERS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Fill this program's part of `length` elements of the stream `seed`, from `start` on."""
    counter = tl.program_id(0).to(tl.int64) * COUNTERS + tl.arange(0, COUNTERS)
    word0, word1, word2, word3 = tl.randint4x(seed, start // 8 + counter)
    # Each thread packs its own elements. Moving them between threads takes longer than Philox.
    packed = _decide(word0, word1, threshold) | _decide(word2, word3, threshold) << 32
    if ALIGNED:
        tl.store(mask.to(tl.pointer_type(tl.int64)) + counter, packed, mask=counter < length // 8)
    else:
        lane = tl.arange(0, 8)[None, :]
        index = counter[:, None] * 8 + lane - start % 8
        keep = packed[:, None] >> 8 * lane
        tl.store(mask + index, keep.to(tl.uint8), mask=(index >= 0) & (index < length))


@triton.jit(do_not_specialize=["threshold"])
def spans_kernel(  # type: ignore[no-untyped-def]
    mask, spans, threshold, ALIGNED: tl.constexpr, COUNTERS: tl.constexpr
):
    """Fill the mask from `spans`, whose rows are (seed, start, length, place in the mask)."""
    span = spans + 4 * tl.program_id(1)
    start = tl.load(span + 1)
    length = tl.load(span + 2)
    place = tl.load(span + 3)
    _fill(mask + place, tl.load(span), start, length, threshold, ALIGNED, COUNTERS)


@triton.jit(do_not_specialize=["first_head", "threshold"])
def causal_kernel(  # type: ignore[no-untyped-def]
    mask,
    seeds,
    first_head,
    heads,
    length,
    threshold,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
    COUNTERS: tl.constexpr,
):
    """Fill an attention mask. The grid's axes are part of a row, query, and sample x head."""
    query = tl.program_id(1).to(tl.int64)
    plane = tl.program_id(2).to(tl.int64)
    block = query // BLOCK
    stop = tl.minimum((block + 1) * BLOCK, length)
    seed = tl.load(seeds + block * (tl.num_programs(2) // heads) + plane // heads)
    row = (first_head + plane % heads) * (stop - block * BLOCK) + query % BLOCK
    place = (plane * length + query) * length
    _fill(mask + place, seed, row * stop, stop, threshold, ALIGNED, COUNTERS)


def fill_spans(mask: Tensor, spans: Sequence[tuple[int, int, int]], threshold: int) -> None:
    """Fill `mask` with the spans, each (key, start, length), end to end."""
    rows = []
    place = 0
    for key, start, length in spans:
        rows.append((_seed(key), start, length, place))
        place += length
    is_aligned = all(start % 8 == 0 and length % 8 == 0 for _, start, length in spans)
    longest = max(start % 8 + length for _, start, length in spans)
    grid = (triton.cdiv(longest, 8 * COUNTERS_PER_PROGRAM), len(spans))
    spans_kernel[grid](mask, _table(rows, mask), threshold, is_aligned, COUNTERS_PER_PROGRAM)


def fill_causal(
    mask: Tensor, keys: Sequence[Sequence[int]], first_head: int, block: int, threshold: int
) -> None:
    """Fill an attention mask [sample, head, query, key], in blocks of `block` queries.

    A block's rows are filled only up to its last query, since causal attention reads no more.
    `keys` has a stream for each block and sample, with the positions [head, query, key].
    """
    samples, heads, length, _ = mask.shape
    seeds = _table([list(map(_seed, row)) for row in keys], mask)
    is_aligned = length % 8 == 0 and block % 8 == 0
    # A row that is not aligned may begin with up to seven elements of the row before.
    longest = length if is_aligned else length + 7
    grid = (triton.cdiv(longest, 8 * COUNTERS_PER_ROW_PROGRAM), length, samples * heads)
    causal_kernel[grid](
        mask,
        seeds,
        first_head,
        heads,
        length,
        threshold,
        block,
        is_aligned,
        COUNTERS_PER_ROW_PROGRAM,
    )


def _seed(key: int) -> int:
    """Return a seed that fits in int64. Bit 62 is set, so that Triton never takes it as int32."""
    return key % (1 << 62) + (1 << 62)


def _table(rows: Sequence[Sequence[int]], mask: Tensor) -> Tensor:
    """Send the rows to the mask's device, from pinned memory so that the host does not wait."""
    table = torch.tensor(rows, dtype=torch.int64, pin_memory=mask.is_cuda)
    return table.to(mask.device, non_blocking=True)
