"""The devices that `megasel plan` plans for: named hardware, or this machine."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from megasel.config.run import Config
from megasel.costs.hardware import CUDA_CONTEXT_BYTES, Hardware, peak_flops_of
from megasel.costs.local_machine import (
    SteadyTimer,
    match_launcher_threads,
    measure_machine,
    time_locally,
)
from megasel.costs.machine import Machine
from megasel.costs.parts import ModelGraphs
from megasel.device.compiler_caches import give_node_its_own_caches
from megasel.device.kernels import choose_device, choose_kernels, compute_dtype
from megasel.device.memory import minus_safety_margin, usable_bytes
from megasel.model.context import ModelContext
from megasel.parallel.group import StandInGroup
from megasel.planning.job import make_planner, rates_of, trace_key, trace_model
from megasel.planning.planner import Planner
from megasel.recompute.solver import HEADROOM


@dataclass(frozen=True)
class Target:
    """Makes planners for any layout of one model. The layouts share their traces and timings."""

    vocab_size: int
    # This is None for this machine.
    hardware: Hardware | None
    device: torch.device
    machine: Machine
    # What `--memory-budget auto` means for one rank.
    usable_bytes: int
    # What no budget can exceed.
    device_bytes: int
    # The denominator of MFU.
    peak_flops: float
    # Whether ops are timed here where they can be, instead of estimated from the machine's rates.
    times_ops: bool = False
    _traced: dict[tuple, ModelGraphs] = field(default_factory=dict, init=False)
    _timed: dict[tuple, ModelGraphs | None] = field(default_factory=dict, init=False)
    _estimated: dict[tuple, ModelGraphs] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls, config: Config, vocab_size: int, hardware: Hardware | None, gpus_per_node: int
    ) -> "Target":
        """Return the target for `hardware`. Without one, measure this machine."""
        if hardware is None:
            return cls._of_this_machine(config, vocab_size, gpus_per_node)
        device_bytes = _allocatable_bytes(hardware.memory_bytes)
        return cls(
            vocab_size=vocab_size,
            hardware=hardware,
            device=torch.device("cuda"),
            machine=Machine.of(hardware, config.precision.mixed, gpus_per_node),
            usable_bytes=minus_safety_margin(device_bytes),
            device_bytes=device_bytes,
            peak_flops=hardware.flops,
        )

    @classmethod
    def _of_this_machine(cls, config: Config, vocab_size: int, gpus_per_node: int) -> "Target":
        device = choose_device(config.parallel.distributed_backend, local_rank=0)
        match_launcher_threads(config.world_size)
        dtype = compute_dtype(config.precision)
        machine = measure_machine(device, dtype, config.world_size, gpus_per_node)
        usable = usable_bytes(device, min(config.world_size, gpus_per_node))
        device_bytes = usable
        if device.type == "cuda":
            # Timing the ops compiles them.
            give_node_its_own_caches()
            _, total_bytes = torch.cuda.mem_get_info(device)
            device_bytes = max(usable, _allocatable_bytes(total_bytes))
        return cls(
            vocab_size=vocab_size,
            hardware=None,
            device=device,
            machine=machine,
            usable_bytes=usable,
            device_bytes=device_bytes,
            peak_flops=peak_flops_of(device) or machine.flops,
            times_ops=True,
        )

    def with_machine(self, machine: Machine) -> "Target":
        """Return the same devices at other speeds. Traces have no seconds, so they carry over."""
        other = replace(self, machine=machine)
        other._traced.update(self._traced)
        return other

    @property
    def device_type(self) -> str:
        return self.device.type

    def traced(self, config: Config) -> ModelGraphs:
        """Return the graphs without seconds, which is enough to predict memory."""
        key = trace_key(config)
        if key not in self._traced:
            graphs = trace_model(config, self.vocab_size, self.device_type, any_schedule=True)
            self._traced[key] = graphs
        return self._traced[key]

    def timed(self, config: Config) -> ModelGraphs | None:
        """Return the graphs with their ops timed on this machine, or None if they cannot be."""
        if not self.times_ops:
            return None
        key = trace_key(config)
        if key not in self._timed:
            tensor = StandInGroup(config.parallel.tp)
            context_group = StandInGroup(config.parallel.cp)
            kernels = choose_kernels(config, self.device)
            experts = StandInGroup(config.expert_ranks)
            context = ModelContext.of(
                config, self.vocab_size, tensor, context_group, kernels, experts
            )
            rates = rates_of(config, self.machine)
            graphs = self.traced(config)
            self._timed[key] = time_locally(graphs, context, rates, self._timer, self.usable_bytes)
        return self._timed[key]

    def graphs(self, config: Config) -> ModelGraphs:
        """Return the graphs with timed or estimated seconds, which include all waits."""
        rates = rates_of(config, self.machine)
        key = trace_key(config), rates.is_one_node
        if key not in self._estimated:
            timed = self.timed(config)
            was_timed = timed is not None
            graphs = timed or self.traced(config)
            self._estimated[key] = graphs.map(lambda _, graph: rates.estimate(graph, was_timed))
        return self._estimated[key]

    def planner(self, config: Config) -> Planner:
        flag = config.recompute.memory_budget
        budget = self.usable_bytes if flag == "auto" else flag
        rates = rates_of(config, self.machine)
        return make_planner(config, self.graphs(config), self.device_type, budget, rates)

    def available_bytes(self, config: Config) -> int:
        """Return what one rank may use: its budget, as far as the device has that much."""
        flag = config.recompute.memory_budget
        budget = flag if isinstance(flag, int) else self.usable_bytes
        return min(budget, self.device_bytes)

    def fits(self, config: Config, peak_bytes: float) -> bool:
        """Return whether a rank has room for this peak, with the required headroom."""
        return peak_bytes * (1 + HEADROOM) <= self.available_bytes(config)

    @cached_property
    def _timer(self) -> SteadyTimer:
        return SteadyTimer(self.device)


def _allocatable_bytes(memory_bytes: int) -> int:
    """Return what torch's allocator can have of a GPU's memory."""
    return memory_bytes - min(CUDA_CONTEXT_BYTES, memory_bytes // 2)
