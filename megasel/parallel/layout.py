"""Where a rank's part of a parameter lies in the whole, unpadded parameter.

Initialisation, checkpoints and Hugging Face conversion all go through `Layout.pieces`, which
is why none of them depends on the parallel layout.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from megasel.parallel.group import Group
from megasel.torch_private import shard_of


class Piece(NamedTuple):
    """A view of local memory that is the block at `offset` of the whole tensor."""

    offset: tuple[int, ...]
    tensor: Tensor


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    # The dimension that tensor parallelism cuts; None for a replicated parameter.
    dim: int | None = None
    # The (start, length) ranges along it that this rank holds, end to end. What lies beyond
    # `shape` is padding.
    spans: tuple[tuple[int, int], ...] = ()

    @classmethod
    def cut(cls, shape: Sequence[int], dim: int, sections: Sequence[int], group: Group) -> "Layout":
        """Give each rank an equal part of every section, such as queries, keys and values."""
        if dim > 1 or (dim == 1 and len(sections) > 1):
            raise ValueError("a weight can be cut into rows, or as one section into columns")
        spans, start = [], 0
        for section in sections:
            length = section // group.size
            spans.append((start + group.rank * length, length))
            start += section
        return cls(tuple(shape), dim, tuple(spans))

    @property
    def local_shape(self) -> tuple[int, ...]:
        held = sum(length for _, length in self.spans)
        return tuple(held if dim == self.dim else size for dim, size in enumerate(self.shape))

    def pieces(self, local: Tensor, first_row: int = 0) -> Iterator[Piece]:
        """The blocks in `local`, which holds this rank's rows from `first_row` on."""
        if self.dim == 1:
            ((column, _),) = self.spans
            if local.numel():
                yield Piece((first_row, column) + (0,) * (local.dim() - 2), local)
            return
        row = 0
        for start, length in self.spans or ((0, self.shape[0]),):
            begin = max(row, first_row)
            end = min(row + min(length, self.shape[0] - start), first_row + len(local))
            if begin < end:
                offset = (start + begin - row,) + (0,) * (local.dim() - 1)
                yield Piece(offset, local[begin - first_row : end - first_row])
            row += length


class ShardedModule(nn.Module):
    """A module with parameters that tensor parallelism cuts."""

    def __init__(self) -> None:
        super().__init__()
        self.layouts: dict[str, Layout] = {}

    def add_parameter(self, name: str, layout: Layout) -> nn.Parameter:
        self.layouts[name] = layout
        return nn.Parameter(torch.empty(layout.local_shape))


@dataclass(frozen=True)
class Weight:
    """A parameter under its name in the whole model. With FSDP2 it is a shard of a shard."""

    name: str
    parameter: nn.Parameter
    layout: Layout
    # Its module adds 1 to it.
    is_zero_centred: bool = False

    @property
    def local(self) -> Tensor:
        return _local(self.parameter)

    @property
    def local_gradient(self) -> Tensor:
        gradient = self.parameter.grad
        assert gradient is not None, f"{self.name} took no part in the loss"
        return _local(gradient)

    def pieces(self, local: Tensor) -> Iterator[Piece]:
        """The blocks of `local`: this weight's `local`, its gradient or its optimizer state."""
        first_row = 0
        if isinstance(self.parameter, DTensor):
            mesh = self.parameter.device_mesh
            rows_per_rank = -(-self.parameter.shape[0] // mesh.size(mesh.ndim - 1))
            first_row = rows_per_rank * mesh.get_local_rank("shard")
        return self.layout.pieces(local, first_row)


def weights_of(model: nn.Module) -> list[Weight]:
    weights = []
    for prefix, module in model.named_modules():
        layouts = module.layouts if isinstance(module, ShardedModule) else {}
        for name, parameter in module.named_parameters(recurse=False):
            layout = layouts.get(name) or Layout(tuple(parameter.shape))
            centred = name == "weight" and getattr(module, "zero_centred", False)
            weights.append(Weight(f"{prefix}.{name}".lstrip("."), parameter, layout, centred))
    return weights


def _local(tensor: Tensor) -> Tensor:
    return (shard_of(tensor) if isinstance(tensor, DTensor) else tensor).detach()
