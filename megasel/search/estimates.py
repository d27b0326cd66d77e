"""A lower bound and an estimate of a layout's step time, which need no solver and few traces.

A stage is busy with its passes, with recomputing what does not fit, and with its weights' traffic.
That is its `Load`. Besides, it waits for the other stages, which is the pipeline's bubble.

`Estimate.lower_bound` and `Estimate.seconds` both take a `Detail`. More detail takes longer to work
out, so the search asks for it only while a layout is among the most promising.
"""

from collections.abc import Sequence
from enum import IntEnum, auto
from functools import cache, cached_property
from math import inf
from operator import mul, sub
from statistics import fmean
from typing import NamedTuple

from megasel.config.run import Config
from megasel.costs.machine import CONTEXT, EXPERT, TENSOR, Rates
from megasel.costs.parts import ModelGraphs
from megasel.device.kernels import compute_dtype
from megasel.model.flops import flops_per_sample
from megasel.pipeline.action import ActionKind
from megasel.pipeline.schedule import Schedule, even_split, layer_ranges
from megasel.planning.job import rates_of, weight_memory_of
from megasel.planning.memory import Moment, fullest_moments, least_weight_bytes, weight_bytes_at
from megasel.planning.simulator import DataParallelTime, update_seconds
from megasel.planning.split import Split, StageSizes, balance, split_of
from megasel.planning.target import Target
from megasel.planning.weight_memory import ByGroup, sum_by_group
from megasel.recompute.graph import ReplicaGroup
from megasel.recompute.solver import HEADROOM
from megasel.recompute.work import Collective
from megasel.search.part_costs import Calibration, PartCosts, calibrate


class Detail(IntEnum):
    """How closely a layout has been looked at. Each level builds on those before it."""

    # Only its grid has been chosen.
    NONE = auto()
    # Its sharding has been chosen, and `least_seconds` is known. That needs no trace.
    FLAGS = auto()
    # A trace gives the mean stage's load, which is the same under any schedule and split.
    ANY_SCHEDULE = auto()
    # Its schedule has been chosen, and the stages are taken to be all alike.
    MEAN_STAGE = auto()
    # Each stage has its own layers and its own microbatches in flight.
    EACH_STAGE = auto()
    # The schedule's lists of actions are simulated.
    SIMULATED = auto()
    # All of that is done again with the layout's own trace, in place of a shared one.
    OWN_TRACE = auto()


def least_seconds(config: Config, target: Target) -> float:
    """Return a lower bound on the step time from the flags alone.

    It counts the matmuls, and the layers' collectives at their best overlap.
    """
    model = config.model
    rates = rates_of(config, target.machine)
    flops = flops_per_sample(model, target.vocab_size) * config.run.micro_batch_size
    matmuls = flops / (rates.tp * rates.cp) / rates.machine.flops

    # Attention has two all-reduces over its tensor ranks. So has a dense MLP or a shared expert.
    # Sequence parallelism splits each into a reduce-scatter and an all-gather, which send as much.
    expert_layers = sum(model.expert_layers)
    without_mlp = 0 if model.moe_shared_expert_intermediate_size else expert_layers
    count = 4 * model.num_layers - 2 * without_mlp
    sent = 2 * _microbatch_bytes(config, model.hidden_size) * (rates.tp - 1) // rates.tp
    all_reduce = Collective(TENSOR, sent, laps=2)
    computing = matmuls + count * rates.contention_seconds(all_reduce)
    communicating = count * rates.collective_seconds(all_reduce)
    exchanging = expert_layers * _exchange_seconds(config, rates)

    microbatch = max(computing, communicating, exchanging)
    microbatch += model.num_layers * _context_seconds(config, rates)
    return microbatch * config.microbatches / rates.pp * rates.oversubscription


def _exchange_seconds(config: Config, rates: Rates) -> float:
    """Return the least time that one microbatch's rows travel to one layer's experts and back.

    Each pass sends a row for each of a token's experts, and gets one back.
    """
    model = config.model
    size = _microbatch_bytes(config, model.hidden_size * model.moe_router_topk)
    size = size * config.parallel.etp // rates.tp
    sent = size * (rates.expert_ranks - 1) // rates.expert_ranks
    return 4 * rates.collective_seconds(Collective(EXPERT, sent, laps=0))


def _context_seconds(config: Config, rates: Rates) -> float:
    """Return what one microbatch waits for its context ranks in one layer.

    The forward pass exchanges the queries, keys and values, and then attention's output, which is
    as wide as the queries. The backward pass exchanges as much again.
    """
    query_width, *_ = config.model.qkv_widths
    width = (sum(config.model.qkv_widths) + query_width) // rates.tp
    sent = _microbatch_bytes(config, width) * (rates.cp - 1) // rates.cp
    return 2 * rates.collective_seconds(Collective(CONTEXT, sent, laps=0))


def _microbatch_bytes(config: Config, width: int) -> int:
    """Return the size of an activation of this width on one context rank."""
    tokens = config.run.micro_batch_size * config.model.seq_length // config.parallel.cp
    return tokens * width * compute_dtype(config.precision).itemsize


class Load(NamedTuple):
    """The seconds that a stage is busy in one iteration."""

    passes: float
    recompute: float
    data_parallel: float

    @property
    def total(self) -> float:
        return self.passes + self.recompute + self.data_parallel


class Chunk(NamedTuple):
    """A chunk's size, and the seconds of one microbatch in it without recomputation."""

    layers: int
    elements: ByGroup
    # The forward pass, the backward pass and the weight gradients together.
    seconds: float
    # The backward pass takes what these two leave of `seconds`.
    forward_seconds: float
    weight_grad_seconds: float


class LoadModel:
    """Works out a stage's load from what it holds. It serves every schedule of one layout."""

    def __init__(
        self, config: Config, traced: Config, parts: PartCosts, target: Target, overhead: float
    ) -> None:
        """Model `config` with `parts` from a trace of `traced`, and `overhead` seconds a layer."""
        self.parts = parts
        self.rates = rates_of(config, target.machine)
        self.microbatches = config.microbatches
        self.layers = config.model.num_layers
        self._memory = weight_memory_of(config, target.device_type)
        self._usable_bytes = target.available_bytes(config) / (1 + HEADROOM)

        # Seconds and activations shrink with the tokens on a rank, if the trace has more of them.
        own_samples = config.run.micro_batch_size / config.parallel.cp
        traced_samples = traced.run.micro_batch_size / traced.parallel.cp
        self._scale = min(1.0, own_samples / traced_samples)
        self._layer_overhead = overhead
        if traced.parallel.cp < config.parallel.cp:
            self._layer_overhead += _context_seconds(config, self.rates)

        self.whole_model = self.chunk(range(self.layers), defers=False)
        self._mean_elements = tuple(each // self.rates.pp for each in parts.weights.group_elements)
        self.update_seconds = update_seconds(self.rates, self._memory, self._mean_elements)
        # Room for a layer's backward pass, and for two tensors on their way between stages.
        self.working_bytes = self._scale * (parts.backward_bytes + 2 * parts.hidden_bytes)

        # Find the data-parallel seconds of one weight element in two cases. In the first, passes
        # without recomputation overlap its traffic. In the second, infinitely long passes do.
        # Recomputation lengthens the passes, so the real figure lies between the two.
        self._data_parallel = DataParallelTime(self.rates, self._memory)
        forward = self.whole_model.forward_seconds
        backward = self.whole_model.seconds - forward
        self._plain_element_seconds = self._element_seconds(forward, backward)
        self._least_element_seconds = self._element_seconds(inf, inf)

        # Under ZeRO 2 and 3, each pass of each chunk waits for one bucket that nothing overlaps.
        self._bucket_seconds = 0.0
        if self.rates.zero_stage > 1:
            layer = self._data_parallel.of_chunk(parts.layer_weights, inf, inf)
            counted = _seconds_of(parts.layer_weights.group_elements, self._least_element_seconds)
            self._bucket_seconds = layer.total(self.microbatches) - counted

    def _element_seconds(self, forward: float, backward: float) -> list[float]:
        """Return an iteration's data-parallel seconds for one element of each replica group.

        Each group is taken to have the passes to itself, which errs on the side of a lower bound.
        """
        by_group = []
        for group in ReplicaGroup:
            seconds = self._data_parallel.of_chunk(self.parts.weights, forward, backward, [group])
            elements = max(1, self.whole_model.elements[group])
            by_group.append(seconds.total(self.microbatches) / elements)
        return by_group

    def chunk(
        self, layers: range, defers: bool, has_embedding: bool = True, has_head: bool = True
    ) -> Chunk:
        """Return the costs of a chunk with these layers."""
        parts = self.parts
        # The embedding is part 0, so layer i is part i + 1.
        start = 0 if has_embedding else layers.start + 1
        stop = layers.stop + 2 if has_head else layers.stop + 1
        backward_sums = parts.deferring_backward if defers else parts.backward
        forward = self._scale * (parts.forward[stop] - parts.forward[start])
        backward = self._scale * (backward_sums[stop] - backward_sums[start])
        weight_grad = self._scale * (parts.deferred[stop] - parts.deferred[start]) if defers else 0
        overhead = self._layer_overhead * len(layers)
        return Chunk(
            layers=len(layers),
            elements=tuple(map(sub, parts.elements[stop], parts.elements[start])),
            seconds=forward + backward + overhead,
            forward_seconds=forward + overhead / 2,
            weight_grad_seconds=weight_grad,
        )

    @cached_property
    def least_step_seconds(self) -> float:
        """A lower bound under any schedule: the mean stage, with one microbatch in flight."""
        load = self.mean_stage(in_flight=1, defers=False)
        return load.total * self.rates.oversubscription + self.update_seconds

    @cached_property
    def transfer_seconds(self) -> float:
        return self.rates.transfer_seconds(int(self._scale * self.parts.hidden_bytes))

    def mean_stage(self, in_flight: float, defers: bool) -> Load:
        """Return the load of a stage that has an equal share of everything."""
        stages = self.rates.pp
        elements = self._mean_elements
        weight_bytes = least_weight_bytes(self._memory, elements, self.microbatches)
        recompute = self._recompute_seconds(weight_bytes, self.layers / stages, in_flight)
        whole_model = self.chunk(range(self.layers), defers)
        return self._load(whole_model.seconds / stages, recompute, elements)

    def stage(self, chunks: Sequence[Chunk], moments: Sequence[Moment], other_bytes: float) -> Load:
        """Return the load of a stage that must have room for `other_bytes` at these moments."""
        elements = [chunk.elements for chunk in chunks]
        recompute = 0.0
        for moment in moments:
            layers_in_flight = 0
            layers_deferred = 0
            most_in_flight = 1
            for chunk, state in zip(chunks, moment, strict=True):
                layers_in_flight += state.in_flight * chunk.layers
                layers_deferred += state.deferred * chunk.layers
                most_in_flight = max(most_in_flight, state.in_flight)
            taken = other_bytes + weight_bytes_at(moment, self._memory, elements)
            taken += layers_deferred * self._scale * self.parts.deferred_bytes
            # A layer with fewer microbatches in flight counts as that much less of a layer.
            layers = layers_in_flight / most_in_flight
            recompute = max(recompute, self._recompute_seconds(taken, layers, most_in_flight))
        return self._load(sum(chunk.seconds for chunk in chunks), recompute, sum_by_group(elements))

    def with_exposed_buckets(self, load: Load, schedule: Schedule) -> Load:
        """Add an exposed bucket for each chunk. So far, `load` counts one in the whole model."""
        missing = schedule.chunks - 1 / schedule.stages
        return Load(
            load.passes, load.recompute, load.data_parallel + missing * self._bucket_seconds
        )

    def _recompute_seconds(self, taken_bytes: float, layers: float, in_flight: float) -> float:
        """Return a microbatch's recomputation, if the layers get the memory that is not taken."""
        free_bytes = self._usable_bytes - taken_bytes
        if free_bytes < 0:
            return inf
        if not layers:
            return 0.0
        kept_bytes = free_bytes / self._scale / layers / in_flight
        return layers * self._scale * self.parts.recompute_seconds(kept_bytes)

    def _load(self, pass_seconds: float, recompute_seconds: float, elements: ByGroup) -> Load:
        """Return an iteration's load, given the seconds of one microbatch."""
        recompute = self.microbatches * recompute_seconds
        data_parallel = max(
            _seconds_of(elements, self._least_element_seconds),
            _seconds_of(elements, self._plain_element_seconds) - recompute,
        )
        return Load(self.microbatches * pass_seconds, recompute, data_parallel)


def _seconds_of(elements: ByGroup, seconds_per_element: Sequence[float]) -> float:
    return sum(map(mul, elements, seconds_per_element))


class Estimator:
    """Makes estimates. They share what follows from a trace alone, or from a schedule alone."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._part_costs: dict[tuple, PartCosts] = {}
        self._calibration: Calibration | None = None
        self._schedules: dict[Schedule, Schedule] = {}
        self.fullest_moments = cache(_fullest_moments_by_stage)

    def of(self, config: Config, traced: Config) -> "Estimate":
        """Estimate `config` from the trace of `traced`, which may be another layout's.

        One trace thus serves many layouts. The bound stays a bound if `traced` has more tokens on
        a rank and no context ranks, since a token then takes no longer in the trace. It also does
        if `traced` has fewer samples, since a microbatch then takes no longer. But where ops are
        timed on this machine, another layout's trace has only calibrated seconds, and gives no
        bound.
        """
        calibration = None
        if self._target.times_ops and traced is not config:
            self._calibration = self._calibration or calibrate(self._target, config)
            calibration = self._calibration
        parts = self._costs_of(config, traced, calibration)
        overhead = calibration.layer_overhead if calibration else 0.0
        return Estimate(config, LoadModel(config, traced, parts, self._target, overhead), self)

    def shortened(self, schedule: Schedule) -> Schedule:
        """Return `schedule.shortened()`. Equal ones are one object, which caches its lists."""
        shortened = schedule.shortened()
        return self._schedules.setdefault(shortened, shortened)

    def _costs_of(
        self, config: Config, traced: Config, calibration: Calibration | None
    ) -> PartCosts:
        target = self._target
        rates = rates_of(config, target.machine)
        graphs = target.traced(traced)
        # A graph is hashed by its identity, so any one of them stands for the whole trace.
        key = graphs.head, rates.cp, rates.is_one_node, calibration
        if key not in self._part_costs:
            timed: ModelGraphs | None
            if calibration:
                timed = calibration.as_if_timed(graphs, target.machine)
            else:
                timed = target.timed(traced)
            was_timed = timed is not None
            graphs = (timed or graphs).map(lambda _, graph: rates.estimate(graph, was_timed))
            is_tied = config.model.tied_embeddings
            self._part_costs[key] = PartCosts(graphs, config.recompute, is_tied)
        return self._part_costs[key]


def _fullest_moments_by_stage(schedule: Schedule) -> list[list[Moment]]:
    return [fullest_moments(schedule, stage) for stage in range(schedule.stages)]


class Estimate:
    """The step time of one layout, at any `Detail` from ANY_SCHEDULE on."""

    def __init__(self, config: Config, model: LoadModel, estimator: Estimator) -> None:
        self._model = model
        self._estimator = estimator
        self._schedule = Schedule.of(config.parallel, model.layers, model.microbatches)
        self._split = config.parallel.layer_split(model.layers)

    def for_pipeline(self, config: Config) -> "Estimate":
        """Return the estimate of a layout that differs only in its schedule and its split."""
        return Estimate(config, self._model, self._estimator)

    def lower_bound(self, detail: Detail) -> float:
        """Return a step time that no plan beats. It is infinite only if no plan fits."""
        bound = self._model.least_step_seconds
        if detail >= Detail.MEAN_STAGE:
            bound = max(bound, self._least_with_any_split())
        # Under `auto`, the planner may yet find a better split than the one that is assumed here.
        if self._split == "auto":
            return bound
        if detail >= Detail.EACH_STAGE:
            bound = max(bound, self._least_of_busiest_stage)
        # The time of repeated rounds is extrapolated, so only a short schedule gives a bound.
        if detail >= Detail.OWN_TRACE and not self._schedule.repeats:
            bound = max(bound, self._simulate(slowdowns=[1.0] * self._schedule.stages))
        return bound

    def seconds(self, detail: Detail) -> float:
        """Return the likely step time under the best plan."""
        model = self._model
        schedule = self._schedule
        if detail <= Detail.MEAN_STAGE:
            # In any schedule, the mean stage has about half of the warm-up's microbatches.
            in_flight = max(1, min(model.microbatches, schedule.stages) / 2)
            if detail == Detail.ANY_SCHEDULE:
                load = model.mean_stage(in_flight, defers=False)
                return self._with_bubble(load, self._least_bubble)
            load = model.with_exposed_buckets(model.mean_stage(in_flight, self._defers), schedule)
            return self._with_bubble(load, self._bubble)

        loads = self._loads
        busiest = max(load.total for load in loads)
        if busiest == inf:
            return inf
        mean = Load(*map(fmean, zip(*loads, strict=True)))
        if detail == Detail.EACH_STAGE:
            # The busiest stage may go on working while the others wait.
            return max(busiest + model.update_seconds, self._with_bubble(mean, self._bubble))
        on_shared_cores = mean.total * model.rates.oversubscription + model.update_seconds
        return max(on_shared_cores, self._simulate([load.total / load.passes for load in loads]))

    @property
    def _defers(self) -> bool:
        """Whether the schedule defers any weight gradients."""
        # Chunk 0 would not tell, since `zero-bubble` defers in every chunk but that one.
        return self._schedule.defers(1)

    @property
    def _bubble(self) -> float:
        """This schedule's bubble in microbatches, if forward is a third of a microbatch's time."""
        stages = self._schedule.stages
        chunks = self._schedule.chunks
        if self._defers:
            return (stages - 1) / 3 - (chunks - 1) / 6
        return (stages - 1) / chunks

    @property
    def _least_bubble(self) -> float:
        """The least bubble of any schedule: that of a V, or of chunks with one layer each."""
        stages = self._schedule.stages
        return (stages - 1) * min(stages / self._model.layers, 1 / 6)

    def _with_bubble(self, load: Load, bubble: float) -> float:
        """Return the step time if each stage has this load, and idles for `bubble` microbatches."""
        model = self._model
        # With fewer microbatches than stages, any schedule waits for their way there and back.
        bubble = max(bubble, (self._schedule.stages - model.microbatches) * 2 / 3)
        idle = load.passes * bubble / model.microbatches
        on_shared_cores = load.total * model.rates.oversubscription
        return max(on_shared_cores, load.total + idle) + model.update_seconds

    def _least_with_any_split(self) -> float:
        """Return the least step time under this schedule, if layers could be cut anywhere.

        Each stage makes all later ones wait for its first microbatch. So in the best split, each
        stage has a fixed share less than the one before, and their work is a geometric series.
        """
        model = self._model
        schedule = self._schedule
        whole = model.whole_model
        work = model.microbatches * whole.seconds
        # Deferred weight gradients can fill the wait for backward, but not the wait for forward.
        awaited = whole.forward_seconds if self._defers else whole.seconds
        share = awaited / schedule.chunks / work
        first_stage = work * share / (1 - (1 - share) ** schedule.stages)
        return first_stage + model.update_seconds

    @cached_property
    def _least_of_busiest_stage(self) -> float:
        stages = range(self._schedule.stages)
        loads = [self._stage_load(stage, self._chunks_of(stage), other_bytes=0) for stage in stages]
        return max(load.total for load in loads) + self._model.update_seconds

    @cached_property
    def _loads(self) -> list[Load]:
        """Each stage's likely load."""
        model = self._model
        loads = []
        for stage in range(self._schedule.stages):
            load = self._stage_load(stage, self._chunks_of(stage), model.working_bytes)
            loads.append(model.with_exposed_buckets(load, self._schedule))
        return loads

    def _simulate(self, slowdowns: Sequence[float]) -> float:
        """Simulate a step in which each stage's passes are stretched by its factor in `slowdowns`.

        All of the extra time, for recomputation and for traffic, goes to the backward passes.
        """
        schedule = self._schedule
        seconds: dict[tuple[str, int], float] = {}
        for index, chunk in enumerate(self._chunks):
            total = chunk.seconds * slowdowns[schedule.stage_of(index)]
            backward = total - chunk.forward_seconds - chunk.weight_grad_seconds
            seconds[ActionKind.FORWARD, index] = chunk.forward_seconds
            seconds[ActionKind.BACKWARD, index] = backward
            seconds[ActionKind.WEIGHT_GRAD, index] = chunk.weight_grad_seconds
        dependencies = self._estimator.shortened(schedule).dependencies
        timing = dependencies.time_by_chunk(seconds, self._model.transfer_seconds)
        return timing.end + schedule.repeated_seconds(timing) + self._model.update_seconds

    def _stage_load(self, stage: int, chunks: Sequence[Chunk], other_bytes: float) -> Load:
        return self._model.stage(chunks, self._fullest_moments[stage], other_bytes)

    @cached_property
    def _fullest_moments(self) -> list[list[Moment]]:
        return self._estimator.fullest_moments(self._estimator.shortened(self._schedule))

    def _chunks_of(self, stage: int) -> list[Chunk]:
        return [self._chunks[index] for index in self._schedule.chunks_of(stage)]

    @cached_property
    def _chunks(self) -> list[Chunk]:
        """All chunks, under the split that the planner is expected to use."""
        if self._split == "auto":
            split = self._balanced_split()
        else:
            split = self._split or even_split(self._model.layers, self._schedule.last_chunk + 1)
        return [self._chunk(index, layers) for index, layers in enumerate(layer_ranges(split))]

    def _chunk(self, index: int, layers: range) -> Chunk:
        schedule = self._schedule
        has_head = index == schedule.last_chunk
        chunk = self._model.chunk(layers, schedule.defers(index), index == 0, has_head)
        weights = self._model.parts.weights
        if has_head and weights.shares_table and schedule.stage_of(index) == 0:
            # The embedding is on the same stage, and has counted the tied word table.
            elements = tuple(map(sub, chunk.elements, weights.group_table_elements))
            return chunk._replace(elements=elements)
        return chunk

    def _balanced_split(self) -> Split:
        """Balance the stages as the planner does, but by their estimated loads."""
        schedule = self._schedule
        all_layers = self._model.layers
        stages = range(schedule.stages)
        start = split_of(even_split(all_layers, schedule.stages), schedule)
        start_ranges = layer_ranges(start)

        @cache
        def cost(stage: int, size: int) -> tuple[float, int]:
            chunks = []
            counts = split_of((size,), schedule)
            for index, count in zip(schedule.chunks_of(stage), counts, strict=True):
                # A chunk is costed at about its place in the even split, so that a stage's cost
                # does not depend on the other stages.
                first = min(start_ranges[index].start, all_layers - count)
                if index == schedule.last_chunk:
                    first = all_layers - count
                chunks.append(self._chunk(index, range(first, first + count)))
            seconds = self._stage_load(stage, chunks, self._model.working_bytes).total
            # Rounding keeps equal stages equal. Among those that do not fit, the smaller is closer.
            return round(seconds, 9), size

        def costs(sizes: StageSizes) -> list[tuple[float, int]]:
            return list(map(cost, stages, sizes))

        return balance(start, schedule, costs)
