"""The ops in which ranks exchange attention heads. Like any op, they may be recomputed."""

from typing import Any

import torch
from torch import Tensor

from megasel.model.attention.heads import Heads
from megasel.model.context import ModelContext
from megasel.parallel.group import Group


class ContextParallelExchange:
    """Context parallelism as in DeepSpeed Ulysses: around attention, ranks trade tokens for heads.

    Attention then sees whole samples, so its kernels and masks are those of a single rank.
    """

    def __init__(self, context: ModelContext) -> None:
        self.heads = Heads.of(context)
        self.group = context.context_group
        kv_heads_of_all_ranks = Heads.in_attention(context).kv_heads * self.group.size
        self.kv_repeats = kv_heads_of_all_ranks // self.heads.kv_heads

    def to_heads(self, qkv: Tensor) -> Tensor:
        """Trade all heads of this rank's tokens for this rank's heads of all tokens."""
        by_rank = _AllToAll.apply(self._by_rank(qkv), self.group)
        return by_rank.unflatten(1, (self.heads.batch, -1)).transpose(0, 1).flatten(0, 2)

    def to_tokens(self, attended: Tensor) -> Tensor:
        """Trade this rank's heads of attention's result for all heads of this rank's tokens."""
        by_rank = attended.unflatten(0, (self.heads.batch, self.group.size, -1)).transpose(0, 1)
        return _AllToAll.apply(by_rank, self.group).permute(1, 2, 0, 3).flatten(2).flatten(0, 1)

    def _by_rank(self, qkv: Tensor) -> Tensor:
        """Return [context rank, token, that rank's queries, keys and values]."""
        by_head = qkv.unflatten(1, (-1, self.heads.size))
        queries, keys, values = by_head.split_with_sizes(self.heads.qkv_heads, 1)
        if self.kv_repeats > 1:
            keys = keys.repeat_interleave(self.kv_repeats, 1)
            values = values.repeat_interleave(self.kv_repeats, 1)
        parts = (part.view(len(qkv), self.group.size, -1) for part in (queries, keys, values))
        return torch.cat([part.transpose(0, 1) for part in parts], 2)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, by_rank: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.all_to_all(by_rank)()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.all_to_all(grad)(), None


class KeyValueSharing:
    """Serves tensor parallelism with more ranks than there are key-value heads.

    Each rank projects a slice of one key-value head, and this op gathers the rest of that head. No
    weight is replicated that way, so gradients and checkpoints need nothing special.
    """

    def __init__(self, context: ModelContext) -> None:
        self.group = context.parallel.group
        self.ranks_per_head = self.group.size // context.model.query_groups
        self.query_width = context.model.qkv_widths.queries // self.group.size

    def __call__(self, qkv: Tensor) -> Tensor:
        return _GatherKeyValueHead.apply(qkv, self)

    def own_head(self, by_rank: Tensor) -> Tensor:
        """View the slices that make up this rank's head.

        `by_rank` is [rank, token, key or value, channel]. The result is [token, key or value,
        rank, channel], with only the ranks that share the head.
        """
        first_rank = self.group.rank - self.group.rank % self.ranks_per_head
        return by_rank.narrow(0, first_rank, self.ranks_per_head).permute(1, 2, 0, 3)


class _GatherKeyValueHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, sharing: KeyValueSharing) -> Tensor:
        ctx.sharing = sharing
        width = sharing.query_width
        by_rank = sharing.group.all_gather(qkv[None, :, width:].unflatten(2, (2, -1)))()
        return torch.cat([qkv[:, :width], sharing.own_head(by_rank).flatten(1)], 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        sharing = ctx.sharing
        width = sharing.query_width
        grad_head = grad[:, width:].unflatten(1, (2, sharing.ranks_per_head, -1))
        by_rank = grad.new_zeros(sharing.group.size, len(grad), 2, grad_head.shape[3])
        sharing.own_head(by_rank).copy_(grad_head)
        own = sharing.group.reduce_scatter(by_rank, torch.empty_like(by_rank[:1]))()
        return torch.cat([grad[:, :width], own[0].flatten(1)], 1), None
