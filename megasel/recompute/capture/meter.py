"""Measuring the bytes that the process's tensors take on a device, during the user's own steps.

`CudaMeter` and `CpuMeter` have the same `start_pass` and `read`. The trainer's `MemoryMeter` does
not serve here, since on the CPU it must put a profiler around a whole step.
"""

import gc
import re
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import psutil
import torch
from torch import Tensor, UntypedStorage, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from megasel.recompute.allocations import storages_in, tensors_in
from megasel.recompute.capture.head.lazy import LazyTensor
from megasel.recompute.capture.operators import describe
from megasel.torch_private import (
    TransparentMode,
    active_modes,
    local_tensor,
    never_compiled,
    set_outermost_mode,
    show_inductor_allocations,
)

# The CPU's tensors are searched for again once the heap has grown by this share of their bytes,
# for no reason that the meter has seen.
UNEXPLAINED_SHARE = 0.005
# Under a dispatch mode, torch takes these operators' gradients by other formulas, which round
# differently.
MODE_SENSITIVE_OPERATORS = frozenset(
    {"prod", "cumprod", "masked_fill", "masked_fill_", "_linalg_det", "_linalg_slogdet"}
)

# These kernels allocate scratch that no dispatch mode sees: about half of the bytes of their
# arguments and results. oneDNN copies a convolution's operands into layouts of its own, and dropout
# converts its mask to the input's type.
OPERATORS_WITH_SCRATCH = re.compile("convolution|native_dropout")

CPU = torch.device("cpu")

Instance = TypeVar("Instance")


class Reading(NamedTuple):
    """What a meter shows at one moment."""

    # The most that was live since the previous reading.
    peak_bytes: int
    live_bytes: int


class CudaMeter:
    """Reads the CUDA allocator's own figures."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # The allocator's peak after the previous reading.
        self._known_peak = 0

    def start_pass(self, limit: int) -> None:
        """Forget the peak so far. Reset it only if it could hide a new peak over the limit."""
        self.read(may_reset=False)
        if self._known_peak > limit:
            self.read(may_reset=True)

    def read(self, may_reset: bool) -> Reading:
        """Return the most that was live since the previous reading, and what is live now.

        A reset also resets the user's `torch.cuda.max_memory_allocated`. Without one, the next
        peak shows only if it is the highest so far.
        """
        sizes = torch.cuda.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"]
        live = sizes["current"]
        peak = live if sizes["peak"] == self._known_peak else sizes["peak"]
        self._known_peak = live if may_reset else sizes["peak"]
        if may_reset:
            torch.cuda.reset_peak_memory_stats(self._device)
        return Reading(peak, live)


class CpuMeter:
    """Counts the CPU's tensors itself, since the CPU's allocator keeps no figures.

    It searches the process for the tensors that exist, and sees each new one in a dispatch mode.
    """

    def __init__(self) -> None:
        self._live_bytes = 0
        self._peak_bytes = 0
        # By the storage's id: a reference whose callback forgets the storage, and its size.
        self._storages: dict[int, tuple[weakref.ref[UntypedStorage], int]] = {}
        # The bytes of DDP's buckets, which only C++ holds.
        self._bucket_bytes = 0
        # What the heap held besides tensors, when they were last searched for.
        self._other_heap_bytes: int | None = None
        # Whether storages may change their size, as those of FSDP2's weights do.
        self._storages_resize = False
        self._mode = _CountingMode(weakref.ref(self))
        self._is_running = False

    def start(self, get_weights: Callable[[], list[Tensor]]) -> None:
        """Count the tensors that have appeared since `stop`, and see every op from now on."""
        if not self._is_running:
            remove_orphaned_modes()
            show_inductor_allocations()
            self._update_sizes()
            is_first_start = self._other_heap_bytes is None
            growth = _heap_bytes() - self._live_bytes - (self._other_heap_bytes or 0)
            needs_search = is_first_start or growth > UNEXPLAINED_SHARE * self._live_bytes
            if needs_search:
                self._search_for_tensors(get_weights(), collects_garbage=is_first_start)
            if needs_search or growth < 0:
                self._other_heap_bytes = _heap_bytes() - self._live_bytes
            self._peak_bytes = self._live_bytes
            self._is_running = True
        # The mode must see the loss, backward and the optimizer, around which no `with` can be put.
        set_outermost_mode(self._mode, True)

    def stop(self) -> None:
        """Stop seeing ops."""
        set_outermost_mode(self._mode, False)
        self._is_running = False

    def start_pass(self, limit: int) -> None:
        """Forget the peak so far."""
        self._peak_bytes = self._live_bytes

    def read(self, may_reset: bool) -> Reading:
        """Return the most that was live since the previous reading, and what is live now."""
        if self._storages_resize:
            self._update_sizes()
        peak = max(self._peak_bytes, self._live_bytes)
        self._peak_bytes = self._live_bytes
        return Reading(peak + self._bucket_bytes, self._live_bytes + self._bucket_bytes)

    def count(self, tensors: Any, scratch_bytes: int = 0) -> None:
        """Count the storages of these tensors, if they are new or have another size.

        `scratch_bytes` were live beside them for a moment, and count only towards the peak.
        """
        for storage in storages_in(tensors):
            self._count_storage(storage)
        self._raise_peak(scratch_bytes)

    def count_result(self, tensor: Tensor) -> None:
        """Do what `count` does for one plain tensor, in less time."""
        self._count_storage(tensor.untyped_storage())
        if self._live_bytes > self._peak_bytes:
            self._raise_peak(0)

    def _count_storage(self, storage: UntypedStorage) -> None:
        key = id(storage)
        reference, old_size = self._storages.get(key, (None, 0))
        size = storage.nbytes()
        if size != old_size and storage.device == CPU:
            if reference is None:
                reference = weakref.ref(storage, partial(_forget_storage, weakref.ref(self), key))
            self._storages[key] = reference, size
            self._live_bytes += size - old_size

    def _raise_peak(self, scratch_bytes: int) -> None:
        if self._live_bytes + scratch_bytes > self._peak_bytes:
            if self._storages_resize:
                self._update_sizes()
            self._peak_bytes = max(self._peak_bytes, self._live_bytes + scratch_bytes)

    def _update_sizes(self) -> None:
        """Measure every storage again, since no operator shows FSDP2 freeing or regrowing one."""
        for storage_id, (reference, size) in list(self._storages.items()):
            storage = reference()
            if storage is not None and storage.nbytes() != size:
                self._storages[storage_id] = reference, storage.nbytes()
                self._live_bytes += storage.nbytes() - size

    def _search_for_tensors(self, weights: list[Tensor], collects_garbage: bool) -> None:
        """Count every tensor of the process, and the weights' gradients."""
        if collects_garbage:
            gc.collect()
        found = instances_of(Tensor, DistributedDataParallel)
        tensors = [*weights, *(each for each in found if issubclass(type(each), Tensor))]
        gradients = [tensor.grad for tensor in tensors if isinstance(tensor, nn.Parameter)]
        self.count([tensors, gradients])
        self._storages_resize = any(isinstance(weight, DTensor) for weight in weights)
        wrappers = [each for each in found if type(each) is DistributedDataParallel]
        self._bucket_bytes = sum(map(_bucket_bytes_of, wrappers))


def _bucket_bytes_of(ddp: DistributedDataParallel) -> int:
    """Return the CPU bytes of DDP's buckets, which copy the gradients unless they are views."""
    if ddp.gradient_as_bucket_view:
        return 0
    return sum(bytes_of(each) for each in ddp.parameters() if each.requires_grad and each.is_cpu)


def _heap_bytes() -> int:
    """Return the bytes that the process has allocated with `malloc`."""
    heap = psutil.heap_info()
    return heap.heap_used + heap.mmap_used


@never_compiled
def _forget_storage(meter_reference: weakref.ref[CpuMeter], storage_id: int, _: Any) -> None:
    """Take a freed storage out of the meter's count."""
    meter = meter_reference()
    if meter is not None:
        _, size = meter._storages.pop(storage_id)
        meter._live_bytes -= size


class _CountingMode(TransparentMode):
    """The dispatch mode that shows a `CpuMeter` the results of every op."""

    def __init__(self, meter: weakref.ref[CpuMeter]) -> None:
        super().__init__()
        self.meter = meter
        # The latest results of MODE_SENSITIVE_OPERATORS. They get their autograd node only after
        # their op has returned, so the next op hooks it.
        self._sensitive_results: list[weakref.ref[Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(issubclass(kind, LazyTensor) for kind in types):
            return NotImplemented  # The ops on real tensors that this leads to come back here.
        operator = describe(func)
        result = operator.function(*args, **kwargs) if kwargs else operator.function(*args)
        while self._sensitive_results:
            sensitive = self._sensitive_results.pop()()
            if sensitive is not None and sensitive.grad_fn:
                # The mode is off for this node only, since autograd puts the modes back after it.
                sensitive.grad_fn.register_prehook(lambda _: set_outermost_mode(self, False))
        # `lift_fresh` is a view that brings in a tensor made from Python's or NumPy's data.
        if operator.is_view and operator.name != "lift_fresh":
            return result
        meter = self.meter()
        if meter is None:
            return result
        is_dense = (
            type(result) is Tensor and result.layout is torch.strided and not result.is_nested
        )
        has_scratch = OPERATORS_WITH_SCRATCH.search(operator.name)
        if is_dense and not (types or operator.writes or has_scratch):
            meter.count_result(result)
        else:
            written = operator.written_arguments(args, kwargs or {}) if operator.writes else None
            scratch_bytes = (
                sum(map(bytes_of, tensors_in([args, result]))) // 2 if has_scratch else 0
            )
            meter.count([result, written], scratch_bytes)
        if operator.name in MODE_SENSITIVE_OPERATORS:
            self._sensitive_results += map(weakref.ref, tensors_in(result))
        return result


def remove_orphaned_modes() -> None:
    """Switch off the dispatch modes of meters that have been freed.

    A meter cannot do that as it is freed, since that may happen in the middle of an op.
    """
    for mode in active_modes():
        if isinstance(mode, _CountingMode) and mode.meter() is None:
            set_outermost_mode(mode, False)


def bytes_of(tensor: Tensor) -> int:
    """Return the bytes of the tensor's elements. Of a DTensor, only this rank's shard counts."""
    local = local_tensor(tensor)
    return 0 if local is None else local.numel() * local.itemsize


def instances_of(*kinds: type[Instance]) -> list[Instance]:
    """Return all objects of these classes in the process. This takes tens of milliseconds."""
    classes = {subclass for kind in kinds for subclass in _with_subclasses(kind)}
    objects = gc.get_objects()
    # There may be millions of objects, so no Python runs for any of them.
    is_instance = map(classes.__contains__, map(type, objects))
    return list(compress(objects, is_instance))


def _with_subclasses(kind: type) -> Iterator[type]:
    """Yield the class and all that derive from it."""
    yield kind
    subclass: type
    for subclass in type.__subclasses__(kind):
        yield from _with_subclasses(subclass)
