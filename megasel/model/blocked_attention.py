"""Causal attention in blocks of queries, which holds no s-by-s tensor.

It is the fused backend on the CPU, where SDPA with dropout keeps three such tensors. A block
sees its whole rows, so backward needs only `qkv` to rebuild it; and the blocks that causality,
a window or document masks hide are never computed.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megasel.model.heads import QUERY_BLOCK, Heads
from megasel.model.visibility import Visibility
from megasel.rng.masks import DropoutRate
from megasel.rng.tracker import RandomSite

CAUSAL = Visibility()


def blocked_attention(
    qkv: Tensor, heads: Heads, rate: DropoutRate, site: RandomSite, visibility: Visibility = CAUSAL
) -> Tensor:
    return _BlockedAttention.apply(qkv, heads, rate, site, visibility)


def _batches(
    qkv: Tensor, heads: Heads, rate: DropoutRate, site: RandomSite, visibility: Visibility
) -> Iterator[tuple[slice, tuple]]:
    """The rows of samples that skip the same blocks, and the arguments of their `_Blocks`."""
    if visibility.documents is None:
        yield slice(0, len(qkv)), (qkv, heads, rate, site, visibility)
        return
    for at, sample in enumerate(site.samples):
        rows = slice(at * heads.length, (at + 1) * heads.length)
        own = replace(site, samples=(sample,)), replace(visibility, origin=rows.start)
        yield rows, (qkv[rows], replace(heads, batch=1), rate, *own)


class _Blocks:
    """The heads of a group are stacked as extra queries: tensors are [batch x group, rows, ...]."""

    def __init__(
        self, qkv: Tensor, heads: Heads, rate: DropoutRate, site: RandomSite, visibility: Visibility
    ) -> None:
        self.heads, self.rate, self.site, self.visibility = heads, rate, site, visibility
        self.dtype = torch.promote_types(qkv.dtype, torch.float32)
        self.queries, keys, values = heads.split(qkv)
        self.keys, self.values = self.stacked(keys), self.stacked(values)
        side = min(QUERY_BLOCK, heads.length)
        self.future = qkv.new_full((side, side), -torch.inf, dtype=self.dtype).triu_(1)

    def stacked(self, by_head: Tensor) -> Tensor:
        """A contiguous copy of [batch, head, position, channel]."""
        copy = by_head.to(self.dtype, copy=True, memory_format=torch.contiguous_format)
        return copy.view(self.heads.batch * self.heads.groups, -1, self.heads.size)

    def by_head(self, rows: Tensor) -> Tensor:
        """A view of [token, head x channel] as [batch, head, position, channel]."""
        heads = self.heads
        return rows.view(heads.batch, heads.length, heads.heads, -1).transpose(1, 2)

    def seen(self, block: slice) -> slice:
        """The keys that any query of `block` sees."""
        return slice(self.visibility.first_key(block.start), block.stop)

    def weights(self, block: slice, seen: slice, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The block's scaled queries, and its softmax over the `keys` that it sees."""
        queries = self.stacked(_part(self.queries, 2, block)).mul_(self.heads.scale)
        scores, own = torch.bmm(queries, keys.mT), slice(0, block.stop - block.start)
        by_query = scores.view(-1, own.stop, seen.stop - seen.start)
        future = _part(_part(self.future, 0, own), 1, own)
        _part(by_query, 2, slice(block.start - seen.start, block.stop - seen.start)).add_(future)
        # The keys that the first query sees and the last one does not.
        if edge := self.visibility.first_key(block.stop - 1) - seen.start:
            columns = slice(seen.start, seen.start + edge)
            too_early = self.visibility.too_early(block, columns, scores.device)
            by_query[:, :, :edge].masked_fill_(too_early, -torch.inf)
        return queries, torch.softmax(scores, -1, out=scores)

    def drop(self, weights: Tensor, block: slice, seen: slice) -> Tensor:
        """Without the rescaling, which is cheaper on the smaller results."""
        if not self.rate:
            return weights
        mask = _part(self.heads.block_mask(self.site, block, self.rate, weights.device), 3, seen)
        return mask.to(weights.dtype).reshape(weights.shape).mul_(weights)

    def forward(self, output: Tensor) -> None:
        heads, by_head = self.heads, self.by_head(output)
        for block in heads.query_blocks():
            seen = self.seen(block)
            kept = self.drop(self.weights(block, seen, _part(self.keys, 1, seen))[1], block, seen)
            context = torch.bmm(kept, _part(self.values, 1, seen))
            if self.rate:
                context.mul_(self.rate.scale)
            _part(by_head, 2, block).copy_(context.view(heads.batch, heads.heads, -1, heads.size))
            del kept, context

    def backward(self, grad: Tensor, grad_qkv: Tensor) -> None:
        heads, grad_by_head = self.heads, self.by_head(grad)
        grad_queries, *grad_keys_values = heads.split(grad_qkv)
        grad_keys, grad_values = torch.zeros_like(self.keys), torch.zeros_like(self.values)
        for block in heads.query_blocks():
            seen = self.seen(block)
            keys, values = _part(self.keys, 1, seen), _part(self.values, 1, seen)
            queries, weights = self.weights(block, seen, keys)
            kept = self.drop(weights, block, seen)
            grad_context = self.stacked(_part(grad_by_head, 2, block))
            if self.rate:
                grad_context.mul_(self.rate.scale)
            _part(grad_values, 1, seen).baddbmm_(kept.mT, grad_context)
            # Softmax's gradient, w * (g - sum(w * g)), where g already carries the mask.
            grad_scores = torch.bmm(grad_context, values.mT).mul_(kept)
            grad_scores.addcmul_(weights, grad_scores.sum(-1, keepdim=True), value=-1)
            del weights, kept
            _part(grad_keys, 1, seen).baddbmm_(grad_scores.mT, queries)
            grad_block = torch.bmm(grad_scores, keys).mul_(heads.scale)
            grad_block = grad_block.view(heads.batch, heads.heads, -1, heads.size)
            _part(grad_queries, 2, block).copy_(grad_block)
            del grad_scores, grad_block
        for target, total in zip(grad_keys_values, (grad_keys, grad_values), strict=True):
            target.copy_(total.view(target.shape))


def _part(tensor: Tensor, dim: int, part: slice) -> Tensor:
    """Like indexing, at a fraction of its host time."""
    length = part.stop - part.start
    return tensor if length == tensor.shape[dim] else tensor.narrow(dim, part.start, length)


class _BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: Heads, *arguments: Any) -> Tensor:
        ctx.save_for_backward(qkv)
        ctx.arguments = heads, *arguments
        output = qkv.new_empty(qkv.shape[0], heads.heads * heads.size)
        for rows, batch in _batches(qkv, *ctx.arguments):
            _Blocks(*batch).forward(_part(output, 0, rows))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (qkv,) = ctx.saved_tensors
        grad, grad_qkv = grad.contiguous(), torch.empty_like(qkv)
        for rows, batch in _batches(qkv, *ctx.arguments):
            _Blocks(*batch).backward(_part(grad, 0, rows), _part(grad_qkv, 0, rows))
        return grad_qkv, None, None, None, None
