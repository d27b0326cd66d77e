"""The GPT's three kinds of part, built alone so that they can be traced and timed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from megasel.config.run import Config
from megasel.device.compiler import eager
from megasel.device.kernels import Kernels
from megasel.device.matmul import add_weight_gradient, widen_gradients
from megasel.model.blueprint import Blueprint
from megasel.model.gpt import GPTChunk, Microbatch
from megasel.model.layer import ParallelTransformerLayer
from megasel.parallel.group import StandInGroup
from megasel.recompute.allocations import Allocations
from megasel.recompute.graph import Graph
from megasel.recompute.manager import RecomputeManager
from megasel.recompute.plan import Plan
from megasel.recompute.profiler import ROUNDS, Stopwatch, time_ops
from megasel.recompute.timings import Stall, with_times, without_stalls
from megasel.recompute.tracer import Part, trace
from megasel.rng.tracker import RNGTracker

KINDS = ("embedding", "layer", "head")
Timings = dict[str, dict[str, float]]


@dataclass(frozen=True)
class ModelGraphs:
    embedding: Graph
    layer: Graph
    head: Graph
    # Timings that were set aside.
    stalls: tuple[Stall, ...] = ()

    def __iter__(self) -> Iterator[Graph]:
        return iter((self.embedding, self.layer, self.head))

    def timed(self, timings: Timings) -> "ModelGraphs":
        """The layer's times choose the plan, so they are checked against each other."""
        seconds, stalls = without_stalls(self.layer, timings["layer"])
        return ModelGraphs(
            with_times(self.embedding, timings["embedding"]),
            with_times(self.layer, seconds),
            with_times(self.head, timings["head"]),
            tuple(stalls),
        )


def build_part(kind: str, blueprint: Blueprint, device: torch.device) -> Part:
    unused = RecomputeManager(Plan((), ()), RNGTracker(0))
    with torch.device("meta"):
        layers = range(1 if kind == "layer" else 0)
        chunk = GPTChunk(blueprint, layers, unused, kind == "embedding", kind == "head")
    chunk.to(blueprint.dtype).allocate(device)
    widen_gradients(chunk)
    if device.type != "meta":
        for weight in chunk.parameters():
            # Uninitialised memory could hold denormals or NaNs, which time differently.
            weight.detach().uniform_(-0.02, 0.02)
    samples = tuple(range(blueprint.micro_batch_size))
    count = len(samples) * blueprint.model.seq_length
    tokens = torch.arange(count, device=device) % blueprint.vocab_size
    batch = Microbatch(samples, tokens, tokens, loss_weight=1 / count)

    def new_input() -> Tensor:
        shape = (0,) if kind == "embedding" else blueprint.hidden_shape
        return torch.empty(shape, dtype=blueprint.dtype, device=device).uniform_(-1, 1)

    if kind == "embedding":
        return Part(chunk, lambda tape, _: chunk.embed(tape, batch), new_input, samples)
    if kind == "head":
        return Part(chunk, lambda tape, hidden: chunk.loss(tape, hidden, batch), new_input, samples)
    layer = chunk.layers["0"]
    assert isinstance(layer, ParallelTransformerLayer)
    return Part(layer, layer.run, new_input, samples)


def trace_model(config: Config, vocab_size: int, device_type: str) -> ModelGraphs:
    """Sizes and FLOPs on one rank of a run on `device_type`, which need not be at hand."""
    group = StandInGroup(config.parallel.tp, like_gloo=device_type == "cpu")
    allocations = Allocations(group.traffic)
    fuse = allocations.as_one_kernel if device_type == "cuda" else eager
    kernels = Kernels(
        device_type,
        fuse,
        deterministic=config.run.deterministic_mode,
        add_weight_gradient=fuse(add_weight_gradient),
    )
    blueprint = Blueprint.of(config, vocab_size, group, kernels)
    parts = (build_part(kind, blueprint, torch.device("meta")) for kind in KINDS)
    embedding, layer, head = (trace(part, allocations) for part in parts)
    return ModelGraphs(embedding, layer, head)


def time_model(
    blueprint: Blueprint, device: torch.device, summary: Callable[[list[float]], float] = min
) -> Timings:
    """Every rank of the blueprint's tensor-parallel group must call this.

    The fastest round ranks the ops best, since noise and compilation only ever add time.
    """
    stopwatches = {kind: Stopwatch(device) for kind in KINDS}
    # In turns, or a slow moment of the machine would make one part look slow and move the split.
    for _ in range(ROUNDS):
        for kind in KINDS:
            time_ops(build_part(kind, blueprint, device), stopwatches[kind])
    return {
        kind: {name: summary(laps) for name, laps in stopwatch.laps().items()}
        for kind, stopwatch in stopwatches.items()
    }
