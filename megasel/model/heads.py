"""The attention heads on one rank: their shapes, their dropout masks and rotary positions."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megasel.model.blueprint import Blueprint
from megasel.rng.masks import DropoutRate, Span, keep_mask
from megasel.rng.tracker import RandomSite

# Attention masks are drawn per block of queries, so changing this changes every run's masks.
QUERY_BLOCK = 64


@dataclass(frozen=True)
class Heads:
    """A row of `qkv` holds one token's local queries, then its keys, then its values."""

    batch: int
    length: int
    heads: int
    groups: int
    size: int
    first_head: int

    @classmethod
    def of(cls, blueprint: Blueprint) -> "Heads":
        model, group = blueprint.model, blueprint.parallel.group
        heads, groups = model.num_attention_heads // group.size, model.query_groups // group.size
        batch = blueprint.micro_batch_size
        return cls(batch, model.seq_length, heads, groups, model.head_size, group.rank * heads)

    @property
    def scale(self) -> float:
        return self.size**-0.5

    def split(self, qkv: Tensor) -> list[Tensor]:
        """Views of the queries, keys and values, each [batch, head, position, channel]."""
        by_head = qkv.view(self.batch, self.length, -1, self.size)
        parts = by_head.split_with_sizes([self.heads, self.groups, self.groups], 2)
        return [part.transpose(1, 2) for part in parts]

    def merge(self, context: Tensor) -> Tensor:
        """From [batch, head, position, channel] to a row per token."""
        return context.transpose(1, 2).reshape(self.batch * self.length, -1)

    def query_blocks(self) -> Iterator[slice]:
        """A block of queries attends to the keys before its `stop`."""
        for start in range(0, self.length, QUERY_BLOCK):
            yield slice(start, min(start + QUERY_BLOCK, self.length))

    def block_mask(
        self, site: RandomSite, block: slice, rate: DropoutRate, device: torch.device
    ) -> Tensor:
        """[batch, head, query, key]. No bits are drawn for the blocks that causality hides."""
        per_head = (block.stop - block.start) * block.stop
        start, length = self.first_head * per_head, self.heads * per_head
        spans = [Span(key, start, length) for key in site.keys(block.start)]
        shape = self.batch, self.heads, block.stop - block.start, block.stop
        return keep_mask(spans, rate, device, shape)

    def whole_mask(self, site: RandomSite, rate: DropoutRate, device: torch.device) -> Tensor:
        """Every block's mask in its place, and 0 beyond them."""
        shape = self.batch, self.heads, self.length, self.length
        mask = torch.zeros(shape, dtype=torch.uint8, device=device)
        if mask.is_cuda:
            from megasel.rng.triton_mask import fill_causal

            keys = [site.keys(block.start) for block in self.query_blocks()]
            fill_causal(mask, keys, self.first_head, QUERY_BLOCK, rate.threshold)
            return mask
        for block in self.query_blocks():
            mask[:, :, block, : block.stop] = self.block_mask(site, block, rate, device)
        return mask


def _rotate(qkv: Tensor, cos: Tensor, sin: Tensor, turned: int, size: int, sign: int) -> Tensor:
    """Turn the first `turned` heads. Channel i pairs with i + half, as in Megatron and Llama."""
    length, _, half = cos.shape
    source = qkv.view(-1, length, qkv.shape[1] // size, size)
    pairs = source[:, :, :turned, : 2 * half].unflatten(-1, (2, half)).to(cos.dtype)
    signs = (2 * torch.arange(2, device=qkv.device)[:, None] - 1) * sign
    pairs = (pairs * cos[:, :, None]).addcmul_(pairs.flip(-2), sin[:, :, None] * signs)
    result = source.clone()
    # Both halves at once, which compiles to one kernel and no buffer.
    result[:, :, :turned, : 2 * half] = pairs.flatten(-2)
    return result.view(qkv.shape)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, rotary: "Rotary") -> Tensor:
        ctx.rotary = rotary
        return rotary.turn(qkv, +1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.rotary.turn(grad.contiguous(), -1), None


class Rotary(nn.Module):
    """Rotary positions. A chunk's layers share one, and with it one table."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint, self.heads = blueprint, Heads.of(blueprint)
        self.rotate = blueprint.kernels.fuse(_rotate)
        # Not buffers: the table stays in fp32 when the module is cast to 16 bits.
        self.cos = self.sin = torch.empty(0)

    def build_table(self, device: torch.device) -> None:
        model = self.blueprint.model
        # On the CPU, so that every device gets the same bits. A trace needs no values.
        arange = partial(
            torch.arange, dtype=torch.float64, device=device if device.type == "meta" else "cpu"
        )
        exponents = arange(0, model.rotary_size, 2) / model.rotary_size
        positions = arange(model.seq_length)
        angles = positions[:, None, None] * float(model.rotary_base) ** -exponents
        dtype = torch.promote_types(self.blueprint.dtype, torch.float32)
        self.cos, self.sin = angles.cos().to(device, dtype), angles.sin().to(device, dtype)

    def turn(self, qkv: Tensor, sign: int) -> Tensor:
        heads = self.heads
        return self.rotate(qkv, self.cos, self.sin, heads.heads + heads.groups, heads.size, sign)

    def forward(self, qkv: Tensor) -> Tensor:
        return _Rotation.apply(qkv, self)
