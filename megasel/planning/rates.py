"""How fast a device does each kind of work, and the times that follow for a model."""

import dataclasses
from dataclasses import dataclass
from math import ceil

from megasel.config.run import Config
from megasel.parallel.data_parallel import layers_per_bucket
from megasel.planning.builder import StageBuilder
from megasel.planning.estimate import StageEstimate, finish_times
from megasel.planning.hardware import Hardware
from megasel.planning.parts import ModelGraphs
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
    def of(cls, hardware: Hardware, config: Config) -> "Rates":
        peak = hardware.flops if config.precision.mixed else hardware.fp32_flops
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


def with_estimated_times(graphs: ModelGraphs, rates: Rates, was_timed: bool) -> ModelGraphs:
    """Add what was not timed: the collectives, and unless `was_timed` the computing too."""

    def seconds(work: Work) -> float:
        computing = 0.0 if was_timed else work.flops / rates.flops + work.moved / rates.memory
        return computing + work.sent / rates.link + work.collectives * rates.latency

    def estimated(graph: Graph) -> Graph:
        # Even an op that only writes, such as a mask, is not free.
        ops = tuple(
            dataclasses.replace(
                op, seconds=max(op.seconds + seconds(op.work), op.output_bytes / rates.memory)
            )
            for op in graph.ops
        )
        backward = graph.backward_seconds + seconds(graph.backward_work)
        return dataclasses.replace(graph, ops=ops, backward_seconds=backward)

    embedding, layer, head = map(estimated, graphs)
    return ModelGraphs(embedding, layer, head, graphs.stalls)


def step_seconds(builder: StageBuilder, stages: list[StageEstimate], rates: Rates) -> float:
    """An iteration: the pipeline, then reducing the gradients and updating the weights."""
    config, memory = builder.config, builder.memory
    transfer = rates.latency + builder.graphs.layer.input_bytes / rates.network
    ends = finish_times(stages, builder.orders, transfer)
    if config.parallel.pp > 1 and config.model.tied_embeddings:
        table = memory.masters(max(builder.graphs.head.weight_elements))
        ends[0] = ends[-1] = max(ends[0], ends[-1]) + rates.latency + table / rates.network

    def data_parallel_seconds(stage: StageEstimate) -> float:
        if not memory.fsdp:
            return 0.0
        elements = sum(stage.elements)
        copying = elements * (2 * memory.compute + 5 * memory.master) / rates.memory
        # Replicas all-reduce; shards reduce-scatter, and gather the weights that compute.
        sent = elements * (memory.master + (memory.compute if memory.shards > 1 else memory.master))
        sending = sent * (1 - 1 / config.dp) / rates.network
        rounds = 2 if memory.shards > 1 else int(config.dp > 1)
        buckets = ceil(
            len(stage.layers) / layers_per_bucket(sum(builder.graphs.layer.weight_elements))
        )
        if memory.on_cpu:
            sending *= rounds  # gloo takes as long over a gather or a scatter as over both.
        else:
            sending = max(0.0, sending - sum(stage.backward_seconds))  # NCCL runs behind backward.
        return copying + sending + rounds * (buckets + 1) * rates.latency

    reduced = max(end + data_parallel_seconds(s) for end, s in zip(ends, stages, strict=True))
    # Clipping needs the global norm, so no stage starts its update before all have theirs.
    return reduced + max(memory.masters(sum(s.elements)) for s in stages) / rates.update
