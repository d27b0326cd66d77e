"""Dividing the layers among the stages so that the worst stage is as good as it can be."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any


def balance(split: Sequence[int], cost: Callable[[int, int], Any]) -> tuple[int, ...]:
    """Improve `split` until it minimises the largest `cost(stage, layers)`.

    Costs must not fall as a stage gets more layers. Any better split then takes a layer from
    the worst stage and gives one to another, so it suffices to try that.
    """
    known = cache(cost)
    counts = list(split)
    while True:
        worst = max(range(len(counts)), key=lambda stage: known(stage, counts[stage]))
        others = [stage for stage in range(len(counts)) if stage != worst]
        if counts[worst] == 1 or not others:
            return tuple(counts)
        taker = min(others, key=lambda stage: known(stage, counts[stage] + 1))
        if known(taker, counts[taker] + 1) >= known(worst, counts[worst]):
            return tuple(counts)
        counts[worst] -= 1
        counts[taker] += 1
