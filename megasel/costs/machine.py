"""How long kernels and collectives take.

A `Machine` holds the speeds that its devices and links really reach, whatever job runs on it.
`Rates` places a job's ranks on a machine, which decides the links that each collective uses.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from math import gcd, inf, log2
from typing import NamedTuple

from megasel.costs.hardware import FITTED, FittedConstants, Hardware
from megasel.recompute.graph import Graph
from megasel.recompute.work import Collective, Launch, Work

# The names of the process groups. Their ranks divide a layer, a sequence or a set of experts, or
# they have copies of the same weights or of the same experts.
TENSOR = "tensor"
CONTEXT = "context"
EXPERT = "expert"
DATA = "data"
EXPERT_DATA = "expert data"

# As a matmul or attention ends, the mean multiprocessor idles for half of a tile's time.
# This and CONTENTION were set on the published runs on 80 GB A100s. They are not among the
# `FittedConstants`, so a new calibration leaves them as they are.
IDLE_OUTPUTS_PER_MULTIPROCESSOR = 128 * 128 / 2
# Kernels and transfers reach this share of a data sheet's bandwidth.
BANDWIDTH_EFFICIENCY = 0.8
# A collective takes multiprocessors and memory bandwidth from the kernels that overlap it. They
# lose this share of its latency, and of the time that its bytes take inside a node.
CONTENTION = 0.3
# A GPU takes this long to start and stop a kernel.
KERNEL_SECONDS = 4e-6
# The host takes this long to queue a kernel or a collective.
HOST_SECONDS = 25e-6
# A collective takes this long to start, however small it is.
LATENCY_SECONDS = 10e-6
# These are NCCL's own figures for one hop of a ring, inside a node and between two nodes.
LINK_HOP_SECONDS = 3.4e-6
NETWORK_HOP_SECONDS = 14e-6
# An update reads a gradient for the norm, scales it, and then reads four tensors and writes three.
UPDATE_PASSES = 10


@dataclass(frozen=True)
class Machine:
    """The speeds that one rank really reaches. Whatever is left at its default costs nothing."""

    # The FLOP/s of a large matmul.
    flops: float = inf
    memory_bandwidth: float = inf
    # The bytes of master weights that the norm, clipping and Adam get through in a second.
    update_bandwidth: float = inf
    # The bytes per second to all other ranks of the node, to one of them, and to other nodes.
    link_bandwidth: float = inf
    peer_bandwidth: float = inf
    network_bandwidth: float = inf
    # The share of those three bandwidths that a collective reaches.
    collective_efficiency: float = 1.0
    ranks_per_node: int = 1
    # How many ranks of a node can compute at once: all of them, unless they share a CPU's cores.
    concurrent_ranks: float = inf
    # The seconds that a transfer or a collective takes to start.
    latency: float = 0.0
    link_hop_seconds: float = 0.0
    network_hop_seconds: float = 0.0
    # The share of a collective's time that is lost to the kernels which overlap it.
    contention: float = 0.0
    # What a pipeline stage's own core spends on each send or receive. A GPU goes on computing.
    transfer_work_seconds: float = 0.0
    # What the device takes to start and stop a kernel, and the host to queue one.
    kernel_seconds: float = 0.0
    host_seconds: float = 0.0
    # Multiprocessors idle as a matmul ends. That costs as much as this many more output elements.
    idle_outputs: float = 0.0
    # What a matmul takes to store one output element.
    storing_seconds: float = 0.0
    # The FLOP/s of fused attention on a long sequence.
    attention_flops: float = inf

    @classmethod
    def of(
        cls,
        hardware: Hardware,
        is_16_bit: bool,
        gpus_per_node: int,
        constants: FittedConstants = FITTED,
    ) -> "Machine":
        """Derive the speeds from a GPU's data sheet."""
        peak_flops = hardware.flops if is_16_bit else hardware.fp32_flops
        element_bytes = 2 if is_16_bit else 4
        memory_bandwidth = BANDWIDTH_EFFICIENCY * hardware.memory_bandwidth
        link_bandwidth = BANDWIDTH_EFFICIENCY * hardware.link_bandwidth
        return cls(
            flops=hardware.efficiency * peak_flops,
            attention_flops=hardware.attention_efficiency * peak_flops,
            memory_bandwidth=memory_bandwidth,
            update_bandwidth=memory_bandwidth / UPDATE_PASSES,
            link_bandwidth=link_bandwidth,
            peer_bandwidth=link_bandwidth / hardware.direct_links,
            network_bandwidth=BANDWIDTH_EFFICIENCY * hardware.network_bandwidth,
            collective_efficiency=constants.collective,
            ranks_per_node=gpus_per_node,
            latency=LATENCY_SECONDS,
            link_hop_seconds=LINK_HOP_SECONDS,
            network_hop_seconds=NETWORK_HOP_SECONDS,
            contention=CONTENTION,
            kernel_seconds=KERNEL_SECONDS,
            host_seconds=HOST_SECONDS,
            idle_outputs=IDLE_OUTPUTS_PER_MULTIPROCESSOR * hardware.multiprocessors,
            storing_seconds=element_bytes / memory_bandwidth,
        )

    def seconds(self, launch: Launch) -> float:
        """Return a kernel's time, which is bound by its arithmetic or by memory.

        A matmul stores each tile only after its arithmetic, which slows one with a small inner
        dimension. Each block of fused attention loads, computes and stores in turn, which slows
        short sequences.
        """
        flops: float = launch.flops
        if launch.outputs:
            flops *= 1 + self.idle_outputs / launch.outputs
        memory_seconds = launch.moved / self.memory_bandwidth
        if launch.kind == "attention":
            # The causal mask halves the work.
            return self.kernel_seconds + flops / 2 / self.attention_flops + memory_seconds
        compute_seconds = flops / self.flops + launch.outputs * self.storing_seconds
        return self.kernel_seconds + max(compute_seconds, memory_seconds)

    def compute_seconds(self, work: Work) -> float:
        """Return the time of all kernels in `work`, without its collectives."""
        return sum(map(self.seconds, work.launches))


class _Placement(NamedTuple):
    """Where the ranks of a process group are."""

    ranks: int
    # The fewest of them that any node holds.
    ranks_per_node: int


@dataclass(frozen=True)
class Rates:
    """A machine with a job's ranks placed on it.

    The ranks form a (pipeline, data, context, tensor) grid. They fill the nodes in its order, so
    tensor-parallel ranks are neighbours.
    """

    machine: Machine
    pp: int = 1
    dp: int = 1
    cp: int = 1
    tp: int = 1
    # This many neighbouring ranks divide the experts.
    expert_ranks: int = 1
    zero_stage: int = 0
    _waits: dict[Graph, dict[str, float]] = field(default_factory=dict, init=False, compare=False)

    @property
    def ranks(self) -> int:
        return self.pp * self.dp * self.cp * self.tp

    @property
    def is_one_node(self) -> bool:
        return self.ranks <= self.machine.ranks_per_node

    @property
    def oversubscription(self) -> float:
        """How many times longer work takes while all ranks are busy. It is 1 on GPUs.

        CPU ranks that outnumber the cores fill each other's pipeline bubbles, so this changes
        which layout is the fastest, and not only how long it takes.
        """
        ranks_on_node = min(self.ranks, self.machine.ranks_per_node)
        return max(1.0, ranks_on_node / self.machine.concurrent_ranks)

    def estimate(self, graph: Graph, was_timed: bool) -> Graph:
        """Return `graph` with the seconds of its ops and of its backward pass.

        They include the waits for collectives and for the host. If the graph `was_timed`, it keeps
        its measured times for the computing itself.
        """
        machine = self.machine
        # Both lists have an entry for each op, and a last one for the backward pass.
        works = [*(op.work for op in graph.ops), graph.backward_work]
        if was_timed:
            seconds = [*(op.seconds for op in graph.ops), graph.backward_seconds]
        else:
            seconds = [machine.compute_seconds(work) for work in works]
        for index, op in enumerate(graph.ops):
            # Even an op that only writes, such as a mask, is not free.
            seconds[index] = max(seconds[index], op.output_bytes / machine.memory_bandwidth)
        for index, work in enumerate(works):
            seconds[index] += self._total_wait(work)

        # The host runs ahead, so the device idles only if a whole part is too short for it.
        calls = [len(work.launches) + len(work.collectives) for work in works]
        idle_per_call = max(0.0, machine.host_seconds - sum(seconds) / max(1, sum(calls)))
        for index, count in enumerate(calls):
            seconds[index] += idle_per_call * count

        deferral = graph.deferral
        if deferral:
            added_wait = self._total_wait(deferral.work) - self._total_wait(graph.backward_work)
            deferral = deferral._replace(added_seconds=added_wait)
        ops = tuple(replace(op, seconds=seconds[index]) for index, op in enumerate(graph.ops))
        return replace(graph, ops=ops, backward_seconds=seconds[-1], deferral=deferral)

    def waits(self, graph: Graph) -> dict[str, float]:
        """Return the seconds that a part's forward and backward passes lose to each group."""
        if graph not in self._waits:
            events = [event for op in graph.ops for event in op.work.events]
            events += graph.backward_work.events
            self._waits[graph] = self._waits_by_group(Work(tuple(events)))
        return self._waits[graph]

    def collective_seconds(self, collective: Collective) -> float:
        """Return a collective's time, which the slowest link that it uses decides."""
        machine = self.machine
        placement = self._placement(collective.group)
        ranks, local_ranks = placement
        if ranks == 1:
            return 0.0
        if collective.laps:
            # A ring leaves a node through the network ports of all its ranks there.
            link_bytes: float = collective.sent if local_ranks > 1 else 0
            network_bytes = collective.sent / local_ranks if local_ranks < ranks else 0
        else:
            # An all-to-all sends as much to each other rank.
            link_bytes = collective.sent * (local_ranks - 1) / (ranks - 1)
            network_bytes = collective.sent * (ranks - local_ranks) / (ranks - 1)
        peers = max(1, local_ranks - 1)
        link_bandwidth = min(machine.link_bandwidth, machine.peer_bandwidth * peers)
        sending = max(link_bytes / link_bandwidth, network_bytes / machine.network_bandwidth)
        latency = self._latency_seconds(collective.laps, placement)
        return sending / machine.collective_efficiency + latency

    def contention_seconds(self, collective: Collective) -> float:
        """Return the time that kernels lose to a collective which runs at the same time."""
        machine = self.machine
        latency = self._latency_seconds(collective.laps, self._placement(collective.group))
        sending = collective.sent / machine.link_bandwidth / machine.collective_efficiency
        return machine.contention * (sending + latency)

    def transfer_seconds(self, size: int) -> float:
        """Return the time of `size` bytes between the two pipeline stages with the slowest link."""
        machine = self.machine
        bandwidth = machine.peer_bandwidth if self.is_one_node else machine.network_bandwidth
        return machine.latency + size / bandwidth

    def _total_wait(self, work: Work) -> float:
        return sum(self._waits_by_group(work).values())

    def _waits_by_group(self, work: Work) -> dict[str, float]:
        """Return the seconds by which each group's collectives delay the kernels of `work`.

        Kernels run one after another. So do the collectives of each group, beside the kernels.
        """
        clock = 0.0
        waits = defaultdict[str, float](float)
        group_is_free_at = defaultdict[str, float](float)
        # Each collective's group and end time, by its index among the events.
        started: dict[int, tuple[str, float]] = {}
        for index, event in enumerate(work.events):
            if isinstance(event, Launch):
                clock += self.machine.seconds(event)
                continue
            if isinstance(event, Collective):
                group = event.group
                end = max(clock, group_is_free_at[group]) + self.collective_seconds(event)
                group_is_free_at[group] = end
                started[index] = group, end
                delay = self.contention_seconds(event)
            else:
                group, end = started[index - event.distance]
                delay = max(0.0, end - clock)
            clock += delay
            waits[group] += delay
        return waits

    def _latency_seconds(self, laps: int, placement: _Placement) -> float:
        """Return the time that a collective takes however small it is.

        The ranks meet, and then each lap of a ring hops from its first rank to its last.
        """
        machine = self.machine
        nodes = placement.ranks // placement.ranks_per_node
        meeting = machine.latency * max(1, laps) * log2(placement.ranks)
        link_hops = (placement.ranks - nodes) * machine.link_hop_seconds
        network_hops = (nodes - 1) * machine.network_hop_seconds
        return meeting + laps * (link_hops + network_hops)

    def _placement(self, group: str) -> _Placement:
        # A group's ranks lie `stride` apart.
        ranks, stride = {
            TENSOR: (self.tp, 1),
            CONTEXT: (self.cp, self.tp),
            EXPERT: (self.expert_ranks, 1),
            DATA: (self.dp * self.cp, self.tp),
            EXPERT_DATA: (self.dp * self.cp * self.tp // self.expert_ranks, self.expert_ranks),
        }[group]
        if self.is_one_node:
            return _Placement(ranks, ranks)
        local_ranks = gcd(self.machine.ranks_per_node, ranks * stride) // stride
        return _Placement(ranks, max(1, local_ranks))


# Under these rates, a step takes only the seconds that the graphs already have.
UNTIMED = Rates(Machine())
