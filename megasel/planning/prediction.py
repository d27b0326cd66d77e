"""What a plan is expected to hold and to cost, and by how much a running job exceeds that."""

from dataclasses import dataclass, field

from megasel.costs.parts import ModelGraphs
from megasel.pipeline.action import ActionKind
from megasel.pipeline.simulation import SimulatedAction
from megasel.planning.stage_timeline import StageTimeline
from megasel.recompute.costs import Candidate
from megasel.recompute.plan import Plan


@dataclass(frozen=True)
class Prediction:
    """The simulator's result for one plan. Every report reads this."""

    plan: Plan
    graphs: ModelGraphs
    # The costs of each layer under its plan.
    layers: list[Candidate]

    # The next five lists have an entry for each stage, which holds for any one of its ranks.
    layer_indices: list[list[int]]
    activation_bytes: list[int]
    peak_bytes: list[int]
    # The most of each kind of memory at any time. They do not all peak together.
    bytes_by_kind: list[dict[str, int]]
    microbatch_seconds: list[float]

    step_seconds: float
    # How the busiest stage spends the step. These add up to `step_seconds`.
    seconds_by_kind: dict[str, float]
    # Each stage's memory and passes, at the batch size that `step_seconds` is for.
    timelines: list[StageTimeline] = field(compare=False, repr=False)
    passes: list[list[SimulatedAction]] = field(compare=False, repr=False)
    # For each chunk, the stage that holds it.
    chunk_stages: list[int]
    # The prediction for the same split without recomputation. It is None if this plan is just that.
    baseline: "Prediction | None" = None
    # The budget that the plan was chosen for, with `auto` resolved.
    memory_budget: int | None = None
    # What `--pipeline-schedule auto` chose, and why.
    schedule_explanation: str | None = None

    @property
    def idle_recompute_shares(self) -> list[float]:
        """For each stage, the share of its recomputation that it does while it would be idle."""
        shares = []
        for stage in range(len(self.passes)):
            passes = self._with_repeated_passes(stage)
            total = sum(each.recompute for each in passes)
            idle = sum(
                each.recompute for each in passes if each.action.kind == ActionKind.RECOMPUTE
            )
            shares.append(idle / total if idle else 0)
        return shares

    @property
    def slowdown(self) -> float:
        """The share that recomputation adds to a step."""
        if self.baseline is None:
            return 0.0
        return self.step_seconds / self.baseline.step_seconds - 1

    def _with_repeated_passes(self, stage: int) -> list[SimulatedAction]:
        """Return a stage's passes, followed by those that were cut from a long schedule."""
        passes = self.passes[stage]
        timeline = self.timelines[stage]
        rounds = timeline.repeated_microbatches // len(self.passes)
        if not rounds:
            return passes
        # Each round that was cut only repeats the one after the cut.
        start = timeline.repeated.start
        passes_per_round = len(timeline.repeated) // rounds
        return passes + rounds * passes[start : start + passes_per_round]


@dataclass
class MissedMemory:
    """Tracks how much more one stage holds than was predicted, from its measurements.

    Live bytes are read between iterations, when only weights and optimizer state should be there.
    """

    live_bytes: int = 0
    # By how much the next peak is expected to exceed the prediction, without any leak.
    _excess: int = 0
    # By how much the live bytes grew in the last iteration, and in the one before it.
    _last_growth: int = 0
    _earlier_growth: int = 0
    _highest_peak_by_phase: dict[str, int] = field(default_factory=dict)

    @property
    def bytes(self) -> int:
        """The excess to expect in the next iteration. Growth that repeats is taken for a leak."""
        leak = min(self._earlier_growth, self._last_growth)
        return max(0, self._excess) + max(0, leak)

    def after_iteration(self, excess: int, live_bytes: int) -> None:
        """Note an iteration whose measured peak was `excess` above the predicted one."""
        self._earlier_growth = self._last_growth
        self._last_growth = live_bytes - self.live_bytes
        self._update(excess, live_bytes)

    def after_phase(self, phase: str, peak_bytes: int, excess: int, live_bytes: int) -> None:
        """Note a phase between iterations, such as evaluating or saving.

        A leaner plan may not lower such a phase's peak. So when the phase comes again, it is
        charged only for what it takes beyond its highest peak so far.
        """
        highest = self._highest_peak_by_phase.get(phase, 0)
        self._highest_peak_by_phase[phase] = max(highest, peak_bytes)
        if highest:
            excess = min(excess, peak_bytes - highest)
        self._update(excess, live_bytes)

    def _update(self, excess: int, live_bytes: int) -> None:
        # What was allocated after the peak, such as by the optimizer, will be in the next peak.
        growth = live_bytes - self.live_bytes
        self._excess = max(excess, self._excess + growth)
        self.live_bytes = live_bytes
