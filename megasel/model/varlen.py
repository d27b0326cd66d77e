"""Fused attention on CUDA under a window or document masks: flash's variable-length kernel.

It visits only the blocks that a query can see.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from megasel.model.heads import Heads
from megasel.model.microbatch import Documents
from megasel.model.sdpa import backward_scratch_bytes, seeded
from megasel.model.visibility import Visibility
from megasel.rng.masks import DropoutRate
from megasel.rng.tracker import RandomSite
from megasel.torch_private import FlashAttention

# Flash's backward pads its fp32 sums by this many tokens for each document.
PADDING = 128


def varlen_attention(
    qkv: Tensor,
    heads: Heads,
    rate: DropoutRate,
    site: RandomSite,
    visibility: Visibility,
    deterministic: bool,
) -> Tensor:
    documents = visibility.documents
    documents = documents or Documents.one_per_sample(heads.batch, heads.length, qkv.device)
    scratch = 0
    if qkv.is_meta:
        # A trace draws nothing, and allocates the most that any data can take.
        counts = range(1, _most_documents(heads) + 1) if visibility.documents else [heads.batch]
        sizes = (
            backward_scratch_bytes(heads, qkv.dtype, deterministic, n, PADDING) for n in counts
        )
        rate, scratch = DropoutRate(0), max(sizes)
    calls = list(_calls(documents, heads, rate, visibility.window))
    with seeded(qkv.device, site.keys(heads.first_head)[0]) if rate else nullcontext():
        return _VarlenAttention.apply(qkv, heads, calls, scratch)


def _most_documents(heads: Heads) -> int:
    """In one call, so that their padding is no more than the tokens, however short they are."""
    return max(heads.batch, heads.batch * heads.length // PADDING)


def _calls(
    documents: Documents, heads: Heads, rate: DropoutRate, window: int | None
) -> Iterator[tuple[slice, FlashAttention]]:
    step = _most_documents(heads)
    for first in range(0, len(documents.bounds) - 1, step):
        own = slice(first, first + step + 1)
        bounds, offsets = documents.bounds[own], documents.offsets[own]
        longest = max(map(int.__sub__, bounds[1:], bounds))
        offsets = offsets - bounds[0] if first else offsets
        flash = FlashAttention(offsets, longest, rate.probability, heads.scale, window)
        yield slice(bounds[0], bounds[-1]), flash


def _by_token(qkv: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    """Views of the queries, keys and values, each [token, head, channel]."""
    return qkv.view(len(qkv), -1, heads.size).split([heads.heads, heads.groups, heads.groups], 1)


class _VarlenAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, heads: Heads, calls: list[tuple[slice, FlashAttention]], scratch: int
    ) -> Tensor:
        """`scratch` is what a trace allocates in backward, in place of the kernel."""
        results = [flash.forward(*_by_token(qkv[rows], heads)) for rows, flash in calls]
        contexts = [context for context, _ in results]
        # A trace allows for the copy that many short documents take.
        is_whole = len(calls) == 1 and not qkv.is_meta
        output = (contexts[0] if is_whole else torch.cat(contexts)).flatten(1)
        ctx.save_for_backward(qkv, output, *(each for _, state in results for each in state))
        ctx.arguments = heads, calls, scratch
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, output, *states = ctx.saved_tensors
        heads, calls, scratch = ctx.arguments
        grad_qkv, each = torch.empty_like(qkv), len(states) // len(calls)
        for at, (rows, flash) in enumerate(calls):
            by_head = (t[rows].unflatten(1, (-1, heads.size)) for t in (grad, output))
            state = states[at * each : (at + 1) * each]
            parts = flash.backward(*by_head, *_by_token(qkv[rows], heads), state)
            torch.empty(scratch, dtype=torch.uint8, device="meta")
            torch.cat([part.flatten(1) for part in parts], 1, out=grad_qkv[rows])
            del parts
        return grad_qkv, None, None, None
