"""What all pictures share. They use matplotlib's figures, so no display and no global backend."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray

# Pictures are small and dense, since TensorBoard shrinks them to a card.
DPI = 160
FONT_SIZE = 8.5
KEPT_COLOUR, RECOMPUTED_COLOUR = "#f2a541", "#c2185b"


def unit_for(largest: float) -> tuple[str, int]:
    return ("GiB", 1 << 30) if largest >= 4 << 30 else ("MiB", 1 << 20)


def add_axes(figure: Figure, left: float, top: float, width: float, height: float) -> Axes:
    """In inches from the top left. A layout engine would draw the whole figure once more."""
    across, down = figure.get_size_inches()
    axes = figure.add_axes(
        (left / across, 1 - (top + height) / down, width / across, height / down)
    )
    axes.tick_params(labelsize=FONT_SIZE, length=2, pad=2)
    return axes


def pixels(figure: Figure) -> NDArray:
    """As [height, width, RGB]."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]
