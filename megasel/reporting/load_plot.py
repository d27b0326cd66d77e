"""The picture of the experts' loads: a row for each layer, and a cell for each expert."""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from numpy.typing import NDArray

from megasel.reporting.canvas import DPI, FONT_SIZE, MAX_LABELS, add_axes, evenly_spaced, render
from megasel.reporting.records import Routing

# The colours are the same in every picture, so that iterations can be compared. They span this many
# doublings of the mean load, up and down.
DOUBLINGS = 2
SCALE_LABELS = ("1/4 or less", "1/2", "even", "2x", "4x or more")
COLOURS = colormaps["coolwarm"].with_extremes(bad="black")
# These sizes are in inches.
FIGURE_WIDTH = 7.0
GRID_WIDTH = 5.4
ROW_HEIGHT = 0.3
MIN_GRID_HEIGHT = 1.2
MAX_GRID_HEIGHT = 3.4
LEFT_MARGIN = 0.5
TOP_MARGIN = 0.5
BOTTOM_MARGIN = 0.4
SCALE_WIDTH = 0.12


def load_image(routing: Routing, iteration: int) -> NDArray:
    """Return the picture of each expert's load against its layer's mean, as RGB pixels."""
    layers, experts = routing.loads.shape
    height = min(max(layers * ROW_HEIGHT, MIN_GRID_HEIGHT), MAX_GRID_HEIGHT)
    figure = Figure(figsize=(FIGURE_WIDTH, TOP_MARGIN + height + BOTTOM_MARGIN), dpi=DPI)
    axes = add_axes(figure, LEFT_MARGIN, TOP_MARGIN, GRID_WIDTH, height)
    # The logarithm masks the loads of 0, which then get the colour for bad values.
    cells = axes.imshow(
        np.ma.log2(routing.relative_loads),
        cmap=COLOURS,
        vmin=-DOUBLINGS,
        vmax=DOUBLINGS,
        aspect="auto",
        interpolation="nearest",
    )
    axes.set_title(_title(routing, iteration), fontsize=FONT_SIZE, loc="left")
    axes.set_xticks(evenly_spaced(experts, MAX_LABELS))
    axes.set_xlabel("expert", fontsize=FONT_SIZE, labelpad=2)
    rows = evenly_spaced(layers, MAX_LABELS)
    axes.set_yticks(rows, [str(routing.layers[row]) for row in rows])
    axes.set_ylabel("layer", fontsize=FONT_SIZE, labelpad=2)

    scale_left = LEFT_MARGIN + GRID_WIDTH + SCALE_WIDTH
    scale = figure.colorbar(cells, add_axes(figure, scale_left, TOP_MARGIN, SCALE_WIDTH, height))
    scale.set_ticks(range(-DOUBLINGS, DOUBLINGS + 1), labels=SCALE_LABELS)
    return render(figure)


def _title(routing: Routing, iteration: int) -> str:
    relative = routing.relative_loads
    row, expert = np.unravel_index(relative.argmax(), relative.shape)
    title = (
        f"Tokens per expert in iteration {iteration}, against the layer's mean\n"
        f"Fullest: expert {expert} of layer {routing.layers[row]}, at {relative.max():.2f}x."
    )
    idle = np.count_nonzero(routing.loads == 0)
    return f"{title} Without a token (black): {idle:,} of {relative.size:,}." if idle else title
