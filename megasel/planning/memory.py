"""The predicted memory of a pipeline stage.

A stage holds one or more chunks, and a chunk is a run of parts: layers, and perhaps the embedding
or the loss. What is live during a pass depends on the stage's state (`StageState`), and on what
each part keeps under its plan.

`StageMemory` turns each state into constraints for the solver. The predicted peak is the highest of
them. `IdleRecomputeMemory` adds what recomputing during a wait takes. The functions at the end give
a quick lower bound on the same peak, for the layout search.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megasel.pipeline.action import Action, ActionKind
from megasel.pipeline.schedule import Schedule
from megasel.pipeline.simulation import SimulatedAction, with_holdings
from megasel.planning.weight_memory import (
    ADAM_MOMENTS,
    ByGroup,
    ChunkWeights,
    Phase,
    WeightMemory,
    sum_by_group,
)
from megasel.recompute.candidates import pareto_front
from megasel.recompute.costs import Candidate, Peak, evaluate
from megasel.recompute.graph import BackwardStep, BytesByPass, Deferral, Graph
from megasel.recompute.plan import LayerPlan
from megasel.recompute.solver import Constraint, live_bytes

# Only these passes take a microbatch through each part of their chunk.
MICROBATCH_PASSES = (ActionKind.FORWARD, ActionKind.BACKWARD)
# A constraint has this value at each part that its pass does not visit, so it never binds there.
NOT_VISITED = -np.inf


class WeightState(NamedTuple):
    """The part of a `StageState` that decides the running chunk's weights and gradients."""

    kind: ActionKind
    own_chunk: int
    phase: Phase
    is_last_reduction: bool


class StageState(NamedTuple):
    """All that decides a stage's memory during one pass. Most passes repeat an earlier state.

    Each of the tuples has one entry for each of the stage's chunks.
    """

    kind: ActionKind
    # The index of the running chunk in those tuples.
    own_chunk: int
    # Whether this pass reduces the chunk's gradients for the last time in the iteration.
    is_last_reduction: bool
    phases: tuple[Phase, ...]
    # The other microbatches that wait for their backward pass.
    in_flight: tuple[int, ...]
    # The tensors on their way from one chunk to another.
    transfers: int
    # The other microbatches that wait for their weight gradients.
    deferred: tuple[int, ...]
    # The layers that idle recomputation has already rebuilt for the running microbatch.
    rebuilt: int = 0

    @classmethod
    def of(cls, running: SimulatedAction, microbatches: int) -> "StageState":
        """Return the state during a pass, given the iteration's number of microbatches."""
        kind = running.action.kind
        own = running.own_chunk
        # A chunk is finished once it has run a backward pass for each microbatch. Its deferred
        # weight gradients and its reduction count as further microbatches, until they have run.
        phases = tuple(
            Phase.after(in_flight + done, done, microbatches + deferred + is_unreduced)
            for in_flight, done, deferred, is_unreduced in zip(
                running.in_flight, running.done, running.deferred, running.unreduced, strict=True
            )
        )
        reducing_kind = ActionKind.REDUCE if running.unreduced[own] else ActionKind.BACKWARD
        is_last = kind == reducing_kind and running.done[own] >= microbatches - 1
        deferred = running.deferred
        if deferred[own] and kind in (ActionKind.BACKWARD, ActionKind.WEIGHT_GRAD):
            # The simulation counts the running microbatch too.
            deferred = _added_at(deferred, own, -1)
        return cls(
            kind=kind,
            own_chunk=own,
            is_last_reduction=is_last,
            phases=phases,
            in_flight=running.in_flight,
            transfers=running.transfers,
            deferred=deferred,
            rebuilt=running.rebuilt,
        )

    @classmethod
    def finished(cls, chunks: int) -> "StageState":
        """Return the state after the last pass, as if the stage waited for one more."""
        return cls(
            kind=ActionKind.FORWARD,
            own_chunk=0,
            is_last_reduction=False,
            phases=(Phase.FINISHED,) * chunks,
            in_flight=(0,) * chunks,
            transfers=0,
            deferred=(0,) * chunks,
        )

    @property
    def weight_state(self) -> WeightState:
        phase = self.phases[self.own_chunk]
        return WeightState(self.kind, self.own_chunk, phase, self.is_last_reduction)

    @property
    def has_idle_recomputation(self) -> bool:
        return self.rebuilt > 0 or self.kind == ActionKind.RECOMPUTE

    def while_recomputing(self, rebuilt: int) -> "StageState":
        """Return the state of a RECOMPUTE before this backward pass, after `rebuilt` others.

        The microbatch still waits then, and its gradient is on its way.
        """
        return self._replace(
            kind=ActionKind.RECOMPUTE,
            is_last_reduction=False,
            in_flight=_added_at(self.in_flight, self.own_chunk, 1),
            transfers=self.transfers + 1,
            rebuilt=rebuilt,
        )


def _added_at(counts: tuple[int, ...], index: int, change: int) -> tuple[int, ...]:
    """Return `counts` with `change` added to the entry at `index`."""
    return (*counts[:index], counts[index] + change, *counts[index + 1 :])


def stage_states(schedule: Schedule) -> list[list[StageState]]:
    """Return each stage's state during each of its passes.

    What a stage holds follows from the order of its actions, however long they take.
    """
    timing = schedule.dependencies.time(lambda _: 0)
    return [
        [StageState.of(running, schedule.microbatches) for running in passes]
        for passes in with_holdings(timing)
    ]


@dataclass(frozen=True, eq=False)
class StageMemory:
    """One stage's memory under any plan.

    Where a method takes `parts`, that is the chosen candidate for each of `graphs`.
    """

    # For each chunk, the graphs of its parts.
    chunks: Sequence[Sequence[Graph]]
    weights: Sequence[ChunkWeights]
    # Every state that the stage goes through, at any of the run's batch sizes.
    states: Sequence[StageState]
    memory: WeightMemory
    # The size of a tensor that goes from one chunk to the next.
    hidden_bytes: int
    # What the device holds besides weights and activations.
    overhead_bytes: int
    # Whether its backward passes leave the weight gradients to a WEIGHT_GRAD action.
    defers: bool = False
    # Whether two of its chunks hold a tied word table. Only one copy has optimizer state.
    has_table_twice: bool = False
    # Many states share the results in these two caches.
    _other_chunks_bytes: dict[tuple, int] = field(default_factory=dict, init=False)
    _weight_peaks: dict[WeightState, list] = field(default_factory=dict, init=False)

    @cached_property
    def graphs(self) -> list[Graph]:
        """The parts of all its chunks, in order."""
        return [graph for chunk in self.chunks for graph in chunk]

    @property
    def has_layers(self) -> bool:
        return any(graph.is_layer for graph in self.graphs)

    def parts_of(self, chunk: int) -> list[int]:
        """Return the indices in `graphs` of one chunk's parts."""
        return np.flatnonzero(self._chunk_of_part == chunk).tolist()

    @cached_property
    def elements(self) -> ByGroup:
        """The number of weight elements, with FSDP2's padding."""
        return sum_by_group(chunk.padded_group_elements for chunk in self.weights)

    @cached_property
    def static_bytes(self) -> int:
        """The bytes of master weights and optimizer state."""
        size = self.memory.static_bytes(self.elements)
        if self.has_table_twice:
            size -= ADAM_MOMENTS * self.memory.master_bytes(self.weights[-1].group_table_elements)
        return size

    @cached_property
    def activation_constraints(self) -> list[Constraint]:
        """The constraints on what the layers keep for backward, for `--activation-budget`."""
        is_layer = np.array([graph.is_layer for graph in self.graphs])
        constraints = []
        for chunk in range(len(self.chunks)):
            visited = np.where(is_layer & (self._chunk_of_part == chunk), 0, NOT_VISITED)
            in_flight_counts = {
                state.in_flight
                for state in self.states
                if state.own_chunk == chunk and state.kind in MICROBATCH_PASSES
            }
            for in_flight in _maximal_rows(in_flight_counts):
                by_part = in_flight[self._chunk_of_part] * is_layer
                constraints.append(Constraint(Peak.KEPT, by_part, visited))
        return constraints

    @cached_property
    def peak_constraints(self) -> list[Constraint]:
        """The constraints on all live bytes, for each pass that is the fullest under some plan."""
        # Passes with the same weight state differ only in what the stage holds around them. A row
        # describes that: first the surrounding bytes, and then each chunk's microbatches in flight.
        rows_by_state = defaultdict(set)
        for state in self.states:
            row = (self._surrounding_bytes(state), *state.in_flight)
            rows_by_state[state.weight_state].add(row)
        constraints = []
        for weight_state, rows in rows_by_state.items():
            fullest_rows = _maximal_rows(rows)
            for peak, weight_bytes in self._peaks_of(weight_state):
                for row in fullest_rows:
                    surrounding_bytes = row[0]
                    in_flight = row[1:][self._chunk_of_part]
                    constraints.append(
                        Constraint(peak, in_flight, weight_bytes + surrounding_bytes)
                    )
        return constraints

    def during(self, state: StageState) -> list[Constraint]:
        """Return the constraints on all live bytes during one pass, one for each of its peaks."""
        surrounding_bytes = self._surrounding_bytes(state)
        in_flight = np.array(state.in_flight)[self._chunk_of_part]
        return [
            Constraint(peak, in_flight, weight_bytes + surrounding_bytes)
            for peak, weight_bytes in self._peaks_of(state.weight_state)
        ]

    def before(self, state: StageState) -> Constraint:
        """Return the live bytes during the wait for a pass, as a constraint on the first part."""
        own = state.own_chunk
        size = self._surrounding_bytes(state)
        size += self.memory.resting_bytes(self.weights[own], state.phases[own])
        # Until the pass starts, its own microbatch waits like the others.
        in_flight = np.array(state.in_flight)
        if state.kind == ActionKind.BACKWARD:
            in_flight[own] += 1
        elif state.kind == ActionKind.WEIGHT_GRAD:
            size += self._deferred_per_microbatch[own]
        other_bytes = np.full(len(self.graphs), NOT_VISITED)
        other_bytes[0] = size
        return Constraint(Peak.DONE, in_flight[self._chunk_of_part], other_bytes)

    def peak_bytes(self, parts: Sequence[Candidate]) -> float:
        """Return the predicted peak, without idle recomputation."""
        return live_bytes(self.peak_constraints, parts).max()

    def activation_bytes(self, parts: Sequence[Candidate]) -> float:
        """Return the most that the layers keep for backward at any time."""
        return live_bytes(self.activation_constraints, parts).max(initial=0)

    def bytes_by_kind(self, parts: Sequence[Candidate]) -> dict[str, int]:
        """Return the most of each kind of memory at any time. They do not all peak together."""
        backward_bytes = []
        vocabulary_bytes = []
        for graph, part in zip(self.graphs, parts, strict=True):
            if graph.is_layer:
                backward_bytes.append(part.live_bytes[Peak.BACKWARD] - part.kept_bytes)
            else:
                vocabulary_bytes.append(max(part.live_bytes))
        master_bytes = self.memory.master_bytes(self.elements)
        gathered_bytes, gradient_bytes = self.memory.most_gathered_and_gradient_bytes(self.weights)
        transfers = max(state.transfers for state in self.states)
        return {
            "weights": master_bytes + gathered_bytes,
            "gradients": gradient_bytes,
            "optimizer": self.static_bytes - master_bytes,
            "activations": int(self.activation_bytes(parts)),
            "backward": max(backward_bytes, default=0),
            "vocabulary": max(vocabulary_bytes, default=0),
            "buffers": transfers * self.hidden_bytes + self.overhead_bytes,
        }

    def most_deferred_bytes(self) -> int:
        """Return the most bytes that wait for a WEIGHT_GRAD action at any time."""
        sizes = [
            self._deferred_bytes(state) + self._deferred_per_microbatch[state.own_chunk]
            for state in self.states
            if state.kind == ActionKind.WEIGHT_GRAD
        ]
        return max(sizes, default=0)

    @cached_property
    def _chunk_of_part(self) -> NDArray:
        """For each part, the index of its chunk."""
        return np.repeat(range(len(self.chunks)), [len(chunk) for chunk in self.chunks])

    def _surrounding_bytes(self, state: StageState) -> int:
        """Return all bytes but the activations, and the running chunk's weights and gradients."""
        key = state.own_chunk, state.phases
        if key not in self._other_chunks_bytes:
            self._other_chunks_bytes[key] = sum(
                self.memory.resting_bytes(self.weights[chunk], phase)
                for chunk, phase in enumerate(state.phases)
                if chunk != state.own_chunk
            )
        size = self.static_bytes + self.overhead_bytes + self._other_chunks_bytes[key]
        return size + state.transfers * self.hidden_bytes + self._deferred_bytes(state)

    def _deferred_bytes(self, state: StageState) -> int:
        """Return what the other microbatches hold for their weight gradients."""
        if not self.defers:
            return 0
        pairs = zip(state.deferred, self._deferred_per_microbatch, strict=True)
        return sum(microbatches * size for microbatches, size in pairs)

    @cached_property
    def _deferred_per_microbatch(self) -> list[int]:
        """For each chunk, what a backward pass leaves behind for its WEIGHT_GRAD action."""
        return [sum(self._deferral(graph).held_bytes for graph in chunk) for chunk in self.chunks]

    def _deferral(self, graph: Graph) -> Deferral:
        return graph.deferral if self.defers and graph.deferral else Deferral()

    def _peaks_of(self, state: WeightState) -> list[tuple[Peak, NDArray]]:
        """Return `_running_chunk_bytes` with an entry for each of the whole stage's parts."""
        if state not in self._weight_peaks:
            peaks = []
            for peak, chunk_bytes in self._running_chunk_bytes(state):
                stage_bytes = np.full(len(self.graphs), NOT_VISITED)
                stage_bytes[self._chunk_of_part == state.own_chunk] = chunk_bytes
                peaks.append((peak, stage_bytes))
            self._weight_peaks[state] = peaks
        return self._weight_peaks[state]

    def _running_chunk_bytes(
        self, state: WeightState
    ) -> Iterator[tuple[Peak, Sequence[float] | NDArray]]:
        """Yield each peak of a pass, with the chunk's bytes while the pass is in each of its parts.

        They are its weights, its gradients, and what this microbatch holds for a WEIGHT_GRAD.
        """
        weights = self.weights[state.own_chunk]
        deferrals = [self._deferral(graph) for graph in self.chunks[state.own_chunk]]
        held = np.array([deferral.held_bytes for deferral in deferrals])
        held_by_earlier_parts = held.cumsum() - held
        held_by_later_parts = held.sum() - held.cumsum()

        if state.kind in MICROBATCH_PASSES:
            peaks = self.memory.peaks(
                state.kind, weights, state.phase, state.is_last_reduction, self.hidden_bytes
            )
            for peak, sizes in peaks:
                if state.kind == ActionKind.FORWARD:
                    yield peak, sizes
                elif peak == Peak.DONE:
                    yield peak, sizes + held_by_later_parts + held
                else:
                    yield peak, sizes + held_by_later_parts
            return

        size = self.memory.resting_bytes(weights, state.phase)
        if state.kind == ActionKind.WEIGHT_GRAD:
            size += max(held_by_earlier_parts + [deferral.peak_bytes for deferral in deferrals])
        elif state.kind == ActionKind.GATHER:
            size = self.memory.during_forward(weights, state.phase)[0]
        elif state.kind == ActionKind.REDUCE:
            size = max(self.memory.around_backward(weights, is_first=False, is_last=True).at_input)
        # These passes take no microbatch through the chunk, so its first part stands for all.
        sizes = [NOT_VISITED] * len(deferrals)
        sizes[0] = size
        yield Peak.DONE, sizes


def _maximal_rows(rows: set[tuple[int, ...]]) -> NDArray:
    """Leave out each row that is nowhere higher than some other row."""
    table = np.array(list(rows))
    return table[pareto_front(-table)]


class _RebuiltLayer(NamedTuple):
    """What a layer holds beyond its plan, if it is recomputed ahead of its backward pass."""

    while_recomputing: int
    # Afterwards, at each `Peak`.
    afterwards: NDArray

    @classmethod
    def of(cls, graph: Graph, planned: Candidate) -> "_RebuiltLayer":
        # Rebuilding a layer is like a backward pass that reads all saved values at once.
        reads_all = BackwardStep(
            reads=tuple(graph.saved),
            start_bytes=BytesByPass(),
            peak_bytes=BytesByPass(),
            releases=(),
        )
        (rebuilding,) = evaluate([replace(graph, backward=(reads_all,))], [planned.plan])
        (plain,) = evaluate([graph], [LayerPlan()])
        return cls(
            while_recomputing=max(0, rebuilding.live_bytes[Peak.BACKWARD] - planned.kept_bytes),
            afterwards=np.subtract(plain.live_bytes, planned.live_bytes).clip(0),
        )


class AddedBytes(NamedTuple):
    """What idle recomputation adds to a stage's memory around one pass."""

    # During the wait before the pass.
    before: float
    # During the pass, as [peak, part], in the order of `StageMemory.during`.
    during: NDArray


@dataclass(frozen=True, eq=False)
class IdleRecomputeMemory:
    """The memory that a stage takes to recompute layers while it waits for their gradient.

    Once a layer has been rebuilt, it holds and does what it would without recomputation.
    """

    stage: StageMemory
    parts: Sequence[Candidate]
    _added: dict[tuple, AddedBytes] = field(default_factory=dict, init=False)

    def most_layers(self, backward: StageState, limit: float) -> int:
        """Return how many layers can be rebuilt ahead of a backward pass, within `limit` bytes."""
        while_waiting = self._planned_bytes(backward.while_recomputing(0))
        while_in_backward = self._planned_bytes(backward)
        layers = len(self._layers_last_first[backward.own_chunk])
        for rebuilt in range(layers):
            recomputing = self.added_bytes(backward.while_recomputing(rebuilt)).during
            afterwards = self.added_bytes(backward._replace(rebuilt=rebuilt + 1)).during
            peak = max((while_waiting + recomputing).max(), (while_in_backward + afterwards).max())
            if peak > limit:
                return rebuilt
        return layers

    def peak_bytes(self, state: StageState) -> int:
        """Return the peak of one pass, with the layers that have been rebuilt for it."""
        return int((self._planned_bytes(state) + self.added_bytes(state).during).max())

    def added_bytes(self, state: StageState) -> AddedBytes:
        """Return what the rebuilt layers add to `StageMemory.before` and `StageMemory.during`."""
        key = state.weight_state, state.rebuilt
        if key not in self._added:
            self._added[key] = self._count_added_bytes(state)
        return self._added[key]

    def _count_added_bytes(self, state: StageState) -> AddedBytes:
        peaks = [constraint.peak for constraint in self.stage.during(state)]
        during = np.zeros((len(peaks), len(self.parts)))
        if not state.has_idle_recomputation:
            return AddedBytes(0, during)

        layers = self._layers_last_first[state.own_chunk]
        rebuilt = layers[: state.rebuilt]
        kept = np.zeros(len(self.parts))
        for part in rebuilt:
            kept[part] = self._rebuilt[part].afterwards[Peak.KEPT]
        if state.kind == ActionKind.RECOMPUTE:
            next_layer = layers[state.rebuilt]
            during[:] = kept.sum() + self._rebuilt[next_layer].while_recomputing
        else:
            # Backward has freed the layers that it has left, so only the earlier ones count.
            during[:] = kept.cumsum() - kept
            for part in rebuilt:
                during[:, part] += self._rebuilt[part].afterwards[peaks]
        return AddedBytes(kept.sum(), during)

    def _planned_bytes(self, state: StageState) -> NDArray:
        return live_bytes(self.stage.during(state), self.parts)

    @cached_property
    def _layers_last_first(self) -> list[list[int]]:
        """For each chunk, the parts that are layers, in the order in which they are rebuilt."""
        stage = self.stage
        return [
            [part for part in reversed(stage.parts_of(chunk)) if stage.graphs[part].is_layer]
            for chunk in range(len(stage.chunks))
        ]

    @cached_property
    def _rebuilt(self) -> list[_RebuiltLayer]:
        """What rebuilding adds in each part. Parts with the same graph and plan share an entry."""
        pairs = list(zip(self.stage.graphs, self.parts, strict=True))
        distinct = {pair: _RebuiltLayer.of(*pair) for pair in set(pairs)}
        return [distinct[pair] for pair in pairs]


# What follows is a lower bound on `StageMemory.peak_bytes`. It needs only the number of each
# chunk's weights, and it counts neither buffers nor what a pass takes while it runs.


class ChunkState(NamedTuple):
    """What a stage holds of one chunk between two passes."""

    # The microbatches that wait for their backward pass.
    in_flight: int
    # The microbatches that wait for their weight gradients.
    deferred: int
    phase: Phase


# The state of each of a stage's chunks at one time.
Moment = list[ChunkState]


def fullest_moments(schedule: Schedule, stage: int) -> list[Moment]:
    """Return the last moment with the most microbatches in flight, and the one a pass later."""
    passes = schedule.passes(stage)
    change = {ActionKind.FORWARD: 1, ActionKind.BACKWARD: -1}
    in_flight = list(accumulate(change.get(action.kind, 0) for action in passes))
    count = len(passes) - in_flight[::-1].index(max(in_flight))
    return [_moment_after(passes[:end], schedule, stage) for end in (count, count + 1)]


def _moment_after(passes: Sequence[Action], schedule: Schedule, stage: int) -> Moment:
    done = Counter((action.kind, action.chunk) for action in passes)
    moment = []
    for chunk in schedule.chunks_of(stage):
        forwards = done[ActionKind.FORWARD, chunk]
        backwards = done[ActionKind.BACKWARD, chunk]
        finished = done[ActionKind.WEIGHT_GRAD, chunk] if schedule.defers(chunk) else backwards
        phase = Phase.after(forwards, finished, schedule.microbatches)
        moment.append(ChunkState(forwards - backwards, backwards - finished, phase))
    return moment


def weight_bytes_at(moment: Moment, memory: WeightMemory, elements: Sequence[ByGroup]) -> int:
    """Return the bytes of weights, gradients and optimizer state in chunks of these sizes."""
    size = 0
    for chunk, count in zip(moment, elements, strict=True):
        size += memory.least_chunk_bytes(count, chunk.phase)
    return size


def least_weight_bytes(memory: WeightMemory, elements: ByGroup, microbatches: int) -> int:
    """Return what `weight_bytes_at` reaches under every schedule, for a stage of this size."""
    # A single microbatch's gradients are reduced as they come.
    phase = Phase.HAS_GRADIENTS if microbatches > 1 else Phase.HAS_WEIGHTS
    return weight_bytes_at([ChunkState(1, 0, phase)], memory, [elements])
