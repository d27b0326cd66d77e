"""The tapes of real training: one that follows a plan, and one that shows ops to observers.

`PlannedTape.op` runs for every op of every microbatch, so its time on the host matters.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks

from megasel.recompute.plan import Choice, LayerPlan
from megasel.recompute.store import (
    ActivationStore,
    Handle,
    Observer,
    OpId,
    as_tuple,
    changed_in_place,
)
from megasel.recompute.tape import OutputsT, Tape
from megasel.rng.tracker import RNGTracker
from megasel.torch_private import version_of


class PlannedTape(Tape):
    """Drops the results of the ops that a plan recomputes, and keeps the other saved tensors."""

    def __init__(
        self,
        tracker: RNGTracker,
        layer: int,
        plan: LayerPlan,
        weights: frozenset[UntypedStorage],
        store: ActivationStore,
    ) -> None:
        super().__init__(tracker, layer)
        self._plan = plan
        self._weights = weights
        self._store = store

    def op(self, name: str, function: Callable[..., OutputsT], *inputs: Tensor) -> OutputsT:
        store = self._store
        is_recomputed = name in self._plan.recompute
        # The storages of the op's inputs, and later also of its outputs.
        storages = [tensor.untyped_storage() for tensor in inputs]
        if not is_recomputed and store.kept is None and not any(map(store.dropped.get, storages)):
            # The op can save nothing that is dropped, and nothing is counted, so it needs no hooks.
            return function(*inputs)

        op = OpId(self.layer, name)
        recipe = store.new_recipe(op, function, inputs) if is_recomputed else None
        # Each saved tensor's handle, the tensor, and its version when it was saved.
        saved: list[tuple[Handle, Tensor, int]] = []

        def pack(tensor: Tensor) -> Handle:
            handle = Handle()
            saved.append((handle, tensor, version_of(tensor)))
            return handle

        with saved_tensors_hooks(pack, Handle.unpack):
            result = function(*inputs)

        outputs = as_tuple(result)
        if recipe is not None:
            for position, output in enumerate(outputs):
                storage = output.untyped_storage()
                storages.append(storage)
                store.dropped[storage] = store.drop(output, recipe, position)

        keeps_internals = self._plan.choices.get(name) is Choice.RECOMPUTE_OUTPUT
        # A replay returns the op's outputs, followed by the tensors that it saves.
        for position, (handle, tensor, version) in enumerate(saved, start=len(outputs)):
            storage = tensor.untyped_storage()
            # Only internal tensors are dropped here. A saved input or output that is dropped
            # becomes a view in `store.pack`.
            if recipe is None or keeps_internals or storage in storages or storage in self._weights:
                handle.source = store.pack(tensor, version, storage, op)
            elif version_of(tensor) != version:
                raise changed_in_place(op)
            else:
                handle.source = store.drop(tensor, recipe, position)
        # Autograd keeps `pack` alive as long as any tensor that it saved, and with it this list.
        saved.clear()
        return result


class ObservedTape(Tape):
    """Runs another tape's ops inside observers. It is used only while there are some."""

    def __init__(self, tape: Tape, observers: list[Observer]) -> None:
        super().__init__(tape.tracker, tape.layer)
        self._tape = tape
        self._observers = observers

    def op(self, name: str, function: Callable[..., OutputsT], *inputs: Tensor) -> OutputsT:
        op = OpId(self.layer, name)
        run = partial(self._tape.op, name, function, *inputs)
        for observer in reversed(self._observers):
            run = partial(observer.around_op, op, run)
        return run()
