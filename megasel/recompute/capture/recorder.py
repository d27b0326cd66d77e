"""Running a block's real forward pass, and recording every op that it calls.

A recorder drops nothing that autograd saves. It hands its records to a `Recording`, which does.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.tensor import DTensor

from megasel.recompute.allocations import tensors_in
from megasel.recompute.capture.audit import Audit
from megasel.recompute.capture.functions import FunctionCall
from megasel.recompute.capture.operators import Operator, describe
from megasel.recompute.capture.overrides import eager_submodules, overriding_forwards
from megasel.recompute.capture.recording import Recording
from megasel.recompute.capture.storages import StorageTracker, end_watches, storage_of
from megasel.recompute.capture.values import (
    Op,
    OpKey,
    RandomState,
    Rebuilder,
    SavedTensor,
    ShapeOnly,
    Value,
    Write,
    default_generators,
)
from megasel.recompute.replay import View
from megasel.torch_private import (
    CAST,
    KernelSettings,
    TransparentMode,
    announcing_resizes,
    innermost_mode,
    intercepting_functions,
    is_faking,
    never_compiled,
    shard_of,
    with_shard,
)

# The names of the submodules that are running, from the outermost to the innermost.
ModulePath = tuple[str, ...]


class RecorderSetup(NamedTuple):
    """What every kind of recorder starts from."""

    block_name: str
    module: nn.Module
    storages: StorageTracker
    audit: Audit
    # The ops whose results to hold although autograd does not save them. A level may prefer to keep
    # such a result, and to recompute from it what autograd does save.
    held_ops: Container[OpKey]


class Recorder(TransparentMode):
    """The dispatch mode that records one call of a block."""

    # The in-place ops that will never be replayed, and therefore need no copy of their input.
    unreplayed_writes: Container[OpKey] = ()

    def __init__(self, setup: RecorderSetup) -> None:
        super().__init__()
        self.module = setup.module
        self.storages = setup.storages
        self.audit = setup.audit
        self._held_ops = setup.held_ops
        self.rebuilder = Rebuilder(setup.block_name)
        # The ops that can be replayed, in the order in which they ran.
        self.ops: list[Op] = []
        # How often each operator has been called.
        self.operator_counts: dict[Operator, int] = {}
        # The ops that asked for the writable address of an input, or that may do so in backward.
        self.touching_ops: set[Op] = set()
        # The custom function that is running, if any.
        self.function_call: FunctionCall | None = None
        # The submodules that are running. Only some recorders and compiled graphs update it.
        self.path: ModulePath = ()
        # Closing this gives the submodules their own forward methods back before the call ends.
        self.submodule_overrides = ExitStack()
        self._saved: list[weakref.ref[SavedTensor]] = []
        # Autocast's copies of weights. Its cache holds them only until the forward pass ends.
        self._weight_casts: list[Value] = []

    def run(self, forward: Callable[[], Any]) -> tuple[Any, Recording]:
        """Call `forward`, and return its output and its recording."""
        # Autograd keeps the hooks for as long as the graph, and must not keep the recorder.
        hooks = saved_tensors_hooks(partial(_pack, weakref.ref(self)), _unpack)
        resizes = announcing_resizes(self.storages.before_resize)
        output = None
        try:
            with hooks, intercepting_functions(_apply_function), resizes, self:
                output = forward()
        finally:
            recording = Recording(self.rebuilder)
            recording.take_over(self.ops, self.storages, self._saved, self._weight_casts, output)
        return output, recording

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Record one op and run it.

        This runs for every op of every step, so its common path makes as few calls as it can.
        """
        operator = describe(func)
        if operator.is_view:
            return operator.function(*args, **kwargs) if kwargs else operator.function(*args)
        kwargs = kwargs or {}
        if types:
            # A subclass turns the call into ops on plain tensors, which come back here. Fake
            # tensors have no data, so there is nothing to record.
            return func(*args, **kwargs) if is_faking() else NotImplemented

        # Before the op: note what it reads, what it overwrites, and what else it depends on.
        op = self.new_op(operator, operator.function)
        tensors: list[Tensor] = []
        is_replayable = self._record_arguments(op, args, kwargs, tensors) and operator.is_replayable
        writes: Sequence[Write] = ()
        if operator.writes:
            is_replayable &= op.key not in self.unreplayed_writes
            writes = self._before_writing(op, args, kwargs, is_replayable)
        if operator.is_random and operator.draws(args, kwargs):
            generators = _generators_of(args, kwargs, tensors)
            op.random_state = RandomState(generators, with_python=not operator.is_builtin)
        # Without a floating-point argument, the result may get the default dtype.
        if operator.depends_on_settings or not (tensors and op.inputs[0].dtype.is_floating_point):
            op.settings = KernelSettings.current()
        if self.function_call:
            self.function_call.note_op(op, writes, [*args, *kwargs.values()])

        if not operator.is_builtin:
            end_watches(tensors)
        try:
            result = self.perform(op, args, kwargs)
        except RuntimeError as error:
            # torch refuses a kernel that asks for a watched address in several threads at once.
            # An op without side effects can simply run again.
            if "Materializing a storage" not in str(error) or writes or op.random_state:
                raise
            end_watches(tensors)
            result = self.perform(op, args, kwargs)

        # After the op: note what it has touched and what it has made.
        if operator.communicates or self.storages.watch_again(tensors, op.inputs):
            self.touching_ops.add(op)
        returned = (result,) if type(result) is Tensor else list(tensors_in(result))
        self.add_results(op, returned, writes, is_replayable)
        if func is CAST and type(args[0]) is nn.Parameter:
            for _, reference in op.results:
                cast = reference()
                if cast is not None:
                    self._weight_casts.append(cast)
        return result

    def perform(self, op: Op, args: Any, kwargs: dict) -> Any:
        """Make the real call."""
        return op.function(*args, **kwargs)

    def new_op(self, operator: Operator, function: Callable, kind: type[Op] = Op) -> Any:
        """Count a call of the operator, and return a new op of class `kind` for it."""
        occurrence = self.operator_counts.get(operator, 0)
        self.operator_counts[operator] = occurrence + 1
        return kind(len(self.ops), operator, occurrence, function)

    def record_inputs(self, items: Sequence, op: Op, tensors: list[Tensor]) -> list:
        """Return `items` with a `View` in place of each tensor.

        The views are also appended to the op's inputs, and the tensors to `tensors`.
        """
        recorded = []
        for item in items:
            if isinstance(item, Tensor):
                view = self.storages.read(item)
                tensors.append(item)
                op.inputs.append(view)
                item = view
            elif type(item) is list or type(item) is tuple:
                item = type(item)(self.record_inputs(item, op, tensors))
            recorded.append(item)
        return recorded

    def add_results(
        self,
        op: Op,
        returned: Sequence[Tensor | None],
        writes: Sequence[Write],
        is_replayable: bool,
    ) -> None:
        """Give a new value to each storage that the op has changed or made."""
        storages = self.storages
        maker = op if is_replayable else None
        is_held = op.key in self._held_ops
        is_received = op.operator.communicates
        if writes:
            for position, (tensor, old_value) in enumerate(writes, start=len(returned)):
                changed = tensor.untyped_storage()
                if storages.find(changed) is None:
                    value = storages.add(tensor, changed, maker, is_held, old_value, is_received)
                    op.results.append((position, weakref.ref(value)))
        for position, result in enumerate(returned):
            if result is None:
                continue
            storage = storage_of(result)
            if storage is not None and storages.find(storage) is None:
                value = storages.add(result, storage, maker, is_held, is_received=is_received)
                op.results.append((position, weakref.ref(value)))
        if is_replayable:
            self.ops.append(op)
            return
        for _, reference in op.results:
            # State that no op can make again is read like any other state from here on.
            state = reference()
            if state is not None and state.is_external:
                storages.forget(state)

    def pack(self, tensor: Tensor) -> "SavedTensor | _SavedShard":
        """Return what autograd holds in place of a tensor that it saves."""
        self.audit.check_stream()
        storage = storage_of(tensor)
        if storage is None and isinstance(tensor, DTensor):
            return _SavedShard(self.pack(shard_of(tensor)), with_shard(tensor))
        saved = SavedTensor(tensor, storage, self.rebuilder)
        self._saved.append(weakref.ref(saved))
        if self.function_call:
            self.function_call.note_saved(saved, tensor)
        return saved

    def _record_arguments(self, op: Op, args: Any, kwargs: dict, tensors: list[Tensor]) -> bool:
        """Give the op its arguments. Return False if one is unsuitable, such as a sparse one."""
        try:
            if op.operator.reads_only_shape and args[0].layout is torch.strided:
                like = args[0]
                args = (ShapeOnly(like.size(), like.stride(), like.dtype, like.device), *args[1:])
            op.args = self.record_inputs(args, op, tensors)
            op.kwargs = kwargs
            if kwargs:
                recorded = self.record_inputs([*kwargs.values()], op, tensors)
                op.kwargs = dict(zip(kwargs, recorded, strict=True))
        except RuntimeError:
            return False
        return True

    def _before_writing(self, op: Op, args: Any, kwargs: dict, is_replayable: bool) -> list[Write]:
        """Retire the values that an in-place op is about to overwrite, and return its writes."""
        written = op.operator.written_arguments(args, kwargs)
        tensors = [tensor for tensor in written if storage_of(tensor) is not None]
        if is_replayable:
            op.written = op.operator.written_arguments(op.args, op.kwargs, View)
            old_values = [view.value for view in op.written]
        else:
            old_values = [self.storages.value_of(tensor) for tensor in tensors]
        for value in old_values:
            self.storages.retire(value, may_copy=is_replayable)
        end_watches(tensors)
        return list(zip(tensors, old_values, strict=True))


class ModulePathRecorder(Recorder):
    """A recorder that also notes which submodules called each op."""

    def __init__(self, setup: RecorderSetup) -> None:
        super().__init__(setup)
        # The path of every op, replayable or not, in the order in which they ran.
        self.paths: dict[Op, ModulePath] = {}
        # How often each submodule has been called.
        self.submodule_calls = Counter[str]()

    def run(self, forward: Callable[[], Any]) -> tuple[Any, Recording]:
        submodules = eager_submodules(self.module)
        with self.submodule_overrides as overrides:
            overrides.enter_context(overriding_forwards(submodules, self._call_submodule))
            return super().run(forward)

    def perform(self, op: Op, args: Any, kwargs: dict) -> Any:
        self.paths[op] = self.path
        return super().perform(op, args, kwargs)

    def _call_submodule(self, name: str, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        """Run a submodule with its name at the end of the path."""
        outer_path = self.path
        self.path = (*outer_path, name)
        self.submodule_calls[name] += 1
        try:
            return forward(*args, **kwargs)
        finally:
            self.path = outer_path


class _SavedShard(NamedTuple):
    """What autograd holds in place of a DTensor."""

    shard: Any
    wrap: Callable[[Tensor], DTensor]

    def unpack(self) -> DTensor:
        return self.wrap(self.shard.unpack())


@never_compiled
def _pack(recorder_reference: Callable[[], Any], tensor: Tensor) -> Any:
    return recorder_reference().pack(tensor)


@never_compiled
def _unpack(saved: SavedTensor | _SavedShard) -> Tensor:
    return saved.unpack()


def _apply_function(apply: Callable, *args: Any, **kwargs: Any) -> Any:
    """Run a custom `autograd.Function`, and record it if the block itself has called it."""
    recorder = innermost_mode()
    # Other threads come here too, and so do functions within functions or within operators.
    if not isinstance(recorder, Recorder) or recorder.function_call:
        return apply(*args, **kwargs)
    return FunctionCall(recorder, apply).run(args, kwargs)


def _generators_of(args: Any, kwargs: dict, tensors: Sequence[Tensor]) -> list[torch.Generator]:
    """Return the generators that a random op may draw from."""
    arguments = [*args, *kwargs.values()]
    given = [argument for argument in arguments if isinstance(argument, torch.Generator)]
    return given or default_generators(arguments + [tensor.device for tensor in tensors])
