"""The MLP's activation, and the MLP that works through its tokens in pieces.

The backward passes are written out. That fixes what is saved, whether the kernels run eagerly or
compiled.
"""

import math
from collections.abc import Iterator
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from megasel.model.context import ModelContext
from megasel.parallel.linear import ColumnParallelLinear, RowParallelLinear, bias_gradient

# The last two are the same function. They differ in speed and in rounding.
Nonlinearity = Literal["silu", "exact_gelu", "tanh_gelu", "tanh_gelu_by_sigmoid"]

# GELU's tanh form is x * (1 + tanh(u)) / 2 = x * sigmoid(2u), where
# 2u = GELU_LINEAR * x + GELU_CUBIC * x^3.
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


class Activation:
    """Computes GELU, GeGLU or SwiGLU of `x + bias`."""

    def __init__(self, context: ModelContext) -> None:
        self.function = nonlinearity_of(context)
        self.is_gated = context.model.gated
        self.forward_kernel = context.kernels.fuse(activate)
        self.gradient_kernel = context.kernels.fuse(activation_gradient)
        self.bias_gradient_kernel = context.kernels.fuse(bias_gradient)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return _Activation.apply(x, bias, self)


def nonlinearity_of(context: ModelContext) -> Nonlinearity:
    """Return the function that the flags name, in the form that is fastest on these kernels."""
    if context.model.swiglu:
        return "silu"
    if not context.model.tanh_gelu:
        return "exact_gelu"
    # A sigmoid is cheaper than a tanh, unless eager ops must make fp32 copies for it.
    if context.kernels.fuses_pointwise or context.dtype.itemsize > 2:
        return "tanh_gelu_by_sigmoid"
    return "tanh_gelu"


def _nonlinearity(x: Tensor, function: Nonlinearity) -> Tensor:
    if function == "silu":
        return F.silu(x)
    if function == "tanh_gelu_by_sigmoid":
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        gate = torch.addcmul(wide.new_full((), GELU_LINEAR), wide, wide, value=GELU_CUBIC).mul_(
            wide
        )
        return gate.sigmoid_().mul_(wide).to(x.dtype)
    return F.gelu(x, approximate="none" if function == "exact_gelu" else "tanh")


def _times_derivative(grad: Tensor, x: Tensor, function: Nonlinearity) -> Tensor:
    if function == "silu":
        return torch.ops.aten.silu_backward(grad, x)
    approximation = "none" if function == "exact_gelu" else "tanh"
    return torch.ops.aten.gelu_backward(grad, x, approximate=approximation)


def activate(x: Tensor, bias: Tensor | None, function: Nonlinearity, is_gated: bool) -> Tensor:
    """Return the activation of `x + bias`. A gated one has the gate in the first half."""
    if bias is not None:
        x = x + bias
    if not is_gated:
        return _nonlinearity(x, function)
    gate, up = x.chunk(2, -1)
    return _nonlinearity(gate, function).mul_(up)


def activation_gradient(
    grad: Tensor, x: Tensor, bias: Tensor | None, function: Nonlinearity, is_gated: bool
) -> Tensor:
    """Return the gradient of `x`, given that of `activate`."""
    if bias is not None:
        x = x + bias
    if not is_gated:
        return _times_derivative(grad, x, function)
    gate, up = x.chunk(2, -1)
    grad_gate = _times_derivative(grad * up, gate, function)
    # Backward uses torch's tanh form even where forward used the sigmoid. Changing that would
    # change how every such run rounds.
    by_torch = "tanh_gelu" if function == "tanh_gelu_by_sigmoid" else function
    return torch.cat([grad_gate, _nonlinearity(gate, by_torch).mul_(grad)], -1)


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
        ctx.save_for_backward(x, bias)
        ctx.activation = activation
        return activation.forward_kernel(x, bias, activation.function, activation.is_gated)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, bias = ctx.saved_tensors
        activation = ctx.activation
        grad = activation.gradient_kernel(grad, x, bias, activation.function, activation.is_gated)
        grad_bias = None if bias is None else activation.bias_gradient_kernel(grad)
        return grad, grad_bias, None


class PiecewiseMLP:
    """The MLP as one op that works through the tokens in pieces, in both passes.

    It saves only its input. Backward runs each piece's first matmul and activation again, so the
    MLP's inner activations never exist for more than one piece.
    """

    def __init__(
        self, fc1: ColumnParallelLinear, activation: Activation, fc2: RowParallelLinear, pieces: int
    ) -> None:
        self.fc1 = fc1
        self.activation = activation
        self.fc2 = fc2
        self.pieces = pieces

    def __call__(self, x: Tensor) -> Tensor:
        return _PiecewiseMLP.apply(x, self.fc1.bias, self)

    def inner(self, piece: Tensor) -> Tensor:
        """Return the activations between the two matmuls."""
        return self.activation(self.fc1(piece), self.fc1.bias_to_add)

    def cut(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Yield each piece's part of all `tensors`."""
        return zip(*(tensor.tensor_split(self.pieces) for tensor in tensors), strict=True)


class _PiecewiseMLP(torch.autograd.Function):
    """The linear layers add to their weights' gradients themselves, so none is returned here."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, mlp: PiecewiseMLP) -> Tensor:
        ctx.save_for_backward(x)
        ctx.mlp = mlp
        ctx.biases = () if bias is None else (bias,)
        output = torch.empty_like(x)
        for piece, out in mlp.cut(x, output):
            out.copy_(mlp.fc2(mlp.inner(piece)))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        mlp = ctx.mlp
        fc2 = mlp.fc2
        grad_x = torch.empty_like(x)
        grad_bias = None
        for piece, grad_piece, out in mlp.cut(x.detach(), grad, grad_x):
            # The gather runs while the inner activations are computed again.
            gathering = fc2.parallel.gather(grad_piece)
            with torch.enable_grad():
                inner = mlp.inner(piece.requires_grad_())
            grad_inner = gathering.linear(fc2.weight.t())
            fc2.kernels.add_weight_gradient(fc2.weight, gathering.whole, inner.detach())
            del gathering
            grad_input, *grad_biases = torch.autograd.grad(inner, (piece, *ctx.biases), grad_inner)
            out.copy_(grad_input)
            if grad_biases:
                grad_bias = grad_biases[0] if grad_bias is None else grad_bias.add_(grad_biases[0])
            del inner, grad_inner, grad_input, grad_biases
        return grad_x, grad_bias, None
