"""Finding a part's graph by running its real code on meta tensors, which take no memory.

The forward pass runs on a tape that notes each op's values and sizes. The backward pass is then cut
into steps wherever it reads or releases a saved value, because only there can a plan change it.
"""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks

from megasel.errors import UserError
from megasel.recompute.allocations import Allocations
from megasel.recompute.backward import DeferredGradients, WeightGradients, graph_input, graph_output
from megasel.recompute.graph import (
    INTERNALS,
    NO_PRODUCER,
    BackwardStep,
    BytesByPass,
    Deferral,
    Graph,
    LocalWeight,
    Op,
    Value,
)
from megasel.recompute.plan import ONLY_KEEP, Choice
from megasel.recompute.store import as_tuple
from megasel.recompute.tape import OutputsT, Part, Tape
from megasel.rng.tracker import RNGTracker


def trace(part: Part, allocations: Allocations, gradients: WeightGradients | None = None) -> Graph:
    """Return the graph of a part on the meta device, without times.

    If the part's linear layers use `gradients`, pass it to give the graph a deferral too.
    """
    graph = _trace_both_passes(part, allocations, None)
    if gradients is None:
        return graph
    return replace(graph, deferral=_trace_both_passes(part, allocations, gradients).deferral)


@dataclass
class _Step:
    """A `BackwardStep` of a single pass, while it is being traced."""

    start_bytes: int
    peak_bytes: int = 0
    reads: list[Value] = field(default_factory=list)
    releases: list[Value] = field(default_factory=list)


class _Pass(NamedTuple):
    """The trace of one microbatch. Its graph has no backward steps yet."""

    graph: Graph
    steps: list[_Step]


def _trace_both_passes(
    part: Part, allocations: Allocations, gradients: WeightGradients | None
) -> Graph:
    """Trace an iteration's first pass, which allocates the weights' gradients, and a later one."""
    first = _trace_pass(part, allocations, gradients, released_in_first=None)
    released = {value for step in first.steps for value in step.releases}
    later = _trace_pass(part, allocations, gradients, released_in_first=released)
    steps = [
        BackwardStep(
            reads=tuple(step.reads),
            start_bytes=BytesByPass(later=step.start_bytes, first=first_step.start_bytes),
            peak_bytes=BytesByPass(later=step.peak_bytes, first=first_step.peak_bytes),
            releases=tuple(step.releases),
        )
        for step, first_step in zip(later.steps, first.steps, strict=True)
    ]
    graph = later.graph
    if graph.deferral is None:
        return replace(graph, backward=tuple(steps))
    # What is still held when backward leaves the layer counts as the deferral's from then on.
    still_held = graph.saved - released
    steps[-1] = replace(steps[-1], releases=(*steps[-1].releases, *still_held))
    deferral = graph.deferral._replace(backward=tuple(steps), work=graph.backward_work)
    return replace(graph, deferral=deferral)


def _trace_pass(
    part: Part,
    allocations: Allocations,
    gradients: WeightGradients | None,
    released_in_first: set[Value] | None,
) -> _Pass:
    """Trace one microbatch's forward and backward pass. With `gradients`, defer the weights'.

    For a later pass, give the saved values that the first pass released. In the first pass, a saved
    value may live on as a weight's gradient. The later pass ignores the release of such a value, so
    that both passes have the same steps.
    """
    weights = list(part.module.parameters())
    if released_in_first is not None:
        for weight in weights:
            weight.grad = torch.empty_like(weight, dtype=weight.grad_dtype)

    tape = _TracingTape(allocations, part.allowed_choices)
    with allocations:
        hidden = graph_input(part.new_input, torch.device("meta"))
        input_value = Value(NO_PRODUCER, 0, hidden.nbytes)
        tape.values[hidden.untyped_storage()] = input_value
        output = part.run(tape, hidden)
        new_gradient = partial(torch.empty, output.shape, dtype=output.dtype, device="meta")
        end = graph_output(output, new_gradient)
        del hidden, output
        before_backward = allocations.work

        watched = tape.saved if released_in_first is None else released_in_first
        log = _BackwardLog(allocations, tape.values, tape.saved, watched)
        tape.on_read = log.on_read
        with gradients.deferring() if gradients else nullcontext(DeferredGradients()) as deferred:
            end.backward(torch.empty_like(end))
        steps = log.finish()
        deferral = _trace_deferred(gradients, deferred, allocations) if gradients else None

    for name, weight in part.module.named_parameters():
        if weight.grad is None:
            raise UserError(
                f"the weight {name} gets no gradient; use it in a tape.op, or remove it"
            )
    part.module.zero_grad()
    graph = Graph(
        input=input_value,
        ops=tuple(tape.ops),
        saved=frozenset(tape.saved),
        backward=(),
        kind=part.kind,
        weights=tuple(LocalWeight(tuple(weight.shape)) for weight in weights),
        backward_work=allocations.work.since(before_backward),
        deferral=deferral,
    )
    return _Pass(graph, steps)


def _trace_deferred(
    gradients: WeightGradients, deferred: DeferredGradients, allocations: Allocations
) -> Deferral:
    """Run the deferred matmuls one at a time, and return their sizes and FLOPs."""
    held_bytes = _operand_bytes(deferred)
    work_before = allocations.work
    peak_bytes = 0
    while deferred:
        # Only what a matmul allocates counts, on top of the operands that are still held.
        offset = _operand_bytes(deferred) - allocations.live
        allocations.take_peak()
        gradients.finish(deque([deferred.popleft()]))
        peak_bytes = max(peak_bytes, offset + allocations.take_peak())
    flops = allocations.work.since(work_before).flops
    return Deferral(held_bytes=held_bytes, peak_bytes=peak_bytes, flops=flops)


def _operand_bytes(deferred: DeferredGradients) -> int:
    operands = [operand for matmul in deferred for operand in (matmul.grad, matmul.inputs)]
    storages = {operand.tensor.untyped_storage() for operand in operands}
    return sum(storage.nbytes() for storage in storages)


class _TracingTape(Tape):
    """Turns each op into an `Op`, and notes which values autograd saves."""

    def __init__(self, allocations: Allocations, allowed_choices: frozenset[Choice]) -> None:
        super().__init__(RNGTracker(0), 0)
        self._allocations = allocations
        self._allowed_choices = allowed_choices
        self.ops: list[Op] = []
        # The value that each live activation belongs to.
        self.values = weakref.WeakKeyDictionary[UntypedStorage, Value]()
        self.saved: set[Value] = set()
        # This is called whenever backward reads a saved value.
        self.on_read: Callable[[Value], None] = lambda _value: None

    def op(self, name: str, function: Callable[..., OutputsT], *inputs: Tensor) -> OutputsT:
        allocations = self._allocations
        allocations.take_peak()
        live_before = allocations.live
        work_before = allocations.work
        saved: list[UntypedStorage] = []

        def pack(tensor: Tensor) -> Tensor:
            saved.append(tensor.untyped_storage())
            return tensor.detach()

        with saved_tensors_hooks(pack, self._unpack):
            result = function(*inputs)
        # Weights and constant tables were allocated before the trace, so they drop out here.
        saved_activations = {storage for storage in saved if allocations.owns(storage)}
        # Autograd keeps `pack` alive, and this list would keep the storages alive with it.
        saved.clear()

        outputs = self._add_outputs(as_tuple(result))
        internals = self._add_internals(saved_activations)
        self.saved.update(self.values[storage] for storage in saved_activations)
        storages = [tensor.untyped_storage() for tensor in inputs]
        op = Op(
            name,
            inputs=tuple(self.values[storage] for storage in storages if storage in self.values),
            outputs=outputs,
            internals=internals,
            allowed_choices=self._allowed_choices,
            running_bytes=allocations.take_peak() - live_before,
            work=allocations.work.since(work_before),
        )
        self.ops.append(op)
        return result

    def decision(self, name: str, function: Callable[..., OutputsT], *inputs: Tensor) -> OutputsT:
        result = self.op(name, function, *inputs)
        self.ops[-1] = replace(self.ops[-1], allowed_choices=ONLY_KEEP)
        return result

    def _add_outputs(self, tensors: tuple[Tensor, ...]) -> tuple[Value, ...]:
        """Make a value of each output of the op that has just run."""
        outputs = []
        for position, tensor in enumerate(tensors):
            storage = tensor.untyped_storage()
            self.values[storage] = Value(len(self.ops), position, storage.nbytes())
            outputs.append(self.values[storage])
        return tuple(outputs)

    def _add_internals(self, saved: set[UntypedStorage]) -> Value:
        """Make one value of all the `saved` storages that are not yet part of a value."""
        storages = [storage for storage in saved if storage not in self.values]
        internals = Value(len(self.ops), INTERNALS, sum(storage.nbytes() for storage in storages))
        self.values.update(dict.fromkeys(storages, internals))
        return internals

    def _unpack(self, tensor: Tensor) -> Tensor:
        value = self.values.get(tensor.untyped_storage())
        if value is not None:
            self.on_read(value)
        return tensor


class _BackwardLog:
    """Cuts a backward pass into steps. A read starts a step, and a release ends one."""

    def __init__(
        self,
        allocations: Allocations,
        values: Mapping[UntypedStorage, Value],
        saved: set[Value],
        watched: set[Value],
    ) -> None:
        """`watched` are those of the `saved` values whose release is noted."""
        self._allocations = allocations
        # An op's internals can be several storages, and are released with the last of them.
        self._live_storages: Counter[Value] = Counter()
        self._finalizers = []
        for storage, value in values.items():
            if value in saved:
                # The plan decides how long a saved value lives, so the steps' sizes leave it out.
                allocations.disown(storage)
            if value in watched:
                self._live_storages[value] += 1
                self._finalizers.append(weakref.finalize(storage, self._on_free, value))
        allocations.take_peak()
        self._steps = [_Step(allocations.live)]

    def on_read(self, value: Value) -> None:
        self._start_step()
        self._steps[-1].reads.append(value)

    def _on_free(self, value: Value) -> None:
        self._live_storages[value] -= 1
        if not self._live_storages[value]:
            self._steps[-1].releases.append(value)
            self._start_step()

    def _start_step(self) -> None:
        self._steps[-1].peak_bytes = self._allocations.take_peak()
        self._steps.append(_Step(self._allocations.live))

    def finish(self) -> list[_Step]:
        """Stop watching, and return the steps."""
        for finalizer in self._finalizers:
            finalizer.detach()
        self._steps[-1].peak_bytes = self._allocations.take_peak()
        return self._steps
