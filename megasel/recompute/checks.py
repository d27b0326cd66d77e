"""Running a layer once on meta tensors, to list its ops and to catch what would break a replay."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from megasel.errors import UserError
from megasel.recompute.allocations import tensors_in
from megasel.recompute.tape import Part, Tape
from megasel.rng.tracker import RNGTracker
from megasel.torch_private import TorchDispatchMode, draws_random_numbers, touches_data, version_of


class Call(NamedTuple):
    """One op of a layer."""

    name: str
    # The ops whose outputs it takes. The layer's input is "".
    inputs: tuple[str, ...]
    # The names of the weights that it reads.
    weights: frozenset[str]
    # Its ATen operators, each with the shapes that it was given.
    operators: tuple


def checked_calls(part: Part) -> tuple[Call, ...]:
    """Raises UserError, with the op's name, if `part` breaks one of `Tape`'s rules."""
    tape, hidden = _CheckingTape(part), part.new_input()
    tape.made_by[hidden.untyped_storage()] = ""
    with tape, _BeforeEachFunction(tape.check_autocast):
        output = part.run(tape, hidden)
    if not tape.calls or tape.made_by.get(output.untyped_storage()) != tape.calls[-1].name:
        tape.refuse("does not return the output of its last op")
    if part.is_layer and (output.shape, output.dtype) != (hidden.shape, hidden.dtype):
        tape.refuse(f"returns {output.dtype} {[*output.shape]}, which is unlike its input")
    return tuple(tape.calls)


class _CheckingTape(Tape, TorchDispatchMode):
    def __init__(self, part: Part) -> None:
        Tape.__init__(self, RNGTracker(0), 0)
        TorchDispatchMode.__init__(self)
        self.calls: list[Call] = []
        self.made_by = weakref.WeakKeyDictionary[UntypedStorage, str]()
        self._weights = {w.untyped_storage(): name for name, w in part.module.named_parameters()}
        self._parameters = list(part.module.parameters())
        # The op that is running, the storages that it has read, and its operators so far.
        self._running: str | None = None
        self._read: set[UntypedStorage] = set()
        self._operators: list[tuple] = []

    def op(self, name: str, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if self._running:
            self.refuse(f"calls the op {name}; call that one before or after it")
        self._running, self._read, self._operators = name, set(), []
        if any(call.name == name for call in self.calls):
            self.refuse("comes twice; give each op its own name")
        for kind in (type(each).__name__ for each in inputs if not isinstance(each, Tensor)):
            self.refuse(f"has a {kind} as an input; unpack it, or bind it with functools.partial")
        versions = list(map(version_of, [*inputs, *self._parameters]))
        try:
            output = function(*inputs)
        except RuntimeError as error:
            self.refuse(f"fails on meta tensors, which have a shape but no values: {error}")
        given = [tensor.untyped_storage() for tensor in inputs]
        if not isinstance(output, Tensor):
            self.refuse("must return one tensor; make it two ops, or concatenate the results")
        if versions != list(map(version_of, [*inputs, *self._parameters])):
            self.refuse("changes an input or a weight in place; make a new tensor")
        if output.untyped_storage() in [*given, *self._weights]:
            self.refuse("returns its input or a view of it; leave it out, or do more in it")
        for storage in self._read.difference(given).intersection(self.made_by):
            source = self.made_by[storage] or "the layer's input"
            self.refuse(f"reads {source}, which is not among its inputs; pass it to tape.op")
        sources = tuple(self.made_by[storage] for storage in given if storage in self.made_by)
        weights = frozenset(self._weights[s] for s in self._read.intersection(self._weights))
        self.calls.append(Call(name, sources, weights, tuple(self._operators)))
        self.made_by[output.untyped_storage()], self._running = name, None
        return output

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
        after = f"after op {self.calls[-1].name}" if self.calls else "before its first op"
        where = f"op {self._running}" if self._running else f"{after}, the layer"
        raise UserError(f"{where} {problem}") from None


class _BeforeEachFunction(TorchFunctionMode):
    """For checking autocast, which is already switched off where a dispatch mode runs."""

    def __init__(self, check: Callable[[], None]) -> None:
        super().__init__()
        self._check = check

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._check()
        return func(*args, **(kwargs or {}))
