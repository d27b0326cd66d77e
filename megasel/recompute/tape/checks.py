"""Running a part once on meta tensors, to list its ops and to refuse what would break a replay."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from megasel.errors import UserError
from megasel.recompute.allocations import tensors_in
from megasel.recompute.graph import PartKind
from megasel.recompute.store import as_tuple
from megasel.recompute.tape import OutputsT, Part, Tape
from megasel.rng.tracker import RNGTracker
from megasel.torch_private import TorchDispatchMode, draws_random_numbers, touches_data, version_of

# This stands for the part's input where the name of an op is expected.
PART_INPUT = ""


class Call(NamedTuple):
    """What one op of a part reads and does. Layers with equal calls have the same graph."""

    name: str
    # For each activation that it takes: the name of the op that made it, or PART_INPUT.
    inputs: tuple[str, ...]
    # For each of those: which of that op's outputs it is.
    input_positions: tuple[int, ...]
    # The names of the weights that it reads.
    weights: frozenset[str]
    # Its ATen operators, each with the shapes of its tensor arguments.
    operators: tuple


class _Origin(NamedTuple):
    """The op that made an activation, and the activation's place among that op's outputs."""

    op: str
    position: int


def checked_calls(part: Part) -> tuple[Call, ...]:
    """Return the ops of a part on the meta device. Refuse, by name, one that breaks a rule."""
    tape = _CheckingTape(part)
    hidden = part.new_input()
    tape.origins[hidden.untyped_storage()] = _Origin(PART_INPUT, 0)
    with tape, _BeforeEachFunction(tape.check_autocast):
        output = part.run(tape, hidden)

    origin = tape.origins.get(output.untyped_storage())
    if not tape.calls or origin is None or origin.op != tape.calls[-1].name:
        tape.refuse("does not return the output of its last op")
    if origin.position != 0:
        tape.refuse("returns a later output of its last op; make that output the first")
    if part.kind is PartKind.LAYER and (output.shape, output.dtype) != (hidden.shape, hidden.dtype):
        tape.refuse(f"returns {output.dtype} {[*output.shape]}, which is unlike its input")
    return tuple(tape.calls)


class _CheckingTape(Tape, TorchDispatchMode):
    """Sees the ops as a tape, and the ATen calls inside and between them as a dispatch mode."""

    def __init__(self, part: Part) -> None:
        Tape.__init__(self, RNGTracker(0), 0)
        TorchDispatchMode.__init__(self)
        self.calls: list[Call] = []
        self.origins = weakref.WeakKeyDictionary[UntypedStorage, _Origin]()
        self._weights = list(part.module.parameters())
        self._weight_names = {
            weight.untyped_storage(): name for name, weight in part.module.named_parameters()
        }
        # The op that is running, the storages that it has read, and its operators so far.
        self._running: str | None = None
        self._read: set[UntypedStorage] = set()
        self._operators: list[tuple] = []

    def op(self, name: str, function: Callable[..., OutputsT], *inputs: Tensor) -> OutputsT:
        self._begin(name, inputs)
        versions = self._versions(inputs)
        try:
            result = function(*inputs)
        except RuntimeError as error:
            self.refuse(f"fails on meta tensors, which have a shape but no values: {error}")

        self._check_is_tensors(result)
        if self._versions(inputs) != versions:
            self.refuse("changes an input or a weight in place; make a new tensor")
        input_storages = [tensor.untyped_storage() for tensor in inputs]
        output_storages = [tensor.untyped_storage() for tensor in as_tuple(result)]
        self._check_storages(input_storages, output_storages)

        self.calls.append(self._describe(name, input_storages))
        for position, storage in enumerate(output_storages):
            self.origins[storage] = _Origin(name, position)
        self._running = None
        return result

    def _begin(self, name: str, inputs: Sequence[object]) -> None:
        """Start following an op, and check how it is called."""
        if self._running:
            self.refuse(f"calls the op {name}; call that one before or after it")
        self._running = name
        self._read = set()
        self._operators = []
        if any(call.name == name for call in self.calls):
            self.refuse("comes twice; give each op its own name")
        for each in inputs:
            if not isinstance(each, Tensor):
                self.refuse(
                    f"has a {type(each).__name__} as an input; unpack it, or bind it with "
                    "functools.partial"
                )

    def _versions(self, inputs: Sequence[Tensor]) -> list[int]:
        return [version_of(tensor) for tensor in (*inputs, *self._weights)]

    def _check_is_tensors(self, result: object) -> None:
        # Other tapes rebuild the result, and a subclass of tuple would lose its field names.
        outputs = result if type(result) is tuple else (result,)
        if not outputs or not all(isinstance(output, Tensor) for output in outputs):
            self.refuse("must return one tensor, or a plain tuple of tensors")

    def _check_storages(self, inputs: list[UntypedStorage], outputs: list[UntypedStorage]) -> None:
        """Refuse outputs that are not new, and activations that were read but not passed."""
        if any(storage in inputs or storage in self._weight_names for storage in outputs):
            self.refuse("returns its input or a view of it; leave it out, or do more in it")
        if len(set(outputs)) < len(outputs):
            self.refuse("returns two views of one tensor; return it whole, and split it outside")
        for storage in self._read.difference(inputs):
            if storage in self.origins:
                producer = self.origins[storage].op
                source = "the layer's input" if producer == PART_INPUT else producer
                self.refuse(f"reads {source}, which is not among its inputs; pass it to tape.op")

    def _describe(self, name: str, inputs: list[UntypedStorage]) -> Call:
        origins = [self.origins[storage] for storage in inputs if storage in self.origins]
        weights_read = self._read.intersection(self._weight_names)
        return Call(
            name,
            inputs=tuple(origin.op for origin in origins),
            input_positions=tuple(origin.position for origin in origins),
            weights=frozenset(self._weight_names[storage] for storage in weights_read),
            operators=tuple(self._operators),
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not touches_data(func):
            return func(*args, **kwargs)
        if not self._running:
            self.refuse(f"runs {func} outside the tape; wrap that in tape.op")
        if draws_random_numbers(func, args, kwargs):
            self.refuse(
                f"draws from torch's generator ({func}), so a replay would differ; use "
                "HiddenDropout, or draw with the keys of tape.site"
            )
        tensors = list(tensors_in([args, kwargs]))
        self._read.update(tensor.untyped_storage() for tensor in tensors)
        self._operators.append((func, *(tensor.shape for tensor in tensors)))
        return func(*args, **kwargs)

    def check_autocast(self) -> None:
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            self.refuse("runs under autocast, which neither a trace nor a replay sees; use .to()")

    def refuse(self, problem: str) -> NoReturn:
        """Raise a UserError. `problem` continues a sentence about the op or else the layer."""
        if self._running:
            subject = f"op {self._running}"
        elif self.calls:
            subject = f"after op {self.calls[-1].name}, the layer"
        else:
            subject = "before its first op, the layer"
        raise UserError(f"{subject} {problem}") from None


class _BeforeEachFunction(TorchFunctionMode):
    """Calls `check` before each torch function.

    A dispatch mode cannot check for autocast, which is already switched off where it runs.
    """

    def __init__(self, check: Callable[[], None]) -> None:
        super().__init__()
        self._check = check

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._check()
        return func(*args, **(kwargs or {}))
