"""Timing the replays of a real iteration. Other iterations run none of this."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from megasel.recompute.profiler import Stopwatch
from megasel.recompute.saved import FunctionRecipe

LAP = "replay"


class TimedRecipe(FunctionRecipe):
    """A replay starts once its inputs are there, so no lap contains another."""

    __slots__ = ("_stopwatch",)

    def __init__(self, stopwatch: Stopwatch, *recipe: Any) -> None:
        super().__init__(*recipe)
        self._stopwatch = stopwatch

    def run(self) -> Sequence[Tensor]:
        return self._stopwatch.time(LAP, super().run)
