"""What an ATen operator does with its arguments."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megasel.recompute.allocations import tensors_in
from megasel.torch_private import CAST, arguments_of

# They return views, though their schemas do not say so.
UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
# Batch norm updates these, though its schema does not say so.
UNDECLARED_WRITES = ("running_mean", "running_var")


class Operator(NamedTuple):
    name: str
    # It reads and writes no elements.
    is_view: bool
    # The arguments that it changes, by position and name.
    writes: tuple[tuple[int, str], ...]
    is_random: bool
    # As `zeros_like`: of its first argument, it reads only the shape.
    is_like: bool

    def written(self, args: tuple, kwargs: dict[str, Any], kind: Any = Tensor) -> list:
        given = [args[at] if at < len(args) else kwargs.get(name) for at, name in self.writes]
        return list(tensors_in(given, kind))


@cache
def describe(func: Any) -> Operator:
    name = func.overloadpacket.__name__
    arguments = enumerate(arguments_of(func))
    writes = ((at, n) for at, (n, is_written) in arguments if is_written or n in UNDECLARED_WRITES)
    return Operator(
        name,
        func.is_view
        or func.namespace in ("prim", "profiler")
        or torch.Tag.inplace_view in func.tags
        or name in UNDECLARED_VIEWS,
        tuple(writes),
        # A library's operator may draw without having the tag.
        torch.Tag.nondeterministic_seeded in func.tags or func.namespace != "aten",
        func.namespace == "aten" and (name.endswith("_like") or name.startswith("new_")),
    )


def is_weight_cast(func: Any, args: tuple) -> bool:
    """Autocast caches these, so a call of a block may or may not make them."""
    return func is CAST and isinstance(args[0], nn.Parameter)


def map_tensors(value: Any, change: Callable[[Any], Any], kind: Any = Tensor) -> Any:
    """A copy of lists, tuples and dicts, with each item of this `kind` changed."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(item, change, kind) for item in value])
    if type(value) is dict:
        return {key: map_tensors(item, change, kind) for key, item in value.items()}
    return value
