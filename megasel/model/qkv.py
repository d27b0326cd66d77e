"""The ops between the QKV projection and the rotation: sharing key-value heads, and norms."""

from typing import Any

import torch
from torch import Tensor, nn

from megasel.model.blueprint import Blueprint
from megasel.model.heads import Heads
from megasel.model.norms import Norm, ShardedRMSNorm
from megasel.parallel.group import Group


class QueryKeyNorm(nn.Module):
    """Normalizes each query head and key head, or all the queries and all the keys."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        model, heads = blueprint.model, Heads.of(blueprint)
        self.is_per_head = model.qk_layernorm_scope == "head"
        if self.is_per_head:
            self.widths = [count * heads.size for count in (heads.heads, *[heads.groups] * 2)]
            norms: list[Norm | ShardedRMSNorm] = [Norm(blueprint, heads.size) for _ in range(2)]
        else:
            self.widths = [width // blueprint.parallel.group.size for width in model.qkv_widths]
            norms = [ShardedRMSNorm(blueprint, width) for width in model.qkv_widths[:2]]
        self.query_norm, self.key_norm = norms

    def forward(self, qkv: Tensor) -> Tensor:
        *parts, values = qkv.split_with_sizes(self.widths, 1)
        normed = (
            norm(part.unflatten(1, (-1, *norm.weight.shape))).flatten(1)
            for norm, part in zip((self.query_norm, self.key_norm), parts, strict=True)
        )
        return torch.cat([*normed, values], 1)


class SharedHeads:
    """With more tensor ranks than key-value heads, each projects a slice of one, and gets it whole.

    No weight is replicated that way, so gradients and checkpoints need nothing special.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        model, self.group = blueprint.model, blueprint.parallel.group
        self.sharers = self.group.size // model.query_groups
        self.queries = model.qkv_widths[0] // self.group.size

    def __call__(self, qkv: Tensor) -> Tensor:
        return _Share.apply(qkv, self.queries, self.sharers, self.group)


def _own_head(by_rank: Tensor, sharers: int, group: Group) -> Tensor:
    """From [rank, token, key or value, channel] to [token, key or value, sharer, channel]."""
    return by_rank.narrow(0, group.rank - group.rank % sharers, sharers).permute(1, 2, 0, 3)


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, queries: int, sharers: int, group: Group) -> Tensor:
        ctx.arguments = queries, sharers, group
        slices = group.all_gather(qkv[None, :, queries:].unflatten(2, (2, -1)))()
        return torch.cat([qkv[:, :queries], _own_head(slices, sharers, group).flatten(1)], 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, sharers, group = ctx.arguments
        of_head = grad[:, queries:].unflatten(1, (2, sharers, -1))
        slices = grad.new_zeros(group.size, len(grad), 2, of_head.shape[3])
        _own_head(slices, sharers, group).copy_(of_head)
        own = group.reduce_scatter(slices, torch.empty_like(slices[:1]))()
        return torch.cat([grad[:, :queries], own[0].flatten(1)], 1), None, None, None


def head_ops(blueprint: Blueprint, norm: QueryKeyNorm | None) -> dict[str, Any]:
    """By name, in order. A norm over all heads needs the slices, and one over each whole heads."""
    ops: dict[str, Any] = {}
    if blueprint.parallel.group.size > blueprint.model.query_groups:
        ops["attn.share"] = SharedHeads(blueprint)
    if norm is None:
        return ops
    return ops | {"attn.qk_norm": norm} if norm.is_per_head else {"attn.qk_norm": norm} | ops
