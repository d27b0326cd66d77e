"""Custom `autograd.Function`s within a recorded call.

A function that calls only torch's operators is recorded as those ops. A function that hands a
tensor to a foreign kernel is *opaque*, and becomes a single op. That op can be replayed if its
arguments are tensors and constants, and if it neither communicates nor changes state.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from megasel.recompute.allocations import tensors_in
from megasel.recompute.backward import graph_input
from megasel.recompute.capture.audit import Checksum
from megasel.recompute.capture.operators import Operator
from megasel.recompute.capture.storages import storage_of, storages_of
from megasel.recompute.capture.values import (
    Op,
    RandomState,
    SavedTensor,
    Value,
    Write,
    default_generators,
    fill_args,
    fill_kwargs,
)
from megasel.recompute.replay import View
from megasel.recompute.store import never_unpacked
from megasel.torch_private import KernelSettings, is_weight, without_modes

if TYPE_CHECKING:
    from megasel.recompute.capture.recorder import Recorder

CONSTANT_TYPES = (type(None), int, float, str, Enum, torch.dtype, torch.device, torch.Size)


class FunctionOp(Op):
    """An opaque function as one op.

    Its results are what the function returns, then what it saves, and then what it changes.
    """

    __slots__ = ("autocast_dtype", "device_type", "grad_positions", "weights")
    device_type: str
    # The dtype that autocast had on this type of device, or None if autocast was off.
    autocast_dtype: torch.dtype | None
    # The positions of the `args` that need a gradient. They decide what the function saves.
    grad_positions: list[int]
    # By position: the parameters. They are passed as themselves, since libraries hang attributes
    # on them.
    weights: dict[int, Tensor]

    def run(self, bases: dict[Value, Tensor]) -> Sequence[Tensor]:
        """Call the function's `apply` again, and collect what it returns and saves."""
        # The function may change or keep what it is given, so it must not get the held tensors.
        bases = {value: base.detach() for value, base in bases.items()}
        args = fill_args(self.args, bases)
        with torch.enable_grad():
            for position in self.grad_positions:
                args[position] = graph_input(args[position].detach, args[position].device)
        for position, weight in self.weights.items():
            args[position] = _weight_with_data(weight, args[position])
        saved: list[Tensor] = []
        hooks = saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), never_unpacked)
        autocast = torch.autocast(
            self.device_type,
            self.autocast_dtype,
            enabled=self.autocast_dtype is not None,
            # A cached cast would outlive this call, and be mistaken for a later step's weight.
            cache_enabled=False,
        )
        with hooks, autocast:
            result = self.function(*args, **fill_kwargs(self.kwargs, bases))
        return [*(tensor.detach() for tensor in tensors_in(result)), *saved]


class FunctionCall:
    """Records one call of a custom function.

    Only the end of the call shows whether the function is opaque. Until then it is recorded both
    ways: as one op, and as the ops that it calls.
    """

    def __init__(self, recorder: "Recorder", apply: Callable) -> None:
        self._recorder = recorder
        self._storages = recorder.storages
        operator = _operator_named(apply.__self__.__name__)  # type: ignore[attr-defined]
        self._op: FunctionOp = recorder.new_op(operator, apply, FunctionOp)
        self._is_replayable = True
        # The tensors that the function has saved for backward.
        self._saved: list[Tensor] = []
        # The values that its inner ops have read.
        self._inner_reads: list[Value] = []
        # The ids of the storages of its activation arguments that earlier ops have read too.
        self._read_by_earlier_ops: set[int] = set()

    def run(self, args: tuple, kwargs: dict) -> Any:
        """Call the function, and record it in the way that turns out to be right."""
        recorder = self._recorder
        storages = self._storages
        with without_modes():
            arguments = self._record_arguments(args, kwargs)
            checksums = _checksums_of(arguments) if recorder.audit.is_due else {}
            if checksums:
                storages.watch_again(arguments, self._op.inputs)
        self._read_by_earlier_ops = self._find_earlier_reads(arguments)
        if self._read_by_earlier_ops:
            recorder.touching_ops.add(self._op)

        first_inner_op = len(recorder.ops)
        first_inner_value = len(storages.values)
        recorder.function_call = self
        storages.touched_in_function = []
        try:
            result = recorder.perform(self._op, args, kwargs)
            results = [*tensors_in(result), *self._saved]
            with without_modes():
                is_opaque = self._is_opaque(arguments, results)
        finally:
            recorder.function_call = None
            storages.touched_in_function = None

        if not is_opaque:
            # The inner ops stand for the function, so its own reads do not count.
            for view in self._op.inputs:
                view.value.read_count -= 1
            return result
        del recorder.ops[first_inner_op:]
        recorder.touching_ops.add(self._op)
        with without_modes():
            for position, checksum in checksums.items():
                if not checksum.matches(arguments[position]):
                    recorder.audit.overwritten[self._op.operator].add(position)
            self._add_as_one_op(arguments, result, results, storages.values[first_inner_value:])
        return result

    def note_op(self, op: Op, writes: Sequence[Write], arguments: list) -> None:
        """Note an op that the function calls."""
        self._inner_reads += [view.value for view in op.inputs]
        changes_state = any(old_value.is_external for _, old_value in writes)
        # Only the default generators are rewound for a whole function.
        has_own_generator = any(isinstance(each, torch.Generator) for each in arguments)
        if op.operator.communicates or changes_state or has_own_generator:
            self._is_replayable = False

    def note_saved(self, saved: SavedTensor, tensor: Tensor) -> None:
        """Note a tensor that the function saves for backward."""
        self._saved.append(tensor)
        # Its backward may write gradients over what it has saved, as Liger's functions do. That
        # must not destroy what the replay of an earlier op reads.
        is_read_earlier = id(saved.storage) in self._read_by_earlier_ops
        saved.unpacks_a_copy = is_read_earlier and _is_recordable(tensor)

    def _record_arguments(self, args: tuple, kwargs: dict) -> list[Tensor]:
        """Give the op all that a replay needs, and return the tensors among its arguments.

        The tensors are in the order of the op's inputs.
        """
        op = self._op
        tensors: list[Tensor] = []
        if not _is_recordable([*args, *kwargs.values()]):
            self._is_replayable = False
            recordable = [each for each in tensors_in([args, kwargs]) if _is_recordable(each)]
            self._recorder.record_inputs(recordable, op, tensors)
            return tensors
        op.args = self._recorder.record_inputs(args, op, tensors)
        recorded = self._recorder.record_inputs([*kwargs.values()], op, tensors)
        op.kwargs = dict(zip(kwargs, recorded, strict=True))
        op.weights = {}
        op.grad_positions = []
        for position, argument in enumerate(args):
            if isinstance(argument, nn.Parameter):
                op.weights[position] = argument
            elif isinstance(argument, Tensor) and argument.requires_grad:
                op.grad_positions.append(position)
        # A replay restores `requires_grad` only for positional arguments.
        self._is_replayable = not any(tensor.requires_grad for tensor in tensors_in(kwargs))
        devices = [tensor.device for tensor in tensors]
        op.device_type = "cuda" if any(device.type == "cuda" for device in devices) else "cpu"
        is_autocast = torch.is_autocast_enabled(op.device_type)
        op.autocast_dtype = torch.get_autocast_dtype(op.device_type) if is_autocast else None
        op.random_state = RandomState(default_generators(devices), with_python=True)
        op.settings = KernelSettings.current()
        return tensors

    def _find_earlier_reads(self, arguments: list[Tensor]) -> set[int]:
        """Return the storage ids of the activation arguments that earlier ops have read."""
        own_reads = Counter(view.value for view in self._op.inputs)
        storage_ids = set()
        for tensor, view in zip(arguments, self._op.inputs, strict=True):
            is_activation = tensor.requires_grad and not is_weight(tensor)
            if is_activation and view.value.read_count > own_reads[view.value]:
                storage_ids.add(id(tensor.untyped_storage()))
        return storage_ids

    def _is_opaque(self, arguments: list[Tensor], results: list[Tensor]) -> bool:
        """Return whether a foreign kernel has touched a tensor, or has made a result."""
        argument_ids = _storage_ids(arguments)
        has_foreign_result = False
        for tensor in (*arguments, *results):
            storage = storage_of(tensor)
            if storage is None:
                continue
            # The lookup also notices a touch.
            is_known = self._storages.find_checked(tensor, storage) is not None
            if not (is_known or id(storage) in argument_ids or is_weight(tensor)):
                # A compiled kernel does not even allocate through the dispatcher.
                has_foreign_result = True
        return bool(self._storages.touched_in_function) or has_foreign_result

    def _add_as_one_op(
        self, arguments: list[Tensor], result: Any, results: list[Tensor], inner_values: list[Value]
    ) -> None:
        """Replace the values that the function's inner ops have made with the results of one op."""
        op = self._op
        argument_ids = _storage_ids(arguments)
        has_storages = len(storages_of(results)) == len(results)
        if not has_storages or self._has_hidden_inputs(argument_ids, inner_values):
            self._is_replayable = False
        written = self._find_written_arguments(arguments, result, inner_values)
        for value in inner_values:
            if not value.is_external:
                self._storages.forget(value)
        for _, view in written:
            self._storages.retire(view.value, may_copy=False)
        op.written = [view for _, view in written]
        op.number = len(self._recorder.ops)
        # An argument or a weight that the function only saves stays the value that it was.
        made: list[Tensor | None] = []
        for tensor in results:
            is_given = id(storage_of(tensor)) in argument_ids or is_weight(tensor)
            made.append(None if is_given else tensor)
        writes = [(tensor, view.value) for tensor, view in written]
        self._recorder.add_results(op, made, writes, self._is_replayable)

    def _has_hidden_inputs(self, argument_ids: set[int], inner_values: list[Value]) -> bool:
        """Return whether the inner ops have read state, or a tensor from a closure."""
        known = {view.value for view in self._op.inputs}
        known |= {value for value in inner_values if not value.is_external}
        for value in self._inner_reads:
            if value in known:
                continue
            storage = value.storage()
            # A storage that is gone already was a constant, such as `torch.tensor(2.0)`.
            if storage is not None and id(storage) not in argument_ids:
                return True
        return False

    def _find_written_arguments(
        self, arguments: list[Tensor], result: Any, inner_values: list[Value]
    ) -> list[tuple[Tensor, View]]:
        """Return the arguments that the function may have changed, each with its view.

        By torch's rule, a function returns every argument that it changes. Only an audit shows a
        function that breaks the rule. If it changes an external tensor so, it cannot be replayed.
        """
        returned_ids = _storage_ids(list(tensors_in(result)))
        overwritten = self._recorder.audit.overwritten[self._op.operator]
        written = []
        for position, (tensor, view) in enumerate(zip(arguments, self._op.inputs, strict=True)):
            storage = tensor.untyped_storage()
            if position in overwritten and view.value.is_external:
                self._is_replayable = False
            if (
                position in overwritten
                or id(storage) in returned_ids
                or self._storages.find(storage) in inner_values
            ):
                written.append((tensor, view))
        return written


@cache
def _operator_named(name: str) -> Operator:
    return Operator(name)


def _storage_ids(tensors: Sequence[Tensor]) -> set[int]:
    return set(map(id, storages_of(tensors)))


def _checksums_of(arguments: list[Tensor]) -> dict[int, Checksum]:
    """Return a checksum of each argument that is not a weight, by its position."""
    return {
        position: Checksum(tensor)
        for position, tensor in enumerate(arguments)
        if not is_weight(tensor)
    }


def _weight_with_data(weight: Tensor, data: Tensor) -> Tensor:
    """Return the weight, or a stand-in with the recorded `data` if it has other data by now."""
    if weight.untyped_storage() is data.untyped_storage():
        return weight
    stand_in = nn.Parameter(data, weight.requires_grad)
    vars(stand_in).update(vars(weight))
    return stand_in


def _is_recordable(item: Any) -> bool:
    """Return whether an argument consists of plain tensors and constants.

    Anything else, such as a module or a dictionary, may have changed by the time of backward.
    """
    if type(item) is list or type(item) is tuple:
        return all(map(_is_recordable, item))
    if isinstance(item, Tensor):
        return storage_of(item) is not None and not (item.is_conj() or item.is_neg())
    return isinstance(item, CONSTANT_TYPES)
