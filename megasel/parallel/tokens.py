"""How tensor-parallel ranks share a microbatch's tokens, and the collectives on them.

Activations have the shape [tokens, width]. The tokens are cut into pieces, so that one piece's
collective overlaps with another's matmul. With sequence parallelism, each rank holds its share of
every piece between the layers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from megasel.parallel.group import Group, Pending

# Matmuls on fewer tokens than this lose more than the overlap gains.
MIN_PIECE_TOKENS = {"cuda": 1024, "cpu": 256}


@dataclass(frozen=True)
class Gathering:
    """A running gather of all tokens. Finish it once, by calling it or through `linear`."""

    whole: Tensor
    pieces: Sequence[Pending] = ()

    def __call__(self) -> Tensor:
        """Wait for all tokens, and return them."""
        return _all_of(self.whole, self.pieces)()

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Apply `F.linear` to each piece as it arrives."""
        if not self.pieces:
            return F.linear(self.whole, weight, bias)
        product = self.whole.new_empty(len(self.whole), len(weight))
        for piece, out in zip(self.pieces, product.chunk(len(self.pieces)), strict=True):
            if bias is None:
                torch.mm(piece(), weight.t(), out=out)
            else:
                torch.addmm(bias, piece(), weight.t(), out=out)
        return product


@dataclass(frozen=True)
class TensorParallel:
    """A tensor-parallel group, and the way in which it divides the tokens."""

    group: Group = field(default_factory=Group)
    # Whether it uses sequence parallelism.
    shards_sequence: bool = False
    pieces: int = 1

    @classmethod
    def for_tokens(
        cls, tokens: int, group: Group, shards_sequence: bool, device_type: str
    ) -> "TensorParallel":
        """Choose the number of pieces for this many tokens.

        Pieces may change the rounding, so they follow from the shape and never from a plan.
        """
        if group.size == 1:
            return cls(group, shards_sequence)
        for pieces in (4, 2):
            is_even = tokens % (pieces * group.size) == 0
            if is_even and tokens >= pieces * MIN_PIECE_TOKENS[device_type]:
                return cls(group, shards_sequence, pieces)
        return cls(group, shards_sequence)

    def own_tokens(self, tokens: int) -> list[range]:
        """Return those of a microbatch's tokens that this rank holds between the layers."""
        if not self.shards_sequence:
            return [range(tokens)]
        piece = tokens // self.pieces
        share = piece // self.group.size
        starts = range(self.group.rank * share, tokens, piece)
        return [range(start, start + share) for start in starts]

    def gather(self, own: Tensor) -> Gathering:
        """Start to gather all tokens, given this rank's."""
        if not self.shards_sequence:
            return Gathering(own)
        whole = own.new_empty(len(own) * self.group.size, own.shape[1])
        pairs = zip(own.chunk(self.pieces), whole.chunk(self.pieces), strict=True)
        return Gathering(whole, [self.group.all_gather(*pair) for pair in pairs])

    def reduce(self, partial: Tensor) -> Pending:
        """Start to sum `partial` over the ranks, for this rank's tokens. It may be overwritten."""
        if not self.shards_sequence:
            return self.group.all_reduce(partial)
        own = partial.new_empty(len(partial) // self.group.size, partial.shape[1])
        pairs = zip(partial.chunk(self.pieces), own.chunk(self.pieces), strict=True)
        return _all_of(own, [self.group.reduce_scatter(*pair) for pair in pairs])

    def linear_then_reduce(self, part: Tensor, weight: Tensor) -> Tensor:
        """Return `F.linear` summed over the ranks, for this rank's tokens."""
        group = self.group
        if group.size == 1:
            return F.linear(part, weight)
        own_tokens = len(part) // group.size if self.shards_sequence else len(part)
        own = part.new_empty(own_tokens, len(weight))
        sums = []
        for piece, out in zip(part.chunk(self.pieces), own.chunk(self.pieces), strict=True):
            if self.shards_sequence:
                sums.append(group.reduce_scatter(F.linear(piece, weight), out))
            else:
                sums.append(group.all_reduce(torch.mm(piece, weight.t(), out=out)))
        return _all_of(own, sums)()


def _all_of(result: Tensor, pieces: Sequence[Pending]) -> Pending:
    """Return a function that waits for all `pieces`, and then returns `result`."""

    def finish() -> Tensor:
        for piece in pieces:
            piece()
        return result

    return finish
