"""NVIDIA apex's fused Adam and norms, for machines where it is really built."""

import importlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Apex:
    optimizers: Any
    normalization: Any

    def adam(
        self, groups: list[dict[str, Any]], betas: tuple[float, float], eps: float
    ) -> torch.optim.Optimizer:
        return self.optimizers.FusedAdam(
            groups, bias_correction=True, betas=betas, eps=eps, adam_w_mode=True
        )

    def norm(self, rms: bool, size: int, eps: float) -> nn.Module:
        kind = self.normalization.FusedRMSNorm if rms else self.normalization.FusedLayerNorm
        # memory_efficient would change the rounding, and the planner saves that memory anyway.
        return kind(size, eps=eps, elementwise_affine=True, memory_efficient=False)


def find_apex() -> Apex | None:
    """apex imports without its extensions, and PyPI's `apex` is an unrelated web toolkit."""
    names = ("amp_C", "fused_layer_norm_cuda", "apex.optimizers", "apex.normalization")
    try:
        modules = [importlib.import_module(name) for name in names]
    except (ImportError, OSError):
        return None
    return Apex(*modules[2:])
