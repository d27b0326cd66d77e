"""Dividing the layers among the stages so that the worst stage is as good as it can be."""

from collections.abc import Callable
from functools import cache
from typing import Any

from megasel.pipeline.schedule import layer_ranges


def balance(split: tuple[int, ...], cost: Callable[[int, range], Any]) -> tuple[int, ...]:
    """Move layers from the stage with the highest `cost(stage, layers)` for as long as that helps.

    If all layers are alike, this finds the best split: any better one takes a layer from there.
    """
    known = cache(cost)

    def costs(split: tuple[int, ...]) -> list:
        return [known(*stage) for stage in enumerate(layer_ranges(split))]

    while True:
        worst = costs(split).index(max(costs(split)))
        moves = [
            tuple(count + (stage == taker) - (stage == worst) for stage, count in enumerate(split))
            for taker in range(len(split))
            if split[worst] > 1
        ]
        best = min([split, *moves], key=lambda each: sorted(costs(each), reverse=True))
        if best == split:
            return split
        split = best
