"""Predicting an iteration, from the same lists of actions that the stages run.

`Simulator` is the entry point. It takes the bytes from `memory.py`. The seconds are all worked out
here: `StepTime` says how long each pass takes, and adds a whole step up. `DataParallelTime` says
what moving weights and gradients adds to the passes.

A long schedule only repeats its rounds, so its shortened form is simulated, and the time of the
other rounds is added afterwards.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import chain, islice, pairwise
from typing import NamedTuple

from megasel.costs.machine import CONTEXT, DATA, EXPERT, TENSOR, UNTIMED, Rates
from megasel.costs.parts import ModelGraphs
from megasel.pipeline.action import Action, ActionKind
from megasel.pipeline.schedule import Schedule, layer_ranges
from megasel.pipeline.simulation import Dependencies, Timing, with_holdings, with_recomputation
from megasel.planning.memory import IdleRecomputeMemory, StageMemory, StageState, stage_states
from megasel.planning.prediction import Prediction
from megasel.planning.stage_timeline import StageTimeline
from megasel.planning.weight_memory import ByGroup, ChunkWeights, WeightMemory, sum_by_group
from megasel.recompute.costs import Candidate, evaluate
from megasel.recompute.graph import Graph, ReplicaGroup
from megasel.recompute.plan import IdleRecompute, LayerPlan, Plan, PreparedPass
from megasel.recompute.work import Collective

# How many layers are recomputed ahead of each backward pass, by its chunk and its microbatch.
LayersByPass = dict[tuple[int, int], int]
# The process groups that a layer's own ops wait for. Each is a kind of time in a step's breakdown.
LAYER_GROUPS = (TENSOR, CONTEXT, EXPERT)


def update_seconds(rates: Rates, memory: WeightMemory, elements: ByGroup) -> float:
    """Return the time of the optimizer's step on a stage that has `elements` weights."""
    return memory.master_bytes(elements) / rates.machine.update_bandwidth


class DataSeconds(NamedTuple):
    """What gathering a chunk's weights and reducing its gradients adds to its passes."""

    first_forward: float = 0.0
    each_forward: float = 0.0
    each_backward: float = 0.0
    last_backward: float = 0.0

    def total(self, microbatches: int) -> float:
        """Return what they add to a whole iteration."""
        each_microbatch = self.each_forward + self.each_backward
        return microbatches * each_microbatch + self.first_forward + self.last_backward


class _Traffic(NamedTuple):
    """What a gather or a reduction moves for one weight element of a replica group."""

    group: ReplicaGroup
    # The bytes that FSDP2 reads and writes to copy it into its buffer and out again.
    copied_bytes: float
    # The bytes that go round the ring, and how many times they do.
    sent_bytes: int
    laps: int


@dataclass(frozen=True)
class DataParallelTime:
    """The time that data parallelism and mixed precision take to move weights and gradients."""

    rates: Rates
    memory: WeightMemory

    def of_chunk(
        self,
        weights: ChunkWeights,
        forward: float,
        backward: float,
        groups: Sequence[ReplicaGroup] = tuple(ReplicaGroup),
    ) -> DataSeconds:
        """Return what the traffic of the chunk's weights in these `groups` adds to its passes.

        `forward` and `backward` are the seconds of computing that can overlap the traffic.
        """
        if not self.memory.uses_fsdp:
            return DataSeconds()
        gathers = []
        reductions = []
        for group in groups:
            if weights.group_elements[group]:
                gather, reduction = self._gather_and_reduction(group)
                gathers.append(gather)
                reductions.append(reduction)
        gathering = self._exposed_seconds(weights, gathers, forward)
        if self.rates.zero_stage == 3:
            both = self._exposed_seconds(weights, reductions + gathers, backward)
            return DataSeconds(each_forward=gathering, each_backward=both)
        reducing = self._exposed_seconds(weights, reductions, backward)
        if self.rates.zero_stage == 2:
            return DataSeconds(first_forward=gathering, each_backward=reducing)
        return DataSeconds(first_forward=gathering, last_backward=reducing)

    def _gather_and_reduction(self, group: ReplicaGroup) -> tuple[_Traffic, _Traffic]:
        memory = self.memory
        shards = memory.shards[group]
        if shards == 1:
            # Nothing is gathered from other ranks, and the reduction is an all-reduce.
            gather_laps = 0
            reduction_laps = 2
        else:
            # gloo takes as long over a gather or a scatter as over a whole all-reduce.
            gather_laps = 2 if memory.on_cpu else 1
            reduction_laps = gather_laps
        gather = _Traffic(
            group=group,
            copied_bytes=memory.master_itemsize / shards + 3 * memory.compute_itemsize,
            sent_bytes=memory.compute_itemsize,
            laps=gather_laps,
        )
        reduction = _Traffic(
            group=group,
            copied_bytes=memory.master_itemsize * (2 + 3 / shards),
            sent_bytes=memory.reduce_itemsize,
            laps=reduction_laps,
        )
        return gather, reduction

    def _exposed_seconds(
        self, weights: ChunkWeights, traffic: Sequence[_Traffic], pass_seconds: float
    ) -> float:
        """Return what `traffic` adds to a pass. All buckets but one overlap its computing."""
        rates = self.rates
        copied_bytes = 0.0
        one_bucket = 0.0
        other_buckets = 0.0
        contention = 0.0
        for each in traffic:
            elements = weights.group_elements[each.group]
            buckets = weights.unit_counts[each.group]
            replicas = self.memory.replicas[each.group]
            copied_bytes += each.copied_bytes * elements
            remote_share = 1 - 1 / replicas.ranks
            sent = int(each.laps * (elements / buckets) * each.sent_bytes * remote_share)
            if sent:
                collective = Collective(replicas.process_group, sent, each.laps)
                seconds = rates.collective_seconds(collective)
                one_bucket += seconds
                other_buckets += seconds * (buckets - 1)
                contention += rates.contention_seconds(collective) * (buckets - 1)
        copying = copied_bytes / rates.machine.memory_bandwidth
        return copying + one_bucket + max(contention, other_buckets - pass_seconds)


@dataclass(frozen=True)
class PlannedChunk:
    """A chunk's parts, each with its plan. Its seconds are for one microbatch."""

    graphs: Sequence[Graph]
    parts: Sequence[Candidate]
    weights: ChunkWeights

    @cached_property
    def forward_seconds(self) -> float:
        return sum(graph.forward_seconds for graph in self.graphs)

    @cached_property
    def backward_seconds(self) -> float:
        """The backward pass, with recomputation, and with weight gradients even if deferred."""
        pairs = zip(self.graphs, self.parts, strict=True)
        return sum(graph.backward_seconds + part.seconds for graph, part in pairs)

    @cached_property
    def layers(self) -> list[Candidate]:
        """The plans of those parts that are layers."""
        pairs = zip(self.graphs, self.parts, strict=True)
        return [part for graph, part in pairs if graph.is_layer]


@dataclass(frozen=True)
class StepTime:
    """The seconds of one iteration under one plan."""

    schedule: Schedule
    rates: Rates
    memory: WeightMemory
    chunks: Sequence[PlannedChunk]
    # The size of a tensor that goes from one chunk to the next.
    hidden_bytes: int
    # Whether the embedding and the loss share the word table.
    is_tied: bool

    @cached_property
    def recompute_seconds(self) -> list[list[float]]:
        """For each chunk, the seconds of each layer's recomputation, last layer first."""
        return [[layer.seconds for layer in reversed(chunk.layers)] for chunk in self.chunks]

    def simulate(self, idle_recompute: IdleRecompute) -> Timing:
        """Return when each pass of the shortened schedule runs."""
        schedule = self.schedule.shortened()
        dependencies = schedule.dependencies
        if idle_recompute.passes:
            orders = [schedule.actions(stage, idle_recompute) for stage in range(schedule.stages)]
            dependencies = Dependencies(orders)

        computing = self._computing_seconds()
        data_parallel = self._data_parallel_seconds(schedule.microbatches)

        def seconds(action: Action) -> float:
            return computing.get((action.kind, action.chunk), 0) + data_parallel.get(action, 0.0)

        return dependencies.time(
            with_recomputation(seconds, self.recompute_seconds),
            self.rates.transfer_seconds(self.hidden_bytes),
        )

    def by_kind(self, timing: Timing) -> dict[str, float]:
        """Return how the busiest stage spends the step. The values add up to the step time."""
        stages = range(self.schedule.stages)
        busy = [self._busy_seconds(stage) for stage in stages]
        end = self._end_of_passes(timing, busy)

        busiest = max(busy, key=lambda seconds: sum(seconds.values()))
        alone = sum(busiest.values())
        # Where ranks share cores, each kind of work takes longer by the same factor.
        shared = max(alone, min(end, alone * self.rates.oversubscription))
        by_kind = {kind: seconds * shared / (alone or 1) for kind, seconds in busiest.items()}
        by_kind["pipeline"] = max(0.0, end - shared)

        # Clipping needs the global norm, so no stage starts its update before all have theirs.
        updates = []
        for stage in stages:
            elements = sum_by_group(chunk.weights.group_elements for chunk in self.chunks_of(stage))
            updates.append(update_seconds(self.rates, self.memory, elements))
        on_shared_cores = sum(updates) / len(stages) * self.rates.oversubscription
        by_kind["optimizer"] = max(*updates, on_shared_cores)
        return by_kind

    def microbatch_seconds(self, stage: int) -> float:
        """Return a stage's forward and backward time for one microbatch."""
        chunks = self.chunks_of(stage)
        return sum(chunk.forward_seconds + chunk.backward_seconds for chunk in chunks)

    def chunks_of(self, stage: int) -> list[PlannedChunk]:
        return [self.chunks[index] for index in self.schedule.chunks_of(stage)]

    def _computing_seconds(self) -> dict[tuple[ActionKind, int], float]:
        """Return the seconds of a pass by its kind and chunk, without recomputation."""
        schedule = self.schedule
        seconds = {}
        for index, chunk in enumerate(self.chunks):
            deferred = 0.0
            if schedule.defers(index):
                deferred = sum(graph.deferred_seconds for graph in chunk.graphs)
            backward = sum(graph.backward_seconds for graph in chunk.graphs) - deferred
            transfers = sum(schedule.crosses_stages(index, index + step) for step in (-1, 1))
            transferring = transfers * self.rates.machine.transfer_work_seconds
            seconds[ActionKind.FORWARD, index] = chunk.forward_seconds + transferring
            seconds[ActionKind.BACKWARD, index] = backward + transferring
            seconds[ActionKind.WEIGHT_GRAD, index] = deferred
        return seconds

    def _data_parallel_seconds(self, microbatches: int) -> dict[tuple, float]:
        """Return what gathers and reductions add to each action. Later stages wait for them.

        The keys are plain tuples, which equal the `Action` and are quicker to make.
        """
        schedule = self.schedule
        seconds: dict[tuple, float] = {}
        for chunk, data in enumerate(self._data_seconds):
            gathering = (
                ActionKind.GATHER if schedule.has_gather_action(chunk) else ActionKind.FORWARD
            )
            reducing = (
                ActionKind.REDUCE if schedule.has_reduce_action(chunk) else ActionKind.BACKWARD
            )
            for microbatch in range(microbatches):
                seconds[gathering, chunk, microbatch] = data.each_forward
                seconds[reducing, chunk, microbatch] = data.each_backward
            seconds[gathering, chunk, 0] += data.first_forward
            seconds[reducing, chunk, microbatches - 1] += data.last_backward
        return seconds

    @cached_property
    def _data_seconds(self) -> list[DataSeconds]:
        """For each chunk, what gathers and reductions add to its passes."""
        data_parallel = DataParallelTime(self.rates, self.memory)
        seconds = []
        for index, chunk in enumerate(self.chunks):
            # A gather or a reduction that is an action of its own overlaps no computing.
            forward = 0 if self.schedule.has_gather_action(index) else chunk.forward_seconds
            backward = 0 if self.schedule.has_reduce_action(index) else chunk.backward_seconds
            seconds.append(data_parallel.of_chunk(chunk.weights, forward, backward))
        return seconds

    def _busy_seconds(self, stage: int) -> dict[str, float]:
        """Return the seconds of all of a stage's passes, by what they are spent on."""
        microbatches = self.schedule.microbatches
        chunks = self.chunks_of(stage)
        waits = [self.rates.waits(graph) for chunk in chunks for graph in chunk.graphs]
        recompute = sum(sum(part.seconds for part in chunk.parts) for chunk in chunks)
        waited = {group: sum(wait[group] for wait in waits) for group in LAYER_GROUPS}
        compute = self.microbatch_seconds(stage) - sum(waited.values(), recompute)
        data = [self._data_seconds[index] for index in self.schedule.chunks_of(stage)]
        return {
            "compute": microbatches * float(compute),
            "recompute": microbatches * float(recompute),
            **{group: microbatches * float(seconds) for group, seconds in waited.items()},
            DATA: sum(each.total(microbatches) for each in data),
        }

    def _end_of_passes(self, timing: Timing, busy: Sequence[Mapping[str, float]]) -> float:
        """Return when all gradients are ready, in the whole schedule."""
        schedule = self.schedule
        repeated = schedule.repeated_seconds(timing)
        ends = [passes[-1].end + repeated for passes in timing.passes()]
        end = max(ends)
        if self.is_tied and schedule.stage_of(schedule.last_chunk) != 0:
            # The first and the last stage exchange their gradients of the word table.
            table_bytes = self.memory.master_bytes(self.chunks[-1].weights.group_table_elements)
            both_done = max(ends[0], ends[-1])
            end = max(end, both_done + self.rates.transfer_seconds(table_bytes))
        if self.rates.oversubscription > 1:
            work = sum(sum(seconds.values()) for seconds in busy)
            stages_at_once = schedule.stages / self.rates.oversubscription
            end = max(end, (work + _unused_capacity(timing, stages_at_once)) / stages_at_once)
        return end


def _unused_capacity(timing: Timing, stages_at_once: float) -> float:
    """Return the stage-seconds in which fewer stages have work than the cores could run."""
    changes = []
    for timed in chain(*timing.passes()):
        changes += [(timed.start, +1), (timed.end, -1)]
    running = 0
    unused = 0.0
    for (time, change), (next_time, _) in pairwise(sorted(changes)):
        running += change
        unused += max(0, stages_at_once - running) * (next_time - time)
    return unused


class PlannedStage(NamedTuple):
    """A stage, with the chosen candidate for each of its parts."""

    memory: StageMemory
    parts: list[Candidate]


@dataclass(frozen=True)
class Simulator:
    """Predicts any plan and any split of the layers, for one model, layout and schedule."""

    graphs: ModelGraphs
    schedule: Schedule
    memory: WeightMemory
    # Whether the embedding and the loss share the word table.
    is_tied: bool
    # What a device holds besides weights and activations.
    overhead_bytes: int
    rates: Rates = UNTIMED
    # The schedules at the run's other batch sizes. Predicted bytes are the most under any of them,
    # but seconds are those of `schedule`.
    other_schedules: tuple[Schedule, ...] = ()
    _stages: dict[tuple, StageMemory] = field(default_factory=dict, init=False)
    _baselines: dict[tuple[int, ...], Prediction] = field(default_factory=dict, init=False)
    _step_seconds: dict[Plan, float] = field(default_factory=dict, init=False)

    def stages(self, split: Sequence[int]) -> list[StageMemory]:
        """Return each stage's memory model, given the number of layers in each chunk.

        A stage with the same parts is the same object under every split, so it can key a cache.
        """
        ranges = layer_ranges(split)
        return [self._stage(index, ranges) for index in range(self.schedule.stages)]

    def predict(self, plan: Plan) -> Prediction:
        """Return the prediction for `plan`. Its baseline is the same split without recomputing."""
        plain = Plan((LayerPlan(),) * len(plan.layers), plan.split, self.schedule.name)
        if plan.split not in self._baselines:
            self._baselines[plan.split] = self._predict(plain)
        baseline = self._baselines[plan.split]
        if plan.layers == plain.layers:
            return baseline
        prediction = self._predict(plan)
        if plan.idle_recompute.passes:
            # Give the baseline's timelines the same steps, so that one picture can show both.
            pairs = zip(prediction.timelines, baseline.timelines, strict=True)
            timelines = [replace(timeline, parts=other.parts) for timeline, other in pairs]
            baseline = replace(baseline, timelines=timelines)
        return replace(prediction, baseline=baseline)

    def step_seconds(self, plan: Plan) -> float:
        """Return only the step time, which is quicker than a whole prediction."""
        if plan not in self._step_seconds:
            step = self._step_time(plan)
            by_kind = step.by_kind(step.simulate(plan.idle_recompute))
            self._step_seconds[plan] = sum(by_kind.values())
        return self._step_seconds[plan]

    def peak_bytes(self, plan: Plan) -> list[float]:
        """Return each stage's peak without idle recomputation."""
        stages = self._planned_stages(plan, self._step_time(plan))
        return [stage.memory.peak_bytes(stage.parts) for stage in stages]

    def with_idle_recompute(self, plan: Plan, limits: Sequence[float]) -> Plan:
        """Return `plan`, recomputing ahead wherever a stage waits for a gradient and has room.

        A stage may fill its limit in bytes, or the peak that it reaches anyway if that is higher.
        """
        step = self._step_time(plan)
        affordable: LayersByPass = {}
        for index, stage in enumerate(self._planned_stages(plan, step)):
            affordable |= self._affordable_layers(index, stage, step, limits[index])
        if not any(affordable.values()):
            return plan

        # Recomputing ahead never costs time. So simulate all that fits, and keep only what starts
        # before the gradient arrives.
        timing = step.simulate(self._idle_recompute(affordable))
        passes = list(chain(*with_holdings(timing, step.recompute_seconds)))
        arrivals = {
            (each.action.chunk, each.action.microbatch): each.arrival
            for each in passes
            if each.action.kind == ActionKind.BACKWARD
        }
        useful: LayersByPass = {}
        for each in passes:
            if each.action.kind == ActionKind.RECOMPUTE and each.recompute:
                key = each.action.chunk, each.action.microbatch
                if each.start < arrivals[key]:
                    useful[key] = each.rebuilt + 1
        return replace(plan, idle_recompute=self._idle_recompute(useful)) if useful else plan

    def _affordable_layers(
        self, index: int, stage: PlannedStage, step: StepTime, limit: float
    ) -> LayersByPass:
        """Return how many layers a stage has room to rebuild ahead of each backward pass."""
        schedule = self.schedule.shortened()
        limit = max(limit, stage.memory.peak_bytes(stage.parts))
        memory = IdleRecomputeMemory(stage.memory, stage.parts)
        most_layers = cache(partial(memory.most_layers, limit=limit))
        # A chunk waits for a gradient only if that comes from another stage.
        chunks = {
            chunk
            for chunk in schedule.chunks_of(index)
            if any(step.recompute_seconds[chunk]) and schedule.crosses_stages(chunk, chunk + 1)
        }
        passes = [action for action in schedule.orders[index] if action.is_pass]
        return {
            (action.chunk, action.microbatch): most_layers(state)
            for action, state in zip(passes, self._states_in_order[index], strict=True)
            if action.chunk in chunks and action.kind == ActionKind.BACKWARD
        }

    def _idle_recompute(self, layers_by_pass: LayersByPass) -> IdleRecompute:
        passes = tuple(
            PreparedPass(chunk, microbatch, layers)
            for (chunk, microbatch), layers in layers_by_pass.items()
            if layers
        )
        return IdleRecompute(self.schedule.shortened().microbatches, passes)

    def _predict(self, plan: Plan) -> Prediction:
        """Return a prediction that has no baseline yet."""
        schedule = self.schedule
        indices = range(schedule.stages)
        step = self._step_time(plan)
        timing = step.simulate(plan.idle_recompute)
        passes = with_holdings(timing, step.recompute_seconds)
        seconds_by_kind = step.by_kind(timing)

        stages = self._planned_stages(plan, step)
        any_defers = any(stage.memory.defers for stage in stages)
        ranges = layer_ranges(plan.split)
        timelines = []
        bytes_by_kind = []
        layer_indices = []
        for index, stage in enumerate(stages):
            rebuilt_layers = [
                each.rebuilt for each in passes[index] if each.action.kind != ActionKind.RECOMPUTE
            ]
            timeline = StageTimeline(
                stage=stage.memory,
                parts=stage.parts,
                passes=_with_recompute_states(self._states_in_order[index], rebuilt_layers),
                repeated=schedule.repeated_passes(index, plan.idle_recompute),
                repeated_microbatches=schedule.repeats * schedule.stages,
            )
            timelines.append(timeline)
            sizes = stage.memory.bytes_by_kind(stage.parts)
            if any_defers:
                sizes["deferred"] = stage.memory.most_deferred_bytes()
            bytes_by_kind.append(sizes)
            layer_indices.append([n for chunk in schedule.chunks_of(index) for n in ranges[chunk]])

        return Prediction(
            plan=plan,
            graphs=self.graphs,
            layers=[layer for chunk in step.chunks for layer in chunk.layers],
            layer_indices=layer_indices,
            activation_bytes=[sizes["activations"] for sizes in bytes_by_kind],
            peak_bytes=[timeline.peak_bytes() for timeline in timelines],
            bytes_by_kind=bytes_by_kind,
            microbatch_seconds=[step.microbatch_seconds(index) for index in indices],
            step_seconds=sum(seconds_by_kind.values()),
            seconds_by_kind=seconds_by_kind,
            timelines=timelines,
            passes=passes,
            chunk_stages=[schedule.stage_of(chunk) for chunk in range(len(step.chunks))],
        )

    def _step_time(self, plan: Plan) -> StepTime:
        """Cost each part under `plan`, and group the parts into their chunks."""
        graphs: dict[int, Sequence[Graph]] = {}
        weights: dict[int, ChunkWeights] = {}
        for index, stage in enumerate(self.stages(plan.split)):
            for own, chunk in enumerate(self.schedule.chunks_of(index)):
                graphs[chunk] = stage.chunks[own]
                weights[chunk] = stage.weights[own]
        in_order = sorted(graphs)
        all_graphs = [graph for chunk in in_order for graph in graphs[chunk]]
        # The embedding and the loss are never recomputed.
        candidates = iter(evaluate(all_graphs, [LayerPlan(), *plan.layers, LayerPlan()]))
        chunks = []
        for chunk in in_order:
            parts = list(islice(candidates, len(graphs[chunk])))
            chunks.append(PlannedChunk(graphs[chunk], parts, weights[chunk]))
        return StepTime(
            self.schedule, self.rates, self.memory, chunks, self.graphs.hidden_bytes, self.is_tied
        )

    def _planned_stages(self, plan: Plan, step: StepTime) -> list[PlannedStage]:
        stages = []
        for index, memory in enumerate(self.stages(plan.split)):
            parts = [part for chunk in step.chunks_of(index) for part in chunk.parts]
            stages.append(PlannedStage(memory, parts))
        return stages

    def _stage(self, index: int, ranges: Sequence[range]) -> StageMemory:
        """Return one stage's memory model, given the layers of every chunk in the model."""
        schedule = self.schedule
        chunks = schedule.chunks_of(index)
        graphs = tuple(self._graphs_of(chunk, ranges[chunk]) for chunk in chunks)
        if (index, graphs) in self._stages:
            return self._stages[index, graphs]

        weights = []
        for chunk, parts in zip(chunks, graphs, strict=True):
            has_embedding = chunk == 0
            has_head = chunk == schedule.last_chunk
            weights.append(
                ChunkWeights.of(parts, has_embedding, has_head, self.is_tied, self.memory.shards)
            )
        has_both_ends_apart = len(chunks) > 1 and {0, schedule.last_chunk} <= set(chunks)
        stage = StageMemory(
            chunks=graphs,
            weights=weights,
            states=self._distinct_states[index],
            memory=self.memory,
            hidden_bytes=self.graphs.hidden_bytes,
            overhead_bytes=self.overhead_bytes,
            defers=schedule.defers(chunks[0]),
            has_table_twice=self.is_tied and has_both_ends_apart,
        )
        self._stages[index, graphs] = stage
        return stage

    def _graphs_of(self, chunk: int, layers: range) -> tuple[Graph, ...]:
        """Return the graphs of a chunk's parts, if it has these layers."""
        graphs = self.graphs.layers[layers.start : layers.stop]
        if chunk == 0:
            graphs = (self.graphs.embedding, *graphs)
        if chunk == self.schedule.last_chunk:
            graphs = (*graphs, self.graphs.head)
        if self.schedule.defers(chunk):
            return tuple(graph.deferring for graph in graphs)
        return graphs

    @cached_property
    def _states_in_order(self) -> list[list[StageState]]:
        """For each stage, its state in each pass of the shortened schedule."""
        return stage_states(self.schedule.shortened())

    @cached_property
    def _distinct_states(self) -> list[list[StageState]]:
        """For each stage, the states that it has at any of the run's batch sizes.

        The largest batch need not hold the most, since a smaller one may have longer rounds.
        """
        others = dict.fromkeys(schedule.shortened() for schedule in self.other_schedules)
        others.pop(self.schedule.shortened(), None)
        by_schedule = [self._states_in_order, *map(stage_states, others)]
        return [list(dict.fromkeys(chain(*states))) for states in zip(*by_schedule, strict=True)]


def _with_recompute_states(
    states: list[StageState], rebuilt_layers: Sequence[int]
) -> list[StageState]:
    """Insert the states of the RECOMPUTE actions, given how many come before each pass."""
    if not any(rebuilt_layers):
        return states
    result: list[StageState] = []
    for state, layers in zip(states, rebuilt_layers, strict=True):
        result += [state.while_recomputing(rebuilt) for rebuilt in range(layers)]
        result.append(state._replace(rebuilt=layers) if layers else state)
    return result
