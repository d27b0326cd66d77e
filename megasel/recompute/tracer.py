"""Finding a part's graph by running its real code on meta tensors, which take no memory."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks

from megasel.recompute.allocations import Allocations
from megasel.recompute.graph import (
    VARIANTS,
    BackwardStep,
    Graph,
    Op,
    Variant,
    internals_of,
    output_of,
)
from megasel.recompute.tape import Tape
from megasel.rng.tracker import RNGTracker


@dataclass(frozen=True)
class Part:
    """A piece of a model that can run alone: a layer, the embedding or the loss."""

    module: nn.Module
    run: Callable[[Tape, Tensor], Tensor]
    new_input: Callable[[], Tensor]
    samples: tuple[int, ...]


class _TracingTape(Tape):
    def __init__(self, part: Part, allocations: Allocations) -> None:
        super().__init__(RNGTracker(0), part.samples, 0)
        self.allocations = allocations
        self.ops: list[Op] = []
        self.values: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        self.saved: set[int] = set()
        self.on_unpack: Callable[[int], None] = lambda _value: None

    def op(self, name: str, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        index, allocations = len(self.ops), self.allocations
        allocations.take_peak()
        live, work = allocations.live, allocations.work
        saved: list[UntypedStorage] = []

        def pack(tensor: Tensor) -> Tensor:
            saved.append(tensor.untyped_storage())
            return tensor.detach()

        with saved_tensors_hooks(pack, self._unpack):
            output = function(*inputs)
        if output.untyped_storage() in self.values:
            raise ValueError(f"op {name} must return a new tensor, not a view of an earlier one")
        self.values[output.untyped_storage()] = output_of(index)
        activations = {storage for storage in saved if allocations.owns(storage)}
        saved.clear()
        internals = [storage for storage in activations if storage not in self.values]
        self.values.update(dict.fromkeys(internals, internals_of(index)))
        self.saved.update(self.values[storage] for storage in activations)
        self.ops.append(
            Op(
                name,
                tuple(self.values[tensor.untyped_storage()] for tensor in inputs),
                output_bytes=output.untyped_storage().nbytes(),
                internal_bytes=sum(storage.nbytes() for storage in internals),
                running_bytes=allocations.take_peak() - live,
                work=allocations.work.since(work),
            )
        )
        return output

    def _unpack(self, tensor: Tensor) -> Tensor:
        if (value := self.values.get(tensor.untyped_storage())) is not None:
            self.on_unpack(value)
        return tensor


@dataclass
class _Step:
    before: int
    peak: int = 0
    needs: list[int] = field(default_factory=list)
    releases: list[int] = field(default_factory=list)


class _BackwardLog:
    """Cuts a backward pass into steps, each of which starts where a saved value is read."""

    def __init__(self, tape: _TracingTape, followed: set[int]) -> None:
        self.allocations = tape.allocations
        self.storages_left = dict.fromkeys(tape.saved, 0)
        self.finalizers = []
        # The simulator places the saved values, so they are left out of these levels.
        for storage, value in tape.values.items():
            if value in tape.saved:
                self.allocations.disown(storage)
            if value in followed:
                self.storages_left[value] += 1
                self.finalizers.append(weakref.finalize(storage, self._freed, value))
        self.allocations.take_peak()
        self.steps = [_Step(self.allocations.live)]
        tape.on_unpack = self._read

    def _next_step(self) -> None:
        self.steps[-1].peak = self.allocations.take_peak()
        self.steps.append(_Step(self.allocations.live))

    def _read(self, value: int) -> None:
        self._next_step()
        self.steps[-1].needs.append(value)

    def _freed(self, value: int) -> None:
        self.storages_left[value] -= 1
        if not self.storages_left[value]:
            self.steps[-1].releases.append(value)
            self._next_step()

    def finish(self) -> list[_Step]:
        for finalizer in self.finalizers:
            finalizer.detach()
        self._next_step()
        return self.steps[:-1]


class Boundary(torch.autograd.Function):
    """Stands for the neighbouring part: hands over a new tensor that nobody else holds."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, make: Callable, make_gradient: Callable) -> Tensor:
        ctx.make_gradient = make_gradient
        return make()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None, None]:
        return ctx.make_gradient(), None, None


def trace(part: Part, allocations: Allocations) -> Graph:
    """The graph of `part`, without times."""
    # A saved value may live on as a weight's gradient. So that all variants have the same steps,
    # the one that holds on to the most goes first, and the others follow only what it released.
    _, holding = _trace_variant(part, allocations, VARIANTS[-1], None)
    released = {value for step in holding for value in step.releases}
    graphs, others = zip(
        *(_trace_variant(part, allocations, v, released) for v in VARIANTS[:-1]), strict=True
    )
    steps = []
    for alike in zip(*others, holding, strict=True):
        before, peak = tuple(s.before for s in alike), tuple(s.peak for s in alike)
        steps.append(BackwardStep(tuple(alike[0].needs), before, peak, tuple(alike[0].releases)))
    # The first variant has its gradients already, so they are not in its forward pass.
    return Graph(**graphs[0], backward=tuple(steps))


def _trace_variant(
    part: Part,
    allocations: Allocations,
    variant: Variant,
    followed: set[int] | None,
) -> tuple[dict[str, Any], list[_Step]]:
    weights = list(part.module.parameters())
    for weight in weights:
        weight.grad = (
            None if variant.fresh_gradients else torch.empty_like(weight, dtype=weight.grad_dtype)
        )
    anchor = torch.empty(0, device="meta", requires_grad=True)
    tape = _TracingTape(part, allocations)
    pinned = []
    with allocations:
        hidden = Boundary.apply(anchor, part.new_input, lambda: None)
        tape.values[hidden.untyped_storage()] = 0
        input_bytes = hidden.nbytes
        output = part.run(tape, hidden)
        shape, dtype = output.shape, output.dtype

        def incoming_gradient() -> Tensor:
            gradient = torch.empty(shape, dtype=dtype, device="meta")
            pinned.append(gradient if variant.pinned_gradient else None)
            return gradient

        end = Boundary.apply(output, lambda: anchor.new_empty(0), incoming_gradient)
        del hidden, output
        work = allocations.work
        log = _BackwardLog(tape, tape.saved if followed is None else followed)
        end.backward(torch.empty_like(end))
        steps = log.finish()
    part.module.zero_grad()
    pinned.clear()
    return {
        "input_bytes": input_bytes,
        "ops": tuple(tape.ops),
        "saved": frozenset(tape.saved),
        "weight_shapes": tuple(tuple(weight.shape) for weight in weights),
        "backward_work": allocations.work.since(work),
    }, steps
