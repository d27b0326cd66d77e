"""Whose turn it is at each step of a blend."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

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
