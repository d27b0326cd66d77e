"""The style and the helpers that all pictures share.

Pictures are built from matplotlib's `Figure` and never through pyplot, so they need no display and
no global backend. Their parts are placed by hand, in inches, since a layout engine would draw each
figure once more.
"""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray

# Pictures are small and dense, since TensorBoard shrinks them to a card.
DPI = 140
FONT_SIZE = 8.5
KEPT_COLOUR = "#f2a541"
RECOMPUTED_COLOUR = "#c2185b"
# No more than this many stages or chunks get a label on an axis.
MAX_LABELS = 16


class Unit(NamedTuple):
    """The unit of an axis, and its size in bytes or in seconds."""

    name: str
    size: float


def memory_unit(largest_bytes: float) -> Unit:
    return Unit("GiB", 1 << 30) if largest_bytes >= 4 << 30 else Unit("MiB", 1 << 20)


def time_unit(longest_seconds: float) -> Unit:
    return Unit("s", 1.0) if longest_seconds >= 2 else Unit("ms", 1e-3)


def evenly_spaced(count: int, at_most: int) -> range:
    """Return at most `at_most` of the numbers below `count`, evenly spaced from 0 on."""
    return range(0, count, math.ceil(count / at_most))


def add_axes(figure: Figure, left: float, top: float, width: float, height: float) -> Axes:
    """Add axes at a place that is given in inches from the figure's top left corner."""
    figure_width, figure_height = figure.get_size_inches()
    bottom_share = 1 - (top + height) / figure_height
    axes = figure.add_axes(
        (left / figure_width, bottom_share, width / figure_width, height / figure_height)
    )
    axes.tick_params(labelsize=FONT_SIZE, length=2, pad=2)
    return axes


def render(figure: Figure) -> NDArray:
    """Return the figure's pixels, indexed [row, column, RGB]."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]
