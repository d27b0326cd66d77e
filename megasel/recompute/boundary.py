"""Cutting the autograd graph where a tensor comes from, or goes to, somewhere else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def graph_input(
    take: Callable[[], Tensor],
    device: torch.device,
    on_gradient: Callable[[Tensor], None] = lambda _: None,
) -> Tensor:
    """`take()` as a tensor that requires a gradient.

    Unlike a leaf, it is freed as soon as backward has no more use for it.
    """
    anchor = torch.empty(0, device=device, requires_grad=True)
    return _Boundary.apply(anchor, take, on_gradient)


def graph_output(output: Tensor, take_gradient: Callable[[], Tensor]) -> Tensor:
    """An empty tensor from which to start backward, with `take_gradient()` for `output`.

    Unlike `output.backward(gradient)`, this holds neither of the two for the whole pass.
    """
    return _Boundary.apply(output, lambda: output.new_empty(0), lambda _: take_gradient())


class _Boundary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, forward: Callable, backward: Callable) -> Tensor:
        ctx.on_backward = backward
        return forward()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        return ctx.on_backward(gradient), None, None
