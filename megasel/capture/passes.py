"""Following the blocks' calls from a forward pass to its backward pass, and planning for them."""

import itertools
import math
import os
import weakref
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import register_multi_grad_hook

from megasel.capture.meter import CpuMeter, CudaMeter
from megasel.capture.recorder import Trial
from megasel.config.sizes import format_size, size_argument
from megasel.device.memory import usable_bytes
from megasel.recompute.allocations import storages_in
from megasel.recompute.costs import Candidate, Peak, evaluate
from megasel.recompute.graph import Graph
from megasel.recompute.plan import LayerPlan
from megasel.recompute.solver import HEADROOM, Constraint, Solver, live_bytes
from megasel.torch_private import is_in_backward


@dataclass(eq=False)
class Recording:
    """What is known of one block, for one kind of call."""

    block: str
    # For each tensor among its arguments: all elements, and those of one sample.
    sizes: list[int]
    # None until its first backward pass, and for good if there is a `reason` against a plan.
    trial: Trial | None = None
    reason: str = ""
    # None until a pass with this recording has been planned.
    chosen: Candidate | None = None
    # Whether something else holds the block's output until backward, as the next block does.
    others_keep_output: bool = False
    # Calls with larger arguments than were recorded.
    larger_calls: int = 0


@dataclass(eq=False)
class _Call:
    recording: Recording
    outputs: list[weakref.ref[UntypedStorage]]
    # While memory is measured: the live bytes when its backward starts, and the peak of whatever
    # ran between its forward and its backward, other than blocks that a plan can change.
    backward_bytes: int = 0
    later_peak: int = 0


@dataclass
class Passes:
    """A pass starts with the first call after a backward pass, or with no call in flight."""

    model: nn.Module
    activation_budget: float | None
    memory_budget: int | Literal["auto"] | None
    # The latest pass that was planned, and with a memory budget its predicted peak.
    planned: list[Recording] = field(default_factory=list)
    peak_bytes: int | None = None

    def __post_init__(self) -> None:
        # The hook on a call's output keeps it here, for as long as its graph lives.
        self._in_flight = weakref.WeakValueDictionary[int, _Call]()
        self._numbers = itertools.count()
        self._in_backward: list[_Call] | None = None
        self._latest: _Call | None = None
        self._meter: CpuMeter | CudaMeter | None = None
        self._is_measuring = self._wants_measuring = False
        # The highest peak of the measured pass, the resting bytes at its start, and their most.
        self._highest = self._resting = self._most_resting = 0
        # The most calls in flight that a memory budget was planned for.
        self._most_calls = 0
        self._with_plans = weakref.WeakSet[Recording]()

    def plan_for(self, recording: Recording | None, device: torch.device) -> frozenset[str] | None:
        """Call before each block. None means: checkpoint it whole."""
        # Frozen blocks at the start of a measured pass leave no call in flight.
        is_starting = self._is_measuring and self._latest is None
        if self._in_backward is not None or not (self._in_flight or is_starting):
            self.finish()
            self._start(recording, device)
        if self._is_measuring:
            self._note_peak(self._latest)
            return None
        if recording and not recording.trial:
            return None
        is_extra = self.memory_budget is not None and len(self._in_flight) >= self._most_calls
        if recording is None or recording.chosen is None or is_extra:
            self._wants_measuring = True
            return None
        return recording.chosen.replayed

    def follow(self, recording: Recording, outputs: list[Tensor]) -> None:
        """Call after each block that has outputs which need a gradient."""
        call = self._in_flight[next(self._numbers)] = _Call(
            recording, list(map(weakref.ref, storages_in(outputs)))
        )
        register_multi_grad_hook(outputs, partial(self._enter_backward, call), mode="any")
        if self._is_measuring:
            self._note_peak(None)
            self._latest = call

    def finish(self) -> None:
        """End the measurement, and plan if the last pass had a block without a plan."""
        calls, self._in_backward = self._in_backward or [], None
        was_measured = self._is_measuring
        self.stop_measuring()
        calls_with_trials = [call for call in calls if call.recording.trial]
        if self.memory_budget is None:
            if any(call.recording.chosen is None for call in calls_with_trials):
                self._plan_activations([call.recording for call in calls_with_trials])
        elif was_measured and calls_with_trials and not self._has_grown():
            self._plan_memory(calls)

    def stop_measuring_between_steps(self) -> None:
        """Call before a block that runs without gradients, as in an evaluation."""
        if self._is_measuring and self._in_backward is not None and not is_in_backward():
            self.finish()

    def stop_measuring(self) -> None:
        if self._is_measuring and self._meter:
            self._note_peak(None)
            self._meter.stop()
        self._is_measuring, self._latest = False, None

    def _start(self, first: Recording | None, device: torch.device) -> None:
        if self.memory_budget is None:
            return
        if self._meter is None:
            self._meter = CudaMeter(device) if device.type == "cuda" else CpuMeter(self.model)
            if self.memory_budget == "auto":
                ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
                self.memory_budget = usable_bytes(device, ranks)
        if self._has_grown():
            self._wants_measuring = True
            for recording in self._with_plans:
                recording.chosen = None
        if first is None or self._wants_measuring or (first.trial and first.chosen is None):
            self._meter.start()
            self._is_measuring, self._wants_measuring, self._highest = True, False, 0
            self._resting = self._meter.resting_bytes()
            self._most_resting = max(self._most_resting, self._resting)

    def _has_grown(self) -> bool:
        """Whether the resting bytes have taken over half of the room that a plan leaves."""
        assert self._meter
        assert isinstance(self.memory_budget, int)
        return self._meter.resting_bytes() > self._most_resting + self.memory_budget * HEADROOM / 2

    def _enter_backward(self, call: _Call, _gradient: Tensor | None) -> None:
        is_first = self._in_backward is None
        if is_first:
            self._in_backward = list(self._in_flight.values())
            self._in_flight.clear()
            for each in self._in_backward:
                each.recording.others_keep_output = all(s() is not None for s in each.outputs)
        if self._is_measuring and self._meter:
            follows_a_plan = not is_first and self._latest and self._latest.recording.trial
            self._note_peak(None if follows_a_plan else call)
            call.backward_bytes, self._latest = self._meter.live_bytes(), call

    def _note_peak(self, after: _Call | None) -> None:
        assert self._meter
        peak = self._meter.take_peak()
        self._highest = max(self._highest, peak)
        if after:
            after.later_peak = max(after.later_peak, peak)

    def _plan_activations(self, recordings: list[Recording]) -> None:
        assert self.activation_budget is not None
        graphs, solver = _graphs(recordings), Solver()
        plain = sum(each.kept_bytes for each in evaluate(graphs, [LayerPlan()] * len(graphs)))
        budget = [Constraint.alone(Peak.KEPT, len(graphs), max(1, self.activation_budget * plain))]
        chosen = solver.fastest(graphs, budget)
        if chosen is None:
            least = live_bytes(budget, solver.leanest(graphs, budget)).max() / plain
            cause = "each block must keep its input"
            if least > 0.99:
                cause = "the blocks keep nothing but their inputs (is their own checkpointing on?)"
            raise ValueError(
                f"activation_budget={self.activation_budget:g} cannot be met, since {cause}; the "
                f"smallest that can is {math.ceil(least * 1e3) / 1e3:g}"
            )
        self._adopt(recordings, graphs, chosen)

    def _plan_memory(self, calls: list[_Call]) -> None:
        """In the measured pass each block kept its input, so all other bytes are known."""
        assert isinstance(self.memory_budget, int)
        recordings = [call.recording for call in calls if call.recording.trial]
        graphs, solver = _graphs(recordings), Solver()
        in_backward, later = np.full((2, len(graphs)), -np.inf)
        index, inputs, growth = -1, 0, self._most_resting - self._resting
        for call in calls:
            if call.recording.trial:
                index += 1
                inputs += graphs[index].input_bytes
                in_backward[index] = max(0, call.backward_bytes - inputs) + growth
            if index >= 0:
                later[index] = max(later[index], call.later_peak - inputs + growth, 0)
        limit, none = self.memory_budget / (1 + HEADROOM), np.zeros(len(graphs))
        budget = [
            Constraint(Peak.BACKWARD, none, in_backward, limit),
            Constraint(Peak.KEPT, none, later, limit),
        ]
        chosen = solver.fastest(graphs, budget)
        if chosen is None or self._highest > self.memory_budget:
            least = max(self._highest, live_bytes(budget, solver.leanest(graphs, budget)).max())
            raise ValueError(
                f"memory_budget={format_size(self.memory_budget)} cannot be met; the smallest that "
                f"can is {size_argument(math.ceil(least * (1 + HEADROOM)))}. A smaller batch or "
                "shorter sequences would need less"
            )
        self._most_calls = max(self._most_calls, len(calls))
        self.peak_bytes = int(max(self._highest, live_bytes(budget, chosen).max()))
        self._adopt(recordings, graphs, chosen)

    def _adopt(
        self, recordings: list[Recording], graphs: list[Graph], chosen: list[Candidate]
    ) -> None:
        """A block that is called several times takes the leanest of its candidates."""
        by_size = sorted(
            zip(recordings, graphs, chosen, strict=True), key=lambda r: -r[2].kept_bytes
        )
        for recording, graph, candidate in by_size:
            assert recording.trial
            recording.trial.graph, recording.chosen = graph, candidate
        self._with_plans.update(recordings)
        self.planned = recordings


def _graphs(recordings: list[Recording]) -> list[Graph]:
    """Blocks that did the same share one graph, with the best time that any had for each op."""
    graphs = [recording.trial.graph for recording in recordings if recording.trial]
    keys = [(tuple(replace(op, seconds=0) for op in g.ops), g.saved, g.backward) for g in graphs]
    alike: dict[Any, list[Graph]] = {}
    for key, graph in zip(keys, graphs, strict=True):
        alike.setdefault(key, []).append(graph)
    shared = {}
    for key, group in alike.items():
        by_op = zip(*(graph.ops for graph in group), strict=True)
        fastest = tuple(min(ops, key=lambda op: op.seconds) for ops in by_op)
        shared[key] = replace(group[0], ops=fastest)
    return [shared[key] for key in keys]
