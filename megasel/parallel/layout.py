"""What is known about each weight: where a rank's part lies in the whole, and how it is trained.

Initialisation, checkpoints and Hugging Face conversion all go through `Layout.pieces`, which is why
none of them depends on the parallel layout.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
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
    """Which part of a whole, unpadded weight one tensor-parallel rank holds."""

    shape: tuple[int, ...]
    # The dimension that tensor parallelism cuts, or None for a replicated weight.
    dim: int | None = None
    # The (start, length) ranges along it that this rank holds, end to end. What lies beyond
    # `shape` is padding.
    spans: tuple[tuple[int, int], ...] = ()

    @classmethod
    def cut(cls, shape: Sequence[int], dim: int, sections: Sequence[int], group: Group) -> "Layout":
        """Give each rank an equal part of every section, such as queries, keys and values."""
        if dim > 1 or (dim == 1 and len(sections) > 1):
            raise ValueError("a weight can be cut into rows, or as one section into columns")
        spans = []
        section_start = 0
        for section in sections:
            length = section // group.size
            spans.append((section_start + group.rank * length, length))
            section_start += section
        return cls(tuple(shape), dim, tuple(spans))

    @property
    def local_shape(self) -> tuple[int, ...]:
        held = sum(length for _, length in self.spans)
        return tuple(held if dim == self.dim else size for dim, size in enumerate(self.shape))

    def pieces(self, local: Tensor, first_row: int = 0) -> Iterator[Piece]:
        """Yield the blocks of the whole weight that are in `local`, without the padding.

        FSDP2 divides this rank's rows further, so `local` may start at a `first_row` among them.
        """
        if self.dim == 1:
            ((first_column, _),) = self.spans
            if local.numel():
                yield Piece((first_row, first_column) + (0,) * (local.dim() - 2), local)
            return
        # `span_row`, `begin` and `end` count this tensor-parallel rank's rows.
        span_row = 0
        for start, length in self.spans or ((0, self.shape[0]),):
            unpadded_length = min(length, self.shape[0] - start)
            begin = max(span_row, first_row)
            end = min(span_row + unpadded_length, first_row + len(local))
            if begin < end:
                offset = (start + begin - span_row,) + (0,) * (local.dim() - 1)
                yield Piece(offset, local[begin - first_row : end - first_row])
            span_row += length


class Init(Enum):
    """How a weight gets its first value."""

    ZEROS = auto()
    ONES = auto()
    # From a normal distribution with --init-method-std.
    NORMAL = auto()
    # The same, but smaller in deeper models. It is for matrices that write into the residual
    # stream, whose variance would otherwise grow with the depth.
    RESIDUAL_NORMAL = auto()


class Role(Enum):
    """What a weight does in the model, where that matters to how it is trained."""

    # The input embedding or the output layer. As in Megatron, learned positions are neither.
    WORD_TABLE = auto()
    # Expert parallelism divides it, so other ranks than the data-parallel ones have its copies.
    EXPERT = auto()
    OTHER = auto()


@dataclass(frozen=True)
class WeightSpec:
    """How a weight is initialised and optimized. The defaults suit a bias."""

    init: Init = Init.ZEROS
    # Whether it takes weight decay.
    decays: bool = False
    role: Role = Role.OTHER

    @classmethod
    def by_convention(cls, name: str, shape: Sequence[int]) -> "WeightSpec":
        """Return the spec of a weight that declares none, such as one in a module of torch's."""
        if len(shape) > 1:
            return cls(Init.NORMAL, decays=True)
        return cls(Init.ONES if name.endswith(("norm.weight", "gain")) else Init.ZEROS)


class ShardedModule(nn.Module):
    """A module that declares how its parameters are cut and trained."""

    def __init__(self) -> None:
        super().__init__()
        self.layouts: dict[str, Layout] = {}
        self.specs: dict[str, WeightSpec] = {}

    def add_parameter(
        self, name: str, layout: Layout, spec: WeightSpec | None = None
    ) -> nn.Parameter:
        """Make this rank's part of a parameter. The caller stores it as the attribute `name`."""
        self.layouts[name] = layout
        if spec is not None:
            self.specs[name] = spec
        return nn.Parameter(torch.empty(layout.local_shape))

    def add_buffer(self, name: str, layout: Layout) -> None:
        """Make a buffer that checkpoints store. Every rank of the stage must keep it the same."""
        self.layouts[name] = layout
        self.register_buffer(name, torch.empty(layout.shape))


@dataclass(frozen=True)
class Weight:
    """A parameter under its name in the whole model.

    The parameter is this tensor-parallel rank's part. Under FSDP2, `local` is a part of that.
    """

    name: str
    parameter: Tensor
    layout: Layout
    spec: WeightSpec = field(default_factory=WeightSpec)

    @property
    def local(self) -> Tensor:
        """The elements that this rank stores, as a plain tensor."""
        return _local(self.parameter)

    @property
    def local_gradient(self) -> Tensor:
        gradient = self.parameter.grad
        assert gradient is not None, f"{self.name} took no part in the loss"
        return _local(gradient)

    def pieces(self, local: Tensor) -> Iterator[Piece]:
        """Yield the blocks in this weight's `local`, its gradient or its optimizer state."""
        first_row = 0
        if isinstance(self.parameter, DTensor):
            mesh = self.parameter.device_mesh
            rows_per_rank = -(-self.parameter.shape[0] // mesh.size(mesh.ndim - 1))
            # torch may hand out an equal mesh of an earlier job, whose process groups are gone.
            coordinate = mesh.get_coordinate()
            assert coordinate is not None
            first_row = rows_per_rank * coordinate[-1]
        return self.layout.pieces(local, first_row)


def weights_of(model: nn.Module) -> list[Weight]:
    """List a model's weights in the order in which they were made."""
    weights = []
    for prefix, module in model.named_modules():
        layouts = module.layouts if isinstance(module, ShardedModule) else {}
        specs = module.specs if isinstance(module, ShardedModule) else {}
        for attribute, parameter in module.named_parameters(recurse=False):
            name = f"{prefix}.{attribute}".lstrip(".")
            layout = layouts.get(attribute) or Layout(tuple(parameter.shape))
            spec = specs.get(attribute) or WeightSpec.by_convention(name, layout.shape)
            weights.append(Weight(name, parameter, layout, spec))
    return weights


def buffers_of(model: nn.Module) -> list[Weight]:
    """List the buffers that `ShardedModule.add_buffer` has made, as weights that never train."""
    buffers = []
    for prefix, module in model.named_modules():
        if isinstance(module, ShardedModule):
            for attribute, buffer in module.named_buffers(recurse=False):
                name = f"{prefix}.{attribute}".lstrip(".")
                buffers.append(Weight(name, buffer, module.layouts[attribute]))
    return buffers


def _local(tensor: Tensor) -> Tensor:
    return (shard_of(tensor) if isinstance(tensor, DTensor) else tensor).detach()
