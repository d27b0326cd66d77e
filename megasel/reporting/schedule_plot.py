"""The chart of a pipeline's schedule: a row for each stage, and a box for each pass."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch

from megasel.pipeline.action import ActionKind
from megasel.pipeline.spans import OPTIMIZER
from megasel.planning.prediction import Prediction
from megasel.reporting.canvas import FONT_SIZE, MAX_LABELS, RECOMPUTED_COLOUR, evenly_spaced
from megasel.reporting.timelines import Timeline

# A box has the kind of its action. This further kind is the part of a backward pass in which ops
# run again.
RECOMPUTATION = "recomputation"


class Style(NamedTuple):
    """How the boxes of one kind look, and what the legend calls them."""

    label: str
    colour: str


STYLES = {
    ActionKind.FORWARD: Style("forward", "#64b5f6"),
    ActionKind.BACKWARD: Style("backward", "#1a4f9c"),
    ActionKind.WEIGHT_GRAD: Style("weight gradients", "#80cbc4"),
    RECOMPUTATION: Style("recomputation", RECOMPUTED_COLOUR),
    ActionKind.RECOMPUTE: Style("early recomputation", "#f48fb1"),
    ActionKind.GATHER: Style("gathering weights", "#bcaaa4"),
    ActionKind.REDUCE: Style("reducing gradients", "#8d6e63"),
    OPTIMIZER: Style("optimizer step", "#2e9e4f"),
}
# The boxes of these kinds show the number of their microbatch.
NUMBERED_KINDS = (ActionKind.FORWARD, ActionKind.BACKWARD, ActionKind.WEIGHT_GRAD)
# The share of white in the passes of a stage's last chunk.
MAX_PALENESS = 0.3
# A box's height, as a share of its row's.
BOX_HEIGHT = 0.84
# These widths are in inches.
DIGIT_WIDTH = 0.07
GAP_BETWEEN_PASSES = 0.007
MIN_OPTIMIZER_WIDTH = 0.02


class Box(NamedTuple):
    """One rectangle in a stage's row, from `start` to `end` in seconds."""

    kind: str
    start: float
    end: float
    # The number to write in the box, if any.
    microbatch: int | None = None
    # The share of white in its colour.
    paleness: float = 0.0


def boxes_of(stage: int, timeline: Timeline, prediction: Prediction) -> Iterator[Box]:
    """Yield the boxes of a stage's row, at the times of `timeline`.

    Recomputation is spread all through a backward pass. Its predicted share of the pass is drawn
    as one box at the start.
    """
    passes = prediction.passes[stage]
    memory = prediction.timelines[stage]
    for index, predicted in enumerate(passes):
        span = timeline.spans[index]
        start = span.start
        if span.kind == ActionKind.BACKWARD and predicted.recompute:
            recompute_share = predicted.recompute / (predicted.end - predicted.start)
            start += (span.end - span.start) * recompute_share
            yield Box(RECOMPUTATION, span.start, start)

        microbatch = None
        if span.kind in NUMBERED_KINDS:
            microbatch = predicted.action.microbatch
            if index >= memory.repeated.start:
                # The predicted passes are numbered as if the repeated rounds did not exist.
                microbatch += memory.repeated_microbatches
        paleness = 0.0
        if span.kind != ActionKind.RECOMPUTE:
            last_chunk = len(predicted.in_flight) - 1
            paleness = MAX_PALENESS * predicted.own_chunk / max(1, last_chunk)
        yield Box(span.kind, start, span.end, microbatch, paleness)

    # Only the optimizer step can follow the passes.
    for span in timeline.spans[len(passes) :]:
        yield Box(span.kind, span.start, span.end)


def draw_schedule(axes: Axes, rows: Sequence[Sequence[Box]]) -> None:
    """Draw a row of boxes for each stage. The time limits of `axes` must be set already."""
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_yticks(evenly_spaced(len(rows), MAX_LABELS))
    axes.set_ylabel("stage", fontsize=FONT_SIZE, labelpad=2)
    axes.spines[["top", "right"]].set_visible(False)
    for stage, row in enumerate(rows):
        draw_row(axes, row, stage - BOX_HEIGHT / 2, stage + BOX_HEIGHT / 2)
    if len(rows) <= MAX_LABELS:
        _write_microbatch_numbers(axes, rows)


def _write_microbatch_numbers(axes: Axes, rows: Sequence[Sequence[Box]]) -> None:
    """Write its microbatch in each box that is wide enough, provided that most of them are."""
    seconds_per_digit = DIGIT_WIDTH * _seconds_per_inch(axes)
    numbered_boxes = 0
    wide_enough = []
    for stage, row in enumerate(rows):
        for box in row:
            if box.microbatch is not None:
                numbered_boxes += 1
                if box.end - box.start >= seconds_per_digit * len(str(box.microbatch)):
                    wide_enough.append((stage, box))
    if 2 * len(wide_enough) <= numbered_boxes:
        return  # A few scattered numbers would only confuse.
    for stage, box in wide_enough:
        axes.text(
            (box.start + box.end) / 2,
            stage,
            str(box.microbatch),
            horizontalalignment="center",
            verticalalignment="center",
            color="white" if box.kind == ActionKind.BACKWARD else "black",
            size=FONT_SIZE - 2,
        )


def draw_row(axes: Axes, row: Sequence[Box], low: float, high: float) -> None:
    """Draw one stage's boxes between the heights `low` and `high`."""
    seconds_per_inch = _seconds_per_inch(axes)
    gap = GAP_BETWEEN_PASSES * seconds_per_inch
    corners = []
    colours = []
    for box in row:
        end = box.end
        if box.kind == OPTIMIZER:
            end = max(end, box.start + MIN_OPTIMIZER_WIDTH * seconds_per_inch)
        elif box.kind != RECOMPUTATION and end - box.start > 5 * gap:
            # Recomputation gets no gap, since it belongs to the backward pass after it.
            end -= gap
        corners.append([(box.start, low), (end, low), (end, high), (box.start, high)])
        full_colour = np.array(to_rgb(STYLES[box.kind].colour))
        colours.append(box.paleness + (1 - box.paleness) * full_colour)
    shapes: Any = np.array(corners)
    axes.add_collection(PolyCollection(shapes, facecolors=colours, linewidths=0), autolim=False)


def legend_entries(rows: Sequence[Sequence[Box]]) -> list[Patch]:
    """Return an entry for each kind of box that occurs in `rows`."""
    kinds = {box.kind for row in rows for box in row}
    styles = [style for kind, style in STYLES.items() if kind in kinds]
    return [Patch(color=style.colour, label=style.label) for style in styles]


def _seconds_per_inch(axes: Axes) -> float:
    _, end_seconds = axes.get_xlim()
    return end_seconds / (axes.bbox.width / axes.figure.dpi)
