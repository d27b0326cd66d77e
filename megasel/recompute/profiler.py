"""Timing a part's ops on the real device, one at a time, so that profiling needs little memory."""

import dataclasses
import time
from collections.abc import Callable

import torch
from torch import Tensor

from megasel.device.kernels import synchronize
from megasel.recompute.graph import Graph
from megasel.recompute.tape import Tape
from megasel.recompute.tracer import Part
from megasel.rng.tracker import RNGTracker

# A fixed count, since the ranks of a tensor-parallel group must run their collectives in step.
ROUNDS = 4


class Stopwatch:
    """Times work on a device. On CUDA it uses events, so that launches overlap as in training."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._laps: list[tuple[str, Callable[[], float]]] = []

    def time(self, name: str, work: Callable[[], Tensor | None]) -> Tensor | None:
        if self.device.type == "cuda":
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            result = work()
            end.record()
            self._laps.append((name, lambda: start.elapsed_time(end) / 1000))
        else:
            began = time.perf_counter()
            result = work()
            seconds = time.perf_counter() - began
            self._laps.append((name, lambda: seconds))
        return result

    def laps(self) -> dict[str, list[float]]:
        synchronize(self.device)
        seconds: dict[str, list[float]] = {}
        for name, read in self._laps:
            seconds.setdefault(name, []).append(read())
        return seconds


class _TimingTape(Tape):
    def __init__(self, part: Part, stopwatch: Stopwatch) -> None:
        super().__init__(RNGTracker(0), part.samples, 0)
        self.part, self.stopwatch = part, stopwatch

    def op(self, name: str, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        leaves = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
        output = self.stopwatch.time(name, lambda: function(*leaves))
        assert output is not None
        if output.requires_grad:
            # The output doubles as its own gradient: the right shape, and no further memory.
            self.stopwatch.time(f"{name} backward", lambda: output.backward(output.detach()))
            self.part.module.zero_grad()
        return output.detach()


def time_ops(part: Part, stopwatch: Stopwatch) -> None:
    """One round, for a part whose weights are on the stopwatch's device."""
    part.run(_TimingTape(part, stopwatch), part.new_input())


def with_times(graph: Graph, seconds: dict[str, float]) -> Graph:
    return dataclasses.replace(
        graph,
        ops=tuple(dataclasses.replace(op, seconds=seconds[op.name]) for op in graph.ops),
        backward_seconds=sum(seconds.get(f"{op.name} backward", 0.0) for op in graph.ops),
    )
