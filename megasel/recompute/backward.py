"""Dividing a backward pass, as pipeline stages and traces need to.

`graph_input` and `graph_output` cut the autograd graph where a tensor comes from, or goes to,
somewhere else. `WeightGradients` takes the weights' gradients out of a pass, to run them later.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megasel.recompute.store import Kept
from megasel.torch_private import version_of


def graph_input(
    take: Callable[[], Tensor],
    device: torch.device,
    on_gradient: Callable[[Tensor], None] = lambda _: None,
) -> Tensor:
    """Return `take()` as a tensor that requires a gradient, which goes to `on_gradient`.

    Unlike a leaf, the tensor is freed as soon as backward has no more use for it.
    """
    anchor = torch.empty(0, device=device, requires_grad=True)
    return _Boundary.apply(anchor, take, on_gradient)


def graph_output(output: Tensor, take_gradient: Callable[[], Tensor]) -> Tensor:
    """Return an empty tensor whose backward pass gives `output` the gradient `take_gradient()`.

    Unlike `output.backward(gradient)`, this holds neither of the two for the whole pass.
    """
    return _Boundary.apply(output, lambda: output.new_empty(0), lambda _: take_gradient())


class _Boundary(torch.autograd.Function):
    """An autograd node that saves nothing, and whose two passes are callbacks."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, on_forward: Callable, on_backward: Callable) -> Tensor:
        ctx.on_backward = on_backward
        return on_forward()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        return ctx.on_backward(gradient), None, None


class DeferredGradient(NamedTuple):
    """A weight whose gradient has yet to be computed, and the two operands of that matmul."""

    weight: Tensor
    grad: Kept
    inputs: Kept


DeferredGradients = deque[DeferredGradient]


class WeightGradients:
    """Stands in for the kernel that adds `grad.T @ inputs` to a weight's gradient.

    It can defer those matmuls, so that a backward pass hands on its input's gradient sooner.
    """

    def __init__(self, kernel: Callable[[Tensor, Tensor, Tensor], None]) -> None:
        self.kernel = kernel
        self._deferred: DeferredGradients | None = None

    def __call__(self, weight: Tensor, grad: Tensor, inputs: Tensor) -> None:
        if self._deferred is None:
            self.kernel(weight, grad, inputs)
            return
        if weight.grad is None:
            # This is not deferred, so gradients take their memory at one moment in every schedule.
            weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
        self._deferred.append(DeferredGradient(weight, _keep(grad), _keep(inputs)))

    @contextmanager
    def deferring(self) -> Iterator[DeferredGradients]:
        """Queue the block's matmuls instead of running them. Pass the queue to `finish` later."""
        self._deferred = deque()
        try:
            yield self._deferred
        finally:
            self._deferred = None

    @torch.no_grad()
    def finish(self, deferred: DeferredGradients) -> None:
        """Run the deferred matmuls, and let go of each one's operands when it is done."""
        while deferred:
            weight, grad, inputs = deferred.popleft()
            self.kernel(weight, grad.get(), inputs.get())


def _keep(tensor: Tensor) -> Kept:
    return Kept(tensor, version_of(tensor), "a deferred weight gradient")
