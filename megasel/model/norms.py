"""LayerNorm and RMSNorm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megasel.model.blueprint import Blueprint
from megasel.parallel.layout import Layout, ShardedModule


def _rms_norm(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    wide = _wide(x)
    inverse_rms = wide.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
    return (wide * inverse_rms).mul_(gain.to(wide.dtype)).to(x.dtype), inverse_rms


def _rms_norm_gradients(
    grad: Tensor, x: Tensor, gain: Tensor, inverse_rms: Tensor
) -> tuple[Tensor, Tensor]:
    grad, unit = grad.to(inverse_rms.dtype), x.to(inverse_rms.dtype) * inverse_rms
    grad_gain = (grad * unit).flatten(0, -2).sum(0)
    grad = grad * gain.to(grad.dtype)
    along_x = (grad * unit).mean(-1, keepdim=True)
    grad_x = grad.addcmul_(unit, along_x, value=-1).mul_(inverse_rms)
    return grad_x.to(x.dtype), grad_gain.to(gain.dtype)


class _RMSNorm(torch.autograd.Function):
    """Saves the input and one number per token. On the CPU, torch's saves several whole tensors."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, norm: "Norm") -> Tensor:
        output, inverse_rms = norm.rms_norm(x, gain, norm.eps)
        ctx.save_for_backward(x, gain, inverse_rms)
        ctx.gradients = norm.rms_norm_gradients
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.gradients(grad, *ctx.saved_tensors), None


class Norm(nn.Module):
    def __init__(self, blueprint: Blueprint, size: int) -> None:
        super().__init__()
        model = blueprint.model
        self.eps, self.zero_centred = model.norm_epsilon, model.apply_layernorm_1p
        self.weight = nn.Parameter(torch.empty(size))
        has_bias = model.normalization == "LayerNorm"
        self.bias = nn.Parameter(torch.empty(size)) if has_bias else None
        # The CPU kernel keeps its statistics in the parameters' type; CUDA's always in fp32.
        on_cpu = blueprint.kernels.device_type == "cpu"
        self.widens_parameters = on_cpu and blueprint.dtype.itemsize == 2
        self.rms_norm = blueprint.kernels.fuse(_rms_norm)
        self.rms_norm_gradients = blueprint.kernels.fuse(_rms_norm_gradients)

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight + 1 if self.zero_centred else self.weight
        if self.bias is None:
            return _RMSNorm.apply(x, gain, self)
        if self.widens_parameters:
            return F.layer_norm(x, gain.shape, gain.float(), self.bias.float(), self.eps)
        return F.layer_norm(x, gain.shape, gain, self.bias, self.eps)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _sum_of_products(a: Tensor, b: Tensor, gain: Tensor | None) -> Tensor:
    products = _wide(a) * b
    return (products if gain is None else products.mul_(gain)).sum(-1, keepdim=True)


def _scale(x: Tensor, gain: Tensor, inverse_rms: Tensor) -> Tensor:
    return (_wide(x) * inverse_rms).mul_(gain).to(x.dtype)


def _sharded_gradients(
    grad: Tensor, x: Tensor, gain: Tensor, inverse_rms: Tensor, along_x: Tensor
) -> tuple[Tensor, Tensor]:
    grad, unit = _wide(grad), _wide(x) * inverse_rms
    grad_gain = (grad * unit).flatten(0, -2).sum(0)
    grad_x = (grad * gain).addcmul_(unit, along_x, value=-1).mul_(inverse_rms)
    return grad_x.to(x.dtype), grad_gain.to(gain.dtype)


class _ShardedRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, norm: "ShardedRMSNorm") -> Tensor:
        inverse_rms = norm.mean_product(x, x, None).add_(norm.eps).rsqrt_()
        ctx.save_for_backward(x, gain, inverse_rms)
        ctx.norm = norm
        return norm.scale(x, gain, inverse_rms)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, inverse_rms = ctx.saved_tensors
        along_x = ctx.norm.mean_product(grad, x, gain).mul_(inverse_rms)
        return *ctx.norm.gradients(grad, x, gain, inverse_rms, along_x), None


class ShardedRMSNorm(ShardedModule):
    """Over `size` channels that tensor parallelism divides, along with their gains."""

    def __init__(self, blueprint: Blueprint, size: int) -> None:
        super().__init__()
        model, self.group, self.size = blueprint.model, blueprint.parallel.group, size
        self.eps, self.zero_centred = model.norm_epsilon, model.apply_layernorm_1p
        self.weight = self.add_parameter("weight", Layout.cut((size,), 0, [size], self.group))
        fuse = blueprint.kernels.fuse
        self.sum_of_products, self.scale = fuse(_sum_of_products), fuse(_scale)
        self.gradients = fuse(_sharded_gradients)

    def mean_product(self, a: Tensor, b: Tensor, gain: Tensor | None) -> Tensor:
        return self.group.all_reduce(self.sum_of_products(a, b, gain))().div_(self.size)

    def forward(self, x: Tensor) -> Tensor:
        return _ShardedRMSNorm.apply(x, self.weight + 1 if self.zero_centred else self.weight, self)


def make_norm(blueprint: Blueprint) -> nn.Module:
    """apex's norms have the same parameter names, so checkpoints move between the two."""
    model, apex = blueprint.model, blueprint.kernels.apex
    if apex and blueprint.kernels.apex_norms:
        return apex.norm(model.normalization == "RMSNorm", model.hidden_size, model.norm_epsilon)
    return Norm(blueprint, model.hidden_size)
