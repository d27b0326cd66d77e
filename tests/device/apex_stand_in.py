"""Classes with NVIDIA apex's signatures and habits, in plain torch. Real apex needs a GPU."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

from megasel.device.apex import Apex


class FusedAdam(torch.optim.Optimizer):
    """The step count lives in the parameter group, and `zero_grad` takes no argument."""

    def __init__(
        self,
        params,
        lr=1e-3,
        bias_correction=True,
        betas=(0.9, 0.999),
        eps=1e-8,
        adam_w_mode=True,
        weight_decay=0.0,
    ):
        assert bias_correction
        assert adam_w_mode
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    def zero_grad(self):
        super().zero_grad(set_to_none=True)

    def step(self):
        for group in self.param_groups:
            step = group["step"] = group.get("step", 0) + 1
            first, second = group["betas"]
            for weight in group["params"]:
                assert type(weight) is torch.Tensor, "apex knows no DTensor"
                state = self.state[weight]
                mean = state["exp_avg"].lerp_(weight.grad, 1 - first) / (1 - first**step)
                square = state["exp_avg_sq"].lerp_(weight.grad**2, 1 - second) / (1 - second**step)
                direction = mean / (square.sqrt() + group["eps"])
                weight -= group["lr"] * (direction + group["weight_decay"] * weight)


class FusedRMSNorm(nn.Module):
    def __init__(self, normalized_shape, eps=1e-5, elementwise_affine=True, memory_efficient=False):
        assert elementwise_affine
        assert not memory_efficient
        super().__init__()
        self.eps, self.weight = eps, nn.Parameter(torch.ones(normalized_shape))

    def forward(self, x):
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


class FusedLayerNorm(FusedRMSNorm):
    def __init__(self, normalized_shape, eps=1e-5, elementwise_affine=True, memory_efficient=False):
        super().__init__(normalized_shape, eps, elementwise_affine, memory_efficient)
        self.bias = nn.Parameter(torch.zeros(normalized_shape))

    def forward(self, x):
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


def stand_in():
    return Apex(sys.modules[__name__], sys.modules[__name__])
