"""Building a run's stages, for any split of the layers and any plans."""

from collections.abc import Sequence
from functools import cached_property

from megasel.config.run import Config
from megasel.device.kernels import compute_dtype, master_dtype
from megasel.parallel.schedule import layer_ranges, stage_orders
from megasel.planning.estimate import StageEstimate, estimate_stage
from megasel.planning.moments import stage_moments
from megasel.planning.parts import ModelGraphs
from megasel.planning.stage import Menu, Stage
from megasel.planning.weight_memory import WeightMemory
from megasel.recompute.graph import Graph
from megasel.recompute.plan import LayerPlan, Plan
from megasel.recompute.simulator import simulate

# On Hopper, for each of the forward and backward threads: 32 MiB for cuBLAS, 1 MiB for cuBLASLt.
CUDA_WORKSPACE_BYTES = 66 << 20


class StageBuilder:
    def __init__(
        self, config: Config, graphs: ModelGraphs, device_type: str, microbatches: int | None = None
    ) -> None:
        """`microbatches` shortens the schedule, where only its memory is of interest."""
        self.config, self.graphs, self.device_type = config, graphs, device_type
        self.stages = config.parallel.pp
        microbatches = microbatches or config.microbatches
        self.orders = stage_orders(self.stages, config.chunks_per_stage, microbatches)
        self.moments = [stage_moments(o, i, self.stages) for i, o in enumerate(self.orders)]
        self.memory = WeightMemory(
            compute_dtype(config).itemsize,
            master_dtype(config).itemsize,
            config.uses_fsdp,
            config.optimizer_shards,
            on_cpu=device_type == "cpu",
        )

    @cached_property
    def overhead_bytes(self) -> int:
        config, model = self.config, self.config.model
        rotary = model.seq_length * model.rotary_size * self.memory.master * config.chunks_per_stage
        batch = 2 * 8 * model.seq_length * config.global_batch_size // config.dp
        return rotary + (batch + CUDA_WORKSPACE_BYTES if self.device_type == "cuda" else 0)

    def fixed_menus(self, layers: Sequence[LayerPlan]) -> list[Menu]:
        return _fixed_menus("layer", self.graphs.layer, layers)

    def stage(self, index: int, layers_by_chunk: Sequence[Sequence[Menu]]) -> Stage:
        chunks = [list(layers) for layers in layers_by_chunk]
        if index == 0:
            chunks[0][:0] = _fixed_menus("embedding", self.graphs.embedding, [LayerPlan()])
        if index == self.stages - 1:
            chunks[-1] += _fixed_menus("head", self.graphs.head, [LayerPlan()])
        tied, hidden_bytes = self.config.model.tied_embeddings, self.graphs.layer.input_bytes
        return Stage(
            chunks, self.moments[index], self.memory, tied, hidden_bytes, self.overhead_bytes
        )

    def estimate(self, plan: Plan) -> list[StageEstimate]:
        ranges = layer_ranges(plan.split)
        estimates = []
        for index in range(self.stages):
            own = ranges[index :: self.stages]
            menus = [self.fixed_menus(plan.layers[r.start : r.stop]) for r in own]
            layers = [layer for chunk in own for layer in chunk]
            estimates.append(estimate_stage(self.stage(index, menus), layers))
        return estimates


def _fixed_menus(kind: str, graph: Graph, plans: Sequence[LayerPlan]) -> list[Menu]:
    footprints = simulate(graph, plans)
    return [Menu(kind, graph, [p], [f]) for p, f in zip(plans, footprints, strict=True)]
