"""The picture of an iteration: its schedule, above a panel with the memory of each stage.

A panel shows the predicted memory as a coloured stack. Lines over it show the total, the
prediction without recomputation, and the budget.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from megasel.planning.prediction import Prediction
from megasel.planning.stage_timeline import KINDS, StageTimeline
from megasel.reporting.canvas import (
    DPI,
    FONT_SIZE,
    KEPT_COLOUR,
    Unit,
    add_axes,
    memory_unit,
    render,
    time_unit,
)
from megasel.reporting.schedule_plot import (
    RECOMPUTATION,
    boxes_of,
    draw_row,
    draw_schedule,
    legend_entries,
)
from megasel.reporting.timelines import Timeline, Timelines, predicted_timelines
from megasel.sizes import format_size
from megasel.tables import format_seconds

# The colours of the stack, in the order of KINDS.
KIND_COLOURS = ("#8fa3b8", "#c3cfdb", "#9ccfb0", KEPT_COLOUR, "#fbdfae")
TOTAL_STYLE: dict[str, Any] = {"color": "black", "linewidth": 0.7}
BASELINE_STYLE: dict[str, Any] = {"color": "#8a6bbe", "linewidth": 1.2}
BUDGET_STYLE: dict[str, Any] = {"color": "#d32f2f", "linewidth": 1.2, "linestyle": "--"}

# These lengths are in inches.
PANEL_WIDTH = 5.0
MIN_PANEL_HEIGHT = 1.45
LEFT_MARGIN = 0.5
BOTTOM_MARGIN = 0.56
TITLE_HEIGHT = 0.24
TICK_LABELS_HEIGHT = 0.2
GAP_BETWEEN_COLUMNS = 0.12
SCHEDULE_ROW_HEIGHT = 0.26
MAX_SCHEDULE_HEIGHT = 2.6
LEGENDS_WIDTH = 1.6
LEGENDS_HEIGHT = 3.5
LEGEND_HEADING_HEIGHT = 0.26
LEGEND_LINE_HEIGHT = 0.155

PANEL_PIXELS = int(PANEL_WIDTH * DPI)
# Panels side by side do not line up with the schedule's time axis, so each repeats its own row of
# the schedule. That row lies below zero, between these shares of the panel's memory range.
OWN_ROW_BOTTOM = -0.13
OWN_ROW_TOP = -0.02


def timeline_image(timelines: Timelines, peaks: Sequence[int], iteration: int) -> NDArray:
    """Return the pixels of `timeline_figure`."""
    return render(timeline_figure(timelines, peaks, iteration))


def timeline_figure(timelines: Timelines, peaks: Sequence[int], iteration: int) -> Figure:
    """Return the picture of a measured iteration.

    `peaks` are the stages' measured peaks, over all their ranks and the whole iteration.
    """
    picture = _Picture(timelines.measured, timelines.prediction, peaks, room_below=0)
    return picture.draw(heading=f"Iteration {iteration}")


def predicted_figure(prediction: Prediction, room_below: float) -> Figure:
    """Return the picture for a job that has not run, with `room_below` free inches under it."""
    picture = _Picture(predicted_timelines(prediction), prediction, None, room_below)
    return picture.draw(heading="An iteration")


class _Grid:
    """The sizes of the picture's parts, in inches. The panels fill one column after another."""

    def __init__(self, stages: int) -> None:
        # There are at most about three times as many rows as columns.
        self.columns = math.ceil(math.sqrt(stages / 3))
        self.rows = math.ceil(stages / self.columns)
        self.width = self.columns * (PANEL_WIDTH + GAP_BETWEEN_COLUMNS)
        self.schedule_height = min(SCHEDULE_ROW_HEIGHT * stages, MAX_SCHEDULE_HEIGHT)
        self.panels_top = TITLE_HEIGHT + self.schedule_height
        if self.columns > 1:
            # The schedule then needs a time axis of its own.
            self.panels_top += TICK_LABELS_HEIGHT
        # A few panels grow until they reach as far down as the legends.
        filling_height = (LEGENDS_HEIGHT - self.panels_top) / self.rows - TITLE_HEIGHT
        self.panel_height = max(MIN_PANEL_HEIGHT, filling_height)
        self.height = self.panels_top + self.rows * (TITLE_HEIGHT + self.panel_height)

    def panel_left(self, column: int) -> float:
        return LEFT_MARGIN + column * (PANEL_WIDTH + GAP_BETWEEN_COLUMNS)

    def panel_top(self, row: int) -> float:
        return self.panels_top + row * (TITLE_HEIGHT + self.panel_height) + TITLE_HEIGHT


class _Picture:
    """Draws one picture. `measured_peaks` is None if the timelines are only predicted."""

    def __init__(
        self,
        timelines: Sequence[Timeline],
        prediction: Prediction,
        measured_peaks: Sequence[int] | None,
        room_below: float,
    ) -> None:
        self._timelines = timelines
        self._prediction = prediction
        self._measured_peaks = measured_peaks
        self._room_below = room_below
        self._source = "measured" if measured_peaks else "predicted"
        self._boxes = [
            list(boxes_of(stage, timeline, prediction)) for stage, timeline in enumerate(timelines)
        ]

        baseline = prediction.baseline or prediction
        highest = max(*(measured_peaks or ()), *prediction.peak_bytes, *baseline.peak_bytes)
        budget = prediction.memory_budget
        # A budget far above everything else is not drawn, since it would flatten the curves.
        self._drawn_budget = budget if budget and budget <= 2 * highest else None
        self._top_bytes = 1.05 * max(highest, self._drawn_budget or 0)
        self._end_seconds = max(timeline.seconds[-1] for timeline in timelines)
        # The margin keeps a brief optimizer step clear of the frame.
        self._time_limits = (0, 1.01 * self._end_seconds)

        self._grid = _Grid(len(timelines))
        width = LEFT_MARGIN + self._grid.width + LEGENDS_WIDTH
        height = self._grid.height + BOTTOM_MARGIN + room_below
        self._figure = Figure(figsize=(width, height), dpi=DPI)

    def draw(self, heading: str) -> Figure:
        """Draw everything, with `heading` above the legends, and return the figure."""
        for stage in range(len(self._timelines)):
            self._draw_panel(stage)
        self._draw_schedule()
        self._draw_legends(heading)
        self._write_footnote()
        return self._figure

    def _draw_panel(self, stage: int) -> None:
        """Draw a stage's memory against time."""
        axes = self._add_panel(stage)
        baseline = self._prediction.baseline
        _draw_memory(
            axes,
            self._timelines[stage],
            self._prediction.timelines[stage],
            baseline.timelines[stage] if baseline else None,
        )
        if self._grid.columns > 1:
            top = self._top_bytes
            draw_row(axes, self._boxes[stage], OWN_ROW_BOTTOM * top, OWN_ROW_TOP * top)
        if self._drawn_budget:
            axes.axhline(self._drawn_budget, **BUDGET_STYLE)

        title = f"stage {stage}: peak "
        if self._measured_peaks:
            title += f"{format_size(self._measured_peaks[stage])}, predicted "
        title += format_size(self._prediction.peak_bytes[stage])
        if baseline:
            title += f", without recomputation {format_size(baseline.peak_bytes[stage])}"
        _set_title(axes, title)

    def _add_panel(self, stage: int) -> Axes:
        """Add a stage's empty axes. Only the panels at the left and at the bottom have ticks."""
        grid = self._grid
        column, row = divmod(stage, grid.rows)
        left = grid.panel_left(column)
        axes = add_axes(self._figure, left, grid.panel_top(row), PANEL_WIDTH, grid.panel_height)
        axes.set(xticks=[], yticks=[])
        if column == 0:
            unit = memory_unit(self._top_bytes)
            _set_round_ticks(axes.yaxis, self._top_bytes, unit, intervals=4)
            axes.set_ylabel(unit.name, fontsize=FONT_SIZE, labelpad=2)
        if row == grid.rows - 1 or stage == len(self._timelines) - 1:
            unit = time_unit(self._end_seconds)
            _set_round_ticks(axes.xaxis, self._end_seconds, unit, intervals=6)
            label = f"{self._source} time ({unit.name})"
            if any(timeline.cut_seconds for timeline in self._timelines):
                label += ", without the cut"
            axes.set_xlabel(label, fontsize=FONT_SIZE, labelpad=2)
        bottom = OWN_ROW_BOTTOM * self._top_bytes if grid.columns > 1 else 0
        axes.set(xlim=self._time_limits, ylim=(bottom, self._top_bytes))
        axes.spines[["top", "right"]].set_visible(False)
        return axes

    def _draw_schedule(self) -> None:
        """Draw the schedule of all stages, above the panels."""
        grid = self._grid
        width = grid.width - GAP_BETWEEN_COLUMNS
        axes = add_axes(self._figure, LEFT_MARGIN, TITLE_HEIGHT, width, grid.schedule_height)
        if grid.columns > 1:
            unit = time_unit(self._end_seconds)
            _set_round_ticks(axes.xaxis, self._end_seconds, unit, intervals=6 * grid.columns)
        else:
            axes.set_xticks([])
        axes.set_xlim(self._time_limits)
        draw_schedule(axes, self._boxes)
        for stage, timeline in enumerate(self._timelines):
            if timeline.cut_seconds:
                times = [timeline.cut_at, timeline.cut_at]
                axes.plot(times, [stage - 0.5, stage + 0.5], "k:", linewidth=1)

        title = f"schedule {self._prediction.plan.schedule}"
        if axes.texts:
            title += "; numbers are microbatches"
        if len(self._prediction.chunk_stages) > len(self._timelines):
            title += "; later chunks are paler"
        _set_title(axes, title)

    def _draw_legends(self, heading: str) -> None:
        """Draw the legends of the schedule, of the lines and of the stack."""
        lines = [Line2D([], [], label=f"{self._source} total", **TOTAL_STYLE)]
        if self._prediction.baseline:
            lines.append(Line2D([], [], label="predicted without\nrecomputation", **BASELINE_STYLE))
        if self._prediction.memory_budget:
            label = f"budget {format_size(self._prediction.memory_budget)}"
            if not self._drawn_budget:
                label += "\n(above the chart)"
            lines.append(Line2D([], [], label=label, **BUDGET_STYLE))
        stack = [
            Patch(color=colour, label=kind)
            for kind, colour in zip(KINDS, KIND_COLOURS, strict=True)
        ]
        # The stack's legend lists its top first.
        stack.reverse()
        _stack_legends(
            self._figure,
            {heading: legend_entries(self._boxes), "Memory": lines, "Predicted parts": stack},
        )

    def _write_footnote(self) -> None:
        note = "Gaps are waits. "
        if self._measured_peaks:
            note = "Passes are measured, and gaps are waits. "
        if any(box.kind == RECOMPUTATION for row in self._boxes for box in row):
            note += "The predicted recomputation within a backward pass is drawn at its start."
        self._figure.text(
            LEFT_MARGIN,
            self._room_below + 0.05,
            note,
            transform=self._figure.dpi_scale_trans,
            size=7.5,
            color="dimgrey",
        )


def _set_title(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", y=1, pad=3, fontsize=FONT_SIZE)


def _set_round_ticks(axis: Axis, largest: float, unit: Unit, intervals: int) -> None:
    """Put ticks at round multiples of `unit` up to `largest`, with at most so many intervals."""
    locator = MaxNLocator(intervals, steps=[1, 2, 5, 10])
    candidates = locator.tick_values(0, largest / unit.size)
    values = [value for value in candidates if value * unit.size <= largest]
    axis.set_ticks([value * unit.size for value in values], [f"{value:g}" for value in values])


def _draw_memory(
    axes: Axes, timeline: Timeline, predicted: StageTimeline, baseline: StageTimeline | None
) -> None:
    """Draw a stage's predicted stack, its `baseline` without recomputation, and its total."""
    # Each predicted pass is stretched to the time in which that pass really ran.
    spans = timeline.spans[: len(predicted.passes)]
    interval_starts = predicted.interval_starts(
        [span.start for span in spans], [span.end for span in spans]
    )
    end = timeline.seconds[-1]

    bytes_by_kind = predicted.bytes_by_kind()
    times, steps = _fullest_step_by_pixel(interval_starts, bytes_by_kind.sum(1), end)
    axes.stackplot(times, bytes_by_kind[steps].T, colors=KIND_COLOURS, step="post", linewidth=0)
    if baseline:
        totals = baseline.total_bytes()
        times, steps = _fullest_step_by_pixel(interval_starts, totals, end)
        axes.plot(times, totals[steps], drawstyle="steps-post", **BASELINE_STYLE)
    axes.plot(timeline.seconds, timeline.live_bytes, drawstyle="steps-post", **TOTAL_STYLE)
    if predicted.repeated:
        _mark_cut(axes, timeline, predicted.repeated_microbatches)


def _mark_cut(axes: Axes, timeline: Timeline, microbatches: int) -> None:
    """Show where the repeated rounds are left out, and what they held."""
    axes.axvline(timeline.cut_at, color="white", linewidth=3)
    axes.axvline(timeline.cut_at, color="dimgrey", linewidth=0.8, linestyle=":")
    axes.annotate(
        f"cut: {microbatches:,} more microbatches, {format_seconds(timeline.cut_seconds)}",
        (timeline.cut_at, 0),
        xytext=(0, 4),
        textcoords="offset points",
        horizontalalignment="center",
        fontsize=FONT_SIZE - 1,
        bbox={"facecolor": "white", "linewidth": 0, "pad": 1},
    )


def _fullest_step_by_pixel(times: NDArray, totals: NDArray, end: float) -> tuple[NDArray, NDArray]:
    """Thin a step curve to its highest step in each column of pixels, so that no peak is lost.

    Step i has `totals[i]` bytes from `times[i]` on. Return the times at which the drawn step
    changes, and the index of the step that is drawn from each. A last entry closes it at `end`.
    """
    pixel_edges = np.linspace(0, max(0, end), PANEL_PIXELS + 1)
    # The wall clock may have been set back during the iteration.
    ascending_times = np.maximum.accumulate(times)
    step_at_edge = np.searchsorted(ascending_times, pixel_edges, side="right") - 1
    step_at_edge[0] = 0
    step_at_edge[-1] = len(times) - 1
    fullest = np.array(
        [
            first + totals[first : last + 1].argmax()
            for first, last in pairwise(step_at_edge.tolist())
        ]
    )
    changes = np.flatnonzero(np.diff(fullest, prepend=-1))
    return np.append(pixel_edges[changes], end), np.append(fullest[changes], fullest[-1])


def _stack_legends(figure: Figure, entries_by_heading: Mapping[str, Sequence[Artist]]) -> None:
    """Draw legends one under another, at the right of the figure."""
    width, height = figure.get_size_inches()
    from_top = 0.05
    for heading, entries in entries_by_heading.items():
        figure.legend(
            handles=entries,
            title=heading,
            loc="upper left",
            bbox_to_anchor=(width - LEGENDS_WIDTH - 0.08, height - from_top),
            bbox_transform=figure.dpi_scale_trans,
            alignment="left",
            frameon=False,
            borderpad=0,
            labelspacing=0.25,
            handlelength=1.4,
            fontsize=FONT_SIZE,
            title_fontproperties={"size": FONT_SIZE, "weight": "bold"},
        )
        lines = sum(len(str(entry.get_label()).splitlines()) for entry in entries)
        from_top += LEGEND_HEADING_HEIGHT + LEGEND_LINE_HEIGHT * lines
