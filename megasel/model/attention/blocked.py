"""Causal attention in blocks of queries, which never holds a score for every pair of tokens.

It is the fused kernel on the CPU, where SDPA with dropout keeps three tensors of that size. A block
computes whole rows of scores, so backward needs only `qkv` to compute it again. Scores that
causality, a window or document masks hide from a whole block are never computed.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megasel.model.attention.heads import QUERY_BLOCK, Heads, Visibility
from megasel.rng.masks import DropoutRate
from megasel.rng.tracker import RandomSite

CAUSAL = Visibility()


def blocked_attention(
    qkv: Tensor, heads: Heads, rate: DropoutRate, site: RandomSite, visibility: Visibility = CAUSAL
) -> Tensor:
    """Attend causally to the keys that `visibility` allows."""
    return _BlockedAttention.apply(qkv, _Settings(heads, rate, site, visibility))


class _Settings(NamedTuple):
    heads: Heads
    rate: DropoutRate
    site: RandomSite
    visibility: Visibility

    def by_batch(self) -> Iterator[tuple[slice, "_Settings"]]:
        """Yield the rows and the settings of each batch of samples that skip the same scores.

        Under document masks each sample skips other scores, so each is a batch of its own.
        """
        heads = self.heads
        if self.visibility.documents is None:
            yield slice(0, heads.tokens), self
            return
        for index, sample in enumerate(self.site.samples):
            rows = slice(index * heads.length, (index + 1) * heads.length)
            site = replace(self.site, samples=(sample,))
            visibility = replace(self.visibility, sample_start=rows.start)
            yield rows, _Settings(replace(heads, batch=1), self.rate, site, visibility)


class _BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, settings: _Settings) -> Tensor:
        ctx.save_for_backward(qkv)
        ctx.settings = settings
        output = qkv.new_empty(qkv.shape[0], settings.heads.query_heads * settings.heads.size)
        for rows, batch_settings in settings.by_batch():
            _Batch(_narrow(qkv, 0, rows), batch_settings).forward(_narrow(output, 0, rows))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (qkv,) = ctx.saved_tensors
        grad = grad.contiguous()
        grad_qkv = torch.empty_like(qkv)
        for rows, batch_settings in ctx.settings.by_batch():
            _Batch(_narrow(qkv, 0, rows), batch_settings).backward(
                _narrow(grad, 0, rows), _narrow(grad_qkv, 0, rows)
            )
        return grad_qkv, None


class _Batch:
    """Both passes for one batch of samples, computed in fp32 or wider.

    The query heads that share a key-value head are stacked as further rows of queries. The operands
    of the matmuls therefore have the shape [batch x key-value head, row, channel].
    """

    def __init__(self, qkv: Tensor, settings: _Settings) -> None:
        self.heads = settings.heads
        self.rate = settings.rate
        self.site = settings.site
        self.visibility = settings.visibility
        self.dtype = torch.promote_types(qkv.dtype, torch.float32)
        self.queries, keys, values = self.heads.split(qkv)
        self.keys = self._stacked(keys)
        self.values = self._stacked(values)
        side = min(QUERY_BLOCK, self.heads.length)
        self.causal_bias = qkv.new_full((side, side), -torch.inf, dtype=self.dtype).triu_(1)

    def forward(self, output: Tensor) -> None:
        """Write attention's result into `output`."""
        heads = self.heads
        output_by_head = self._by_head(output)
        for block in heads.query_blocks():
            seen = self._seen_keys(block)
            # The queries get no name here, so that they are freed at once.
            weights = self._queries_and_weights(block, seen, _narrow(self.keys, 1, seen))[1]
            weights = self._drop(weights, block, seen)
            attended = torch.bmm(weights, _narrow(self.values, 1, seen))
            if self.rate:
                attended.mul_(self.rate.scale)
            attended = attended.view(heads.batch, heads.query_heads, -1, heads.size)
            _narrow(output_by_head, 2, block).copy_(attended)
            del weights, attended

    def backward(self, grad: Tensor, grad_qkv: Tensor) -> None:
        """Write the gradient of `qkv` into `grad_qkv`."""
        heads = self.heads
        grad_by_head = self._by_head(grad)
        out_queries, out_keys, out_values = heads.split(grad_qkv)
        grad_keys = torch.zeros_like(self.keys)
        grad_values = torch.zeros_like(self.values)
        for block in heads.query_blocks():
            seen = self._seen_keys(block)
            keys = _narrow(self.keys, 1, seen)
            values = _narrow(self.values, 1, seen)
            queries, weights = self._queries_and_weights(block, seen, keys)
            after_dropout = self._drop(weights, block, seen)
            grad_attended = self._stacked(_narrow(grad_by_head, 2, block))
            if self.rate:
                grad_attended.mul_(self.rate.scale)
            _narrow(grad_values, 1, seen).baddbmm_(after_dropout.mT, grad_attended)
            # Softmax's gradient is w * (g - sum(w * g)), where g already carries the dropout mask.
            grad_scores = torch.bmm(grad_attended, values.mT).mul_(after_dropout)
            grad_scores.addcmul_(weights, grad_scores.sum(-1, keepdim=True), value=-1)
            del weights, after_dropout
            _narrow(grad_keys, 1, seen).baddbmm_(grad_scores.mT, queries)
            grad_queries = torch.bmm(grad_scores, keys).mul_(heads.scale)
            grad_queries = grad_queries.view(heads.batch, heads.query_heads, -1, heads.size)
            _narrow(out_queries, 2, block).copy_(grad_queries)
            del grad_scores, grad_queries
        out_keys.copy_(grad_keys.view(out_keys.shape))
        out_values.copy_(grad_values.view(out_values.shape))

    def _stacked(self, by_head: Tensor) -> Tensor:
        """Copy [batch, head, position, channel] into the shape and the type of the matmuls."""
        copy = by_head.to(self.dtype, copy=True, memory_format=torch.contiguous_format)
        return copy.view(self.heads.batch * self.heads.kv_heads, -1, self.heads.size)

    def _by_head(self, rows: Tensor) -> Tensor:
        """View [token, head x channel] as [batch, head, position, channel]."""
        heads = self.heads
        return rows.view(heads.batch, heads.length, heads.query_heads, -1).transpose(1, 2)

    def _seen_keys(self, block: slice) -> slice:
        """Return the positions of the keys that any query of `block` sees."""
        return slice(self.visibility.first_key(block.start), block.stop)

    def _queries_and_weights(
        self, block: slice, seen: slice, keys: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the block's scaled queries, and their softmax over the `keys` at `seen`."""
        queries = self._stacked(_narrow(self.queries, 2, block)).mul_(self.heads.scale)
        scores = torch.bmm(queries, keys.mT)
        square = slice(0, block.stop - block.start)
        by_query = scores.view(-1, square.stop, seen.stop - seen.start)
        causal_bias = _narrow(_narrow(self.causal_bias, 0, square), 1, square)
        own_keys = slice(block.start - seen.start, block.stop - seen.start)
        _narrow(by_query, 2, own_keys).add_(causal_bias)
        # The block's first query sees these keys, and its last query does not.
        partly_seen = slice(seen.start, self.visibility.first_key(block.stop - 1))
        if partly_seen.stop > partly_seen.start:
            too_early = self.visibility.too_early(block, partly_seen, scores.device)
            by_query[:, :, : too_early.shape[1]].masked_fill_(too_early, -torch.inf)
        return queries, torch.softmax(scores, -1, out=scores)

    def _drop(self, weights: Tensor, block: slice, seen: slice) -> Tensor:
        """Apply the dropout mask. The caller rescales its own results, which are smaller."""
        if not self.rate:
            return weights
        mask = self.heads.block_mask(self.site, block, self.rate, weights.device)
        return _narrow(mask, 3, seen).to(weights.dtype).reshape(weights.shape).mul_(weights)


def _narrow(tensor: Tensor, dim: int, part: slice) -> Tensor:
    """Index one dimension with a slice, in a fraction of the host time that indexing takes."""
    length = part.stop - part.start
    return tensor if length == tensor.shape[dim] else tensor.narrow(dim, part.start, length)
