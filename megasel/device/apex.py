"""NVIDIA apex's fused Adam and norms, for machines where it is really built."""

import importlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Apex:
    """The two modules of apex that megasel uses."""

    optimizers: Any
    normalization: Any

    def adam(
        self, groups: list[dict[str, Any]], betas: tuple[float, float], eps: float
    ) -> torch.optim.Optimizer:
        """Return apex's counterpart of AdamW for these parameter groups."""
        return self.optimizers.FusedAdam(
            groups, bias_correction=True, betas=betas, eps=eps, adam_w_mode=True
        )

    def norm(self, rms: bool, size: int, eps: float) -> nn.Module:
        """Return apex's RMSNorm, or else its LayerNorm."""
        kind = self.normalization.FusedRMSNorm if rms else self.normalization.FusedLayerNorm
        # memory_efficient would change the rounding, and the planner saves that memory anyway.
        return kind(size, eps=eps, elementwise_affine=True, memory_efficient=False)


def find_apex() -> Apex | None:
    """Return apex if it is installed with its CUDA extensions.

    Importing `apex` alone proves nothing. That works without the extensions, and PyPI's package of
    that name is an unrelated web toolkit.
    """
    try:
        for extension in ("amp_C", "fused_layer_norm_cuda"):
            importlib.import_module(extension)
        return Apex(
            optimizers=importlib.import_module("apex.optimizers"),
            normalization=importlib.import_module("apex.normalization"),
        )
    except (ImportError, OSError):
        return None
