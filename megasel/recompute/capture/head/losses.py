"""The logits as users get them, which take over `gather` and, when sliced, `F.cross_entropy`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from megasel.device.matmul import widened
from megasel.device.softmax import softmax_terms, write_softmax
from megasel.recompute.capture.head.formulas import Formula, LazyView
from megasel.recompute.capture.head.lazy import LazyTensor
from megasel.recompute.capture.head.source import LogitSource, Operands
from megasel.torch_private import never_compiled, without_autocast, without_subclass_functions

GATHERS = (torch.gather, Tensor.gather)
HOOKING_METHODS = (Tensor.register_hook, Tensor.retain_grad)


@dataclass
class EarlyGradients:
    """The output layer's gradients, computed together with a cross-entropy.

    That spares backward a second computation of the logits. They are right up to a factor, provided
    that this loss turns out to be all that the logits' gradient comes from.
    """

    gradients: Operands
    # The loss's backward pass sets these: the factor, and the formula that it has handed on.
    factor: Tensor | None = None
    formula: Formula | None = None

    def account_for(self, gradient: Formula) -> bool:
        """Return whether the logits' whole gradient comes from this loss."""
        steps = [*gradient.earlier, gradient]
        # Autograd adds up the gradients of a tensor that has several readers.
        has_sum = any(step.function is torch.ops.aten.add.Tensor for step in steps)
        return self.formula in steps and not has_sum


class SlicedSource(LogitSource):
    """Logits that exist only a slice at a time."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(hidden, weight, bias, logits=None)
        operands = hidden, weight, bias
        self.needs_gradients = tuple(each is not None and each.requires_grad for each in operands)
        # Whether a hook may change a gradient on its way from the loss to the output layer.
        self.has_hooks = False
        self.early: EarlyGradients | None = None


class Logits(LazyTensor):
    """A lazy tensor that also keeps the gradients of the usual losses lazy."""

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            # A compiled function gets logits that have their memory, and treats them as plain ones.
            with without_subclass_functions():
                return func(*args, **kwargs)
        if args and isinstance(args[0], Logits):
            result = None
            with without_subclass_functions():
                source = args[0].lazy_view.source
                if func in GATHERS:
                    result = _gather(*args, **kwargs)
                elif func is F.cross_entropy and isinstance(source, SlicedSource):
                    result = _cross_entropy(source, *args, **kwargs)
                elif func in HOOKING_METHODS and isinstance(source, SlicedSource):
                    source.has_hooks = True
            if result is not None:
                return result
        return super().__torch_function__(func, types, args, kwargs)


def _gather(
    logits: Logits, dim: int | None = None, index: Tensor | None = None, **options: Any
) -> Tensor | None:
    """Pick columns of each row, or return None for any other kind of gather."""
    if options or not isinstance(index, Tensor) or dim not in (-1, logits.dim() - 1):
        return None
    return _Gather.apply(logits, index) if index.shape[:-1] == logits.shape[:-1] else None


class _Gather(torch.autograd.Function):
    """A gather whose gradient is lazy. torch's own would allocate all of it."""

    @staticmethod
    def forward(ctx: Any, logits: Logits, index: Tensor) -> Tensor:
        # Autograd lets go of a saved tensor after backward, and with it of the logits.
        ctx.save_for_backward(logits, index)
        return torch.ops.aten.gather(logits, -1, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, index = ctx.saved_tensors
        rows = logits.lazy_view.rows
        if torch.is_grad_enabled() or rows is None:
            return grad.new_zeros(logits.shape).scatter_add(-1, index, grad), None
        columns = rows.spread(index.reshape(len(rows), -1))
        values = rows.spread(grad.reshape(len(rows), -1))
        formula = Formula(_scatter_add, columns, values, rows.source.width)
        return Logits(LazyView.new(formula, rows, logits.shape, grad.dtype)), None


def _scatter_add(columns: Tensor, values: Tensor, width: int) -> Tensor:
    return values.new_zeros(len(values), width).scatter_add_(1, columns, values)


def _cross_entropy(
    source: SlicedSource,
    logits: Logits,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    **options: Any,
) -> Tensor | None:
    """Return the loss and prepare its gradients, or return None if that cannot be done."""
    is_usual = (
        logits.dim() == 2
        and logits.lazy_view.rows is not None
        and target.dtype == torch.int64
        and target.shape == logits.shape[:1]
        and reduction in ("mean", "sum")
        and not options.pop("label_smoothing", 0)
        and all(option is None for option in options.values())
    )
    # Gradients in fp16 need the loss scale, which is known only in backward.
    if not is_usual or source.dtype == torch.float16 or source.early or source.has_hooks:
        return None
    # Autograd may not have seen an edit, so differentiating the formula could be wrong.
    if source.was_edited or not (torch.is_grad_enabled() and _is_plain_chain(logits)):
        return None
    is_labelled = target != ignore_index
    total = _CrossEntropySum.apply(logits, target.masked_fill(~is_labelled, 0), is_labelled)
    loss = total / is_labelled.sum() if reduction == "mean" else total
    return loss if torch.is_autocast_enabled(source.device.type) else loss.to(logits.dtype)


def _is_plain_chain(logits: Logits) -> bool:
    """Return whether only torch's own ops, one after another, lead back to the output layer."""
    node: Any = logits.grad_fn
    while node is not None and not isinstance(node, BackwardCFunction):
        earlier = [each for each, _ in node.next_functions if each is not None]
        node = earlier[0] if len(earlier) == 1 else None
    # The output layer's node has a weak reference to its source.
    reference = getattr(node, "logit_source", None)
    view = logits.lazy_view
    # If an op read two lazy tensors, one of them was detached, which its formula does not show.
    has_forks = any(len(step.inputs) > 1 for step in (*view.formula.earlier, view.formula))
    return reference is not None and reference() is view.source and not has_forks


class _CrossEntropySum(torch.autograd.Function):
    """The summed cross-entropy of sliced logits, which leaves `EarlyGradients` with them."""

    @staticmethod
    def forward(ctx: Any, logits: Logits, labels: Tensor, is_labelled: Tensor) -> Tensor:
        view = logits.lazy_view
        rows = view.rows
        source = view.source
        assert rows is not None
        assert isinstance(source, SlicedSource)
        columns = rows.spread(labels[:, None])
        counts = rows.spread(is_labelled[:, None])
        losses = []

        def gradient_of(piece: Tensor, covered: slice) -> Tensor:
            leaf = piece.detach().requires_grad_()
            with torch.enable_grad():
                scores = view.formula.evaluate(leaf, covered)
            # The backward passes of the formula's ops may need their results as they are.
            gradient = widened(piece if scores is leaf else scores.detach().clone())
            losses.append(
                _write_gradient(gradient, columns.values[covered], counts.values[covered])
            )
            if scores is leaf:
                return gradient
            (gradient,) = torch.autograd.grad(scores, leaf, gradient.to(scores.dtype))
            # The formula may give anything, even NaN, in the rows that the loss leaves out.
            return torch.where(counts.values[covered], gradient, 0)

        source.early = EarlyGradients(source.sliced_gradients(gradient_of, source.needs_gradients))
        # The copy keeps its formula even if the user's tensor hands its memory out.
        ctx.save_for_backward(logits, logits.clone(), labels[:, None], is_labelled[:, None])
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, copy, columns, counts = ctx.saved_tensors
        # A batch without labels has an infinite factor, and no gradient.
        factor = torch.where(counts.any(), grad, 0)
        if torch.is_grad_enabled():
            # Autograd is recording this pass, so it takes ops that it can differentiate.
            probabilities = widened(logits).softmax(1)
            gradient = probabilities.scatter_add(1, columns, -torch.ones_like(columns).to(factor))
            return gradient * counts * factor, None, None
        view = copy.lazy_view
        by_row = view.rows.spread(columns), view.rows.spread(counts)
        formula = Formula(_scaled_gradient, view.formula, *by_row, factor)
        early = view.source.early
        if early is not None:
            early.factor = factor
            early.formula = formula
        return Logits(LazyView.new(formula, view.rows, logits.shape, logits.dtype)), None, None


def _write_gradient(scores: Tensor, columns: Tensor, counts: Tensor) -> Tensor:
    """Return the summed cross-entropy of the rows that count, and write its gradient over `scores`.

    The scores must be in fp32 or wider.
    """
    with without_autocast():
        at_labels = scores.gather(1, columns)
        largest, sums = (each[:, None] for each in softmax_terms(scores))
        write_softmax(scores, largest, counts / sums)
        scores.scatter_add_(1, columns, -counts.to(scores.dtype))
        return torch.where(counts, sums.log() + (largest - at_labels), 0).sum()


def _scaled_gradient(scores: Tensor, columns: Tensor, counts: Tensor, factor: Tensor) -> Tensor:
    gradient = widened(scores.clone())
    _write_gradient(gradient, columns, counts)
    return gradient.mul_(factor).to(scores.dtype)
