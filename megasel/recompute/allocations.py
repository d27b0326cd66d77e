"""Following what code allocates and computes, one ATen call at a time."""

import dataclasses
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from megasel.recompute.work import Event, KernelKind, Launch, Work
from megasel.torch_private import TorchDispatchMode, flops_of, local_tensor, touches_data

# Inductor may split a reduction, and then keeps one fp32 partial sum for at least this many
# elements. benchmarks/lower_kernels.py checks this, and that it makes no other buffer.
ELEMENTS_PER_PARTIAL_SUM = 64
EXPONENTIAL_KERNELS = re.compile(r"aten\._?(gelu|silu|sigmoid|tanh|erf|exp|softmax)_?\.")
# These touch only some rows of their first argument.
INDEXING_KERNELS = re.compile(r"aten\.(embedding|index|index_put_|index_add_)\.")
# A trace runs only some rounds of a long loop. Each stands for this many rounds, or for an eighth
# of the loop if that is more.
ROUNDS_PER_SAMPLE = 31


class Allocations(TorchDispatchMode):
    """Counts the live bytes and the work of every ATen call that is made under it."""

    def __init__(self, events: list[Event]) -> None:
        """Kernels are appended to `events`, where stand-in groups also note their collectives."""
        super().__init__()
        # The bytes of the storages that were allocated under this mode and are still alive.
        self.live = 0
        self._peak = 0
        self._reduced_elements = 0
        self._events = events
        # For each storage that is counted, the callback that subtracts its bytes when it is freed.
        self._finalizers = weakref.WeakKeyDictionary[UntypedStorage, weakref.finalize]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if touches_data(func):
            self._events.append(_launch_of(func, args, kwargs, result))
        if torch.Tag.reduction in func.tags:
            self._reduced_elements += args[0].numel()
        given = set(storages_in([args, kwargs]))
        for storage in storages_in(result):
            if storage not in given and storage not in self._finalizers:
                self._finalizers[storage] = weakref.finalize(storage, self._add, -storage.nbytes())
                self._add(storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self._peak = max(self._peak, self.live)

    @property
    def work(self) -> Work:
        """All the work so far."""
        return Work(tuple(self._events))

    def owns(self, storage: UntypedStorage) -> bool:
        """Return whether `storage` was allocated under this mode."""
        return storage in self._finalizers

    def disown(self, storage: UntypedStorage) -> None:
        """Take `storage` out of the live bytes, as if it had been freed."""
        if self.owns(storage):
            self._finalizers[storage]()

    def take_peak(self) -> int:
        """Return the most live bytes since the last call, and start a new peak from here."""
        peak = self._peak
        self._peak = self.live
        return peak

    def count(self, launch: Launch) -> None:
        """Count a kernel that cannot run on meta tensors."""
        self._events.append(launch)

    def as_one_kernel(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function` so that it counts as it would if it were compiled.

        It is then one kernel, which allocates only its results and the partial sums of reductions.
        """

        def fused(*args: Any) -> Any:
            peak_before = self._peak
            reduced_before = self._reduced_elements
            first_event = len(self._events)
            result = function(*args)

            reduced = self._reduced_elements - reduced_before
            partial_sum_bytes = torch.float32.itemsize * reduced // ELEMENTS_PER_PARTIAL_SUM
            self._peak = max(peak_before, self.live + partial_sum_bytes)
            inner = Work(tuple(self._events[first_event:]))
            moved = _bytes_in([args, result])
            self._events[first_event:] = [Launch("other", inner.flops, moved, inner.exponentiated)]
            return result

        return fused

    def as_kind(self, kind: KernelKind, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function` so that all of its kernels count as this kind."""

        def marked(*args: Any) -> Any:
            first_event = len(self._events)
            result = function(*args)
            launches = Work(tuple(self._events[first_event:])).launches
            self._events[first_event:] = [launch._replace(kind=kind) for launch in launches]
            return result

        return marked

    def sample_rounds(self, rounds: range) -> Iterator[int]:
        """Yield a few of a loop's rounds, and count the work of each for its neighbours too.

        The totals are exact if the work is linear in the round's number. The peak is exact if it
        lies in the first round or in the last two, which always run.
        """
        done = 0
        while done < len(rounds):
            # The sampled round is in the middle, with as many skipped rounds on either side.
            skipped_each_side = 0
            if done:
                span = min(len(rounds) - 2 - done, max(ROUNDS_PER_SAMPLE, len(rounds) // 8))
                skipped_each_side = max(0, span - 1) // 2
            first_event = len(self._events)
            yield rounds[done + skipped_each_side]
            self._events += self._events[first_event:] * (2 * skipped_each_side)
            done += 2 * skipped_each_side + 1


def _launch_of(func: Any, args: Any, kwargs: dict, result: Any) -> Launch:
    """Describe an ATen call as one kernel."""
    name = str(func)
    moved = _bytes_in([args, result])
    flops = flops_of(func, args, kwargs, result)
    if flops:
        kind: KernelKind = "attention" if "attention" in name else "matmul"
        return Launch(kind, flops, moved, outputs=next(tensors_in(result)).numel())
    if INDEXING_KERNELS.match(name):
        # The selected rows are read once and written once. The whole table does not count.
        new_result = None if result is args[0] else result
        moved = 2 * _bytes_in([args[1:], new_result])
    exponentiated = moved if EXPONENTIAL_KERNELS.match(name) else 0
    return Launch("other", 0, moved, exponentiated)


def tensors_in(nested: Any, kind: Any = Tensor) -> Iterator[Any]:
    """Yield the tensors, or items of another `kind`, in lists, tuples, dicts and dataclasses."""
    if isinstance(nested, kind):
        yield nested
    elif isinstance(nested, (list, tuple, dict)):
        items = nested.values() if isinstance(nested, dict) else nested
        # This runs for every recorded op, so the two common cases avoid the recursive call.
        for item in items:
            if isinstance(item, kind):
                yield item
            elif type(item) is not int:
                yield from tensors_in(item, kind)
    elif hasattr(type(nested), "__dataclass_fields__"):
        fields = [getattr(nested, field.name) for field in dataclasses.fields(nested)]
        yield from tensors_in(fields, kind)


def storages_in(nested: Any) -> Iterator[UntypedStorage]:
    """Yield the storages that hold this rank's data of the tensors in `nested`."""
    for tensor in tensors_in(nested):
        local = local_tensor(tensor)
        if local is not None:
            yield local.untyped_storage()


def _bytes_in(nested: Any) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors_in(nested))
