"""Holding a run to `--memory-budget` by measurement.

A model of memory always misses something: a stream's pool, a library's workspace, a user's
hook. So a run starts on the leanest plan, and moves to the fastest one that leaves room for what
was missed. A plan changes no number, so it can change between any two iterations.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from megasel.config.sizes import format_size
from megasel.device.memory import MemoryMeter, MemoryRecord
from megasel.planning.missed import MissedMemory
from megasel.recompute.solver import HEADROOM
from megasel.reporting.reporter import Reporter
from megasel.training.setup import Run

# The first also compiles, and only the second holds what the optimizer's first step allocated.
LEAN_ITERATIONS = 2
# A faster plan peaks at another moment, where the model may miss more. So one iteration goes
# half the way.
MEASURING_ITERATIONS = LEAN_ITERATIONS + 1


@contextmanager
def measuring(meter: MemoryMeter, has_budget: bool) -> Iterator[MemoryRecord]:
    """Without a budget the record stays empty: on the CPU, measuring takes time."""
    if not has_budget:
        yield MemoryRecord()
        return
    with meter.record() as memory:
        yield memory


class BudgetGuard:
    """Every rank makes the same calls. Without a memory budget they do nothing."""

    def __init__(self, run: Run, reporter: Reporter, start_up: MemoryRecord) -> None:
        self._run, self._reporter = run, reporter
        self._budget = run.prediction.memory_budget or 0
        self._iterations = 0
        if not self._budget:
            return
        # Each overrun is reported, but the next only if it is clearly worse.
        self._reported = 0
        self._advisor = run.advisor()
        self._missed = [MissedMemory(live) for live in self._gather("start-up", start_up)[1]]
        self._refit([math.inf] * len(self._missed))
        self._leanest = self._predicted
        # What first made the plan too large, since the last iteration began.
        self._tight_after: str | None = None

    def before_iteration(self) -> bool:
        """Change the plan if that is due, and return whether it has changed."""
        if not self._budget or self._iterations < LEAN_ITERATIONS:
            return False
        missed, tight_after = [each.bytes for each in self._missed], self._tight_after
        self._tight_after = None
        if self._iterations < MEASURING_ITERATIONS:
            spare = [
                self._budget - lean - size for lean, size in zip(self._leanest, missed, strict=True)
            ]
            charges = [size + max(0, room) // 2 for size, room in zip(missed, spare, strict=True)]
            return self._move("moving half the way to the budget, to measure again", charges)
        if self._iterations == MEASURING_ITERATIONS:
            return self._move("moving to the fastest plan that fits", missed)
        if tight_after:
            return self._move(
                f"after {tight_after} memory is tight, so moving to a leaner plan", missed
            )
        return False

    def after_iteration(self, memory: MemoryRecord) -> None:
        if not self._budget:
            return
        self._iterations += 1
        name = f"iteration {self._run.trainer.progress.iteration}"
        expected = self._run.planner.current.peak_bytes
        measured = zip(self._missed, expected, *self._gather(name, memory), strict=True)
        for missed, predicted, peak, live in measured:
            missed.after_iteration(peak - predicted if self._iterations > 1 else 0, live)
        if self._iterations == 1:
            self._run.meter.release_cache()
        self._note_if_tight(name)

    @contextmanager
    def watching(self, phase: str) -> Iterator[None]:
        """For the work between iterations."""
        with measuring(self._run.meter, bool(self._budget)) as memory:
            yield
        if self._budget:
            measured = zip(self._missed, self._predicted, *self._gather(phase, memory), strict=True)
            for missed, predicted, peak, live in measured:
                # A peak that fits is charged nothing. What the phase leaves behind always is.
                missed.after(phase, peak, peak - predicted if self._is_tight(peak) else 0, live)
            self._note_if_tight(phase)

    @property
    def _predicted(self) -> list[int]:
        """At the batch size that takes the most."""
        return self._run.prediction.peak_bytes

    def _is_tight(self, peak: int) -> bool:
        """A plan leaves HEADROOM. Waiting until half is used keeps noise from changing the plan."""
        return peak * (1 + HEADROOM / 2) > self._budget

    def _gather(self, phase: str, memory: MemoryRecord) -> tuple[list[int], list[int]]:
        """Each stage's peak and live bytes, after a warning if a peak is over the budget."""
        run = self._run
        usable = self._budget
        if run.config.recompute.memory_budget == "auto":
            usable = run.meter.usable_bytes() or usable
        table = run.mesh.gather_numbers([memory.budgeted_bytes, memory.live_bytes, usable]).long()
        peaks, lives, _ = table.amax((1, 2)).T.tolist()
        self._budget = min(self._budget, int(table[..., 2].min()))
        if (peak := max(peaks)) > max(self._budget, self._reported * (1 + HEADROOM)):
            self._reported = peak
            # Only the leader prints, so only it spends time on advice.
            advice = self._advisor.other_flags() if run.mesh.is_leader else ""
            self._reporter.overrun(
                f"{phase} took {format_size(peak)} on stage {peaks.index(peak)}, "
                f"{peak / self._budget - 1:.1%} over --memory-budget {format_size(self._budget)}",
                advice,
            )
        return peaks, lives

    def _note_if_tight(self, phase: str) -> None:
        stages = zip(self._predicted, self._missed, self._leanest, strict=True)
        if any(
            self._is_tight(peak + missed.bytes) and peak > lean for peak, missed, lean in stages
        ):
            self._tight_after = self._tight_after or phase

    def _move(self, what: str, charges: Sequence[int]) -> bool:
        run, before = self._run, self._run.prediction.plan
        self._refit(charges)
        if run.prediction.plan == before:
            return False
        sizes = ", ".join(format_size(each.bytes) for each in self._missed)
        self._reporter.notice(f"{what}; held beyond the prediction, by stage: {sizes}")
        with run.mesh.failing_together():
            self._reporter.change_plan(run.prediction, run.trainer.progress.iteration)
        return True

    def _refit(self, missed: Sequence[float]) -> None:
        self._run.planner.refit(self._budget, missed)
        self._run.trainer.recompute.follow(self._run.prediction.plan)
        self._run.meter.release_cache()
