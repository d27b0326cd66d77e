"""The order in which a blend draws from its datasets. Each step of a blend draws one sample."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

BLEND_VERSION = 1
# `build_blend` cuts the steps into lanes of this length.
LANE_STEPS = 256
# It runs so many lanes at once that their counts, one for each dataset, fit the processor's cache.
COUNTS_PER_BLOCK = 1 << 15
MIN_LANES_PER_BLOCK = 64
# `MegatronBlendOrder` reads its arrays backwards in blocks of this many steps.
LOOK_BACK_STEPS = 1 << 16


class BlendOrder(ABC):
    """Says which dataset each step of a blend draws from."""

    @abstractmethod
    def at(self, step: int) -> tuple[int, int]:
        """Return the step's dataset, and how many samples were drawn from that one before."""

    @abstractmethod
    def counts(self, steps: int) -> list[int]:
        """Return how many samples the first `steps` steps draw from each dataset."""


@dataclass(frozen=True, eq=False)
class MegatronBlendOrder(BlendOrder):
    """The order that `build_blend` lists. After its last step it gives the same samples again."""

    dataset_count: int
    # For each step, these give the dataset, and how many samples were drawn from that one before.
    datasets: np.ndarray
    draws: np.ndarray

    def at(self, step: int) -> tuple[int, int]:
        step %= len(self.datasets)
        return int(self.datasets[step]), int(self.draws[step])

    def counts(self, steps: int) -> list[int]:
        passes, remainder = divmod(steps, len(self.datasets))
        counts = self._counts_within_pass(remainder)
        if passes:
            counts += passes * self._counts_within_pass(len(self.datasets))
        return counts.tolist()

    def _counts_within_pass(self, steps: int) -> np.ndarray:
        """Take each count from that dataset's latest draw, so that little of the list is read."""
        counts = np.zeros(self.dataset_count, np.int64)
        stop = steps
        while counts.sum() < steps:
            start = max(0, stop - LOOK_BACK_STEPS)
            drawn = self.draws[start:stop].astype(np.int64) + 1
            np.maximum.at(counts, self.datasets[start:stop], drawn)
            stop = start
        return counts


class ProportionalBlendOrder(BlendOrder):
    """An order that is computed for each step, so it needs no list however long the run is.

    The datasets are halved again and again, and two halves divide their steps by rounding. After as
    many steps as the weights add up to, each dataset has had exactly its weight.
    """

    def __init__(self, weights: Sequence[int]) -> None:
        self._dataset_count = len(weights)
        self._weight_before = list(accumulate(weights, initial=0))

    def at(self, step: int) -> tuple[int, int]:
        low = 0
        high = self._dataset_count
        while high - low > 1:
            middle = (low + high) // 2
            lower_steps = self._steps_of_lower_half(low, middle, high, step)
            # This step goes to the lower half if one more step would give that half one more.
            if self._steps_of_lower_half(low, middle, high, step + 1) > lower_steps:
                high = middle
                step = lower_steps
            else:
                low = middle
                step -= lower_steps
        return low, step

    def counts(self, steps: int) -> list[int]:
        return self._counts_between(0, self._dataset_count, steps)

    def _counts_between(self, low: int, high: int, steps: int) -> list[int]:
        if high - low == 1 or not steps:
            return [steps] * (high - low)
        middle = (low + high) // 2
        lower_steps = self._steps_of_lower_half(low, middle, high, steps)
        lower_counts = self._counts_between(low, middle, lower_steps)
        return lower_counts + self._counts_between(middle, high, steps - lower_steps)

    def _steps_of_lower_half(self, low: int, middle: int, high: int, steps: int) -> int:
        """Return how many of the `steps` of datasets `low` to `high` go to those below `middle`."""
        lower_weight = self._weight_before[middle] - self._weight_before[low]
        total_weight = self._weight_before[high] - self._weight_before[low]
        # This rounds steps * lower_weight / total_weight exactly, in integers.
        return (2 * steps * lower_weight + total_weight) // (2 * total_weight)


class CatchUpBlendOrder(BlendOrder):
    """First draws exactly the samples that each dataset is `owed`, and then follows `later`."""

    def __init__(self, owed: Sequence[int], later: BlendOrder) -> None:
        self._owed = owed
        self._catch_up_steps = sum(owed)
        self._catch_up = ProportionalBlendOrder(owed)
        self._later = later

    def at(self, step: int) -> tuple[int, int]:
        if step < self._catch_up_steps:
            return self._catch_up.at(step)
        dataset, draw = self._later.at(step - self._catch_up_steps)
        return dataset, self._owed[dataset] + draw

    def counts(self, steps: int) -> list[int]:
        first_counts = self._catch_up.counts(min(steps, self._catch_up_steps))
        later_counts = self._later.counts(max(0, steps - self._catch_up_steps))
        return [first + later for first, later in zip(first_counts, later_counts, strict=True)]


def build_blend(weights: Sequence[float], size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return Megatron's blend: each step's dataset, and how many were drawn from that one before.

    The weights must add up to 1. Each step draws from the dataset that is furthest behind its
    weight. That rule is sequential, and a Python loop would take many minutes over a large run.

    So the steps are cut into short "lanes" that NumPy advances side by side, each from a guess of
    the counts at its start. A lane whose guess differs from where the lane before it ended is run
    again from there. The rule forgets a wrong start within a few draws, so this settles quickly,
    and the result is then exact.
    """
    lane_count = -(-size // LANE_STEPS)
    datasets = np.empty((lane_count, LANE_STEPS), np.int16 if len(weights) < 2**15 else np.int32)
    draws = np.empty((lane_count, LANE_STEPS), np.int32 if size < 2**30 else np.int64)
    counts = np.zeros(len(weights))
    lanes_per_block = max(MIN_LANES_PER_BLOCK, COUNTS_PER_BLOCK // len(weights))
    for first_lane in range(0, lane_count, lanes_per_block):
        block = slice(first_lane, first_lane + lanes_per_block)
        counts = _fill_block(np.array(weights), first_lane, counts, datasets[block], draws[block])
    return datasets.ravel()[:size], draws.ravel()[:size]


def _fill_block(
    weights: np.ndarray,
    first_lane: int,
    counts: np.ndarray,
    datasets: np.ndarray,
    draws: np.ndarray,
) -> np.ndarray:
    """Fill a block of lanes that starts at `counts`, and return the counts at its end."""
    first_steps = (first_lane + np.arange(len(datasets), dtype=np.float64)) * LANE_STEPS
    start_counts = _guess_counts(weights, first_steps)
    start_counts[0] = counts
    end_counts = np.empty_like(start_counts)
    to_run = np.arange(len(datasets))
    while len(to_run):
        lanes = _run_lanes(weights, first_steps[to_run], start_counts[to_run])
        datasets[to_run] = lanes.datasets
        draws[to_run] = lanes.draws
        end_counts[to_run] = lanes.end_counts
        started_wrong = (start_counts[1:] != end_counts[:-1]).any(axis=1)
        to_run = 1 + np.flatnonzero(started_wrong)
        start_counts[to_run] = end_counts[to_run - 1]
    return end_counts[-1]


def _guess_counts(weights: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return each dataset's share of each of `steps`, rounded so that the shares add up."""
    shares = steps[:, None] * weights
    counts = np.floor(shares)
    # The datasets with the largest remainders get the steps that rounding down has left over.
    left_over = steps - counts.sum(axis=1)
    rank_of_remainder = (counts - shares).argsort(axis=1).argsort(axis=1)
    return counts + (rank_of_remainder < left_over[:, None])


class _Lanes(NamedTuple):
    """The result of running lanes. Each array has a row for each lane."""

    datasets: np.ndarray
    draws: np.ndarray
    end_counts: np.ndarray


def _run_lanes(weights: np.ndarray, first_steps: np.ndarray, counts: np.ndarray) -> _Lanes:
    """Apply Megatron's rule to all lanes at once. This changes `counts`."""
    lanes = np.arange(len(first_steps))
    datasets = np.empty((LANE_STEPS, len(lanes)), np.int32)
    draws = np.empty((LANE_STEPS, len(lanes)))
    for step in range(LANE_STEPS):
        behind = np.maximum(first_steps + step, 1)[:, None] * weights - counts
        chosen = behind.argmax(axis=1)
        drawn = counts[lanes, chosen]
        datasets[step] = chosen
        draws[step] = drawn
        counts[lanes, chosen] = drawn + 1
    return _Lanes(datasets.T, draws.T, counts)
