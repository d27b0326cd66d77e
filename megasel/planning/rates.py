"""How fast a device does each kind of work, and the times that follow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from megasel.planning.hardware import Hardware
from megasel.planning.weight_memory import ChunkWeights, WeightMemory
from megasel.recompute.graph import Graph, Work

# The share of a data-sheet bandwidth that kernels and collectives reach.
BANDWIDTH_EFFICIENCY = 0.8
# An update reads a gradient for the norm, scales it, and then reads four tensors and writes three.
UPDATE_PASSES = 10


@dataclass(frozen=True)
class Rates:
    """What is really reached, per second."""

    flops: float
    memory: float
    link: float
    network: float
    # Seconds that any collective or transfer takes.
    latency: float
    # Bytes of master weights that the norm, clipping and Adam get through.
    update: float

    @classmethod
    def of(cls, hardware: Hardware, is_16_bit: bool) -> "Rates":
        peak = hardware.flops if is_16_bit else hardware.fp32_flops
        memory, link, network = (
            BANDWIDTH_EFFICIENCY * bandwidth
            for bandwidth in (
                hardware.memory_bandwidth,
                hardware.link_bandwidth,
                hardware.network_bandwidth,
            )
        )
        flops = peak * hardware.efficiency
        return cls(flops, memory, link, network, hardware.latency, memory / UPDATE_PASSES)

    def estimate(self, graph: Graph, was_timed: bool) -> Graph:
        """Add what was not timed: the collectives, and unless `was_timed` the computing too."""

        def seconds(work: Work) -> float:
            computing = 0.0 if was_timed else work.flops / self.flops + work.moved / self.memory
            return computing + work.sent / self.link + work.collectives * self.latency

        # Even an op that only writes, such as a mask, is not free.
        ops = tuple(
            replace(op, seconds=max(op.seconds + seconds(op.work), op.output_bytes / self.memory))
            for op in graph.ops
        )
        backward = graph.backward_seconds + seconds(graph.backward_work)
        return replace(graph, ops=ops, backward_seconds=backward)

    def transfer_seconds(self, size: int) -> float:
        """Between two pipeline stages."""
        return self.latency + size / self.network

    def data_parallel_seconds(
        self, chunks: Sequence[ChunkWeights], memory: WeightMemory, backward_seconds: float
    ) -> float:
        """What gathering a stage's weights and reducing its gradients adds to an iteration."""
        if not memory.fsdp:
            return 0.0
        elements = sum(chunk.elements for chunk in chunks)
        copying = elements * (2 * memory.compute + 5 * memory.master) / self.memory
        # Replicas all-reduce; shards reduce-scatter, and gather the weights that compute.
        back = memory.compute if memory.shards > 1 else memory.reduced
        sent = elements * (memory.reduced + back)
        sending = sent * (1 - 1 / memory.ranks) / self.network
        rounds = 2 if memory.shards > 1 else int(memory.ranks > 1)
        if memory.on_cpu:
            sending *= rounds  # gloo takes as long over a gather or a scatter as over both.
        else:
            sending = max(0.0, sending - backward_seconds)  # NCCL runs behind backward.
        buckets = 1 + sum(len(chunk.buckets) for chunk in chunks)
        return copying + sending + rounds * buckets * self.latency
