"""Measuring a device's memory as its allocator sees it, and finding how much a run may use."""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch

from megasel.device.clock import Clock, Moment
from megasel.torch_private import (
    allocator_settings,
    count_cpu_allocations,
    cpu_allocator_totals,
    set_allocator_settings,
)


@dataclass
class MemoryRecord:
    """What a device held during a stretch of work."""

    peak_bytes: int = 0
    # What was live at the end.
    live_bytes: int = 0
    # The most that CUDA's allocator held of the device, its cache included. It is 0 on the CPU.
    peak_reserved_bytes: int = 0
    # Pairs of `time.time` and live bytes. The CPU has one for each allocation and each free, and
    # CUDA has one for each call of `MemoryMeter.sample`.
    timeline: list[tuple[float, int]] = field(default_factory=list)

    @property
    def budgeted_bytes(self) -> int:
        """What counts against a memory budget. On a GPU, it is the reserved bytes that run out."""
        return self.peak_reserved_bytes or self.peak_bytes


class MemoryMeter:
    """Measures the tensors allocated on a device since the meter was made."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # If set, `record` runs it. On the CPU the meter needs a profiler, and only one can run.
        self.profiler: torch.profiler.profile | None = None
        self._samples: list[tuple[Moment, int]] | None = None
        self._clock = Clock(device)
        gc.collect()
        count_cpu_allocations(device.type == "cpu")
        # The bytes that were live before the meter was made. `live_bytes` subtracts them.
        self._baseline = 0
        self._baseline = self.live_bytes()

    def close(self) -> None:
        """Stop the CPU allocator's counting, which slows every allocation."""
        count_cpu_allocations(False)

    @property
    def is_cheap(self) -> bool:
        """Whether `record` takes no time. On the CPU, it needs a running profiler."""
        return self.device.type == "cuda" or self.profiler is not None

    def live_bytes(self) -> int:
        """Return the bytes of the tensors that exist now."""
        if self.device.type == "cuda":
            return torch.cuda.memory_allocated(self.device) - self._baseline
        with cpu_allocator_totals() as totals:
            torch.empty(1)
        return totals[-1][1] - self._baseline

    def reserved_bytes(self) -> int:
        """Return what the process holds of the device: CUDA's pool, or the resident set."""
        if self.device.type == "cuda":
            return torch.cuda.memory_reserved(self.device)
        return psutil.Process().memory_info().rss

    def usable_bytes(self) -> int | None:
        """Return what `--memory-budget auto` means on a GPU, now that NCCL holds its part."""
        return usable_bytes(self.device, 1) if self.device.type == "cuda" else None

    def release_cache(self) -> None:
        """Give back what earlier work left reserved, so that it is in no later peak."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def record(self, timeline: bool = False) -> AbstractContextManager[MemoryRecord]:
        """Measure the work in a `with` block. The record is filled in when the block ends."""
        if self.device.type == "cuda":
            return self._record_on_cuda(timeline)
        return self._record_on_cpu(timeline)

    @contextmanager
    def _record_on_cuda(self, timeline: bool) -> Iterator[MemoryRecord]:
        record = MemoryRecord()
        torch.cuda.reset_peak_memory_stats(self.device)
        samples: list[tuple[Moment, int]] = []
        if timeline:
            self._samples = samples
            # CUDA tells the time between events in float32, so an old clock would be coarse.
            self._clock = Clock(self.device)
        self.sample()
        with self.profiler or nullcontext():
            yield record
        self.sample()
        self._samples = None
        record.timeline = [(moment(), live) for moment, live in samples]
        record.peak_bytes = torch.cuda.max_memory_allocated(self.device) - self._baseline
        record.peak_reserved_bytes = torch.cuda.max_memory_reserved(self.device)
        record.live_bytes = self.live_bytes()

    @contextmanager
    def _record_on_cpu(self, timeline: bool) -> Iterator[MemoryRecord]:
        record = MemoryRecord()
        with cpu_allocator_totals(self.profiler) as totals:
            # The allocator reports its total only when it allocates or frees something.
            torch.empty(1)
            yield record
            torch.empty(1)  # This total also shows what other threads have freed.
        points = [(nanoseconds / 1e9, total - self._baseline) for nanoseconds, total in totals]
        record.peak_bytes = max(live for _, live in points)
        _, record.live_bytes = points[-1]
        if timeline:
            record.timeline = points

    def sample(self) -> Moment:
        """Add a point to a CUDA timeline, if one is being drawn, and return its moment.

        This does not wait for the device.
        """
        moment = self._clock.mark()
        if self._samples is not None:
            self._samples.append((moment, self.live_bytes()))
        return moment


def use_expandable_segments() -> None:
    """Keep CUDA's allocator from fragmenting, unless the user has chosen for or against that.

    With fixed segments and changing lengths, it can strand more than a memory budget leaves free.
    """
    if torch.cuda.get_allocator_backend() != "native":
        return
    settings = allocator_settings()
    if "expandable_segments" not in settings:
        set_allocator_settings(",".join(filter(None, [settings, "expandable_segments:True"])))
        torch.cuda.empty_cache()


def minus_safety_margin(free: int) -> int:
    """Return how many of the `free` bytes a run may use.

    The rest is a margin for fragmentation, communication buffers and kernels that load late.
    """
    margin = max(free // 12, 1 << 30)
    return free - min(margin, free // 2)


def usable_bytes(device: torch.device, ranks_on_host: int) -> int:
    """Return what `--memory-budget auto` means for one rank."""
    if device.type == "cuda":
        free, _total = torch.cuda.mem_get_info(device)
        return minus_safety_margin(free + torch.cuda.memory_reserved(device))
    available = min([psutil.virtual_memory().available, *_cgroup_limits()])
    return minus_safety_margin(available // ranks_on_host)


def _cgroup_limits() -> Iterator[int]:
    """Yield the limits under which containers and SLURM jobs get less than the host has free."""
    membership = Path("/proc/self/cgroup")
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        # Version 2 of cgroups names no controllers.
        file_name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers)
        if file_name is None:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            file = Path("/sys/fs/cgroup", controllers, folder, file_name)
            limit = file.read_text().strip() if file.exists() else ""
            if limit.isdecimal():
                yield int(limit)
