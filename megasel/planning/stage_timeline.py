"""A stage's predicted memory through one iteration, for the pictures.

The totals are those of the constraints that the solver works with, taken pass by pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from megasel.pipeline.action import ActionKind
from megasel.planning.memory import IdleRecomputeMemory, StageMemory, StageState
from megasel.recompute.costs import Candidate, Peak
from megasel.recompute.solver import Constraint, live_bytes

KINDS = ("weights", "optimizer state", "gradients", "kept activations", "temporaries")
# The tables in this module have a column for each part, and this many rows for each distinct state:
# one for the wait before its pass, and one for each moment at which `StageMemory.during` says that
# the pass may peak. The last row is repeated for a pass with fewer such moments.
ROWS_PER_STATE = 4

Row = TypeVar("Row")


@dataclass(frozen=True, eq=False)
class StageTimeline:
    """An iteration as a series of intervals, each with the most that is live during it.

    Each pass has an interval for the wait before it. A forward or backward pass then has one for
    each part of its chunk, and any other pass has a single one. A last interval lasts until the
    iteration ends.
    """

    stage: StageMemory
    # The chosen candidate for each of the stage's parts.
    parts: Sequence[Candidate]
    # The state during each pass, in order, without the `repeated` passes.
    passes: Sequence[StageState]
    # Among all of the iteration's passes, the indices of those that only repeat an earlier round.
    repeated: range
    repeated_microbatches: int

    def peak_bytes(self) -> int:
        """Return the predicted peak at any of the run's batch sizes, with idle recomputation."""
        states = {state for state in self.passes if state.has_idle_recomputation}
        peaks = [self._idle_recompute.peak_bytes(state) for state in states]
        return max([int(self.stage.peak_bytes(self.parts)), *peaks])

    def total_bytes(self) -> NDArray:
        """Return the live bytes in each interval."""
        total = self._total_table()
        return self._by_interval(total, total)

    def bytes_by_kind(self) -> NDArray:
        """Return the live bytes as [interval, kind], with the kinds in the order of KINDS.

        The memory model gives only totals. So this takes one kind after another out of the model,
        and each kind's bytes are the difference that this makes.
        """
        stage = self.stage
        no_buffers = replace(stage, hidden_bytes=0, overhead_bytes=0)
        nothing_deferred = replace(no_buffers, defers=False)
        nothing_gathered = replace(stage.memory, compute_itemsize=0)
        no_gathered_weights = replace(nothing_deferred, memory=nothing_gathered)

        total_table = self._total_table()
        kept_table = np.minimum(self._table_without_temporaries(no_buffers), total_table)
        total = self._by_interval(total_table, total_table)
        up_to_kept = self._by_interval(kept_table, total_table)
        up_to_gathered = self._by_interval(self._weights_table(nothing_deferred), total_table)
        up_to_gradients = self._by_interval(self._weights_table(no_gathered_weights), total_table)

        master_bytes = stage.memory.master_bytes(stage.elements)
        weights = master_bytes + up_to_gathered - up_to_gradients
        optimizer_state = np.full(len(total), stage.static_bytes - master_bytes)
        gradients = up_to_gradients - stage.static_bytes
        kept = up_to_kept - up_to_gathered
        temporaries = total - up_to_kept
        return np.column_stack([weights, optimizer_state, gradients, kept, temporaries])

    def interval_starts(self, starts: Sequence[float], ends: Sequence[float]) -> NDArray:
        """Return when each interval begins, given when each pass started and ended."""
        fractions = {state: self._fractions_of_pass(state) for state in self._state_numbers}
        times = [np.zeros(1)]
        for state, start, end in zip(self.passes, starts, ends, strict=True):
            times.append(start + fractions[state] * (end - start))
        return np.concatenate(times)

    def _fractions_of_pass(self, state: StageState) -> NDArray:
        """Return 0, and then the share of a pass's time that is over after each interval."""
        graphs = self.stage.graphs
        visited = self._visited_parts(state)
        if state.kind == ActionKind.FORWARD:
            seconds = [graphs[part].forward_seconds for part in visited]
        elif state.kind == ActionKind.BACKWARD:
            seconds = [graphs[part].backward_seconds + self.parts[part].seconds for part in visited]
        else:
            seconds = [1]
        return np.append(0, np.cumsum(seconds) / np.sum(seconds))

    def _visited_parts(self, state: StageState) -> list[int]:
        """Return the part that each interval of a pass is in."""
        parts = self.stage.parts_of(state.own_chunk)
        if state.kind == ActionKind.FORWARD:
            return parts
        if state.kind == ActionKind.BACKWARD:
            return parts[::-1]
        return parts[:1]

    @cached_property
    def _idle_recompute(self) -> IdleRecomputeMemory:
        return IdleRecomputeMemory(self.stage, self.parts)

    @property
    def _finished(self) -> StageState:
        return StageState.finished(len(self.stage.chunks))

    @cached_property
    def _state_numbers(self) -> dict[StageState, int]:
        """Each distinct state, numbered in the order of the tables' rows."""
        states = dict.fromkeys([*self.passes, self._finished])
        return {state: number for number, state in enumerate(states)}

    def _constraints(self, stage: StageMemory) -> list[Constraint]:
        """Return the constraint behind each row of a table."""
        rows = []
        for state in self._state_numbers:
            rows += _padded([stage.before(state), *stage.during(state)])
        return rows

    def _total_table(self) -> NDArray:
        added_rows = []
        for state in self._state_numbers:
            added = self._idle_recompute.added_bytes(state)
            added_rows += _padded([np.full(len(self.parts), added.before), *added.during])
        return live_bytes(self._constraints(self.stage), self.parts) + added_rows

    def _table_without_temporaries(self, stage: StageMemory) -> NDArray:
        """Return the live bytes if a running part held only what it keeps for backward."""
        constraints = [
            constraint if constraint.peak == Peak.DONE else constraint._replace(peak=Peak.KEPT)
            for constraint in self._constraints(stage)
        ]
        return live_bytes(constraints, self.parts)

    def _weights_table(self, stage: StageMemory) -> NDArray:
        """Return the live bytes without any activations."""
        return np.array([constraint.other_bytes for constraint in self._constraints(stage)])

    def _by_interval(self, table: NDArray, total_table: NDArray) -> NDArray:
        """Return each interval's entry of `table`, at the highest peak of `total_table`."""
        shape = (len(self._state_numbers), ROWS_PER_STATE, len(self.parts))
        sizes = table.reshape(shape)
        waiting = sizes[:, 0, 0]
        highest_peak = total_table.reshape(shape)[:, 1:].argmax(axis=1, keepdims=True)
        running = np.take_along_axis(sizes[:, 1:], highest_peak, axis=1)[:, 0]

        intervals_by_state = {
            state: np.append(waiting[number], running[number, self._visited_parts(state)])
            for state, number in self._state_numbers.items()
        }
        last_interval = intervals_by_state[self._finished][:1]
        return np.concatenate(
            [*(intervals_by_state[state] for state in self.passes), last_interval]
        )


def _padded(rows: list[Row]) -> list[Row]:
    """Repeat the last of a state's rows until there are ROWS_PER_STATE."""
    assert len(rows) <= ROWS_PER_STATE
    return rows + [rows[-1]] * (ROWS_PER_STATE - len(rows))
