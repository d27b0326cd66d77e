"""The picture of `megasel plan --plot`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from megasel.errors import UserError
from megasel.reporting.canvas import unit_for

# (bytes, seconds)
Point = tuple[float, float]


def save_tradeoff(
    path: str, title: str, curve: Sequence[Point], marks: Mapping[str, Point], limit: int | None
) -> None:
    """Peak memory against step time: the planner's curve, and fixed settings as marks."""
    figure = Figure(figsize=(8, 4.8), dpi=120, layout="constrained")
    axes = figure.subplots()
    unit, scale = unit_for(max(size for size, _ in marks.values()))
    sizes, seconds = np.array(sorted(curve)).T
    axes.plot(sizes / scale, seconds, marker=".", label="selective, by --memory-budget")
    for (name, (size, time)), marker in zip(marks.items(), "osD*v^", strict=False):
        axes.plot(size / scale, time, marker, markersize=9, fillstyle="none", label=name)
    if limit is not None and limit <= 1.5 * max(size for size, _ in marks.values()):
        axes.axvline(limit / scale, color="grey", linestyle="--", label="available")
    axes.set(xlabel=f"peak of the fullest stage ({unit})", ylabel="step time (s)", title=title)
    axes.grid(alpha=0.3)
    axes.legend()
    try:
        file = Path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot write --plot {path}: {error}") from None
