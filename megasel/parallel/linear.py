"""Megatron's column- and row-parallel linear layers, on activations of shape [tokens, width].

Backward adds to `weight.grad` itself, inside the matmul, and hands autograd nothing for it.
Reading `ctx.saved_tensors` is what runs a recomputation, so backward first starts any collective
that can do without them.

In the names here, `own` has this rank's tokens and `whole` has all tokens. `part` has this rank's
channels, and `partial` is this rank's term of a sum over the ranks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megasel.device.kernels import Kernels
from megasel.parallel.layout import Init, Layout, ShardedModule, WeightSpec
from megasel.parallel.tokens import TensorParallel


def bias_gradient(grad: Tensor) -> Tensor:
    """Sum `grad` over the tokens. Call this through `Kernels.fuse`.

    On CUDA, the eager kernel takes up to 132 MiB of scratch that the planner cannot see.
    """
    return grad.sum(0)


class _ColumnLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, own: Tensor, weight: Tensor, bias: Tensor | None, linear: "ColumnParallelLinear"
    ) -> Tensor:
        # Only this rank's tokens are saved; backward gathers them again.
        ctx.save_for_backward(own)
        ctx.weight = weight
        ctx.has_bias = bias is not None
        ctx.linear = linear
        return linear.parallel.gather(own).linear(weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight = ctx.weight
        linear = ctx.linear
        parallel = linear.parallel
        if parallel.group.size > 1 and not parallel.shards_sequence:
            # Every rank has all tokens. The sum overlaps with the recomputation of the input.
            reducing = parallel.reduce(torch.mm(grad, weight))
            (whole,) = ctx.saved_tensors
        else:
            # Each collective overlaps with the matmul that does not need it.
            gathering = parallel.gather(*ctx.saved_tensors)
            partial = torch.mm(grad, weight)
            whole = gathering()
            reducing = parallel.reduce(partial)
        linear.kernels.add_weight_gradient(weight, grad, whole)
        grad_bias = linear.bias_gradient_kernel(grad) if ctx.has_bias else None
        return reducing(), None, grad_bias, None


class _RowLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, weight: Tensor, linear: "RowParallelLinear") -> Tensor:
        ctx.save_for_backward(part)
        ctx.weight = weight
        ctx.linear = linear
        return linear.parallel.linear_then_reduce(part, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight = ctx.weight
        linear = ctx.linear
        gathering = linear.parallel.gather(grad)
        (part,) = ctx.saved_tensors
        grad_part = gathering.linear(weight.t())
        linear.kernels.add_weight_gradient(weight, gathering.whole, part)
        return grad_part, None, None


class ColumnParallelLinear(ShardedModule):
    """Each rank computes its part of every output section, for all tokens."""

    def __init__(
        self,
        inputs: int,
        sections: Sequence[int],
        parallel: TensorParallel,
        kernels: Kernels,
        bias: bool,
        adds_bias: bool = True,
    ) -> None:
        """`sections` are the widths of the outputs, such as of queries, keys and values.

        Without `adds_bias`, the caller adds the bias, fused with whatever comes next.
        """
        super().__init__()
        self.parallel = parallel
        self.kernels = kernels
        self.adds_bias = adds_bias
        self.bias_gradient_kernel = kernels.fuse(bias_gradient)
        outputs = sum(sections)
        layout = Layout.cut((outputs, inputs), 0, sections, parallel.group)
        self.weight = self.add_parameter("weight", layout, WeightSpec(Init.NORMAL, decays=True))
        bias_layout = Layout.cut((outputs,), 0, sections, parallel.group)
        self.bias = self.add_parameter("bias", bias_layout, WeightSpec()) if bias else None

    @property
    def bias_to_add(self) -> Tensor | None:
        """The bias, if this layer leaves it to its caller."""
        return None if self.adds_bias else self.bias

    def forward(self, own: Tensor) -> Tensor:
        return _ColumnLinear.apply(own, self.weight, self.bias if self.adds_bias else None, self)


class RowParallelLinear(ShardedModule):
    """Each rank multiplies its part of the inputs. The caller adds `bias` to the summed result."""

    def __init__(
        self, inputs: int, outputs: int, parallel: TensorParallel, kernels: Kernels, bias: bool
    ) -> None:
        super().__init__()
        self.parallel = parallel
        self.kernels = kernels
        layout = Layout.cut((outputs, inputs), 1, [inputs], parallel.group)
        # In a transformer, these are the layers that write into the residual stream.
        spec = WeightSpec(Init.RESIDUAL_NORMAL, decays=True)
        self.weight = self.add_parameter("weight", layout, spec)
        self.bias = self.add_parameter("bias", Layout((outputs,)), WeightSpec()) if bias else None

    def forward(self, part: Tensor) -> Tensor:
        return _RowLinear.apply(part, self.weight, self)
