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
        future = qkv.new_full((QUERY_BLOCK, QUERY_BLOCK), -torch.inf, dtype=self.dtype)
        self.future = future.triu_(1)

    def stacked(self, by_head: Tensor) -> Tensor:
        """A contiguous copy of [batch, head, position, channel]."""
        copy = by_head.to(self.dtype, copy=True, memory_format=torch.contiguous_format)
        return copy.view(self.heads.batch * self.heads.groups, -1, self.heads.size)

    def weights(self, block: slice) -> tuple[Tensor, Tensor]:
        """The block's scaled queries and its softmax."""
        queries = self.stacked(self.queries[:, :, block]).mul_(self.heads.scale)
        scores = torch.bmm(queries, self.keys[:, : block.stop].mT)
        count = block.stop - block.start
        scores.view(-1, count, block.stop)[:, :, block].add_(self.future[:count, :count])
        return queries, torch.softmax(scores, -1, out=scores)

    def drop(self, weights: Tensor, block: slice) -> Tensor:
        """Without the rescaling, which is cheaper on the smaller results."""
        if not self.rate:
            return weights
        mask = self.heads.block_mask(self.site, block, self.rate, weights.device)
        return mask.view(weights.shape).to(weights.dtype).mul_(weights)


class _BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: Heads, rate: DropoutRate, site: RandomSite) -> Tensor:
        ctx.save_for_backward(qkv)
        ctx.arguments = heads, rate, site
        blocks = _Blocks(qkv, heads, rate, site)
        output = qkv.new_empty(len(qkv), heads.heads * heads.size)
        by_head = output.view(heads.batch, heads.length, heads.heads, -1).transpose(1, 2)
        for block in heads.query_blocks():
            kept = blocks.drop(blocks.weights(block)[1], block)
            context = torch.bmm(kept, blocks.values[:, : block.stop])
            if rate:
                context.mul_(rate.scale)
            by_head[:, :, block] = context.view(heads.batch, heads.heads, -1, heads.size)
            del kept, context
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (qkv,) = ctx.saved_tensors
        heads, rate, site = ctx.arguments
        blocks = _Blocks(qkv, heads, rate, site)
        grad_by_head = grad.reshape(heads.batch, heads.length, heads.heads, -1).transpose(1, 2)
        grad_qkv = torch.empty_like(qkv)
        grad_queries, *grad_keys_values = heads.split(grad_qkv)
        grad_keys, grad_values = torch.zeros_like(blocks.keys), torch.zeros_like(blocks.values)
        for block in heads.query_blocks():
            seen = slice(block.stop)
            queries, weights = blocks.weights(block)
            kept = blocks.drop(weights, block)
            grad_context = blocks.stacked(grad_by_head[:, :, block])
            if rate:
                grad_context.mul_(rate.scale)
            grad_values[:, seen].baddbmm_(kept.mT, grad_context)
            # Softmax's gradient, w * (g - sum(w * g)), where g already carries the mask.
            grad_scores = torch.bmm(grad_context, blocks.values[:, seen].mT).mul_(kept)
            grad_scores.addcmul_(weights, grad_scores.sum(-1, keepdim=True), value=-1)
            del weights, kept
            grad_keys[:, seen].baddbmm_(grad_scores.mT, queries)
            grad_block = torch.bmm(grad_scores, blocks.keys[:, seen]).mul_(heads.scale)
            grad_queries[:, :, block] = grad_block.view(heads.batch, heads.heads, -1, heads.size)
            del grad_scores, grad_block
        for target, total in zip(grad_keys_values, (grad_keys, grad_values), strict=True):
            target.copy_(total.view(target.shape))
        return grad_qkv, None, None, None
