"""Causal attention in blocks of queries, which holds no s-by-s tensor.

It is the fused backend on the CPU, where SDPA with dropout keeps three such tensors. A block
sees its whole rows, so backward needs only `qkv` to rebuild it; and the blocks that causality
hides, nearly half, are never computed.
"""

from typing import Any

import torch
from torch import Tensor

from megasel.model.heads import QUERY_BLOCK, Heads
from megasel.rng.masks import DropoutRate
from megasel.rng.tracker import RandomSite


def blocked_attention(qkv: Tensor, heads: Heads, rate: DropoutRate, site: RandomSite) -> Tensor:
    return _BlockedAttention.apply(qkv, heads, rate, site)


class _Blocks:
    """The heads of a group are stacked as extra queries: tensors are [batch x group, rows, ...]."""

    def __init__(self, qkv: Tensor, heads: Heads, rate: DropoutRate, site: RandomSite) -> None:
        self.heads, self.rate, self.site = heads, rate, site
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

    def weights(self, block: slice, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The block's scaled queries, and its softmax over the `keys` that it sees."""
        queries = self.stacked(_part(self.queries, 2, block)).mul_(self.heads.scale)
        scores = torch.bmm(queries, keys.mT)
        own = slice(0, block.stop - block.start)
        future = _part(_part(self.future, 0, own), 1, own)
        _part(scores.view(-1, own.stop, block.stop), 2, block).add_(future)
        return queries, torch.softmax(scores, -1, out=scores)

    def drop(self, weights: Tensor, block: slice) -> Tensor:
        """Without the rescaling, which is cheaper on the smaller results."""
        if not self.rate:
            return weights
        mask = self.heads.block_mask(self.site, block, self.rate, weights.device)
        return mask.view(weights.shape).to(weights.dtype).mul_(weights)


def _part(tensor: Tensor, dim: int, part: slice) -> Tensor:
    """Like indexing, at a fraction of its host time."""
    length = part.stop - part.start
    return tensor if length == tensor.shape[dim] else tensor.narrow(dim, part.start, length)


class _BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: Heads, rate: DropoutRate, site: RandomSite) -> Tensor:
        ctx.save_for_backward(qkv)
        ctx.arguments = heads, rate, site
        blocks = _Blocks(qkv, heads, rate, site)
        output = qkv.new_empty(qkv.shape[0], heads.heads * heads.size)
        by_head = blocks.by_head(output)
        for block in heads.query_blocks():
            seen = slice(0, block.stop)
            kept = blocks.drop(blocks.weights(block, _part(blocks.keys, 1, seen))[1], block)
            context = torch.bmm(kept, _part(blocks.values, 1, seen))
            if rate:
                context.mul_(rate.scale)
            _part(by_head, 2, block).copy_(context.view(heads.batch, heads.heads, -1, heads.size))
            del kept, context
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (qkv,) = ctx.saved_tensors
        heads, rate, site = ctx.arguments
        blocks = _Blocks(qkv, heads, rate, site)
        grad_by_head = blocks.by_head(grad.contiguous())
        grad_qkv = torch.empty_like(qkv)
        grad_queries, *grad_keys_values = heads.split(grad_qkv)
        grad_keys, grad_values = torch.zeros_like(blocks.keys), torch.zeros_like(blocks.values)
        for block in heads.query_blocks():
            seen = slice(0, block.stop)
            keys, values = _part(blocks.keys, 1, seen), _part(blocks.values, 1, seen)
            queries, weights = blocks.weights(block, keys)
            kept = blocks.drop(weights, block)
            grad_context = blocks.stacked(_part(grad_by_head, 2, block))
            if rate:
                grad_context.mul_(rate.scale)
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
        return grad_qkv, None, None, None
