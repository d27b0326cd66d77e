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


class Checker:
    """An op with a name and input shapes that it has seen before is not run again."""

    def __init__(self) -> None:
        self.seen: dict[tuple, tuple[Tensor, frozenset[str]]] = {}

    def calls(self, part: Part) -> tuple[Call, ...]:
        """Raises UserError, with the op's name, if `part` breaks one of `Tape`'s rules."""
        tape, hidden = _CheckingTape(part, self), part.new_input()
        tape.made_by[hidden.untyped_storage()] = ""
        with _OnEachCall(tape.check_aten_call), _OnEachFunction(tape.check_autocast):
            output = part.run(tape, hidden)
        if not tape.calls or tape.made_by.get(output.untyped_storage()) != tape.calls[-1].name:
            tape.refuse("does not return the output of its last op")
        read = {name for call in tape.calls for name in call.weights}
        for name, weight in part.module.named_parameters() if part.module.training else ():
            if name not in read:
                raise UserError(f"no op reads the weight {name}; use it in a tape.op, or remove it")
            if not weight.dim():
                raise UserError(f"the weight {name} has no dimension to shard; give it shape (1,)")
        return tuple(tape.calls)


class _CheckingTape(Tape):
    def __init__(self, part: Part, checker: Checker) -> None:
        super().__init__(RNGTracker(0), 0)
        self.calls: list[Call] = []
        self.made_by: dict[UntypedStorage, str] = weakref.WeakKeyDictionary()  # type: ignore[assignment]
        self._weights = {w.untyped_storage(): name for name, w in part.module.named_parameters()}
        self._state, self._seen = [*part.module.parameters(), *part.module.buffers()], checker.seen
        # The op that is running, and the storages that it has read.
        self._running: str | None = None
        self._read: set[UntypedStorage] = set()

    def op(self, name: str, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if self._running:
            self.refuse(f"calls the op {name}; call that one before or after it")
        self._running = name
        if any(call.name == name for call in self.calls):
            self.refuse("comes twice; give each op its own name")
        for kind in (type(each).__name__ for each in inputs if not isinstance(each, Tensor)):
            self.refuse(f"has a {kind} as an input; unpack it, or bind it with functools.partial")
        key = name, tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        if key not in self._seen:
            self._seen[key] = self._run(function, inputs)
        output, weights = torch.empty_like(self._seen[key][0]), self._seen[key][1]
        sources = (self.made_by.get(tensor.untyped_storage()) for tensor in inputs)
        self.calls.append(Call(name, tuple(s for s in sources if s is not None), weights))
        self.made_by[output.untyped_storage()], self._running = name, None
        return output

    def _run(self, function: Callable, inputs: tuple[Tensor, ...]) -> tuple[Tensor, frozenset[str]]:
        self._read, given = set(), [*inputs, *self._state]
        versions, storages = list(map(version_of, given)), {t.untyped_storage() for t in given}
        output = function(*inputs)
        if not isinstance(output, Tensor):
            self.refuse("must return one tensor; make it two ops, or concatenate the results")
        if versions != list(map(version_of, given)):
            self.refuse("changes an input, a weight or a buffer in place; make a new tensor")
        if output.untyped_storage() in storages:
            self.refuse("returns its input or a view of it; take views outside the tape")
        for storage in (self._read - storages).intersection(self.made_by):
            source = self.made_by[storage] or "the layer's input"
            self.refuse(f"reads {source}, which is not among its inputs; pass it to tape.op")
        return output.detach(), frozenset(self._weights[s] for s in self._read & {*self._weights})

    def check_aten_call(self, operator: Any, args: Any, kwargs: Any) -> None:
        self._read.update(t.untyped_storage() for t in tensors_in([args, kwargs]))
        if not self._running and touches_data(operator):
            self.refuse(f"runs {operator} outside the tape; wrap that in tape.op")
        if draws_random_numbers(operator, args, kwargs):
            self.refuse(
                f"draws from torch's generator ({operator}), so a replay would differ; use "
                "HiddenDropout, or draw with the keys of tape.site"
            )

    def check_autocast(self) -> None:
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            self.refuse("runs under autocast, which neither a trace nor a replay sees; use .to()")

    def refuse(self, problem: str) -> NoReturn:
        after = f"after op {self.calls[-1].name}" if self.calls else "before its first op"
        raise UserError(
            f"op {self._running} {problem}" if self._running else f"{after}, the layer {problem}"
        )


class _OnEachCall(TorchDispatchMode):
    def __init__(self, check: Callable[[Any, Any, Any], None]) -> None:
        super().__init__()
        self._check = check

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._check(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


class _OnEachFunction(TorchFunctionMode):
    """Autocast is already switched off where a dispatch mode runs."""

    def __init__(self, check: Callable[[], None]) -> None:
        super().__init__()
        self._check = check

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._check()
        return func(*args, **(kwargs or {}))
