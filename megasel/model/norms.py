"""LayerNorm and RMSNorm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megasel.model.blueprint import Blueprint


def _rms_norm(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    inverse_rms = wide.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
    return (wide * inverse_rms).mul_(gain.to(wide.dtype)).to(x.dtype), inverse_rms


def _rms_norm_gradients(
    grad: Tensor, x: Tensor, gain: Tensor, inverse_rms: Tensor
) -> tuple[Tensor, Tensor]:
    grad, unit = grad.to(inverse_rms.dtype), x.to(inverse_rms.dtype) * inverse_rms
    grad_gain = (grad * unit).sum(0)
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
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        model = blueprint.model
        self.eps, self.zero_centred = model.norm_epsilon, model.apply_layernorm_1p
        self.weight = nn.Parameter(torch.empty(model.hidden_size))
        has_bias = model.normalization == "LayerNorm"
        self.bias = nn.Parameter(torch.empty(model.hidden_size)) if has_bias else None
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


def make_norm(blueprint: Blueprint) -> nn.Module:
    """apex's norms have the same parameter names, so checkpoints move between the two."""
    model, apex = blueprint.model, blueprint.kernels.apex
    if apex and blueprint.kernels.apex_norms:
        return apex.norm(model.normalization == "RMSNorm", model.hidden_size, model.norm_epsilon)
    return Norm(blueprint)
