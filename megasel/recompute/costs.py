"""What a layer keeps, how high it peaks and how long it recomputes under a plan.

All of that follows from the lifetime of each value. The search for candidates tries thousands of
plans, so they are simulated together, and every array here has one row for each plan.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megasel.recompute.graph import BackwardStep, Graph, Op, Value
from megasel.recompute.plan import Choice, LayerPlan

# The tick of an event that does not happen. It is earlier than every real tick.
NO_TICK = -1


class Peak(IntEnum):
    """The phases of a microbatch's life in a layer. Each has its own peak of live bytes."""

    FORWARD = 0
    # Between the forward pass and the backward pass.
    KEPT = 1
    BACKWARD = 2
    # The iteration's first backward pass, which also allocates the weights' gradients.
    FIRST_BACKWARD = 3
    # After backward. The layer holds nothing itself, but it may have had to rebuild earlier layers.
    DONE = 4


class Candidate(NamedTuple):
    """A layer's plan, with its costs for one microbatch."""

    plan: LayerPlan
    # The ops that really run again. A plan may also list ops whose results nobody reads.
    replayed: frozenset[str]
    # The time that those ops take.
    seconds: float
    # The layer's live bytes, indexed by `Peak`.
    live_bytes: tuple[int, ...]

    @classmethod
    def of(cls, graph: Graph, is_replayed: NDArray, live_bytes: NDArray) -> "Candidate":
        """Return the candidate that recomputes exactly the ops that `is_replayed` marks."""
        ops = [op for op, replays in zip(graph.ops, is_replayed, strict=True) if replays]
        plan = LayerPlan.of(op.name for op in ops)
        seconds = sum(op.seconds for op in ops)
        return cls(plan, plan.recompute, seconds, tuple(live_bytes.tolist()))

    @property
    def kept_bytes(self) -> int:
        return self.live_bytes[Peak.KEPT]


class Simulation(NamedTuple):
    """The outcome of many plans for the same consecutive layers."""

    # By [plan, op]: whether the op really runs again.
    is_replayed: NDArray
    # By [plan, layer, Peak].
    live_bytes: NDArray


def evaluate(graphs: Sequence[Graph], plans: Sequence[LayerPlan]) -> list[Candidate]:
    """Return the costs of consecutive layers under their plans.

    A layer that drops its output is rebuilt together with the next one, so such a group of layers
    is simulated as a whole.
    """
    candidates: list[Candidate] = []
    group: list[tuple[Graph, LayerPlan]] = []
    for graph, plan in zip(graphs, plans, strict=True):
        group.append((graph, plan))
        if graph.ops[-1].name not in plan.recompute:
            candidates += _evaluate_group(tuple(group))
            group.clear()
    if group:
        candidates += _evaluate_group(tuple(group))
    return candidates


# A planner asks for the same few plans under each split and schedule that it tries.
@lru_cache(maxsize=1024)
def _evaluate_group(group: tuple[tuple[Graph, LayerPlan], ...]) -> list[Candidate]:
    choices = [plan.choice(op.name) for graph, plan in group for op in graph.ops]
    simulation = simulate_plans(
        [graph for graph, _ in group],
        recomputes=np.array([[choice is not Choice.KEEP for choice in choices]]),
        keeps_internals=np.array([choice is Choice.RECOMPUTE_OUTPUT for choice in choices]),
    )
    candidates = []
    first_op = 0
    for layer, (graph, plan) in enumerate(group):
        is_replayed = simulation.is_replayed[0, first_op : first_op + len(graph.ops)]
        candidate = Candidate.of(graph, is_replayed, simulation.live_bytes[0, layer])
        candidates.append(candidate._replace(plan=plan))
        first_op += len(graph.ops)
    return candidates


def simulate_plans(
    graphs: Sequence[Graph], recomputes: NDArray, keeps_internals: NDArray | bool = False
) -> Simulation:
    """Simulate one microbatch's passes through consecutive layers, under many plans at once.

    The layers' ops are numbered throughout. `recomputes[plan, op]` says whether the op's results
    are dropped, and `keeps_internals[op]` exempts its internals from that.
    """
    group = _Group(graphs)
    backward = _BackwardPass(group, recomputes, keeps_internals)
    live_bytes = np.zeros((len(recomputes), len(graphs), len(Peak)), int)
    for layer, (graph, columns) in enumerate(zip(graphs, group.columns, strict=True)):
        kept_bytes = {value: backward.kept_bytes[:, column] for value, column in columns.items()}
        live_bytes[:, layer, Peak.FORWARD] = _forward_peak(graph, kept_bytes)
        # A layer's output counts as the input of the next layer.
        own_columns = [column for column in columns.values() if column != columns[graph.output]]
        live_bytes[:, layer, Peak.KEPT] = backward.kept_bytes[:, own_columns].sum(axis=1)

    # The backward pass counts the whole group, but a layer's figures leave out the earlier layers.
    kept = live_bytes[..., Peak.KEPT]
    kept_earlier = kept.cumsum(axis=1) - kept
    backward_peaks = backward.peaks() - kept_earlier[..., None]
    live_bytes[..., [Peak.BACKWARD, Peak.FIRST_BACKWARD]] = backward_peaks
    if len(graphs) > 1:
        live_bytes[:, 1:, Peak.DONE] = backward.live_between_layers() - kept_earlier[:, 1:]
    return Simulation(backward.is_replayed, live_bytes)


def _forward_peak(graph: Graph, kept_bytes: dict[Value, NDArray]) -> NDArray:
    """Return a layer's peak in the forward pass under each plan.

    A value is live until its last reader has run. After that, only its `kept_bytes` remain.
    """
    last_reader = {value: op for op in graph.ops for value in op.inputs}
    # The caller holds the input throughout.
    last_reader.pop(graph.input, None)
    live = np.full_like(kept_bytes[graph.input], graph.input.bytes)
    peak = live
    for op in graph.ops:
        peak = np.maximum(peak, live + op.running_bytes)
        live = live + op.output_bytes + kept_bytes[op.internals]
        for value in set(op.inputs):
            if last_reader.get(value) is op:
                live = live - value.bytes + kept_bytes[value]
    return peak


class _GroupOp(NamedTuple):
    """An op, with the columns of its values."""

    op: Op
    inputs: list[int]
    internals: int
    # The internals and all outputs.
    results: slice


class _GroupStep(NamedTuple):
    """A step of the backward pass, with the index of its layer."""

    step: BackwardStep
    layer: int


class _Group:
    """Consecutive layers as one sequence of ops, with an array column for each value."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self.graphs = graphs
        # By column.
        self.sizes = [graphs[0].input.bytes]
        # By layer. A layer's input shares its column with the output of the layer before.
        self.columns: list[dict[Value, int]] = []
        self.ops: list[_GroupOp] = []
        input_column = 0
        for graph in graphs:
            columns = {graph.input: input_column}
            for op in graph.ops:
                self._add_op(op, columns)
            self.columns.append(columns)
            input_column = columns[graph.output]

        # In the order in which they run, from the last layer to the first.
        self.steps: list[_GroupStep] = []
        for layer in reversed(range(len(graphs))):
            self.steps += [_GroupStep(step, layer) for step in graphs[layer].backward]

    def _add_op(self, op: Op, columns: dict[Value, int]) -> None:
        first = len(self.sizes)
        for value in op.results:
            columns[value] = len(self.sizes)
            self.sizes.append(value.bytes)
        inputs = [columns[value] for value in op.inputs]
        self.ops.append(_GroupOp(op, inputs, columns[op.internals], slice(first, len(self.sizes))))


class _BackwardPass:
    """The backward pass through a group, and when it rebuilds and frees each value.

    A dropped value is rebuilt when backward first reads it, after the dropped values that its op
    reads. A value is freed once neither backward nor an op that has yet to run again needs it.

    Time runs in ticks. Each step of backward has one tick for each op that may be replayed before
    it, and then one tick for itself. A value is live at the ticks with rebuilt < tick <= freed.
    """

    def __init__(self, group: _Group, recomputes: NDArray, keeps_internals: NDArray | bool) -> None:
        self._group = group
        self._ticks_per_step = len(group.ops) + 1
        # The step of whatever is never read or never replayed. It is later than every real step.
        self._never = len(group.steps)
        self._step_ticks = np.arange(1, len(group.steps) + 1) * self._ticks_per_step - 1

        # By [plan, value].
        shape = (len(recomputes), len(group.sizes))
        self._first_read_step = np.full(shape, self._never)
        self._rebuilt_tick = np.full(shape, NO_TICK)
        self._freed_tick = np.full(shape, NO_TICK)
        self._is_dropped = np.zeros(shape, bool)
        # By [plan, op].
        self.is_replayed = np.zeros_like(recomputes)
        self._replay_step = np.zeros(recomputes.shape, int)

        self._mark_dropped(recomputes, keeps_internals)
        self._add_reads_of_autograd()
        # A replay reads the results of earlier ops, so those are scheduled after it.
        for index in reversed(range(len(group.ops))):
            self._schedule_replay(index)

        # By [plan, value]: its size, or 0 if it is never live during backward.
        self._held_bytes = np.array(group.sizes) * (self._rebuilt_tick < self._freed_tick)
        # By [plan, value]: its size, or 0 if it is not kept from the forward pass.
        self.kept_bytes = self._held_bytes * ~self._is_dropped

    def _mark_dropped(self, recomputes: NDArray, keeps_internals: NDArray | bool) -> None:
        # The first column is the group's input. The results of each op follow in order.
        result_counts = [len(each.op.results) for each in self._group.ops]
        self._is_dropped[:, 1:] = np.repeat(recomputes, result_counts, axis=1)
        internals = [op.internals for op in self._group.ops]
        self._is_dropped[:, internals] &= np.logical_not(keeps_internals)

    def _add_reads_of_autograd(self) -> None:
        """Note when autograd first reads and releases each saved value. No plan changes that."""
        group = self._group
        # A saved value that no step releases outlives the pass.
        after_the_pass = (self._never + 1) * self._ticks_per_step
        for graph, columns in zip(group.graphs, group.columns, strict=True):
            self._freed_tick[:, [columns[value] for value in graph.saved]] = after_the_pass
        for index, (step, layer) in enumerate(group.steps):
            columns = group.columns[layer]
            for value in step.reads:
                column = columns[value]
                self._first_read_step[:, column] = min(self._first_read_step[0, column], index)
            for value in step.releases:
                self._freed_tick[:, columns[value]] = self._step_ticks[index]

    def _schedule_replay(self, index: int) -> None:
        """Work out whether and when an op runs again, and keep its inputs live until then."""
        op = self._group.ops[index]
        is_awaited = self._is_dropped[:, op.results] & (self._freed_tick[:, op.results] != NO_TICK)
        is_replayed = is_awaited.any(axis=1)
        step = np.where(is_awaited, self._first_read_step[:, op.results], self._never).min(axis=1)
        tick = np.where(is_replayed, step * self._ticks_per_step + index, NO_TICK)

        self.is_replayed[:, index] = is_replayed
        self._replay_step[:, index] = step
        self._rebuilt_tick[:, op.results] = np.where(is_awaited, tick[:, None], NO_TICK)
        for column in op.inputs:
            self._first_read_step[:, column] = np.minimum(self._first_read_step[:, column], step)
            self._freed_tick[:, column] = np.maximum(self._freed_tick[:, column], tick)

    def peaks(self) -> NDArray:
        """Return the most live bytes in each layer's steps, by [plan, layer, pass].

        The two passes are those of a `BackwardStep`: a later pass, and the iteration's first.
        """
        group = self._group
        plan_count, op_count = self.is_replayed.shape
        # A last entry stands for the step of the ops that are never replayed.
        layer_of_step = np.array([*(layer for _, layer in group.steps), 0])
        start_bytes = np.array([*(step.start_bytes for step, _ in group.steps), (0, 0)])
        peak_bytes = np.array([step.peak_bytes for step, _ in group.steps])
        running_bytes = np.array([each.op.running_bytes for each in group.ops])

        replay_ticks = self._replay_step * self._ticks_per_step + np.arange(op_count)
        step_ticks = np.tile(self._step_ticks, (plan_count, 1))
        live = self._live_at(np.hstack([replay_ticks, step_ticks]))
        in_steps = live[:, op_count:, None] + peak_bytes
        in_replays = (live[:, :op_count] + running_bytes) * (self._replay_step < self._never)
        in_replays = in_replays[..., None] + start_bytes[self._replay_step]

        peaks = np.zeros((plan_count, len(group.graphs), 2), int)
        for layer in range(len(group.graphs)):
            own_steps = np.flatnonzero(layer_of_step[:-1] == layer)
            peaks[:, layer] = in_steps[:, own_steps].max(axis=1, initial=0)
        # A replay counts for the layer whose step waits for it, and that depends on the plan.
        plans = np.arange(plan_count)[:, None]
        np.maximum.at(peaks, (plans, layer_of_step[self._replay_step]), in_replays)
        return peaks

    def live_between_layers(self) -> NDArray:
        """Return the live bytes when backward has left each layer, by [plan, layer - 1].

        The first layer has no entry, since nothing of the group is live after it.
        """
        last_step = {layer: index for index, (_, layer) in enumerate(self._group.steps)}
        steps = [last_step[layer] for layer in range(1, len(self._group.graphs))]
        ticks = self._step_ticks[steps] + 1
        return self._live_at(np.tile(ticks, (len(self.is_replayed), 1)))

    def _live_at(self, ticks: NDArray) -> NDArray:
        """Return the bytes of the values that are live at each of `ticks`, by [plan, tick]."""
        # The ticks that are asked for join the changes as changes of 0 bytes, and a running sum in
        # order of time then gives their answers. The sort is stable, so they come first in a tie.
        times = np.hstack([ticks, self._rebuilt_tick, self._freed_tick])
        changes = np.hstack([np.zeros_like(ticks), self._held_bytes, -self._held_bytes])
        order = times.argsort(axis=1, kind="stable")
        live_in_order = np.take_along_axis(changes, order, axis=1).cumsum(axis=1)
        live = np.empty_like(changes)
        np.put_along_axis(live, order, live_in_order, axis=1)
        return live[:, : ticks.shape[1]]
