"""Measuring this machine and timing a model's ops on it, for a plan that names no hardware."""

import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from functools import partial
from math import log2
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megasel.costs.hardware import FALLBACK_GPU, recognize
from megasel.costs.machine import Machine, Rates
from megasel.costs.parts import ModelGraphs, PartName, Timings, time_parts
from megasel.device.kernels import synchronize
from megasel.model.context import ModelContext
from megasel.parallel.group import let_gloo_release
from megasel.recompute.graph import Graph
from megasel.recompute.stopwatch import ROUNDS, Stopwatch

# Beyond these limits, a layer is not run. Its times then follow from the measured rates.
MAX_TIMED_SECONDS = 15
MAX_TIMED_CPU_BYTES = 1 << 30
# A tensor of this size is larger than a CPU's cache, as a model's weights are.
PROBE_ELEMENTS = 1 << 24
# gloo is measured with all-reduces of these two sizes.
SMALL_MESSAGE_BYTES = 1 << 17
LARGE_MESSAGE_BYTES = 1 << 24
GLOO_ROUNDS = 7
MATMULS_PER_ROUND = 12
MAX_PROBE_RANKS = 8


def match_launcher_threads(world_size: int) -> None:
    """Use one thread if there are several ranks, as torchrun does unless it is told otherwise."""
    if world_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)


def measure_machine(
    device: torch.device, dtype: torch.dtype, world_size: int, gpus_per_node: int
) -> Machine:
    """Measure the speeds of `device`. They hold for any layout of `world_size` ranks."""
    on_gpu = device.type == "cuda"
    side = 8192 if on_gpu else 768
    matrix = torch.randn(side, side, device=device).to(dtype)
    flops = 2 * side**3 / _fastest_time(lambda: matrix @ matrix, device)

    weight = torch.randn(4 * PROBE_ELEMENTS if on_gpu else PROBE_ELEMENTS, device=device)
    gradient = torch.randn_like(weight)
    weight.grad = gradient
    # The addition reads two tensors and writes one.
    memory_bandwidth = 3 * weight.nbytes / _fastest_time(lambda: weight.add_(gradient), device)

    adam = torch.optim.AdamW([weight], fused=True)

    def update() -> None:
        gradient.norm()
        gradient.mul_(1.0)
        adam.step()

    update_bandwidth = weight.nbytes / _fastest_time(update, device)

    if on_gpu:
        hardware = recognize(device) or FALLBACK_GPU
        by_data_sheet = Machine.of(hardware, dtype.itemsize == 2, gpus_per_node)
        return replace(
            by_data_sheet,
            flops=flops,
            attention_flops=by_data_sheet.attention_flops * flops / by_data_sheet.flops,
            memory_bandwidth=memory_bandwidth,
            update_bandwidth=update_bandwidth,
        )
    machine = Machine(flops, memory_bandwidth, update_bandwidth, ranks_per_node=gpus_per_node)
    if world_size == 1:
        return machine
    return _with_gloo_measured(machine, ranks=max(2, min(world_size, gpus_per_node)))


def _fastest_time(work: Callable[[], object], device: torch.device) -> float:
    """Run `work` several times, and return the seconds of the fastest."""
    seconds = []
    for _ in range(ROUNDS + 1):
        start = time.perf_counter()
        work()
        synchronize(device)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


class _GlooRound(NamedTuple):
    """The seconds of one matmul in four cases."""

    # One rank computes, or all ranks do so at once.
    alone: float
    together: float
    # All ranks compute, and an all-reduce follows each matmul.
    with_small_message: float
    with_large_message: float


def _with_gloo_measured(machine: Machine, ranks: int) -> Machine:
    """Return `machine` with the speed of gloo between this many CPU ranks on one host."""
    ranks = min(ranks, MAX_PROBE_RANKS)
    rounds = _time_gloo(ranks)
    oversubscription = max(1.0, median(each.together / each.alone for each in rounds))
    waiting = median(each.with_small_message - each.together for each in rounds)
    sending = median(each.with_large_message - each.with_small_message for each in rounds)
    # An all-reduce is two laps of a ring.
    sent_bytes = (LARGE_MESSAGE_BYTES - SMALL_MESSAGE_BYTES) * 2 * (ranks - 1) / ranks
    bandwidth = sent_bytes / max(sending / oversubscription, sent_bytes / machine.memory_bandwidth)
    return replace(
        machine,
        link_bandwidth=bandwidth,
        peer_bandwidth=bandwidth,
        network_bandwidth=bandwidth,
        latency=max(0.0, waiting / oversubscription) / (2 * log2(ranks)),
        concurrent_ranks=ranks / oversubscription,
        # gloo's threads take all their time from the cores that compute.
        contention=1.0,
    )


def _time_gloo(ranks: int) -> list[_GlooRound]:
    """Time matmuls and all-reduces, with a thread standing in for each rank.

    The threads compute between their all-reduces, as in training. gloo's own threads must then wait
    for a core, and each rank for the others, which takes several times as long as the transfer.
    """
    store = dist.HashStore()
    # Each matmul has a matrix of its own, so that it is not in the cache, just as weights are not.
    matrices = torch.randn(ranks, MATMULS_PER_ROUND, 512, 512)
    messages = torch.zeros(ranks, LARGE_MESSAGE_BYTES // 4)

    def join(rank: int) -> Any:
        return dist.ProcessGroupGloo(store, rank, ranks, timedelta(seconds=60))

    with ThreadPoolExecutor(ranks) as threads:
        groups = list(threads.map(join, range(ranks)))

        def seconds_per_matmul(
            busy_ranks: int, message_bytes: int = 0, matmuls: int = MATMULS_PER_ROUND
        ) -> float:
            def work(rank: int) -> None:
                for matrix in matrices[rank, :matmuls]:
                    torch.relu(matrix @ matrix)
                    if message_bytes:
                        groups[rank].allreduce([messages[rank, : message_bytes // 4]]).wait()
                        let_gloo_release(matrix)

            start = time.perf_counter()
            list(threads.map(work, range(busy_ranks)))
            return (time.perf_counter() - start) / matmuls

        # The cases take turns, so that the machine's drift is the same for all.
        return [
            _GlooRound(
                alone=seconds_per_matmul(1),
                together=seconds_per_matmul(ranks),
                with_small_message=seconds_per_matmul(ranks, SMALL_MESSAGE_BYTES),
                with_large_message=seconds_per_matmul(ranks, LARGE_MESSAGE_BYTES, matmuls=2),
            )
            for _ in range(GLOO_ROUNDS)
        ]


class SteadyTimer:
    """Times a model's parts as if the CPU still had the speed that it had for the first timing.

    A search times its layouts minutes apart, and a shared CPU's drift would decide their order.
    So a fixed matmul takes turns with the parts, and their seconds are scaled by its time.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._first_probe_seconds: float | None = None

    def time(self, names: Iterable[PartName], context: ModelContext) -> Timings:
        """Return the median seconds of each op in these parts.

        A step has thousands of ops, so it takes their typical time and not their best.
        """
        if self.device.type != "cpu":
            return time_parts(names, context, self.device, median)
        matrix = torch.randn(512, 512)
        stopwatch = Stopwatch(self.device)
        probe = partial(stopwatch.time, "probe", lambda: matrix @ matrix @ matrix)
        timings = time_parts(names, context, self.device, median, probe)
        probe_seconds = median(stopwatch.laps()["probe"])
        self._first_probe_seconds = self._first_probe_seconds or probe_seconds
        scale = self._first_probe_seconds / probe_seconds
        return {
            part: {op: seconds * scale for op, seconds in ops.items()}
            for part, ops in timings.items()
        }


def time_locally(
    graphs: ModelGraphs, context: ModelContext, rates: Rates, timer: SteadyTimer, free_bytes: int
) -> ModelGraphs | None:
    """Return `graphs` with their ops timed here, or None if that takes too much time or memory."""
    parts = [rates.estimate(graph, was_timed=False) for graph in graphs.distinct.values()]
    seconds = ROUNDS * sum(part.forward_seconds + part.backward_seconds for part in parts)
    needed_bytes = max(_bytes_to_time(part, context.dtype) for part in parts)
    if timer.device.type != "cuda":
        free_bytes = min(free_bytes, MAX_TIMED_CPU_BYTES)
    if seconds > MAX_TIMED_SECONDS or needed_bytes > free_bytes:
        return None
    return graphs.timed(timer.time(graphs.distinct, context))


def _bytes_to_time(part: Graph, dtype: torch.dtype) -> int:
    """Return roughly the memory that running a part takes."""
    weights_and_gradients = 2 * sum(part.weight_elements) * dtype.itemsize
    scratch = max(op.running_bytes for op in part.ops)
    return sum(part.value_bytes) + scratch + weights_and_gradients
