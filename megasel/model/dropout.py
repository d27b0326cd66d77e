"""Dropout, with the bias and the residual sum that go with it.

The backward passes are written out. That fixes what is saved, whether the kernels run eagerly or
compiled.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from megasel.model.context import ModelContext
from megasel.model.microbatch import Microbatch
from megasel.parallel.linear import bias_gradient
from megasel.recompute.tape import Tape
from megasel.rng.masks import DropoutRate, Span, keep_mask, spans_across
from megasel.rng.tracker import RandomSite


class Dropout:
    """Applies a mask that another op drew, so that drawing the mask again needs no matmul."""

    def __init__(self, probability: float, context: ModelContext) -> None:
        self.rate = DropoutRate(probability)
        self.forward_kernel = context.kernels.fuse(_bias_dropout_add)
        self.gradient_kernel = context.kernels.fuse(_masked)
        self.bias_gradient_kernel = context.kernels.fuse(bias_gradient)

    def __call__(self, x: Tensor, mask: Tensor) -> Tensor:
        return _BiasDropoutAdd.apply(x, None, mask, None, self)


class HiddenDropout(Dropout):
    """Dropout on hidden states, as they are between the layers."""

    def __init__(self, context: ModelContext) -> None:
        super().__init__(context.model.hidden_dropout, context)
        self._shape = context.hidden_shape
        self._spans = _own_spans(context)

    def draw(
        self, tape: Tape, name: str, batch: Microbatch, device: torch.device, training: bool
    ) -> list[Tensor]:
        """Draw the mask in an op of its own, and return a list that holds it.

        The list is empty if nothing is dropped, so a later op can take `*masks` as its last inputs.
        """
        if not (training and self.rate):
            return []
        return [tape.op(name, partial(self._mask, tape.site(name, batch.samples), device))]

    def apply(self, tape: Tape, name: str, x: Tensor, batch: Microbatch, training: bool) -> Tensor:
        """Run dropout as the two ops `NAME.mask` and `NAME.dropout`, if anything is dropped."""
        masks = self.draw(tape, f"{name}.mask", batch, x.device, training)
        return tape.op(f"{name}.dropout", self, x, *masks) if masks else x

    def add(
        self, bias: Tensor | None, residual: Tensor, x: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """Return `residual + dropout(x + bias)`."""
        return _BiasDropoutAdd.apply(x, bias, mask, residual, self)

    def add_bias(self, bias: Tensor, x: Tensor) -> Tensor:
        """Return `x + bias`. With a plain `+`, autograd would sum the bias's gradient eagerly."""
        return _BiasDropoutAdd.apply(x, bias, None, None, self)

    def _mask(self, site: RandomSite, device: torch.device) -> Tensor:
        keys = site.keys()
        spans = [Span(keys[span.key], span.start, span.length) for span in self._spans]
        return keep_mask(spans, self.rate, device, self._shape)


def _own_spans(context: ModelContext) -> list[Span]:
    """Return the parts of each sample's mask that this rank's hidden states cover.

    The keys change with every microbatch, so a span has its sample's index in place of a key.
    """
    width = context.model.hidden_size
    samples = range(context.micro_batch_size)
    per_sample = len(context.held_positions) * width
    before_this_rank = context.held_positions.start * width
    spans = []
    for tokens in context.own_tokens:
        for span in spans_across(samples, per_sample, tokens.start * width, len(tokens) * width):
            spans.append(span._replace(start=before_this_rank + span.start))
    return spans


def _masked(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return mask.to(x.dtype).mul_(x).mul_(scale)


def _bias_dropout_add(
    x: Tensor, bias: Tensor | None, mask: Tensor | None, residual: Tensor | None, scale: float
) -> Tensor:
    out = x if bias is None else x + bias
    if mask is not None:
        out = _masked(out, mask, scale)
    if residual is None:
        return out
    # An op must not change its input, but a result of its own can take the sum in place.
    return x + residual if out is x else out.add_(residual)


class _BiasDropoutAdd(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        residual: Tensor | None,
        dropout: Dropout,
    ) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.dropout = dropout
        return dropout.forward_kernel(x, bias, mask, residual, dropout.rate.scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (mask,) = ctx.saved_tensors
        dropout = ctx.dropout
        _, wants_bias, _, wants_residual, _ = ctx.needs_input_grad
        grad_x = grad if mask is None else dropout.gradient_kernel(grad, mask, dropout.rate.scale)
        grad_bias = dropout.bias_gradient_kernel(grad_x) if wants_bias else None
        grad_residual = grad if wants_residual else None
        return grad_x, grad_bias, None, grad_residual, None
