"""LayerNorm and RMSNorm, on hidden states and on queries and keys.

In the formulas, `unit` is the input divided by its root mean square. `along_x` is the part of the
gradient that points along the input, which the norm cancels.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megasel.device.matmul import widened
from megasel.model.attention.heads import Heads
from megasel.model.context import ModelContext
from megasel.parallel.layout import Init, Layout, ShardedModule, WeightSpec


def make_norm(context: ModelContext) -> nn.Module:
    """Return a norm for hidden states.

    apex's norms have the same parameter names as ours, so checkpoints move between the two.
    """
    model = context.model
    apex = context.kernels.apex
    if apex and context.kernels.apex_norms:
        return apex.norm(model.normalization == "RMSNorm", model.hidden_size, model.norm_epsilon)
    return Norm(context, model.hidden_size)


class _NormWithGain(ShardedModule):
    """A norm's epsilon and its gain. Under --apply-layernorm-1p, the weight is the gain less 1."""

    def __init__(self, context: ModelContext, layout: Layout) -> None:
        super().__init__()
        self.eps = context.model.norm_epsilon
        self.is_zero_centred = context.model.apply_layernorm_1p
        spec = WeightSpec(Init.ZEROS if self.is_zero_centred else Init.ONES)
        self.weight = self.add_parameter("weight", layout, spec)

    def gain(self) -> Tensor:
        return self.weight + 1 if self.is_zero_centred else self.weight


class Norm(_NormWithGain):
    """LayerNorm or RMSNorm, as the model's flags say, over the last `size` channels."""

    def __init__(self, context: ModelContext, size: int) -> None:
        super().__init__(context, Layout((size,)))
        kernels = context.kernels
        has_bias = context.model.normalization == "LayerNorm"
        self.bias = self.add_parameter("bias", Layout((size,)), WeightSpec()) if has_bias else None
        # The CPU's LayerNorm keeps its statistics in the parameters' type, and CUDA's in fp32.
        self.widens_parameters = kernels.device_type == "cpu" and context.dtype.itemsize == 2
        self.rms_norm_kernel = kernels.fuse(_rms_norm)
        self.rms_norm_gradient_kernel = kernels.fuse(_rms_norm_gradients)

    def forward(self, x: Tensor) -> Tensor:
        gain = self.gain()
        if self.bias is None:
            return _RMSNorm.apply(x, gain, self)
        if self.widens_parameters:
            return F.layer_norm(x, gain.shape, gain.float(), self.bias.float(), self.eps)
        return F.layer_norm(x, gain.shape, gain, self.bias, self.eps)


def _rms_norm(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    wide = widened(x)
    inverse_rms = wide.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
    return (wide * inverse_rms).mul_(gain.to(wide.dtype)).to(x.dtype), inverse_rms


def _rms_norm_gradients(
    grad: Tensor, x: Tensor, gain: Tensor, inverse_rms: Tensor
) -> tuple[Tensor, Tensor]:
    grad = grad.to(inverse_rms.dtype)
    unit = x.to(inverse_rms.dtype) * inverse_rms
    grad_gain = (grad * unit).flatten(0, -2).sum(0)
    grad = grad * gain.to(grad.dtype)
    along_x = (grad * unit).mean(-1, keepdim=True)
    grad_x = grad.addcmul_(unit, along_x, value=-1).mul_(inverse_rms)
    return grad_x.to(x.dtype), grad_gain.to(gain.dtype)


class _RMSNorm(torch.autograd.Function):
    """Saves the input and one number per token. On the CPU, torch's saves several whole tensors."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, norm: Norm) -> Tensor:
        output, inverse_rms = norm.rms_norm_kernel(x, gain, norm.eps)
        ctx.save_for_backward(x, gain, inverse_rms)
        ctx.gradient_kernel = norm.rms_norm_gradient_kernel
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        grad_x, grad_gain = ctx.gradient_kernel(grad, *ctx.saved_tensors)
        return grad_x, grad_gain, None


class ShardedRMSNorm(_NormWithGain):
    """RMSNorm over `size` channels that tensor parallelism divides, along with their gains."""

    def __init__(self, context: ModelContext, size: int) -> None:
        group = context.parallel.group
        super().__init__(context, Layout.cut((size,), 0, [size], group))
        self.group = group
        self.size = size
        self.sum_kernel = context.kernels.fuse(_sum_of_products)
        self.scale_kernel = context.kernels.fuse(_scale)
        self.gradient_kernel = context.kernels.fuse(_sharded_gradients)

    def mean_product(self, a: Tensor, b: Tensor, gain: Tensor | None) -> Tensor:
        """Return each token's mean of `a * b * gain`, over the channels of all ranks."""
        return self.group.all_reduce(self.sum_kernel(a, b, gain))().div_(self.size)

    def forward(self, x: Tensor) -> Tensor:
        return _ShardedRMSNorm.apply(x, self.gain(), self)


def _sum_of_products(a: Tensor, b: Tensor, gain: Tensor | None) -> Tensor:
    products = widened(a) * b
    if gain is not None:
        products.mul_(gain)
    return products.sum(-1, keepdim=True)


def _scale(x: Tensor, gain: Tensor, inverse_rms: Tensor) -> Tensor:
    return (widened(x) * inverse_rms).mul_(gain).to(x.dtype)


def _sharded_gradients(
    grad: Tensor, x: Tensor, gain: Tensor, inverse_rms: Tensor, along_x: Tensor
) -> tuple[Tensor, Tensor]:
    grad = widened(grad)
    unit = widened(x) * inverse_rms
    grad_gain = (grad * unit).flatten(0, -2).sum(0)
    grad_x = (grad * gain).addcmul_(unit, along_x, value=-1).mul_(inverse_rms)
    return grad_x.to(x.dtype), grad_gain.to(gain.dtype)


class _ShardedRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, norm: ShardedRMSNorm) -> Tensor:
        inverse_rms = norm.mean_product(x, x, None).add_(norm.eps).rsqrt_()
        ctx.save_for_backward(x, gain, inverse_rms)
        ctx.norm = norm
        return norm.scale_kernel(x, gain, inverse_rms)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain, inverse_rms = ctx.saved_tensors
        along_x = ctx.norm.mean_product(grad, x, gain).mul_(inverse_rms)
        grad_x, grad_gain = ctx.norm.gradient_kernel(grad, x, gain, inverse_rms, along_x)
        return grad_x, grad_gain, None


class QueryKeyNorm(nn.Module):
    """Normalizes each query head and each key head, or else all queries and all keys."""

    def __init__(self, context: ModelContext) -> None:
        super().__init__()
        model = context.model
        self.is_per_head = model.qk_layernorm_scope == "head"
        self.query_norm: Norm | ShardedRMSNorm
        self.key_norm: Norm | ShardedRMSNorm
        if self.is_per_head:
            heads = Heads.of(context)
            self.widths = [count * heads.size for count in heads.qkv_heads]
            self.query_norm = Norm(context, heads.size)
            self.key_norm = Norm(context, heads.size)
        else:
            query_width, key_width, _ = model.qkv_widths
            self.widths = [width // context.parallel.group.size for width in model.qkv_widths]
            self.query_norm = ShardedRMSNorm(context, query_width)
            self.key_norm = ShardedRMSNorm(context, key_width)

    def forward(self, qkv: Tensor) -> Tensor:
        queries, keys, values = qkv.split_with_sizes(self.widths, 1)
        queries = _normalize_sections(self.query_norm, queries)
        keys = _normalize_sections(self.key_norm, keys)
        return torch.cat([queries, keys, values], 1)


def _normalize_sections(norm: Norm | ShardedRMSNorm, rows: Tensor) -> Tensor:
    """Cut each row into sections as wide as the norm, and normalize each by itself."""
    return norm(rows.unflatten(1, (-1, *norm.weight.shape))).flatten(1)
