"""Two pictures of a recomputation plan.

TensorBoard gets a grid of ops against layers, which shows what each layer keeps and recomputes.
`megasel plan --plot` draws a predicted iteration, and under it what other plans would give.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import NDArray

from megasel.errors import UserError
from megasel.planning.prediction import Prediction
from megasel.reporting.canvas import (
    DPI,
    FONT_SIZE,
    KEPT_COLOUR,
    MAX_LABELS,
    RECOMPUTED_COLOUR,
    add_axes,
    evenly_spaced,
    memory_unit,
    render,
)
from megasel.reporting.tables import Decision, decisions
from megasel.reporting.timeline_plot import LEFT_MARGIN, PANEL_WIDTH, predicted_figure
from megasel.sizes import format_size

COLOURS = {
    Decision.KEPT: KEPT_COLOUR,
    Decision.RECOMPUTED: RECOMPUTED_COLOUR,
    Decision.NOT_NEEDED: "#e3e6ea",
}
# With more layers or chunks than these, the borders between them would hide the cells.
MAX_BORDERED_LAYERS = 48
MAX_BORDERED_CHUNKS = 32
MAX_LAYER_LABELS = 8

# The grid's size and margins, in inches.
GRID_WIDTH = 3.6
GRID_ROW_HEIGHT = 0.17
GRID_LEFT_MARGIN = 1.9
GRID_RIGHT_MARGIN = 0.12
GRID_TOP_MARGIN = 0.66
GRID_BOTTOM_MARGIN = 0.4

# The same for the chart of plans. It is indented because its tick labels are longer than those of
# the panels above it.
CHART_HEIGHT = 2.3
CHART_TOP_MARGIN = 0.4
CHART_BOTTOM_MARGIN = 0.45
CHART_INDENT = 0.25
CHART_MARKERS = ("o", "s", "D", "*", "v", "^")


# The grid of ops against layers


def plan_image(prediction: Prediction) -> NDArray:
    """Return the pixels of `plan_figure`."""
    return render(plan_figure(prediction))


def plan_figure(prediction: Prediction) -> Figure:
    """Return a grid with a row for each op and a column for each layer, coloured by decision."""
    op_names = prediction.graphs.op_names
    layers = len(prediction.graphs.layers)
    grid_height = GRID_ROW_HEIGHT * len(op_names)
    figure_width = GRID_LEFT_MARGIN + GRID_WIDTH + GRID_RIGHT_MARGIN
    figure_height = GRID_TOP_MARGIN + grid_height + GRID_BOTTOM_MARGIN
    figure = Figure(figsize=(figure_width, figure_height), dpi=DPI)
    axes = add_axes(figure, GRID_LEFT_MARGIN, GRID_TOP_MARGIN, GRID_WIDTH, grid_height)

    # Each cell is centred on whole coordinates.
    column_edges = np.arange(layers + 1) - 0.5
    row_edges = np.arange(len(op_names) + 1) - 0.5
    axes.pcolormesh(column_edges, row_edges, _cell_colours(prediction))
    axes.hlines(row_edges, column_edges[0], column_edges[-1], color="white", linewidth=1)
    if layers <= MAX_BORDERED_LAYERS:
        axes.vlines(column_edges, row_edges[0], row_edges[-1], color="white", linewidth=1)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    axes.set_yticks(range(len(op_names)), _op_labels(prediction))
    axes.set_xticks(evenly_spaced(layers, MAX_LAYER_LABELS))
    axes.set_xlabel("layer", fontsize=FONT_SIZE, labelpad=2)
    if len(prediction.layer_indices) > 1:
        _mark_stages(axes, prediction, top=row_edges[0], bottom=row_edges[-1])
    figure.legend(
        handles=[Patch(color=colour, label=each.value) for each, colour in COLOURS.items()],
        title="Each op's result, with its size for one microbatch",
        loc="upper center",
        ncols=len(COLOURS),
        frameon=False,
        borderpad=0,
        fontsize=FONT_SIZE,
        title_fontproperties={"size": FONT_SIZE, "weight": "bold"},
    )
    return figure


def _cell_colours(prediction: Prediction) -> NDArray:
    """Return the colours, indexed [op, layer, RGB]. An op that a layer lacks stays white."""
    op_names = prediction.graphs.op_names
    graphs = prediction.graphs.layers
    colours = np.ones((len(op_names), len(graphs), 3))
    for layer, graph in enumerate(graphs):
        by_op = decisions(graph, prediction.layers[layer].replayed)
        for op, decision in zip(graph.ops, by_op, strict=True):
            colours[op_names.index(op.name), layer] = to_rgb(COLOURS[decision])
    return colours


def _op_labels(prediction: Prediction) -> list[str]:
    """Return each op's name, with the largest size that its results have in any layer."""
    sizes = dict.fromkeys(prediction.graphs.op_names, 0)
    for graph in prediction.graphs.layers:
        for op in graph.ops:
            sizes[op.name] = max(sizes[op.name], op.output_bytes + op.internal_bytes)
    return [f"{name}, {format_size(size)}" for name, size in sizes.items()]


def _mark_stages(axes: Axes, prediction: Prediction, top: float, bottom: float) -> None:
    """Draw borders between the pipeline's chunks, and write above a chunk which stage holds it."""
    layers_by_chunk = prediction.plan.split
    edges = np.array(list(accumulate(layers_by_chunk, initial=0))) - 0.5
    if len(layers_by_chunk) <= MAX_BORDERED_CHUNKS:
        axes.vlines(edges[1:-1], top, bottom, color="black", linewidth=0.7)
    axes.text(edges[0], top, "stage  ", fontsize=FONT_SIZE, va="bottom", ha="right")
    for chunk in evenly_spaced(len(layers_by_chunk), MAX_LABELS):
        if layers_by_chunk[chunk]:
            middle = (edges[chunk] + edges[chunk + 1]) / 2
            stage = prediction.chunk_stages[chunk]
            axes.text(middle, top, str(stage), fontsize=FONT_SIZE, va="bottom", ha="center")


# The picture of `megasel plan --plot`


def save_plot(
    path: str,
    title: str,
    chosen: Prediction,
    curve: Sequence[Prediction],
    alternatives: Mapping[str, Prediction],
    limit: int | None,
) -> None:
    """Save a picture of an iteration under the `chosen` plan, above a chart of all plans.

    The chart is called `title`. `curve` has the planner's answers for a range of budgets, and
    `alternatives` has fixed settings by name. `limit` is the memory that a rank has available.
    """
    room_for_chart = CHART_TOP_MARGIN + CHART_HEIGHT + CHART_BOTTOM_MARGIN
    figure = predicted_figure(chosen, room_below=room_for_chart)
    axes = add_axes(
        figure,
        left=LEFT_MARGIN + CHART_INDENT,
        top=figure.get_figheight() - CHART_HEIGHT - CHART_BOTTOM_MARGIN,
        width=PANEL_WIDTH - CHART_INDENT,
        height=CHART_HEIGHT,
    )
    axes.set_title(title, loc="left", fontsize=FONT_SIZE, pad=3)
    _draw_tradeoff(axes, curve, {"these flags": chosen, **alternatives}, limit)
    try:
        file = Path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot write --plot {path}: {error}") from None


def _draw_tradeoff(
    axes: Axes, curve: Sequence[Prediction], marked: Mapping[str, Prediction], limit: int | None
) -> None:
    """Draw step time against peak memory: a line for `curve`, and a marker for each of `marked`."""
    largest_peak = max(max(prediction.peak_bytes) for prediction in marked.values())
    unit = memory_unit(largest_peak)

    def point(prediction: Prediction) -> tuple[float, float]:
        return max(prediction.peak_bytes) / unit.size, prediction.step_seconds

    peaks, step_seconds = np.array(sorted(map(point, curve))).T
    axes.plot(peaks, step_seconds, marker=".", label="selective, by\n--memory-budget")
    for name, marker in zip(marked, CHART_MARKERS, strict=False):
        axes.plot(*point(marked[name]), marker, markersize=8, fillstyle="none", label=name)
    # A limit far beyond every plan is not drawn, since it would squeeze them together.
    if limit is not None and limit <= 1.5 * largest_peak:
        axes.axvline(limit / unit.size, color="grey", linestyle="--", label="available")
    axes.set_xlabel(f"peak of the fullest stage ({unit.name})", fontsize=FONT_SIZE, labelpad=2)
    axes.set_ylabel("step time (s)", fontsize=FONT_SIZE, labelpad=2)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=FONT_SIZE)
