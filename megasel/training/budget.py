"""Holding a run to --memory-budget by measurement.

The planner's prediction always misses something, such as a stream's pool, a library's workspace or
a user's hook. So a run starts on the leanest plan, measures what the prediction missed, and moves
to the fastest plan that leaves room for that. It goes on measuring, and moves to a leaner plan
whenever memory grows tight. A plan changes no number, so it can change between any two iterations.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from megasel.device.memory import MemoryMeter, MemoryRecord
from megasel.planning.prediction import MissedMemory
from megasel.recompute.solver import HEADROOM
from megasel.reporting.reporter import Reporter
from megasel.sizes import format_size
from megasel.training.setup import Run

# The leanest plan runs twice, because the first iteration also compiles, and only the second holds
# what the optimizer's first step allocated.
LEAN_ITERATIONS = 2
# A faster plan peaks at another moment, where the prediction may miss more. So one more iteration
# measures a plan that goes half the way to the budget.
MEASURING_ITERATIONS = LEAN_ITERATIONS + 1


@contextmanager
def measuring(meter: MemoryMeter, has_budget: bool) -> Iterator[MemoryRecord]:
    """Measure the block's memory if there is a budget. On the CPU, measuring takes time."""
    if not has_budget:
        yield MemoryRecord()
        return
    with meter.record() as memory:
        yield memory


class _MeasuredStage(NamedTuple):
    """The most memory that any rank of a pipeline stage had, during a phase and after it."""

    peak_bytes: int
    live_bytes: int


class BudgetGuard:
    """Changes a run's plan so that its measured peaks stay within the memory budget.

    Every rank must make the same calls. Without a memory budget, they do nothing. All lists have an
    entry for each pipeline stage.
    """

    def __init__(self, run: Run, reporter: Reporter, start_up: MemoryRecord) -> None:
        """Put the run on the leanest plan. `start_up` is the memory that setting up took."""
        self._run = run
        self._reporter = reporter
        self._budget = run.prediction.memory_budget or 0
        self._iterations_done = 0
        self._highest_reported_peak = 0
        # This names the first phase that found memory tight since the latest iteration began.
        self._tight_after: str | None = None
        if not self._budget:
            return

        self._advisor = run.advisor()
        stages = self._gather("start-up", start_up)
        self._missed = [MissedMemory(stage.live_bytes) for stage in stages]
        # No plan leaves room for infinitely many bytes, so each stage gets its leanest.
        self._refit([math.inf] * len(stages))
        self._leanest_peaks = self._predicted_peaks

    def before_iteration(self) -> bool:
        """Change the plan if that is due, and return whether it has changed."""
        if not self._budget or self._iterations_done < LEAN_ITERATIONS:
            return False
        tight_after = self._tight_after
        self._tight_after = None

        missed_bytes = [missed.bytes for missed in self._missed]
        if self._iterations_done < MEASURING_ITERATIONS:
            reason = "moving half the way to the budget, to measure again"
            return self._change_plan(reason, self._with_half_the_room(missed_bytes))
        if self._iterations_done == MEASURING_ITERATIONS:
            return self._change_plan("moving to the fastest plan that fits", missed_bytes)
        if tight_after:
            reason = f"after {tight_after} memory is tight, so moving to a leaner plan"
            return self._change_plan(reason, missed_bytes)
        return False

    def after_iteration(self, memory: MemoryRecord) -> None:
        """Learn from this rank's `memory` in the latest iteration what the prediction missed."""
        if not self._budget:
            return
        self._iterations_done += 1
        is_first = self._iterations_done == 1
        phase = f"iteration {self._run.trainer.progress.iteration}"
        stages = self._gather(phase, memory)
        predicted_peaks = self._run.planner.current.peak_bytes
        for missed, stage, predicted in zip(self._missed, stages, predicted_peaks, strict=True):
            # The first iteration also compiles, so its peak will not come again.
            excess = 0 if is_first else stage.peak_bytes - predicted
            missed.after_iteration(excess, stage.live_bytes)
        if is_first:
            self._run.meter.release_cache()
        self._note_if_tight(phase)

    @contextmanager
    def watching(self, phase: str) -> Iterator[None]:
        """Measure work between iterations, such as evaluation or saving, and learn from it."""
        with measuring(self._run.meter, bool(self._budget)) as memory:
            yield
        if not self._budget:
            return
        stages = self._gather(phase, memory)
        predicted_peaks = self._predicted_peaks
        for missed, stage, predicted in zip(self._missed, stages, predicted_peaks, strict=True):
            # The plan need not make room for a peak that fits. It must always make room for the
            # memory that is still live after the phase.
            excess = stage.peak_bytes - predicted if self._is_tight(stage.peak_bytes) else 0
            missed.after_phase(phase, stage.peak_bytes, excess, stage.live_bytes)
        self._note_if_tight(phase)

    @property
    def _predicted_peaks(self) -> list[int]:
        """Return the plan's peaks at the batch size that takes the most memory."""
        return self._run.prediction.peak_bytes

    def _with_half_the_room(self, missed_bytes: Sequence[int]) -> list[int]:
        """Return the missed bytes plus half of the room that the leanest plan leaves."""
        reserved_bytes = []
        for leanest, missed in zip(self._leanest_peaks, missed_bytes, strict=True):
            room = max(0, self._budget - leanest - missed)
            reserved_bytes.append(missed + room // 2)
        return reserved_bytes

    def _is_tight(self, peak: int) -> bool:
        """Return whether a peak has used half of the HEADROOM that every plan leaves.

        Waiting for that much keeps noise from changing the plan.
        """
        return peak * (1 + HEADROOM / 2) > self._budget

    def _note_if_tight(self, phase: str) -> None:
        """Ask for a leaner plan if a stage will be tight, and is not yet on its leanest."""
        if self._tight_after:
            return
        stages = zip(self._predicted_peaks, self._missed, self._leanest_peaks, strict=True)
        for predicted, missed, leanest in stages:
            if self._is_tight(predicted + missed.bytes) and predicted > leanest:
                self._tight_after = phase

    def _gather(self, phase: str, memory: MemoryRecord) -> list[_MeasuredStage]:
        """Gather every rank's memory in a phase, and warn of a peak over the budget."""
        run = self._run
        usable_bytes = self._budget
        if run.config.recompute.memory_budget == "auto":
            # An automatic budget shrinks when something else takes memory on any rank's device.
            usable_bytes = run.meter.usable_bytes() or usable_bytes
        gathered = run.mesh.gather_numbers([memory.budgeted_bytes, memory.live_bytes, usable_bytes])
        peak_by_rank, live_by_rank, usable_by_rank = gathered.long().unbind(-1)
        self._budget = min(self._budget, int(usable_by_rank.min()))

        # The tables are indexed [stage, replica, tensor rank].
        peaks = peak_by_rank.amax((1, 2)).tolist()
        live_bytes = live_by_rank.amax((1, 2)).tolist()
        self._report_overrun(phase, peaks)
        return [_MeasuredStage(peak, live) for peak, live in zip(peaks, live_bytes, strict=True)]

    def _report_overrun(self, phase: str, peaks: list[int]) -> None:
        """Warn of a peak over the budget, unless it is hardly worse than one reported before."""
        peak = max(peaks)
        if peak <= max(self._budget, self._highest_reported_peak * (1 + HEADROOM)):
            return
        self._highest_reported_peak = peak
        # Only the leader prints, so only it spends time on advice.
        advice = self._advisor.remedies_text() if self._run.mesh.is_leader else ""
        self._reporter.warn_of_overrun(
            f"{phase} took {format_size(peak)} on stage {peaks.index(peak)}, "
            f"{peak / self._budget - 1:.1%} over --memory-budget {format_size(self._budget)}",
            advice,
        )

    def _change_plan(self, reason: str, reserved_bytes: Sequence[int]) -> bool:
        """Plan again, report the new plan if it is another one, and return whether it is."""
        run = self._run
        plan_before = run.prediction.plan
        self._refit(reserved_bytes)
        if run.prediction.plan == plan_before:
            return False
        sizes = ", ".join(format_size(missed.bytes) for missed in self._missed)
        self._reporter.notice(f"{reason}; memory above the prediction, by stage: {sizes}")
        with run.mesh.failing_together():
            self._reporter.change_plan(run.prediction, run.trainer.progress.iteration)
        return True

    def _refit(self, reserved_bytes: Sequence[float]) -> None:
        """Follow the fastest plan that leaves each stage's `reserved_bytes` of the budget free."""
        self._run.planner.refit(self._budget, reserved_bytes)
        self._run.trainer.recompute.follow(self._run.prediction.plan)
        self._run.meter.release_cache()
