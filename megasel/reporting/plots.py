"""Pictures. They use matplotlib's figures directly, so no display and no global backend."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray

from megasel.errors import UserError
from megasel.reporting.records import Timeline

# (bytes, seconds)
Point = tuple[float, float]


def _unit(largest: float) -> tuple[str, int]:
    return ("GiB", 1 << 30) if largest >= 4 << 30 else ("MiB", 1 << 20)


def timeline_image(timelines: Sequence[Timeline], predicted: Sequence[int], title: str) -> NDArray:
    """Live bytes through an iteration, a curve per stage, as [height, width, RGB]."""
    # Small and dense, since TensorBoard shrinks it to a card without smoothing.
    figure = Figure(figsize=(5.2, 3), dpi=160, layout="constrained")
    axes = figure.subplots()
    unit, scale = _unit(max(predicted))
    for stage, (timeline, peak) in enumerate(zip(timelines, predicted, strict=True)):
        seconds, live = np.array(timeline).T
        (line,) = axes.plot(seconds * 1000, live / scale, linewidth=1, label=f"stage {stage}")
        axes.axhline(peak / scale, color=line.get_color(), linestyle="--", linewidth=0.8)
    axes.set(xlabel="time (ms)", ylabel=f"live tensors ({unit})", ylim=(0, None))
    axes.set_title(f"{title} (dashed: predicted peak)")
    axes.legend(loc="lower center", ncols=min(len(timelines), 4), frameon=False)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def save_tradeoff(
    path: str, title: str, curve: Sequence[Point], marks: Mapping[str, Point], limit: int | None
) -> None:
    """Peak memory against step time: the planner's curve, and fixed settings as marks."""
    figure = Figure(figsize=(8, 4.8), dpi=120, layout="constrained")
    axes = figure.subplots()
    unit, scale = _unit(max(size for size, _ in marks.values()))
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
