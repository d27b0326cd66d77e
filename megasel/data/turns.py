"""Whose turn it is at each step of a blend."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

LOOK_BACK_STEPS = 1 << 16


class Turns(ABC):
    @abstractmethod
    def at(self, step: int) -> tuple[int, int]:
        """The dataset, and how many were drawn from it before."""

    @abstractmethod
    def counts(self, steps: int) -> list[int]:
        """How many the first `steps` draw from each dataset."""


@dataclass(frozen=True, eq=False)
class ListedTurns(Turns):
    """Megatron's, from `build_blend`. A list that runs out starts over, with the same draws."""

    width: int
    datasets: np.ndarray
    draws: np.ndarray

    def at(self, step: int) -> tuple[int, int]:
        step %= len(self.datasets)
        return int(self.datasets[step]), int(self.draws[step])

    def counts(self, steps: int) -> list[int]:
        passes, rest = divmod(steps, len(self.datasets))
        whole = passes * self._counts_before(len(self.datasets)) if passes else 0
        return (whole + self._counts_before(rest)).tolist()

    def _counts_before(self, stop: int) -> np.ndarray:
        """From each dataset's latest turn, so that little of a long list is read."""
        counts, steps = np.zeros(self.width, np.int64), stop
        while counts.sum() < steps:
            start = max(0, stop - LOOK_BACK_STEPS)
            drawn = self.draws[start:stop].astype(np.int64) + 1
            np.maximum.at(counts, self.datasets[start:stop], drawn)
            stop = start
        return counts


class EvenTurns(Turns):
    """Turns that need no list, however many steps and datasets there are.

    The datasets are halved again and again, and two halves share their steps by rounding. After
    as many steps as the weights add up to, each dataset has had exactly its weight.
    """

    def __init__(self, weights: Sequence[int]) -> None:
        self._width, self._sums = len(weights), list(accumulate(weights, initial=0))

    def at(self, step: int) -> tuple[int, int]:
        low, high = 0, self._width
        while high - low > 1:
            middle, first = self._halve(low, high, step)
            if self._halve(low, high, step + 1)[1] > first:
                high, step = middle, first
            else:
                low, step = middle, step - first
        return low, step

    def counts(self, steps: int) -> list[int]:
        return self._counts(0, self._width, steps)

    def _counts(self, low: int, high: int, steps: int) -> list[int]:
        if high - low == 1 or not steps:
            return [steps] * (high - low)
        middle, first = self._halve(low, high, steps)
        return self._counts(low, middle, first) + self._counts(middle, high, steps - first)

    def _halve(self, low: int, high: int, steps: int) -> tuple[int, int]:
        """The middle of these datasets, and how many of their `steps` go to the first half."""
        middle = (low + high) // 2
        half, whole = self._sums[middle] - self._sums[low], self._sums[high] - self._sums[low]
        return middle, (2 * steps * half + whole) // (2 * whole)


class CatchingUp(Turns):
    """First exactly the turns that each dataset is owed, and then the `later` ones."""

    def __init__(self, owed: Sequence[int], later: Turns) -> None:
        self._owed, self._steps = owed, sum(owed)
        self._first, self._later = EvenTurns(owed), later

    def at(self, step: int) -> tuple[int, int]:
        if step < self._steps:
            return self._first.at(step)
        dataset, draw = self._later.at(step - self._steps)
        return dataset, self._owed[dataset] + draw

    def counts(self, steps: int) -> list[int]:
        first = self._first.counts(min(steps, self._steps))
        later = self._later.counts(max(0, steps - self._steps))
        return [a + b for a, b in zip(first, later, strict=True)]
