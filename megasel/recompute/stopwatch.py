"""A stopwatch for work on a CPU or a GPU. The host waits for a GPU only when laps are read."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

import torch

from megasel.torch_private import keep_gpu_busy

# How often each op is timed. The count is fixed, because the ranks of a tensor-parallel group must
# run their collectives in step.
ROUNDS = 4
# The GPU idles for about 2 ms before a lap, so that the host can queue the lap's kernels.
HEAD_START_CYCLES = 4_000_000

Result = TypeVar("Result")


class Stopwatch:
    """Times named laps of work on one device."""

    def __init__(self, device: torch.device, head_start: bool = True) -> None:
        """With `head_start`, a lap on a GPU leaves out the host's time to launch its kernels."""
        self.device = device
        self._head_start = head_start
        # Each lap's name, and a function that returns its seconds once the device has finished.
        self._laps: list[tuple[str, Callable[[], float]]] = []

    def time(self, name: str, work: Callable[[], Result]) -> Result:
        """Return `work()`, and note its time as a lap with this name."""
        if self.device.type == "cuda":
            return self._time_on_gpu(name, work)
        start = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - start
        self._laps.append((name, lambda: seconds))
        return result

    def _time_on_gpu(self, name: str, work: Callable[[], Result]) -> Result:
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        # In a model that is spread over several GPUs, the current GPU may be another one.
        stream = torch.cuda.current_stream(self.device)
        if self._head_start:
            with torch.cuda.device(self.device):
                keep_gpu_busy(HEAD_START_CYCLES)
        start.record(stream)
        result = work()
        end.record(stream)
        self._laps.append((name, lambda: start.elapsed_time(end) / 1000))
        return result

    def laps(self) -> dict[str, list[float]]:
        """Wait for the device, and return the seconds of all laps so far by their name."""
        torch.get_device_module(self.device).synchronize(self.device)
        seconds = defaultdict(list)
        for name, read_seconds in self._laps:
            seconds[name].append(read_seconds())
        return dict(seconds)
