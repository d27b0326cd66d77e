"""What an operator does with its arguments, as far as recording and replaying must know."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megasel.recompute.allocations import tensors_in
from megasel.torch_private import (
    BoxedFunction,
    TransparentMode,
    arguments_of,
    innermost_mode,
    is_operator,
    kernel_of,
    suspending_mode,
)

# These operators return views, though their schemas do not say so.
UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
# Batch norm and FSDP2 update these arguments, though their schemas do not say so.
UNDECLARED_WRITES = ("running_mean", "running_var", "all_gather_output")
# The operators in these namespaces talk to other ranks, which may have other plans.
COLLECTIVE_NAMESPACES = re.compile("c10d|fsdp|symm_mem|dtensor")
# These operators change a storage's size, or how it is freed.
STORAGE_OPERATORS = ("resize_", "resize_as_", "record_stream")
DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# The results of operators with these names depend on `KernelSettings`.
SETTINGS_DEPENDENT_NAMES = re.compile("mm|conv|rnn|attention|mv|dot|gelu")


@dataclass(frozen=True, eq=False, slots=True)
class Operator:
    """The facts about one of torch's operators, or about one custom `autograd.Function`."""

    name: str
    # What to call to run it. A custom function has None.
    function: Any = None
    # Whether it reads and writes no elements.
    is_view: bool = False
    # The position and the name of each argument that it changes.
    writes: tuple[tuple[int, str], ...] = ()
    # Whether it may draw random numbers.
    is_random: bool = False
    # The position of `dropout_p`, if dropout is all that makes it random.
    dropout_position: int | None = None
    # Whether it reads only the shape of its first argument, as `zeros_like` does.
    reads_only_shape: bool = False
    # Whether its results depend on `KernelSettings`.
    depends_on_settings: bool = False
    # Whether it hands the host a number or a size that depends on the elements.
    depends_on_data: bool = False
    is_replayable: bool = True
    # Whether it exchanges tensors with other ranks.
    communicates: bool = False
    # Whether it is one of torch's own kernels, which can read a copy-on-write storage as it is.
    is_builtin: bool = False

    def written_arguments(self, args: Any, kwargs: dict[str, Any], kind: Any = Tensor) -> list:
        """Return the items of type `kind` among the arguments that a call changes."""
        written = []
        for position, name in self.writes:
            written.append(args[position] if position < len(args) else kwargs.get(name))
        return list(tensors_in(written, kind))

    def draws(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Return whether a call of this random operator advances a generator."""
        position = self.dropout_position
        if position is None:
            return True
        return bool(args[position] if position < len(args) else kwargs.get("dropout_p"))


class CompiledOperator:
    """Compiled kernels, which megasel's dispatch modes see as one call of an operator."""

    def __init__(self, function: BoxedFunction, name: str, is_replayable: bool) -> None:
        """`function` must change none of its arguments, and return only new tensors."""
        self._function = function
        self.description = Operator(name, self, is_replayable=is_replayable)

    def __call__(self, *args: Any) -> Sequence[Tensor]:
        mode = innermost_mode()
        if mode is None:
            return self._function(list(args))
        with suspending_mode():
            if isinstance(mode, TransparentMode):
                # The mode calls this again to run the op, and so the next mode gets its turn.
                return mode.__torch_dispatch__(self, (), args)
            # Other modes know only real operators. torch adds one to a graph's first call.
            return self(*args)


# A cache of `describe`. It goes by id, since hashing one of torch's operators runs Python. Each
# entry holds the operator too, so that no other object can get its id.
_DESCRIPTIONS: dict[int, tuple[Operator, Any]] = {}


def describe(func: Any) -> Operator:
    """Return the facts about the operator that a dispatch mode was given."""
    if id(func) not in _DESCRIPTIONS:
        if isinstance(func, CompiledOperator):
            return func.description
        _DESCRIPTIONS[id(func)] = _read_schema(func), func
    operator, _ = _DESCRIPTIONS[id(func)]
    return operator


def _read_schema(func: Any) -> Operator:
    """Work out the facts about an operator from its schema, its tags and its name."""
    if not is_operator(func):
        # It takes functions as arguments, as `torch.cond` does.
        return Operator(func.name(), func, is_replayable=False)
    name = func.overloadpacket.__name__
    is_aten = func.namespace == "aten"
    is_view = (
        func.is_view
        or func.namespace in ("prim", "profiler")
        or torch.Tag.inplace_view in func.tags
        or name in UNDECLARED_VIEWS
    )
    communicates = bool(COLLECTIVE_NAMESPACES.search(func.namespace))
    changes_storage = name in STORAGE_OPERATORS
    # A replay would make the host wait for the device. `index` has the tag only for boolean masks.
    depends_on_data = bool(DATA_DEPENDENT_TAGS.intersection(func.tags)) and name != "index"
    argument_names = [argument.name for argument in arguments_of(func)]
    has_dropout = is_aten and "dropout_p" in argument_names
    return Operator(
        name,
        function=kernel_of(func) if is_aten else func,
        is_view=is_view and not changes_storage,
        writes=_find_writes(func),
        # A library's operator may draw without having the tag.
        is_random=torch.Tag.nondeterministic_seeded in func.tags or not is_aten,
        dropout_position=argument_names.index("dropout_p") if has_dropout else None,
        reads_only_shape=is_aten and (name.endswith("_like") or name.startswith("new_")),
        depends_on_settings=bool(SETTINGS_DEPENDENT_NAMES.search(name)) or not is_aten,
        depends_on_data=depends_on_data,
        is_replayable=not (communicates or changes_storage or depends_on_data),
        communicates=communicates,
        is_builtin=is_aten and not changes_storage,
    )


def _find_writes(func: Any) -> tuple[tuple[int, str], ...]:
    """Return the position and the name of each argument that the operator changes."""
    # `dist.all_reduce` and the like receive into their first argument, without declaring it.
    receives = func.namespace == "c10d" and func.overloadpacket.__name__.endswith("_")
    writes = []
    for position, (name, is_declared) in enumerate(arguments_of(func)):
        if is_declared or name in UNDECLARED_WRITES or (receives and position == 0):
            writes.append((position, name))
    return tuple(writes)
