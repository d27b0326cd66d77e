"""AdamW on each rank's own part of the master weights."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megasel.config.training import OptimizerConfig
from megasel.device.apex import Apex
from megasel.parallel.layout import Role, Weight
from megasel.torch_private import scale_in_place

MOMENTS = ("exp_avg", "exp_avg_sq")


class _GroupSettings(NamedTuple):
    """What the weights in one of Adam's parameter groups have in common."""

    weight_decay: float
    has_decoupled_lr: bool


class Optimizer:
    """torch's fused AdamW or apex's. Both get plain tensors, since apex knows no DTensor.

    With either, the whole state is `moments` and a count of steps, which the caller keeps.
    """

    def __init__(
        self,
        weights: Sequence[Weight],
        flags: OptimizerConfig,
        has_decoupled_lr: bool,
        apex: Apex | None,
    ) -> None:
        """With `has_decoupled_lr`, the word embeddings and the output layer have their own rate."""
        # These are allocated now, so that the first iteration takes as much memory as any other.
        self.moments: dict[str, dict[str, Tensor]] = {
            weight.name: {name: torch.zeros_like(weight.local) for name in MOMENTS}
            for weight in weights
        }
        self._weights = weights
        # The weights of which this rank has any elements, each with the tensor that Adam updates.
        self._masters = [(weight, weight.local) for weight in weights if weight.local.numel()]
        self._is_apex = apex is not None
        # The count of steps that Adam holds, or None before the first step.
        self._steps: int | None = None

        masters_by_settings = defaultdict(list)
        for weight, master in self._masters:
            settings = _GroupSettings(
                weight_decay=flags.weight_decay if weight.spec.decays else 0.0,
                has_decoupled_lr=has_decoupled_lr and weight.spec.role is Role.WORD_TABLE,
            )
            masters_by_settings[settings].append(master)
        groups = [
            {"params": masters, "lr": flags.lr, **settings._asdict()}
            for settings, masters in masters_by_settings.items()
        ]
        betas = (flags.adam_beta1, flags.adam_beta2)
        if apex:
            self._adam = apex.adam(groups, betas, flags.adam_eps)
        else:
            self._adam = torch.optim.AdamW(groups, betas=betas, eps=flags.adam_eps, fused=True)
        for weight, master in self._masters:
            self._adam.state[master] = dict(self.moments[weight.name])

    def step(
        self, steps_so_far: int, lr: float, decoupled_lr: float | None, gradient_factor: float
    ) -> None:
        """Multiply the gradients by `gradient_factor`, and update the weights."""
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
            group["lr"] = decoupled_lr if group["has_decoupled_lr"] else lr
        self._adam.step()
        self._steps = steps_so_far + 1

    def drop_gradients(self) -> None:
        for weight in self._weights:
            weight.parameter.grad = None
        for _, master in self._masters:
            master.grad = None

    def _set_steps(self, steps: int) -> None:
        """Tell Adam how many steps it has taken, which its bias correction depends on."""
        if self._is_apex:
            for group in self._adam.param_groups:
                group["step"] = steps
            return
        for _, master in self._masters:
            self._adam.state[master]["step"] = torch.tensor(float(steps), device=master.device)
