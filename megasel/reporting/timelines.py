"""The passes and the memory of one iteration over time, reduced to what a picture can show.

A timeline is either measured or predicted. With many microbatches, the middle of a pipeline's
schedule repeats one round of passes again and again, where a round has as many microbatches as
there are stages. Those repeats are cut out, and the time after the cut is moved up to close it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megasel.parallel.mesh import Mesh
from megasel.pipeline.spans import OPTIMIZER, Span
from megasel.planning.prediction import Prediction

# A long curve of measured memory is thinned to about this many points.
POINTS = 1000


class Timeline(NamedTuple):
    """One rank's memory and passes through an iteration, without the repeated rounds."""

    # The memory curve: the bytes that are live from each of these times on.
    seconds: NDArray
    live_bytes: NDArray
    # The passes in their order, and then the optimizer step, unless an overflow skipped it.
    spans: list[Span]
    # When the repeated rounds began, and how long they took.
    cut_at: float
    cut_seconds: float

    @classmethod
    def from_measurement(
        cls, points: Sequence[tuple[float, int]], spans: Sequence[Span], repeated: range
    ) -> "Timeline":
        """Make a timeline from `points` of (time, live bytes) and from all the measured `spans`.

        The spans whose indices are in `repeated` are cut out, with the points during them.
        """
        times, live_bytes = np.array(points).T
        cut_start = spans[repeated.start].start
        cut_end = spans[repeated.stop].start
        cut_seconds = cut_end - cut_start

        is_after_cut = times >= cut_end
        shown = np.flatnonzero((times < cut_start) | is_after_cut)
        shown = shown[_outline_indices(live_bytes[shown])]
        closed_times = np.where(is_after_cut, times - cut_seconds, times)
        later_spans = _moved_earlier(spans[repeated.stop :], cut_seconds)
        return cls(
            seconds=closed_times[shown],
            live_bytes=live_bytes[shown],
            spans=[*spans[: repeated.start], *later_spans],
            cut_at=cut_start,
            cut_seconds=cut_seconds,
        )

    def relative_to(self, origin: float) -> "Timeline":
        """Return this timeline with its times counted from `origin`."""
        return self._replace(
            seconds=self.seconds - origin,
            spans=_moved_earlier(self.spans, origin),
            cut_at=self.cut_at - origin,
        )


def _moved_earlier(spans: Sequence[Span], seconds: float) -> list[Span]:
    return [Span(span.kind, span.start - seconds, span.end - seconds) for span in spans]


def _outline_indices(values: NDArray) -> list[int]:
    """Choose fewer points with the same outline: both ends, and the extremes of each stretch."""
    indices = {0, len(values) - 1}
    stretch_length = max(1, 2 * len(values) // POINTS)
    for start in range(0, len(values), stretch_length):
        stretch = values[start : start + stretch_length]
        indices.add(start + int(stretch.argmin()))
        indices.add(start + int(stretch.argmax()))
    return sorted(indices)


class Timelines(NamedTuple):
    """What was measured on every stage in one iteration, and what was predicted for it."""

    # The timeline of each stage's first rank.
    measured: list[Timeline]
    # This is for the plan and the batch size of that iteration.
    prediction: Prediction

    @classmethod
    def gather(
        cls,
        mesh: Mesh,
        points: Sequence[tuple[float, int]],
        spans: Sequence[Span],
        prediction: Prediction,
    ) -> "Timelines":
        """Collect the stages' measurements on the leader. Every rank must call this."""
        repeated = prediction.timelines[mesh.pp.rank].repeated
        own = Timeline.from_measurement(points, spans, repeated)
        return cls(on_one_clock(mesh.from_stages(own)), prediction)


def on_one_clock(stages: Sequence[Timeline]) -> list[Timeline]:
    """Line the stages' timelines up, with their times counted from the iteration's start.

    Hosts' clocks differ, and ranks do not start an iteration together. But they all leave the
    gradient norm's collective together, so the timelines are matched at that moment.
    """
    aligned = [stage.relative_to(_end_of_gradient_norm(stage)) for stage in stages]
    first_pass_start = min(stage.spans[0].start for stage in aligned)
    origin = min(aligned[0].seconds[0], first_pass_start)
    return [stage.relative_to(origin) for stage in aligned]


def _end_of_gradient_norm(timeline: Timeline) -> float:
    """Return when the optimizer step began, or when the iteration ended if it had no step."""
    last_span = timeline.spans[-1]
    return last_span.start if last_span.kind == OPTIMIZER else timeline.seconds[-1]


def predicted_timelines(prediction: Prediction) -> list[Timeline]:
    """Return the timeline that each stage would measure if the prediction were exact."""
    cut_seconds = _predicted_cut_seconds(prediction)
    end = prediction.step_seconds - cut_seconds
    optimizer_step = Span(OPTIMIZER, end - prediction.seconds_by_kind["optimizer"], end)
    timelines = []
    for passes, memory in zip(prediction.passes, prediction.timelines, strict=True):
        spans = [Span(each.action.kind, each.start, each.end) for each in passes]
        seconds = memory.interval_starts(
            [span.start for span in spans], [span.end for span in spans]
        )
        live_bytes = memory.total_bytes()
        timelines.append(
            Timeline(
                # One more point carries the curve on to the end.
                seconds=np.append(seconds, end),
                live_bytes=np.append(live_bytes, live_bytes[-1]),
                spans=[*spans, optimizer_step],
                cut_at=spans[memory.repeated.start].start,
                cut_seconds=cut_seconds,
            )
        )
    return timelines


def _predicted_cut_seconds(prediction: Prediction) -> float:
    """Return how long the repeated rounds take, at the pace of the slowest stage."""
    stages = len(prediction.passes)
    cut_seconds = 0.0
    for passes, memory in zip(prediction.passes, prediction.timelines, strict=True):
        if not memory.repeated:
            continue
        # `passes` lacks the repeated rounds. Each takes as long as the round that follows the cut.
        rounds = memory.repeated_microbatches // stages
        passes_per_round = len(memory.repeated) // rounds
        round_start = passes[memory.repeated.start].start
        next_round_start = passes[memory.repeated.start + passes_per_round].start
        cut_seconds = max(cut_seconds, rounds * (next_round_start - round_start))
    return cut_seconds
