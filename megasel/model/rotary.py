"""Rotary positions, and the ways to stretch them over longer sequences."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megasel.config.model import ModelConfig
from megasel.model.attention.heads import Heads
from megasel.model.context import ModelContext


def frequencies(model: ModelConfig, base: float | None, device: torch.device | str) -> Tensor:
    """Return the radians per position for each pair of channels.

    A `base` replaces the model's, and then the model's scaling does not apply either.
    """
    pairs = torch.arange(model.rotary_size // 2, dtype=torch.float64, device=device)
    speeds = float(base or model.rotary_base) ** -(2 * pairs / model.rotary_size)
    if base:
        return speeds
    # Llama 3 and YaRN slow down the channels that turn seldom, leave the fast ones alone, and blend
    # in between. `slowed` is 1 for the former and 0 for the latter.
    match model.rope_scalings:
        case ["linear"]:
            return speeds / model.rotary_seq_len_interpolation_factor
        case ["llama3"]:
            turns = speeds * model.rope_original_max_position_embeddings / math.tau
            few_turns = model.rope_low_freq_factor
            many_turns = model.rope_high_freq_factor
            factor = model.rope_scaling_factor
            slowed = (many_turns - turns) / (many_turns - few_turns)
        case ["yarn"]:
            first, last = _yarn_ramp(model)
            factor = model.rotary_scaling_factor
            slowed = (pairs - first) / (last - first or 1e-3)
        case _:
            return speeds
    return speeds.lerp(speeds / factor, slowed.clamp(0, 1))


def _yarn_ramp(model: ModelConfig) -> tuple[float, float]:
    """Return the channel pairs that turn beta_fast and beta_slow times in the original context."""

    def pair_that_turns(turns: float) -> float:
        positions_per_radian = model.yarn_original_max_position_embeddings / (math.tau * turns)
        return model.rotary_size / 2 * math.log(positions_per_radian, model.rotary_base)

    first = pair_that_turns(model.yarn_beta_fast)
    last = pair_that_turns(model.yarn_beta_slow)
    if not model.no_yarn_correction_range_round_to_int:
        first = math.floor(first)
        last = math.ceil(last)
    return max(first, 0), min(last, model.rotary_size - 1)


def _amplitude(model: ModelConfig) -> float:
    """Return the factor by which YaRN sharpens a softmax that has more keys to spread over."""
    growth = math.log(model.rotary_scaling_factor) / 10 if "yarn" in model.rope_scalings else 0
    return (1 + model.mscale * growth) / (1 + model.mscale_all_dim * growth)


def _rotate(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    rotated_heads: int,
    head_size: int,
    sign: int,
) -> Tensor:
    """Rotate the query and key heads, which come first in a row. A `sign` of -1 rotates back.

    Channel i pairs with channel i + half, as in Megatron and Llama.
    """
    if positions is not None:
        cos = cos[positions]
        sin = sin[positions]
    length, _, half = cos.shape
    source = qkv.view(-1, length, qkv.shape[1] // head_size, head_size)
    pairs = source[:, :, :rotated_heads, : 2 * half].unflatten(-1, (2, half)).to(cos.dtype)
    signs = (2 * torch.arange(2, device=qkv.device)[:, None] - 1) * sign
    pairs = (pairs * cos[:, :, None]).addcmul_(pairs.flip(-2), sin[:, :, None] * signs)
    result = source.clone()
    # Writing both halves at once compiles to one kernel, with no buffer in between.
    result[:, :, :rotated_heads, : 2 * half] = pairs.flatten(-2)
    return result.view(qkv.shape)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, positions: Tensor | None, rotary: "Rotary") -> Tensor:
        ctx.rotate = partial(rotary.rotate, positions)
        return ctx.rotate(qkv, +1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.rotate(grad.contiguous(), -1), None, None


class Rotary(nn.Module):
    """Rotates queries and keys by their positions. Layers share one, and with it one table."""

    def __init__(self, context: ModelContext, base: float | None = None) -> None:
        """`base` replaces the model's base and its scaling."""
        super().__init__()
        self.context = context
        self.base = base
        self.heads = Heads.of(context)
        self.kernel = context.kernels.fuse(_rotate)
        # These are not buffers, so that they stay in fp32 when the module is cast to 16 bits.
        self.cos = torch.empty(0)
        self.sin = torch.empty(0)

    def allocate(self, device: torch.device) -> None:
        """Compute the cosines and sines of all positions that can occur on this rank."""
        model = self.context.model
        # Computing on the CPU gives every device the same bits. A trace needs no values.
        speeds = frequencies(model, self.base, device if device.type == "meta" else "cpu")
        held = self.context.held_positions
        if self.context.loss.reset_position_ids:
            # Positions start again in each document, so any of them can occur on every rank.
            held = range(model.seq_length)
        positions = torch.arange(held.start, held.stop, dtype=speeds.dtype, device=speeds.device)
        angles = positions[:, None, None] * speeds
        amplitude = 1 if self.base else _amplitude(model)
        dtype = torch.promote_types(self.context.dtype, torch.float32)
        self.cos = angles.cos().mul_(amplitude).to(device, dtype)
        self.sin = angles.sin().mul_(amplitude).to(device, dtype)

    def rotate(self, positions: Tensor | None, qkv: Tensor, sign: int) -> Tensor:
        rotated_heads = self.heads.query_heads + self.heads.kv_heads
        return self.kernel(qkv, self.cos, self.sin, positions, rotated_heads, self.heads.size, sign)

    def forward(self, qkv: Tensor, positions: Tensor | None) -> Tensor:
        return _Rotation.apply(qkv, positions, self)
