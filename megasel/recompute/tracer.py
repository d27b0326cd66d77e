"""Finding a part's graph by running its real code on meta tensors, which take no memory."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks

from megasel.device.torch_private import TorchDispatchMode, flops_of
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


class Allocations(TorchDispatchMode):
    """Follows the bytes and FLOPs of every ATen call made under it."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = self.flops = 0
        self._finalizers: weakref.WeakKeyDictionary[UntypedStorage, weakref.finalize] = (
            weakref.WeakKeyDictionary()
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.flops += flops_of(func, args, kwargs or {}, result)
        given = set(_storages([args, list((kwargs or {}).values())]))
        for storage in _storages(result):
            if storage not in given and storage not in self._finalizers:
                self._finalizers[storage] = weakref.finalize(storage, self._add, -storage.nbytes())
                self._add(storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)

    def owns(self, storage: UntypedStorage) -> bool:
        return storage in self._finalizers

    def disown(self, storage: UntypedStorage) -> None:
        """Stop counting `storage`."""
        self._finalizers[storage]()

    def take_peak(self) -> int:
        peak, self.peak = self.peak, self.live
        return peak

    def as_one_kernel(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Count only the results of `function`, as if it were compiled."""

        def fused(*args: Any) -> Any:
            peak = self.peak
            result = function(*args)
            self.peak = max(peak, self.live)
            return result

        return fused


def _storages(nested: Any) -> Iterator[UntypedStorage]:
    if isinstance(nested, Tensor):
        yield nested.untyped_storage()
    elif isinstance(nested, list | tuple):
        for item in nested:
            yield from _storages(item)


class _TracingTape(Tape):
    def __init__(self, part: Part, allocations: Allocations, traffic: list[int]) -> None:
        super().__init__(RNGTracker(0), part.samples, 0)
        self.allocations, self.traffic = allocations, traffic
        self.ops: list[Op] = []
        self.values: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        self.saved: set[int] = set()
        self.on_unpack: Callable[[int], None] = lambda _value: None

    def op(self, name: str, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        index, allocations = len(self.ops), self.allocations
        allocations.take_peak()
        live, flops, sent = allocations.live, allocations.flops, sum(self.traffic)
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
                flops=allocations.flops - flops,
                traffic=sum(self.traffic) - sent,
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


class _Boundary(torch.autograd.Function):
    """Stands for the neighbouring part: hands over a new tensor that nobody else holds."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, make: Callable, make_gradient: Callable) -> Tensor:
        ctx.make_gradient = make_gradient
        return make()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None, None]:
        return ctx.make_gradient(), None, None


def trace(part: Part, allocations: Allocations, traffic: list[int]) -> Graph:
    """The graph of `part`, without times. Its stand-in group appends to `traffic`."""
    # A saved value may live on as a weight's gradient. So that all variants have the same steps,
    # the one that holds on to the most goes first, and the others follow only what it released.
    graph, holding = _trace_variant(part, allocations, traffic, VARIANTS[-1], None)
    released = {value for step in holding for value in step.releases}
    others = [_trace_variant(part, allocations, traffic, v, released)[1] for v in VARIANTS[:-1]]
    steps = []
    for alike in zip(*others, holding, strict=True):
        before, peak = tuple(s.before for s in alike), tuple(s.peak for s in alike)
        steps.append(BackwardStep(tuple(alike[0].needs), before, peak, tuple(alike[0].releases)))
    return Graph(**graph, backward=tuple(steps))


def _trace_variant(
    part: Part,
    allocations: Allocations,
    traffic: list[int],
    variant: Variant,
    followed: set[int] | None,
) -> tuple[dict[str, Any], list[_Step]]:
    weights = list(part.module.parameters())
    for weight in weights:
        weight.grad = None if variant.fresh_gradients else torch.empty_like(weight)
    anchor = torch.empty(0, device="meta", requires_grad=True)
    tape = _TracingTape(part, allocations, traffic)
    pinned = []
    with allocations:
        hidden = _Boundary.apply(anchor, part.new_input, lambda: None)
        tape.values[hidden.untyped_storage()] = 0
        input_bytes = hidden.nbytes
        output = part.run(tape, hidden)
        shape, dtype = output.shape, output.dtype

        def incoming_gradient() -> Tensor:
            gradient = torch.empty(shape, dtype=dtype, device="meta")
            pinned.append(gradient if variant.pinned_gradient else None)
            return gradient

        end = _Boundary.apply(output, lambda: anchor.new_empty(0), incoming_gradient)
        del hidden, output
        flops, sent = allocations.flops, sum(traffic)
        log = _BackwardLog(tape, tape.saved if followed is None else followed)
        end.backward(torch.empty_like(end))
        steps = log.finish()
    part.module.zero_grad()
    pinned.clear()
    return {
        "input_bytes": input_bytes,
        "ops": tuple(tape.ops),
        "saved": frozenset(tape.saved),
        "weight_elements": tuple(weight.numel() for weight in weights),
        "backward_flops": allocations.flops - flops,
        "backward_traffic": sum(traffic) - sent,
    }, steps
