"""Megatron's column- and row-parallel linear layers, on activations of shape [tokens, width].

With sequence parallelism each rank holds a contiguous range of the tokens between the layers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megasel.parallel.group import Group, Pending
from megasel.parallel.layout import Layout, ShardedModule


@dataclass(frozen=True)
class TensorParallel:
    group: Group = field(default_factory=Group)
    shards_sequence: bool = False

    def own_tokens(self, tokens: int) -> range:
        """Which of a microbatch's tokens this rank holds between the layers."""
        if not self.shards_sequence:
            return range(tokens)
        share = tokens // self.group.size
        return range(self.group.rank * share, (self.group.rank + 1) * share)

    def gather(self, own: Tensor) -> Pending:
        """From this rank's tokens to all of them."""
        return self.group.all_gather(own) if self.shards_sequence else lambda: own

    def reduce(self, partial: Tensor) -> Pending:
        """From a partial sum for all tokens to the whole sum for this rank's. May overwrite."""
        return (self.group.reduce_scatter if self.shards_sequence else self.group.all_reduce)(
            partial
        )


class _ColumnLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, own: Tensor, weight: Tensor, bias: Tensor | None, parallel: TensorParallel
    ) -> Tensor:
        # Only this rank's tokens are saved; backward gathers them again.
        ctx.save_for_backward(own, weight)
        ctx.parallel, ctx.has_bias = parallel, bias is not None
        return F.linear(parallel.gather(own)(), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        own, weight = ctx.saved_tensors
        # Each collective runs behind the matmul that does not need it.
        gathering = ctx.parallel.gather(own)
        partial = grad @ weight
        whole = gathering()
        reducing = ctx.parallel.reduce(partial)
        grad_weight = grad.t() @ whole
        grad_bias = grad.sum(0) if ctx.has_bias else None
        return reducing(), grad_weight, grad_bias, None


class _SumAcrossRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, parallel: TensorParallel) -> Tensor:
        ctx.parallel = parallel
        if not parallel.shards_sequence:
            ctx.mark_dirty(partial)
        return parallel.reduce(partial)()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.parallel.gather(grad)(), None


def sum_across_ranks(partial: Tensor, parallel: TensorParallel) -> Tensor:
    """`TensorParallel.reduce` with a gradient."""
    return _SumAcrossRanks.apply(partial, parallel) if parallel.group.size > 1 else partial


class ColumnParallelLinear(ShardedModule):
    """Each rank computes its part of every output section, for all tokens."""

    def __init__(
        self,
        inputs: int,
        sections: Sequence[int],
        parallel: TensorParallel,
        bias: bool,
        adds_bias: bool = True,
    ) -> None:
        """Without `adds_bias` the caller adds it, fused with whatever comes next."""
        super().__init__()
        self.parallel, self.adds_bias = parallel, adds_bias
        outputs, group = sum(sections), parallel.group
        self.weight = self.add_parameter(
            "weight", Layout.cut((outputs, inputs), 0, sections, group)
        )
        self.bias = (
            self.add_parameter("bias", Layout.cut((outputs,), 0, sections, group)) if bias else None
        )

    def forward(self, own: Tensor) -> Tensor:
        bias = self.bias if self.adds_bias else None
        return _ColumnLinear.apply(own, self.weight, bias, self.parallel)


class RowParallelLinear(ShardedModule):
    """Each rank multiplies its part of the inputs. The caller adds `bias` to the summed result."""

    def __init__(self, inputs: int, outputs: int, parallel: TensorParallel, bias: bool) -> None:
        super().__init__()
        self.parallel = parallel
        layout = Layout.cut((outputs, inputs), 1, [inputs], parallel.group)
        self.weight = self.add_parameter("weight", layout)
        self.bias = torch.nn.Parameter(torch.empty(outputs)) if bias else None

    def forward(self, part: Tensor) -> Tensor:
        return sum_across_ranks(F.linear(part, self.weight), self.parallel)
