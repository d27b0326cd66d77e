"""AdamW on each rank's own part of the master weights."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from megasel.config.training import OptimizerConfig
from megasel.device.apex import Apex
from megasel.model.gpt import WORDS
from megasel.parallel.layout import Weight
from megasel.torch_private import scale_in_place

MOMENTS = ("exp_avg", "exp_avg_sq")
# As in Megatron, --decoupled-lr leaves out learned positions.
DECOUPLED = (WORDS, "output.weight")


class Optimizer:
    """torch's fused AdamW or apex's. Both get plain tensors, since apex knows no DTensor.

    Under either, the state is `moments` and a step count that the caller keeps.
    """

    def __init__(
        self, weights: Sequence[Weight], flags: OptimizerConfig, decouples: bool, apex: Apex | None
    ) -> None:
        """`decouples` says whether the word tables have a rate of their own."""
        # Allocated now, so that the first iteration has the memory of every other.
        self.moments: dict[str, dict[str, Tensor]] = {
            weight.name: {name: torch.zeros_like(weight.local) for name in MOMENTS}
            for weight in weights
        }
        self._weights = weights
        self._masters = [(weight, weight.local) for weight in weights if weight.local.numel()]
        alike = defaultdict(list)
        for weight, master in self._masters:
            is_decoupled = decouples and weight.name in DECOUPLED
            alike[flags.weight_decay if master.dim() > 1 else 0.0, is_decoupled].append(master)
        groups = [
            {"params": params, "weight_decay": decay, "lr": flags.lr, "is_decoupled": is_decoupled}
            for (decay, is_decoupled), params in alike.items()
        ]
        betas, self._is_apex = (flags.adam_beta1, flags.adam_beta2), apex is not None
        if apex:
            self._adam = apex.adam(groups, betas, flags.adam_eps)
        else:
            self._adam = torch.optim.AdamW(groups, betas=betas, eps=flags.adam_eps, fused=True)
        for weight, master in self._masters:
            self._adam.state[master] = dict(self.moments[weight.name])
        self._steps: int | None = None

    def step(
        self, steps_so_far: int, lr: float, decoupled_lr: float | None, gradient_factor: float
    ) -> None:
        if self._steps is None:
            for weight, master in self._masters:
                master.data = weight.local  # FSDP2 may move a shard when it first runs.
        if steps_so_far != self._steps:
            self._set_steps(steps_so_far)
        gradients = [weight.local_gradient for weight, _ in self._masters]
        if gradient_factor != 1:
            scale_in_place(gradients, gradient_factor)
        for (_, master), gradient in zip(self._masters, gradients, strict=True):
            master.grad = gradient
        for group in self._adam.param_groups:
            group["lr"] = decoupled_lr if group["is_decoupled"] else lr
        self._adam.step()
        self._steps = steps_so_far + 1

    def drop_gradients(self) -> None:
        for weight in self._weights:
            weight.parameter.grad = None
        for _, master in self._masters:
            master.grad = None

    def _set_steps(self, steps: int) -> None:
        if self._is_apex:
            for group in self._adam.param_groups:
                group["step"] = steps
            return
        for _, master in self._masters:
            self._adam.state[master]["step"] = torch.tensor(float(steps), device=master.device)
