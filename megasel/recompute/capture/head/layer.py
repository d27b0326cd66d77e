"""Running the output layer so that it returns lazy logits."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from megasel.device.matmul import slice_tokens
from megasel.recompute.capture.head import source as sources
from megasel.recompute.capture.head.formulas import Formula, LazyView, Rows
from megasel.recompute.capture.head.losses import Logits, SlicedSource
from megasel.recompute.capture.head.rules import read
from megasel.recompute.capture.head.source import LogitSource
from megasel.recompute.stopwatch import Stopwatch
from megasel.torch_private import has_saved_tensors_hooks, is_in_functorch

# Slices cost about this share of a matmul more than whole logits do, since their matmuls are
# thinner and each of them adds to the weight's gradient.
SLICING_OVERHEAD = 0.2


@dataclass(eq=False)
class HeadCall:
    """One call of the output layer: how it is to run, and what it has turned out to need."""

    # Whether `exact=False` allows slices.
    may_be_sliced: bool = False
    # Whether the logits are to exist only a slice at a time.
    is_sliced: bool = False
    # Whether FSDP2 may free the weight after the call.
    has_sharded_weight: bool = False
    # Whether to measure `seconds_per_byte`.
    is_timed: bool = False

    # The bytes of the whole logits. This stays 0 if the call returned a plain tensor.
    logit_bytes: int = 0
    # At most this much is needed in their place when they are sliced.
    slice_bytes: int = 0
    # The forward matmul's time for each byte of the logits.
    seconds_per_byte: float = 0.0
    # Whether slices would have saved nothing, since something needed all of the logits at once.
    was_read_whole: bool = False
    # Whether backward had to compute the slices a second time.
    has_recomputed: bool = False

    @property
    def saved_by_slices(self) -> int:
        """The bytes that slices save, at the least."""
        return 0 if self.was_read_whole else max(0, self.logit_bytes - self.slice_bytes)

    @property
    def slicing_matmuls(self) -> float:
        """The time that slices add, as a multiple of the forward matmul's."""
        return SLICING_OVERHEAD + self.has_recomputed


def run_output_layer(forward: Callable[[], Any], width: int, call: HeadCall) -> Any:
    """Call `forward`, in which a linear map to `width` columns gives lazy logits."""
    # Checkpointing and offloading would handle the lazy tensors that autograd saves as real ones.
    if has_saved_tensors_hooks() or is_in_functorch():
        return forward()
    with _LinearInterceptor(width, call):
        return forward()


class _LinearInterceptor(TorchFunctionMode):
    """Sees the operands that `F.linear` really gets, whatever has wrapped the layer's forward."""

    def __init__(self, width: int, call: HeadCall) -> None:
        super().__init__()
        self._width = width
        self._call = call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and _is_worth_deferring(self._width, *args):
            return _lazy_linear(self._call, *args)
        return func(*args, **(kwargs or {}))


def _is_worth_deferring(
    width: int, hidden: Tensor, weight: Tensor, bias: Tensor | None = None
) -> bool:
    """Return whether these are plain operands of logits that fill more than one piece."""
    operands = [each for each in (hidden, weight, bias) if each is not None]
    for operand in operands:
        is_plain = type(operand) in (Tensor, nn.Parameter) and operand.layout == torch.strided
        if not is_plain or operand.is_nested or not operand.is_floating_point():
            return False
        if forward_ad.unpack_dual(operand).tangent is not None:
            return False
    piece_elements = sources.PIECE_ELEMENTS.get(weight.device.type)
    if piece_elements is None or weight.dim() != 2 or len(weight) != width:
        return False
    is_trained = any(operand.requires_grad for operand in operands)
    return is_trained and hidden.shape[:-1].numel() * width > piece_elements


def _lazy_linear(
    call: HeadCall, hidden: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Logits:
    """Return what `F.linear` does, as a lazy tensor."""
    device_type = weight.device.type
    dtype = weight.dtype
    if torch.is_autocast_enabled(device_type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device_type)
    tokens = hidden.shape[:-1].numel()
    per_slice = min(tokens, slice_tokens(tokens, device_type))
    call.logit_bytes = tokens * len(weight) * dtype.itemsize
    # Beside a slice, the operands' gradients exist early, and the weight's is summed in fp32.
    call.slice_bytes = (per_slice * len(weight) + hidden.numel()) * dtype.itemsize
    if weight.requires_grad and dtype.itemsize == 2:
        call.slice_bytes += 4 * weight.numel()
    if call.has_sharded_weight:
        call.slice_bytes += weight.numel() * dtype.itemsize
    if call.is_timed:
        _time_matmul(call, hidden.reshape(tokens, -1)[:per_slice], weight)

    call.is_sliced = call.is_sliced and call.saved_by_slices > 0
    if not call.is_sliced:
        logits = F.linear(hidden, weight, bias)
        source = LogitSource(hidden, weight, bias, logits)
        assert logits.grad_fn is not None
        logits.grad_fn.register_prehook(partial(_after_gradient, weakref.ref(source)))
        return _WholeLogits.apply(logits, source, call)

    operands = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    sliced = SlicedSource(*operands)
    if call.has_sharded_weight:
        sliced.copy_weights()
    operands = _BeforeOperands.apply(weakref.ref(sliced), *operands)
    return _SlicedLogits.apply(*operands, sliced, call)


def _time_matmul(call: HeadCall, hidden: Tensor, weight: Tensor) -> None:
    """Measure the matmul of one slice."""
    stopwatch = Stopwatch(weight.device)
    with torch.no_grad():
        stopwatch.time("matmul", partial(F.linear, hidden, weight))
        size = stopwatch.time("matmul", partial(F.linear, hidden, weight)).nbytes
    call.seconds_per_byte = min(stopwatch.laps()["matmul"]) / size


def _after_gradient(reference: weakref.ref[LogitSource], _gradients: Any = None) -> None:
    """Keep the logits readable, if anything still refers to them now that backward has passed.

    This runs in a node after the one that evaluated their gradient, which referred to them too.
    """
    source = reference()
    if source is not None:
        source.copy_weights()


def _let_go(reference: weakref.ref[LogitSource]) -> None:
    """Note that the tensor which the output layer returned is gone."""
    source = reference()
    if source is not None:
        source.is_held = False
        source.release_if_idle()


def _new_logits(ctx: Any, source: LogitSource, call: HeadCall) -> Logits:
    """Return the lazy tensor of all logits, from the forward method of a node."""
    # The node outlives backward for as long as the loss does, and must not keep the logits alive.
    ctx.logit_source = weakref.ref(source)
    ctx.call = call
    shape = (*source.hidden.shape[:-1], source.width)
    view = LazyView.new(Formula(None), Rows.all_of(source), shape, source.dtype)
    weakref.finalize(view.storage, _let_go, ctx.logit_source)
    return Logits(view)


def _formula_of_gradient(ctx: Any, grad: Tensor) -> Formula | None:
    """Return the formula of a node's incoming gradient, if it can be evaluated in pieces."""
    if isinstance(grad, Logits) and not torch.is_grad_enabled():
        rows = grad.lazy_view.rows
        if rows is not None and rows.are_all and rows.source is ctx.logit_source():
            ctx.call.was_read_whole |= rows.source.was_read_whole
            return grad.lazy_view.formula
    ctx.call.was_read_whole = True
    return None


def _as_real(grad: Tensor) -> Tensor:
    """Return a gradient as a plain tensor, unless autograd is recording the backward pass."""
    is_lazy = isinstance(grad, Logits) and not torch.is_grad_enabled()
    return read(grad.lazy_view) if is_lazy else grad  # type: ignore[attr-defined]


class _WholeLogits(torch.autograd.Function):
    """Stands between the matmul and the loss. torch's own node then does the backward matmuls."""

    @staticmethod
    def forward(ctx: Any, _logits: Tensor, source: LogitSource, call: HeadCall) -> Logits:
        return _new_logits(ctx, source, call)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        formula = _formula_of_gradient(ctx, grad)
        if formula is None:
            return _as_real(grad), None, None
        gradient = ctx.logit_source().whole_gradient(formula.evaluate)
        return gradient.view(grad.shape), None, None


class _BeforeOperands(torch.autograd.Function):
    """Passes the operands on, so that `_after_gradient` runs before any of them can change."""

    @staticmethod
    def forward(ctx: Any, source: weakref.ref[LogitSource], *operands: Tensor | None) -> Any:
        ctx.source = source
        ctx.set_materialize_grads(False)
        aliases = [None if each is None else each.view_as(each) for each in operands]
        needs = ctx.needs_input_grad[1:]
        frozen = [each for each, need in zip(aliases, needs, strict=True) if not need]
        ctx.mark_non_differentiable(*(each for each in frozen if each is not None))
        return tuple(aliases)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        _after_gradient(ctx.source)
        return None, *gradients


class _SlicedLogits(torch.autograd.Function):
    """A linear map that computes nothing in its forward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        _bias: Tensor | None,
        source: SlicedSource,
        call: HeadCall,
    ) -> Logits:
        ctx.save_for_backward(hidden, weight)
        return _new_logits(ctx, source, call)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        needs_hidden, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        formula = _formula_of_gradient(ctx, grad)
        if formula is None:
            rows = _as_real(grad).reshape(-1, len(weight))
            grad_hidden = rows @ weight if needs_hidden else None
            grad_weight = rows.t() @ hidden.reshape(len(rows), -1) if needs_weight else None
            grad_bias = rows.sum(0) if needs_bias else None
        else:
            grad_hidden, grad_weight, grad_bias = _sliced_gradients(ctx, formula)
        # Autograd casts each gradient to the type of its operand.
        grad_hidden = None if grad_hidden is None else grad_hidden.view(hidden.shape)
        return grad_hidden, grad_weight, grad_bias, None, None


def _sliced_gradients(ctx: Any, formula: Formula) -> sources.Operands:
    """Return the gradients that the loss has prepared if they are right, and else compute them."""
    source: SlicedSource = ctx.logit_source()
    early = source.early
    source.early = None
    if early is not None and not source.has_hooks and early.account_for(formula):
        assert early.factor is not None
        for gradient in early.gradients:
            if gradient is not None:
                gradient.mul_(early.factor)
        return early.gradients
    del early
    ctx.call.has_recomputed = True
    return source.sliced_gradients(formula.evaluate, source.needs_gradients)
