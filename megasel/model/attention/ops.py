"""Attention as a layer runs it: either as one fused op, or with an op for each step."""

from functools import partial

import torch
from torch import Tensor

from megasel.model.attention.blocked import blocked_attention
from megasel.model.attention.cuda import sdpa_attention, varlen_attention
from megasel.model.attention.heads import Heads, Visibility
from megasel.model.context import ModelContext
from megasel.model.dropout import Dropout
from megasel.model.microbatch import Documents, Microbatch
from megasel.recompute.tape import Tape
from megasel.rng.masks import DropoutRate
from megasel.rng.tracker import RandomSite

# Fused and unfused attention draw their dropout under this name, and so get the same masks.
DROPOUT_SITE = "attn.weights"


class FusedAttention:
    """Attention as one op, which never holds a score for every pair of tokens."""

    def __init__(self, context: ModelContext, window: int | None = None) -> None:
        self.heads = Heads.in_attention(context)
        self.window = window
        self.name = "attn.core" if window is None else "attn.window"
        self.rate = DropoutRate(context.model.attention_dropout)
        self.kernel = self._choose_kernel(context)

    def _choose_kernel(self, context: ModelContext) -> partial[Tensor]:
        kernels = context.kernels
        if self.window is not None or context.loss.reset_attention_mask:
            if kernels.has_varlen_attention(context.dtype, self.heads.size):
                return partial(varlen_attention, deterministic=kernels.deterministic)
        elif backends := kernels.sdpa_backends(context.dtype, self.rate.probability):
            return partial(sdpa_attention, backends=backends, deterministic=kernels.deterministic)
        return partial(blocked_attention)

    def __call__(self, tape: Tape, qkv: Tensor, batch: Microbatch, training: bool) -> Tensor:
        rate = self.rate if training else DropoutRate(0)
        site = tape.site(DROPOUT_SITE, batch.samples)
        attend = partial(self.kernel, heads=self.heads, rate=rate, site=site)
        visibility = Visibility(self.window, batch.documents)
        if visibility.is_limited:
            attend = partial(attend, visibility=visibility)
        return tape.op(self.name, attend, qkv)


class UnfusedAttention:
    """Attention with the scores, the softmax, the dropout and the weighted sum as separate ops.

    The query heads that share a key-value head are stacked as further rows of queries, so that they
    use its keys without a copy.
    """

    def __init__(self, context: ModelContext, window: int | None = None) -> None:
        self.heads = Heads.in_attention(context)
        self.window = window
        self.dropout = Dropout(context.model.attention_dropout, context)
        self.has_fp32_softmax = context.model.attention_softmax_in_fp32
        self.query_rows = self.heads.queries_per_kv_head * self.heads.length

    def __call__(self, tape: Tape, qkv: Tensor, batch: Microbatch, training: bool) -> Tensor:
        qkv = tape.op("attn.heads", self._by_kv_head, qkv)
        weights = tape.op("attn.scores", partial(self._scores, batch.documents), qkv)
        weights = tape.op("attn.softmax", self._softmax, weights)
        if training and self.dropout.rate:
            site = tape.site(DROPOUT_SITE, batch.samples)
            mask = tape.op("attn.weights_mask", partial(self._mask, site, qkv.device))
            weights = tape.op("attn.dropout", self.dropout, weights, mask)
            del mask
        return tape.op("attn.context", self._weighted_values, weights, qkv)

    def _by_kv_head(self, qkv: Tensor) -> Tensor:
        """Return [batch x key-value head, row, channel]: the queries, keys and values in turn."""
        heads = self.heads
        parts = [part.unflatten(1, (heads.kv_heads, -1)) for part in heads.split(qkv)]
        return torch.cat(parts, 2).view(heads.batch * heads.kv_heads, -1, heads.size)

    def _scores(self, documents: Documents | None, qkv: Tensor) -> Tensor:
        length = self.heads.length
        queries, keys, _ = qkv.split([self.query_rows, length, length], 1)
        bias = self._bias(documents, qkv).view(-1, self.query_rows, length)
        return torch.baddbmm(bias, queries, keys.mT, alpha=self.heads.scale)

    def _bias(self, documents: Documents | None, like: Tensor) -> Tensor:
        """Return [sample, head, query, key], with -inf for the keys that a query must not see."""
        heads = self.heads
        length = heads.length
        # Samples differ only in their documents. Without those, one bias serves them all.
        copies = (heads.batch, heads.query_heads) if documents else (1, heads.queries_per_kv_head)
        bias = like.new_full((*copies, length, length), -torch.inf).triu_(1)
        everything = slice(0, length)
        for sample, sample_bias in enumerate(bias):
            visibility = Visibility(self.window, documents, sample_start=sample * length)
            if visibility.is_limited:
                sample_bias.masked_fill_(
                    visibility.too_early(everything, everything, like.device), -torch.inf
                )
        return bias

    def _softmax(self, scores: Tensor) -> Tensor:
        if self.has_fp32_softmax and scores.dtype.itemsize == 2:
            return scores.float().softmax(-1).to(scores.dtype)
        return scores.softmax(-1)

    def _mask(self, site: RandomSite, device: torch.device) -> Tensor:
        mask = self.heads.whole_mask(site, self.dropout.rate, device)
        return mask.view(-1, self.query_rows, self.heads.length)

    def _weighted_values(self, weights: Tensor, qkv: Tensor) -> Tensor:
        heads = self.heads
        values = qkv[:, -heads.length :]
        attended = torch.bmm(weights, values)
        return heads.merge(attended.view(heads.batch, heads.query_heads, heads.length, heads.size))
