"""What was measured through one iteration, cut down to what a picture can show."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megasel.parallel.mesh import Mesh
from megasel.pipeline.spans import Span
from megasel.planning.prediction import Prediction

POINTS = 1000


class Timeline(NamedTuple):
    """Of one rank. Its clock starts with the iteration, and stands still in repeated rounds."""

    seconds: NDArray
    live_bytes: NDArray
    # The passes in their order; then the optimizer step, unless an overflow skipped it.
    spans: list[Span]
    # When the clock stood still, and for how long.
    cut_at: float
    cut_seconds: float

    @classmethod
    def of(
        cls, points: Sequence[tuple[float, int]], spans: Sequence[Span], repeated: range
    ) -> "Timeline":
        """From (time, live bytes), without the spans at the places `repeated`."""
        times, live = np.array(points).T
        begin = times[0]
        cut, resume = spans[repeated.start].start, spans[repeated.stop].start
        before = [Span(kind, a - begin, b - begin) for kind, a, b in spans[: repeated.start]]
        shift = begin + (resume - cut)
        after = [Span(kind, a - shift, b - shift) for kind, a, b in spans[repeated.stop :]]
        seconds = times - np.where(times < resume, begin, shift)
        shown = np.flatnonzero((times < cut) | (times >= resume))
        shown = shown[_outline(live[shown])]
        return cls(seconds[shown], live[shown], before + after, cut - begin, resume - cut)


class Timelines(NamedTuple):
    # By stage, of its first rank.
    measured: list[Timeline]
    # For the plan and the batch size of this iteration.
    prediction: Prediction

    @classmethod
    def gather(
        cls,
        mesh: Mesh,
        points: Sequence[tuple[float, int]],
        spans: Sequence[Span],
        prediction: Prediction,
    ) -> "Timelines":
        """Every rank calls this, and the leader gets all stages."""
        own = Timeline.of(points, spans, prediction.timelines[mesh.pp.rank].repeated)
        return cls(mesh.from_stages(own), prediction)


def _outline(values: NDArray) -> list[int]:
    """Fewer points with the same outline: both ends, and the lowest and highest of each run."""
    places, length = {0, len(values) - 1}, max(1, 2 * len(values) // POINTS)
    for start in range(0, len(values), length):
        run = values[start : start + length]
        places |= {start + int(run.argmin()), start + int(run.argmax())}
    return sorted(places)
