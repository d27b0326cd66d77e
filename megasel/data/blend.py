"""The order in which a blend draws from its datasets, equal to Megatron's.

Each step draws from the dataset that is furthest behind its weight. That rule is sequential, and
a Python loop would take many minutes over a large run. So the steps are cut into short lanes that
NumPy advances side by side, each from a guess of the counts at its start. A lane whose guess
differs from where its predecessor ended is run again from there. The rule forgets a wrong start
within a few draws, so this settles quickly, and once it has the result is exact.
"""

import math
from collections.abc import Sequence

import numpy as np

BLEND_VERSION = 1
# Megatron builds each dataset this much longer than its share, which can add an epoch.
SURPLUS = 0.005
LANE_STEPS = 256
# Lanes times datasets in one block; small enough for the processor's cache.
BLOCK_COUNTERS = 1 << 15


def with_surplus(samples: int) -> int:
    return math.ceil(samples * (1 + SURPLUS))


def build_blend(weights: Sequence[float], size: int) -> tuple[np.ndarray, np.ndarray]:
    """For each step: the dataset, and how many were drawn from it before. Weights sum to 1."""
    lanes = -(-size // LANE_STEPS)
    datasets = np.empty((lanes, LANE_STEPS), np.int16 if len(weights) < 2**15 else np.int32)
    draws = np.empty((lanes, LANE_STEPS), np.int32 if size < 2**30 else np.int64)
    counts = np.zeros(len(weights))
    per_block = max(64, BLOCK_COUNTERS // len(weights))
    for first in range(0, lanes, per_block):
        block = slice(first, first + per_block)
        counts = _fill_block(np.array(weights), first, counts, datasets[block], draws[block])
    return datasets.ravel()[:size], draws.ravel()[:size]


def _fill_block(
    weights: np.ndarray,
    first_lane: int,
    counts: np.ndarray,
    datasets: np.ndarray,
    draws: np.ndarray,
) -> np.ndarray:
    """Fill the lanes, of which the first starts at `counts`; return the counts after the last."""
    steps = (first_lane + np.arange(len(datasets), dtype=np.float64)) * LANE_STEPS
    starts = _guess_counts(weights, steps)
    starts[0] = counts
    ends = np.empty_like(starts)
    stale = np.arange(len(datasets))
    while len(stale):
        datasets[stale], draws[stale], ends[stale] = _run_lanes(
            weights, steps[stale], starts[stale]
        )
        stale = 1 + np.flatnonzero((starts[1:] != ends[:-1]).any(axis=1))
        starts[stale] = ends[stale - 1]
    return ends[-1]


def _guess_counts(weights: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Each dataset's share of `steps`, rounded so that the shares add up."""
    shares = steps[:, None] * weights
    counts = np.floor(shares)
    rank_of_remainder = (counts - shares).argsort(axis=1).argsort(axis=1)
    return counts + (rank_of_remainder < (steps - counts.sum(axis=1))[:, None])


def _run_lanes(
    weights: np.ndarray, steps: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    lanes = np.arange(len(steps))
    datasets = np.empty((LANE_STEPS, len(steps)), np.int32)
    draws = np.empty((LANE_STEPS, len(steps)))
    for step in range(LANE_STEPS):
        behind = np.maximum(steps + step, 1)[:, None] * weights - counts
        datasets[step] = chosen = behind.argmax(axis=1)
        draws[step] = drawn = counts[lanes, chosen]
        counts[lanes, chosen] = drawn + 1
    return datasets.T, draws.T, counts
