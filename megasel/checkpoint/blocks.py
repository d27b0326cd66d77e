"""A rank's state as blocks of whole, unpadded tensors: the form that no layout shows in."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from megasel.parallel.layout import Weight

WEIGHT_PREFIX = "model."
# A GPU's block is copied to the host whole to be saved, and torch's own tools read it whole.
MAX_BLOCK_BYTES = 32 << 20

# Adam's tensors, by weight and then by kind.
Moments = Mapping[str, Mapping[str, Tensor]]


@dataclass(frozen=True, eq=False)
class Block:
    """`tensor` is the part at `offset` of the tensor `key`, which has `shape`."""

    key: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    tensor: Tensor


def blocks_of(weights: Iterable[Weight], moments: Moments | None) -> list[Block]:
    """Views of the live tensors. FSDP2 may move a shard, so do not keep them across a step."""
    blocks: list[Block] = []
    for weight in weights:
        blocks += _cut(WEIGHT_PREFIX + weight.name, weight, weight.local)
        for kind, moment in moments[weight.name].items() if moments else ():
            blocks += _cut(f"optimizer.{kind}.{weight.name}", weight, moment)
    return blocks


def _cut(key: str, weight: Weight, local: Tensor) -> Iterator[Block]:
    for (first_row, *columns), piece in weight.pieces(local):
        rows = max(1, MAX_BLOCK_BYTES * len(piece) // piece.nbytes)
        for row in range(0, len(piece), rows):
            offset = (first_row + row, *columns)
            yield Block(key, weight.layout.shape, offset, piece[row : row + rows])
