"""What each operator does when one of its arguments is a `LazyView`.

A rule returns None if it cannot serve a call. The operator then gets real tensors, which is always
right, and takes about the memory that it does without megasel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megasel.recompute.allocations import tensors_in
from megasel.recompute.capture.head.formulas import Formula, LazyStorage, LazyView, PerRow, Rows
from megasel.recompute.capture.operators import UNDECLARED_VIEWS, describe
from megasel.torch_private import CAST, arguments_of

aten = torch.ops.aten

# These operators give an element the same bits wherever in a tensor it lies. Many others do not,
# since the CPU's vector and scalar code round differently.
POINTWISE = frozenset(
    [
        "_to_copy",
        "clone",
        "add",
        "sub",
        "rsub",
        "mul",
        "div",
        "neg",
        "exp",
        "tanh",
        "tanh_backward",
        "clamp",
        "clamp_min",
        "clamp_max",
        "where",
        "masked_fill",
        "ge",
        "gt",
        "le",
        "lt",
        "logical_and",
    ]
)
# These turn each row into another row.
SOFTMAXES = frozenset(
    {"_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"}
)
# These turn each row into a few numbers. The sums among them round.
SUMS = frozenset({"sum", "mean", "logsumexp"})
REDUCTIONS = SUMS | {"argmax", "argmin", "amax", "amin", "max", "min", "gather"}

# A result with a smaller share of the logits' rows is computed at once, since keeping it lazy would
# keep all of the logits alive.
SMALLEST_LAZY_SHARE = 0.25
# A formula does not grow beyond this many ops, since each read would repeat them all.
MOST_STEPS = 64
# CUDA's softmax reads this many bytes at once.
VECTOR_BYTES = 16
# The label of an ignored row, among labels that are otherwise all 0.
IGNORED = -100


def apply_operator(func: Any, args: Sequence, kwargs: dict[str, Any]) -> Any:
    """Return the operator's result, in which a `LazyView` may stand for a tensor."""
    name = func.overloadpacket.__name__
    rule: Callable | None = None
    # Under inference mode, operators such as `to` arrive before they have been broken down.
    if func.namespace == "aten" and not torch.is_inference_mode_enabled():
        if func.is_view or name in UNDECLARED_VIEWS:
            rule = _view
        elif func is CAST and _goes_to_another_gpu(args[0], kwargs):
            rule = _copy_to_gpu
        elif name in POINTWISE or name in SOFTMAXES:
            rule = _row_for_row
        elif name.removesuffix("_") in POINTWISE:
            rule = _in_place
        elif name in REDUCTIONS:
            rule = _reduce
        else:
            rule = _RULES_BY_OPERATOR.get(func)
    result = rule(func, args, kwargs) if rule else None
    return _with_real_tensors(func, args, kwargs) if result is None else result


def map_items(function: Callable, items: Any, kind: type = LazyView) -> Any:
    """Return `items` with `function` applied to each item of this kind, however deep it lies."""
    if isinstance(items, kind):
        return function(items)
    if type(items) is list or type(items) is tuple:
        return type(items)(map_items(function, item, kind) for item in items)
    if type(items) is dict:
        return {name: map_items(function, item, kind) for name, item in items.items()}
    return items


def read(view: LazyView) -> Tensor:
    """Return the view's elements, which the caller must not change."""
    rows = view.rows
    if rows is not None and _are_few(rows):
        return rows.compute(view.formula)[0].view(view.layout.shape)
    return view.within(view.storage.read())


def _with_real_tensors(func: Any, args: Sequence, kwargs: dict[str, Any]) -> Any:
    """Run the operator as it is."""
    operator = describe(func)
    # The storage of a real view may be changed later, and a library's operator may keep its input.
    # `buffer.set_(logits)` makes a view too.
    if operator.is_view or func.overloadpacket is aten.set_ or not operator.is_builtin:
        exposed = list(tensors_in([args, kwargs], LazyView))
    else:
        exposed = operator.written_arguments(args, kwargs, LazyView)
    for view in exposed:
        view.storage.expose()
    return func(*map_items(read, args), **map_items(read, kwargs))


def _view(func: Any, args: Sequence, kwargs: dict[str, Any]) -> Any:
    """Take a view of the same lazy storage."""
    base = args[0]
    if not isinstance(base, LazyView) or func is aten.view.dtype:
        return None
    layouts = func(base.layout, *args[1:], **kwargs)
    return map_items(lambda layout: LazyView(base.storage, layout), layouts, Tensor)


def _row_for_row(func: Any, args: Sequence, kwargs: dict[str, Any]) -> LazyView | Tensor | None:
    """Add an operator whose result has the shape of its lazy arguments to their formula."""
    first = next(tensors_in(args, LazyView), None)
    rows = first.rows if first else None
    if first is None or rows is None or not _has_plain_options(first, kwargs):
        return None
    if func.overloadpacket.__name__ in SOFTMAXES:
        args = _along_rows(func, args, first) or ()
        if not (args and _is_aligned_as_if_whole(first, rows)):
            return None
    operands = [_as_operand(argument, first, rows) for argument in args]
    if any(operand is NotImplemented for operand in operands):
        return None

    options = {name: value for name, value in kwargs.items() if name != "memory_format"}
    # No piece is ever changed, so a copy needs no step of its own.
    formula = first.formula if func is aten.clone.default else Formula(func, *operands, **options)
    source = rows.source
    no_logits = torch.empty(0, source.width, dtype=source.dtype, device=source.device)
    dtype = formula.evaluate(no_logits, slice(0, 0)).dtype
    if _are_few(rows) or len(formula.earlier) > MOST_STEPS:
        return rows.compute(formula)[0].view(first.layout.shape)
    return LazyView.new(formula, rows, first.layout.shape, dtype)


def _copy_to_gpu(func: Any, args: Sequence, kwargs: dict[str, Any]) -> LazyView | None:
    """Put off a copy to another GPU until it is read.

    Under a device map, a model's outputs are sent to the GPU of its inputs. That includes the
    logits, even if only the loss is used.
    """
    view = args[0]
    rows = view.rows
    device = kwargs["device"]
    if rows is None or _are_few(rows) or not _has_plain_options(view, kwargs | {"device": None}):
        return None
    dtype = kwargs.get("dtype") or view.layout.dtype
    formula = Formula(func, view.formula, device=device, dtype=dtype)
    layout = torch.empty(view.layout.shape, dtype=dtype, device="meta")
    return LazyView(LazyStorage(formula, rows, device=device), layout)


def _in_place(func: Any, args: Sequence, kwargs: dict[str, Any]) -> LazyView | None:
    """Follow an op such as `logits /= temperature`, which changes a whole lazy storage."""
    target = args[0]
    rows = target.rows if isinstance(target, LazyView) else None
    if rows is None or not rows.equals(target.storage.rows):
        return None
    name, _, overload = func.__name__.partition(".")
    functional = getattr(getattr(aten, name.removesuffix("_")), overload, None)
    result = _row_for_row(functional, args, kwargs) if functional else None
    if not isinstance(result, LazyView) or result.layout.dtype != target.layout.dtype:
        return None
    target.storage.replace_formula(result.formula)
    return target


def _reduce(func: Any, args: Sequence, kwargs: dict[str, Any]) -> Any:
    """Compute a few numbers for each row, a piece at a time."""
    view = args[0]
    rows = view.rows if isinstance(view, LazyView) else None
    along_rows = _along_rows(func, args, view) if rows else None
    if rows is None or along_rows is None or describe(func).writes:
        return None
    source = rows.source
    # The order of a sum depends on the number of rows: on CUDA always, and else if there is one.
    has_other_order = source.device.type == "cuda" or len(rows) == 1
    if func.overloadpacket.__name__ in SUMS and has_other_order and not source.is_sliced:
        return None
    leading_shape = view.layout.shape[:-1]
    operands = [view.formula, *along_rows[1:]]
    if func is aten.gather.default:
        index = args[2]
        if not isinstance(index, Tensor) or index.shape[:-1] != leading_shape:
            return None
        operands[2] = rows.spread(index.reshape(len(rows), index.size(-1)))
    results = rows.compute(Formula(func, *operands, **kwargs))
    shaped = [result.view(leading_shape + result.shape[1:]) for result in results]
    return shaped[0] if len(shaped) == 1 else tuple(shaped)


def _nll_loss(func: Any, args: Sequence, _kwargs: dict[str, Any]) -> Any:
    """Pick each label's column, and let torch's kernel sum them as if there were only one class."""
    view, labels, class_weights, reduction, ignore_index = args
    rows = _rows_of_nll_loss(view, labels, class_weights)
    if rows is None:
        return None
    columns, only_class = _as_one_class(labels, ignore_index)
    (picked,) = rows.compute(Formula(torch.gather, view.formula, 1, rows.spread(columns)))
    return func(picked, only_class, None, reduction, IGNORED)


def _nll_loss_backward(func: Any, args: Sequence, _kwargs: dict[str, Any]) -> LazyView | None:
    """Return the gradient of `_nll_loss`, which is 0 outside of each label's column."""
    grad, view, labels, class_weights, reduction, ignore_index, total_weight = args
    rows = _rows_of_nll_loss(view, labels, class_weights)
    if rows is None:
        return None
    columns, only_class = _as_one_class(labels, ignore_index)
    picked = grad.new_empty(len(rows), 1)
    values = func(grad, picked, only_class, None, reduction, IGNORED, total_weight)
    width = rows.source.width
    formula = Formula(_scatter, rows.spread(columns), rows.spread(values), width)
    return LazyView.new(formula, rows, view.layout.shape, values.dtype)


def _restore_rows(func: Any, args: Sequence, _kwargs: dict[str, Any]) -> LazyView | None:
    """Return the gradient of a slice or an index, which is 0 in the rows that were left out."""
    view, shape, dim, *selection = args
    rows = view.rows
    if rows is None or shape[-1] != rows.source.width:
        return None
    if tuple(shape) == view.layout.shape:
        return LazyView.new(view.formula, rows, shape, view.layout.dtype)
    indices = np.full(shape[:-1], -1)
    selected = slice(*selection) if func is aten.slice_backward.default else selection[0]
    key = (slice(None),) * (dim % len(shape)) + (selected,)
    indices[key] = rows.indices.reshape(view.layout.shape[:-1])

    # The new rows are 0 whichever rows of the logits they stand for, so any unused ones will do.
    indices = indices.ravel()
    unused = np.setdiff1d(np.arange(rows.source.rows), rows.indices, assume_unique=True)
    new_count = len(indices) - len(rows)
    if new_count > len(unused):
        return None
    indices[indices < 0] = unused[:new_count]
    if (np.diff(indices) <= 0).any():
        return None
    is_kept = torch.ones(len(rows), 1, dtype=torch.bool, device=rows.source.device)
    formula = Formula(torch.where, rows.spread(is_kept), view.formula, 0)
    return LazyView.new(formula, Rows(rows.source, indices), shape, view.layout.dtype)


_RULES_BY_OPERATOR = {
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss_backward.default: _nll_loss_backward,
    aten.slice_backward.default: _restore_rows,
    aten.select_backward.default: _restore_rows,
}


def _as_operand(argument: Any, first: LazyView, rows: Rows) -> Any:
    """Return an argument as a formula takes it, or NotImplemented if it cannot.

    Real tensors are copied, since they may change before the formula is evaluated.
    """
    shape = first.layout.shape
    if isinstance(argument, LazyView):
        own_rows = argument.rows
        is_alike = own_rows is not None and own_rows.equals(rows) and argument.layout.shape == shape
        return argument.formula if is_alike else NotImplemented
    if not isinstance(argument, Tensor):
        return argument
    if type(argument) not in (Tensor, torch.nn.Parameter) or argument.dim() > len(shape):
        return NotImplemented
    sizes = zip(reversed(argument.shape), reversed(shape), strict=False)
    if any(own not in (1, size) for own, size in sizes):
        return NotImplemented
    if argument.shape[:-1].numel() == 1:  # It is the same for all rows.
        return argument.detach().reshape(argument.shape[-1:]).clone()
    if argument.size(-1) > 1 and argument.stride(-1) != 0:
        return NotImplemented  # It is as large as the logits.
    column = argument[..., :1].expand(*shape[:-1], 1).reshape(len(rows), 1)
    return PerRow(rows.spread(column).values.expand(-1, argument.size(-1)))


def _has_plain_options(view: LazyView, kwargs: dict[str, Any]) -> bool:
    """Return whether the keyword arguments ask for nothing but a type, on the same device."""
    plain = {
        "device": (None, view.source.device),
        "layout": (None, torch.strided),
        "memory_format": (None, torch.preserve_format, torch.contiguous_format),
        "pin_memory": (None, False),
        "non_blocking": (False, True),
        "alpha": (1,),
    }
    return all(name == "dtype" or value in plain.get(name, ()) for name, value in kwargs.items())


def _goes_to_another_gpu(view: LazyView, kwargs: dict[str, Any]) -> bool:
    """Return whether a cast's keyword arguments name a GPU other than the one that has the view."""
    own = view.storage.device
    target = kwargs.get("device") or own
    return own.type == target.type == "cuda" and target.index not in (None, own.index)


def _along_rows(func: Any, args: Sequence, view: LazyView) -> list | None:
    """Return the arguments for a piece, or None unless the operator works along the last axis."""
    names = [argument.name for argument in arguments_of(func)][: len(args)]
    if "dim" not in names:
        return None
    position = names.index("dim")
    dim = args[position]
    last = (-1, view.layout.dim() - 1)
    is_list = isinstance(dim, list | tuple)
    if not (len(dim) == 1 and dim[0] in last if is_list else dim in last):
        return None
    return [*args[:position], [-1] if is_list else -1, *args[position + 1 :]]


def _is_aligned_as_if_whole(view: LazyView, rows: Rows) -> bool:
    """Return whether a softmax of these rows has the same bits in pieces as in a copy of them."""
    source = rows.source
    if source.device.type != "cuda" or source.is_sliced or rows.are_all:
        return True
    # The smallest type that a softmax reads or writes has two bytes.
    return 2 * view.layout.size(-1) % VECTOR_BYTES == 0


def _are_few(rows: Rows) -> bool:
    return len(rows) < SMALLEST_LAZY_SHARE * rows.source.rows


def _rows_of_nll_loss(view: Any, labels: Tensor, class_weights: Tensor | None) -> Rows | None:
    """Return the rows of an `nll_loss` that the rules can serve."""
    if not isinstance(view, LazyView) or view.layout.dim() != 2 or class_weights is not None:
        return None
    is_usual = labels.dtype == torch.int64 and labels.shape == view.layout.shape[:1]
    return view.rows if is_usual else None


def _as_one_class(labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Return each row's column to pick, and the labels for a matrix of only those columns."""
    is_ignored = labels == ignore_index
    return labels.masked_fill(is_ignored, 0)[:, None], torch.where(is_ignored, IGNORED, 0)


def _scatter(columns: Tensor, values: Tensor, width: int) -> Tensor:
    """Return rows of zeros, with `values` in `columns`."""
    return values.new_zeros(len(values), width).scatter_(1, columns, values)
