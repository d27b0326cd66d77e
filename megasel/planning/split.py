"""Dividing the layers among the stages so that the worst stage is as good as it can be."""

from collections.abc import Callable
from functools import cache
from itertools import starmap
from typing import Any

from megasel.pipeline.schedule import layer_ranges

Cost = Callable[[int, range], Any]


def balance(split: tuple[int, ...], cost: Cost, floor: Cost) -> tuple[int, ...]:
    """Move layers from the stage with the highest `cost(stage, layers)` for as long as that helps.

    If all layers are alike, this finds the best split: any better one takes a layer from there.
    `floor` is a quick lower bound on `cost`, which rules most moves out.
    """
    known, floor = cache(cost), cache(floor)

    def costs(split: tuple[int, ...]) -> list:
        return [known(*stage) for stage in enumerate(layer_ranges(split))]

    while True:
        worst = costs(split).index(max(costs(split)))
        moves = [
            tuple(count + (stage == taker) - (stage == worst) for stage, count in enumerate(split))
            for taker in range(len(split))
            if split[worst] > 1
        ]
        highest = costs(split)[worst]
        moves = [m for m in moves if max(starmap(floor, enumerate(layer_ranges(m)))) < highest]
        best = min([split, *moves], key=lambda each: sorted(costs(each), reverse=True))
        if best == split:
            return split
        split = best
