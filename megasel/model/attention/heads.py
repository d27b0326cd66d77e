"""The attention heads on one rank: their shapes, the keys that they see and their dropout masks."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import lcm

import torch
from torch import Tensor

from megasel.model.context import ModelContext
from megasel.model.microbatch import Documents
from megasel.rng.masks import DropoutRate, Span, keep_mask
from megasel.rng.tracker import RandomSite

# Attention masks are drawn per block of queries, so changing this changes every run's masks.
QUERY_BLOCK = 64


@dataclass(frozen=True)
class Heads:
    """The shape of attention on one rank.

    It describes a tensor `qkv` with one row for each token. A row holds this rank's queries, then
    its keys, and then its values.
    """

    # The number of samples, and of tokens in each.
    batch: int
    length: int
    # The numbers of query heads and of key-value heads on this rank.
    query_heads: int
    kv_heads: int
    # The number of channels in a head.
    size: int
    # The index of this rank's first query head, among all of the model's.
    first_head: int
    softmax_scale: float | None = None
    # The loop over blocks of queries goes through this function, so that a trace can shorten it.
    rounds: Callable[[range], Iterator[int]] = iter

    @classmethod
    def of(cls, context: ModelContext) -> "Heads":
        """Return the heads that this tensor-parallel rank's QKV projection makes."""
        model = context.model
        group = context.parallel.group
        heads = model.num_attention_heads // group.size
        return cls(
            batch=context.micro_batch_size,
            length=model.seq_length,
            query_heads=heads,
            kv_heads=max(1, model.query_groups // group.size),
            size=model.head_size,
            first_head=group.rank * heads,
            softmax_scale=model.softmax_scale,
            rounds=context.kernels.rounds,
        )

    @classmethod
    def in_attention(cls, context: ModelContext) -> "Heads":
        """Return the share of those heads that this context-parallel rank attends with.

        Where the key-value heads do not divide among the ranks, they are repeated until they do.
        """
        projected = cls.of(context)
        group = context.context_group
        heads = projected.query_heads // group.size
        return replace(
            projected,
            query_heads=heads,
            kv_heads=lcm(projected.kv_heads, group.size) // group.size,
            first_head=projected.first_head + group.rank * heads,
        )

    @property
    def scale(self) -> float:
        """The factor by which scores are multiplied before the softmax."""
        return self.softmax_scale or self.size**-0.5

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    @property
    def qkv_heads(self) -> list[int]:
        """The numbers of query, key and value heads in a row of `qkv`."""
        return [self.query_heads, self.kv_heads, self.kv_heads]

    @property
    def queries_per_kv_head(self) -> int:
        return self.query_heads // self.kv_heads

    def split(self, qkv: Tensor) -> list[Tensor]:
        """Return views of the queries, keys and values, each [batch, head, position, channel]."""
        by_head = qkv.view(self.batch, self.length, -1, self.size)
        return [part.transpose(1, 2) for part in by_head.split_with_sizes(self.qkv_heads, 2)]

    def merge(self, by_head: Tensor) -> Tensor:
        """Turn [batch, head, position, channel] into one row for each token."""
        return by_head.transpose(1, 2).reshape(self.tokens, -1)

    def query_blocks(self) -> Iterator[slice]:
        """Yield the blocks of queries. Each attends to the keys before its `stop`."""
        for start in self.rounds(range(0, self.length, QUERY_BLOCK)):
            yield slice(start, min(start + QUERY_BLOCK, self.length))

    def block_mask(
        self, site: RandomSite, block: slice, rate: DropoutRate, device: torch.device
    ) -> Tensor:
        """Draw one block's dropout mask, as [batch, head, query, key].

        The keys end at the block's `stop`, so no bits are drawn for what causality hides.
        """
        queries = block.stop - block.start
        per_head = queries * block.stop
        spans = [
            Span(key, start=self.first_head * per_head, length=self.query_heads * per_head)
            for key in site.keys(block.start)
        ]
        return keep_mask(spans, rate, device, (self.batch, self.query_heads, queries, block.stop))

    def whole_mask(self, site: RandomSite, rate: DropoutRate, device: torch.device) -> Tensor:
        """Draw every block's dropout mask into one square for each head. The rest of it is 0."""
        shape = (self.batch, self.query_heads, self.length, self.length)
        mask = torch.zeros(shape, dtype=torch.uint8, device=device)
        if mask.is_cuda:
            from megasel.rng.triton_mask import fill_causal

            keys = [site.keys(block.start) for block in self.query_blocks()]
            fill_causal(mask, keys, self.first_head, QUERY_BLOCK, rate.threshold)
            return mask
        for block in self.query_blocks():
            mask[:, :, block, : block.stop] = self.block_mask(site, block, rate, device)
        return mask


@dataclass(frozen=True)
class Visibility:
    """Which earlier keys a query sees, under a sliding window and document masks.

    The positions of queries and keys count from the start of their sample.
    """

    # How many keys before itself a query sees.
    window: int | None = None
    documents: Documents | None = None
    # Where the sample starts among the microbatch's tokens.
    sample_start: int = 0

    @property
    def is_limited(self) -> bool:
        """Whether a query may see fewer keys than causality alone allows."""
        return self.window is not None or self.documents is not None

    def first_key(self, query: int) -> int:
        """Return the position of the earliest key that the query sees."""
        window_start = 0 if self.window is None else max(0, query - self.window)
        if self.documents is None:
            return window_start
        bounds = self.documents.bounds
        document = bisect_right(bounds, self.sample_start + query) - 1
        return max(window_start, bounds[document] - self.sample_start)

    def too_early(self, queries: slice, keys: slice, device: torch.device) -> Tensor:
        """Return, as [query, key], whether the key lies before the query's `first_key`."""
        positions = torch.arange(queries.start, queries.stop, dtype=torch.int32, device=device)
        first = torch.zeros_like(positions) if self.window is None else positions - self.window
        if self.documents is not None:
            starts = self.documents.offsets - self.sample_start
            first = first.maximum(starts[torch.searchsorted(starts, positions, right=True) - 1])
        return torch.arange(keys.start, keys.stop, device=device) < first[:, None]
