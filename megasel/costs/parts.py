"""The GPT's parts, each built alone to be checked, traced and timed.

The parts are the embedding, the layers, and the head with the loss. Tracing them on meta tensors
gives their sizes and work, and timing them on the device gives their seconds.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from megasel.device.compiler import eager
from megasel.device.grouped import GroupedMatmuls, RowGroups
from megasel.device.kernels import Kernels
from megasel.device.matmul import add_weight_gradient, widen_gradients
from megasel.model.context import ModelContext
from megasel.model.gpt import GPTChunk
from megasel.model.microbatch import Documents, Microbatch
from megasel.model.weights import check_weights, partial_gradients
from megasel.parallel.experts import ExpertParallel
from megasel.parallel.group import Group
from megasel.parallel.layout import Role, weights_of
from megasel.parallel.tokens import TensorParallel
from megasel.parallel.vocabulary import LabelledTokens
from megasel.recompute.allocations import Allocations
from megasel.recompute.backward import WeightGradients
from megasel.recompute.graph import Graph, LocalWeight, PartKind, ReplicaGroup
from megasel.recompute.manager import RecomputeManager
from megasel.recompute.plan import ONLY_KEEP, Plan
from megasel.recompute.stopwatch import ROUNDS, Stopwatch
from megasel.recompute.tape import Part, Tape
from megasel.recompute.tape.checks import Call, checked_calls
from megasel.recompute.tape.timing import Stall, time_ops, with_times, without_stalls
from megasel.recompute.tape.tracer import trace
from megasel.recompute.work import Launch
from megasel.rng.tracker import RNGTracker

META = torch.device("meta")

# "embedding", "head", or the index of a layer.
PartName = str | int
# For each part, the seconds of its ops by the labels that the stopwatch has for them.
Timings = dict[PartName, dict[str, float]]


@dataclass(frozen=True)
class ModelGraphs:
    """The graphs of all parts of a model, for one microbatch on one rank."""

    embedding: Graph
    # Layers that call the same operators on the same shapes share one graph.
    layers: tuple[Graph, ...]
    head: Graph
    # The replicated weights whose gradients must be summed over the tensor-parallel ranks.
    partial_gradients: frozenset[str] = frozenset()
    # The ops whose measured time was replaced, because the machine stalled.
    stalls: tuple[Stall, ...] = ()

    @property
    def parts(self) -> tuple[Graph, ...]:
        """The graph of every part, in the model's order."""
        return self.embedding, *self.layers, self.head

    @cached_property
    def hidden_bytes(self) -> int:
        """The size of the tensor between two chunks, wherever the layers are split."""
        return max(layer.input_bytes for layer in self.layers)

    @property
    def distinct(self) -> dict[PartName, Graph]:
        """Each graph once, under the name of the first part that has it."""
        graphs: dict[PartName, Graph] = {"embedding": self.embedding}
        for graph in dict.fromkeys(self.layers):
            graphs[self.layers.index(graph)] = graph
        graphs["head"] = self.head
        return graphs

    @property
    def op_names(self) -> list[str]:
        """The names of the ops that any layer has, each once."""
        return list(dict.fromkeys(name for graph in self.layers for name in graph.op_names))

    def map(self, change: Callable[[PartName, Graph], Graph]) -> "ModelGraphs":
        """Return these graphs with `change` applied once to each distinct one."""
        changed = {graph: change(name, graph) for name, graph in self.distinct.items()}
        return replace(
            self,
            embedding=changed[self.embedding],
            layers=tuple(changed[graph] for graph in self.layers),
            head=changed[self.head],
        )

    def timed(self, timings: Timings) -> "ModelGraphs":
        """Return these graphs with measured times.

        The times of a layer's ops choose its plan, so stalls are first taken out of them.
        """
        corrected = dict(timings)
        stalls = []
        for name, graph in self.distinct.items():
            if graph.is_layer:
                corrected[name], own_stalls = without_stalls(graph, timings[name])
                stalls += own_stalls
        timed = self.map(lambda name, graph: with_times(graph, corrected[name]))
        return replace(timed, stalls=tuple(stalls))


def build_part(name: PartName, context: ModelContext, device: torch.device) -> Part:
    """Return one part of the model on `device`, with made-up weights and inputs."""
    experts = replace(context.expert_parallel, assumes_routing=True)
    context = replace(context, expert_parallel=experts)
    chunk = _chunk_of_one_part(name, context, device)
    batch = _made_up_microbatch(context, device)
    # The embedding reads its tokens from the microbatch, so its input is empty.
    input_shape = (0,) if chunk.is_first else context.hidden_shape

    def new_input() -> Tensor:
        return torch.empty(input_shape, dtype=context.dtype, device=device).uniform_(-1, 1)

    def embed(tape: Tape, _: Tensor) -> Tensor:
        return chunk.embed(tape, batch)

    # In training, the embedding and the head run on a plain tape, which recomputes nothing.
    if chunk.is_first:
        return Part(chunk, embed, new_input, PartKind.EMBEDDING, ONLY_KEEP)
    if chunk.is_last:
        return Part(chunk, partial(chunk.loss, batch=batch), new_input, PartKind.HEAD, ONLY_KEEP)
    # A layer may be any module that has a method `run(tape, x, batch)`.
    (layer,) = chunk.layers.values()
    return Part(layer, partial(cast(Callable, layer.run), batch=batch), new_input)


def _chunk_of_one_part(name: PartName, context: ModelContext, device: torch.device) -> GPTChunk:
    # A part runs on the tape of whoever examines it, so it never asks this manager for one.
    manager = RecomputeManager(Plan((), ()), RNGTracker(0))
    with META:
        if isinstance(name, str):
            chunk = GPTChunk(
                context, [], manager, is_first=name == "embedding", is_last=name == "head"
            )
        else:
            chunk = GPTChunk(context, [name], manager, is_first=False, is_last=False)
    chunk.to(context.dtype).allocate(device)
    widen_gradients(chunk)
    if device.type != "meta":
        # Uninitialised memory could hold denormals or NaNs, which take another time to compute.
        for weight in chunk.parameters():
            weight.detach().uniform_(-0.02, 0.02)
    return chunk


def _made_up_microbatch(context: ModelContext, device: torch.device) -> Microbatch:
    """Return a microbatch of one document per sample, which takes the most time and memory."""
    samples = context.micro_batch_size
    tokens = torch.arange(context.tokens, device=device) % context.vocab_size
    positions = None
    if context.loss.reset_position_ids:
        positions = tokens % (context.tokens // samples)
    documents = None
    if context.loss.reset_attention_mask:
        documents = Documents.one_per_sample(samples, context.model.seq_length, device)
    labelled = None
    if context.lists_labelled_tokens:
        labelled = LabelledTokens(torch.arange(context.tokens, device=device), context.tokens)
    return Microbatch(
        samples=tuple(range(samples)),
        tokens=tokens,
        labels=tokens,
        loss_weight=1 / context.tokens,
        positions=positions,
        documents=documents,
        labelled=labelled,
    )


class _TracedGroupedMatmuls(GroupedMatmuls):
    """Counts only the rows that are in a group, although torch's kernel is given all."""

    def __init__(self, has_kernel: bool, allocations: Allocations) -> None:
        super().__init__(has_kernel)
        self._allocations = allocations

    def with_kernel(self, rows: Tensor, matrices: Tensor, groups: RowGroups) -> Tensor:
        used = sum(groups.sizes)
        matrix_bytes = matrices[0].nbytes * len(list(groups.with_rows()))
        _, inputs, outputs = matrices.shape
        moved = matrix_bytes + used * (inputs + outputs) * rows.itemsize
        launch = Launch("matmul", 2 * used * inputs * outputs, moved, outputs=used * outputs)
        self._allocations.count(launch)
        return rows.new_empty(len(rows), outputs)


def tracing_kernels(allocations: Allocations, device_type: str, deterministic: bool) -> Kernels:
    """Return kernels that allocate on meta tensors what those for `device_type` really would."""

    def add_weight_gradient_as_on_gpu(weight: Tensor, grad: Tensor, inputs: Tensor) -> None:
        # On a GPU this is one matmul, which adds straight into the gradient.
        if weight.grad is None:
            weight.grad = torch.empty_like(weight, dtype=weight.grad_dtype)
        flops = 2 * len(grad) * weight.numel()
        moved = grad.nbytes + inputs.nbytes + 2 * weight.grad.nbytes
        allocations.count(Launch("weight_gradient", flops, moved, outputs=weight.numel()))

    on_gpu = device_type == "cuda"
    add_weight_gradient_as_on_cpu = allocations.as_kind("weight_gradient", add_weight_gradient)
    return Kernels(
        device_type,
        allocations.as_one_kernel if on_gpu else eager,
        deterministic=deterministic,
        add_weight_gradient=(
            add_weight_gradient_as_on_gpu if on_gpu else add_weight_gradient_as_on_cpu
        ),
        grouped=_TracedGroupedMatmuls(on_gpu, allocations),
        rounds=allocations.sample_rounds,
    )


def with_deferrable_gradients(context: ModelContext) -> tuple[ModelContext, WeightGradients]:
    """Return a context whose weight gradients can be deferred, and the object that does so."""
    gradients = WeightGradients(context.kernels.add_weight_gradient)
    kernels = replace(context.kernels, add_weight_gradient=gradients)
    return replace(context, kernels=kernels), gradients


def trace_parts(
    context: ModelContext, allocations: Allocations, defers: bool = False
) -> ModelGraphs:
    """Return the graphs of all parts, without times. Refuse an op or a weight that breaks a rule.

    With `defers`, each layer's graph also records the cost of deferring its weights' gradients.
    """
    context, gradients = with_deferrable_gradients(context)
    layers = _LayerTracer(context, allocations, gradients if defers else None).trace_all()
    partial_names: set[str] = set()
    for index, layer in enumerate(layers):
        partial_names.update(f"layers.{index}.{name}" for name in layer.partial_gradients)

    embedding = build_part("embedding", context, META)
    head = build_part("head", context, META)
    checked_calls(embedding)
    checked_calls(head)
    return ModelGraphs(
        embedding=trace(embedding, allocations),
        layers=tuple(layer.graph for layer in layers),
        head=trace(head, allocations),
        partial_gradients=frozenset(partial_names),
    )


class _TracedLayer(NamedTuple):
    graph: Graph
    # As in `ModelGraphs`, but with the names that the weights have within the layer.
    partial_gradients: set[str]


class _UnusableIndex:
    """A layer index that raises TypeError when it is compared, tested, formatted or computed with.

    If a layer can be built and run with it, then all layers are alike.
    """

    __eq__ = None  # type: ignore[assignment]
    __bool__ = None
    __format__ = None  # type: ignore[assignment]

    def __str__(self) -> str:
        # A chunk stores each layer under `str(index)`.
        return "any"


class _LayerTracer:
    """Checks every layer of a model, and traces each kind of layer once."""

    def __init__(
        self, context: ModelContext, allocations: Allocations, gradients: WeightGradients | None
    ) -> None:
        self._context = context
        self._allocations = allocations
        self._gradients = gradients
        # A kind of layer is identified by its calls and the shapes of its weights.
        self._graph_of_kind: dict[tuple, Graph] = {}

    def trace_all(self) -> list[_TracedLayer]:
        count = self._context.model.num_layers
        common_calls = self._calls_of_every_layer()
        if common_calls is not None:
            return [self._trace(0, common_calls)] * count
        return [self._trace(index, None) for index in range(count)]

    def _calls_of_every_layer(self) -> tuple[Call, ...] | None:
        """Return the calls that all layers share, or None if a layer depends on its index.

        Checking one layer instead of each saves seconds in a deep model.
        """
        try:
            return checked_calls(build_part(cast(int, _UnusableIndex()), self._context, META))
        except TypeError:
            return None

    def _trace(self, index: int, known_calls: tuple[Call, ...] | None) -> _TracedLayer:
        part = build_part(index, self._context, META)
        calls = known_calls or checked_calls(part)
        kind = (calls, tuple(weight.shape for weight in part.module.parameters()))
        if kind not in self._graph_of_kind:
            self._graph_of_kind[kind] = self._trace_new_kind(index, part)
        is_tensor_parallel = self._context.parallel.group.size > 1
        partial_names = partial_gradients(part.module, calls) if is_tensor_parallel else set()
        return _TracedLayer(self._graph_of_kind[kind], partial_names)

    def _trace_new_kind(self, index: int, part: Part) -> Graph:
        on_one_rank = replace(
            self._context,
            parallel=TensorParallel(),
            context_group=Group(),
            expert_parallel=ExpertParallel(),
        )
        check_weights(part.module, build_part(index, on_one_rank, META).module)
        graph = trace(part, self._allocations, self._gradients)
        # Without this check, a mistake that only evaluation meets would stop the run much later.
        part.module.eval()
        checked_calls(part)
        return replace(graph, weights=_local_weights(part.module))


def _local_weights(layer: nn.Module) -> tuple[LocalWeight, ...]:
    """Return a layer's weights with their replicas, which the tracer cannot know."""
    weights = []
    for weight in weights_of(layer):
        replicas = ReplicaGroup.EXPERT if weight.spec.role is Role.EXPERT else ReplicaGroup.DATA
        weights.append(LocalWeight(tuple(weight.parameter.shape), replicas))
    return tuple(weights)


def time_parts(
    names: Iterable[PartName],
    context: ModelContext,
    device: torch.device,
    summary: Callable[[list[float]], float] = min,
    after_each: Callable[[], object] = lambda: None,
    rounds: int = ROUNDS,
) -> Timings:
    """Time the ops of the named parts. All ranks in the context's groups must call this.

    `summary` turns an op's laps into its time. The fastest lap ranks the ops best, since noise and
    compilation only ever add time. `after_each` is called after each round of each part.
    """
    stopwatches = {name: Stopwatch(device) for name in names}
    # The parts take turns. Otherwise a slow moment would make one look slow, and move the split.
    for _ in range(rounds):
        for name, stopwatch in stopwatches.items():
            time_ops(build_part(name, context, device), stopwatch)
            after_each()
    timings = {}
    for name, stopwatch in stopwatches.items():
        timings[name] = {lap: summary(seconds) for lap, seconds in stopwatch.laps().items()}
    return timings
