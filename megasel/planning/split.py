"""Dividing the layers among the pipeline stages, for `--pipeline-layer-split auto`."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import permutations
from typing import Any

from megasel.config.layer_split import v_schedule_split
from megasel.pipeline.schedule import Schedule
from megasel.planning.simulator import Simulator
from megasel.recompute.plan import LayerPlan, Plan

# A number of layers for each chunk.
Split = tuple[int, ...]
# A number of layers for each stage. Only under the V schedule does this differ from the split.
StageSizes = tuple[int, ...]
# A function that returns a cost for each stage. A cost is anything that can be sorted.
StageCosts = Callable[[StageSizes], list[Any]]

# `shorten_step` simulates no more passes than this. Larger pipelines are left to `balance`.
MAX_SIMULATED_PASSES = 25_000
# It moves a layer only if that saves this share of a step.
MIN_GAIN = 0.005


def split_of(sizes: StageSizes, schedule: Schedule) -> Split:
    """Divide each stage's layers among its chunks."""
    return v_schedule_split(sizes) if schedule.name == "v" else sizes


def balance(
    start: Split, schedule: Schedule, costs: StageCosts, least_costs: StageCosts | None = None
) -> Split:
    """Move layers away from the stage with the highest cost, for as long as that helps.

    If all layers are alike, this finds the best split, since any better one takes a layer from that
    stage. Where `costs` is slow, `least_costs` gives quick lower bounds that rule most moves out.
    """
    stages = range(schedule.stages)
    sizes = tuple(sum(start[chunk] for chunk in schedule.chunks_of(stage)) for stage in stages)

    def highest_first(sizes: StageSizes) -> list[Any]:
        return sorted(costs(sizes), reverse=True)

    while True:
        current = costs(sizes)
        highest = max(current)
        giver = current.index(highest)
        # Each chunk keeps at least one layer.
        if sizes[giver] <= schedule.chunks:
            break
        moves = [_moved(sizes, giver, taker) for taker in stages if taker != giver]
        if least_costs:
            moves = [move for move in moves if max(least_costs(move)) < highest]
        best = min([sizes, *moves], key=highest_first)
        if best == sizes:
            break
        sizes = best
    return split_of(sizes, schedule)


def shorten_step(
    starts: Sequence[Split], simulator: Simulator, step_seconds: Callable[[Split], float]
) -> Split:
    """From the best of `starts`, move layers between chunks while the whole step gets shorter.

    With few microbatches, or in a V, the bubble counts as much as the balance of the stages.
    """
    step_seconds = cache(step_seconds)
    plain_layers = (LayerPlan(),) * len(simulator.graphs.layers)
    best = min(starts, key=step_seconds)
    pairs = list(permutations(range(len(best)), 2))
    # A microbatch has at most three passes in a chunk: forward, backward and weight gradients.
    passes_per_step = 3 * len(best) * simulator.schedule.shortened().microbatches
    for _ in range(MAX_SIMULATED_PASSES // (passes_per_step * len(pairs))):
        goal = step_seconds(best) * (1 - MIN_GAIN)
        moves = [_moved(best, giver, taker) for giver, taker in pairs if best[giver] > 1]
        # Without recomputation a step is no longer, and simulating that needs no solver.
        moves = [move for move in moves if simulator.step_seconds(Plan(plain_layers, move)) < goal]
        better = [move for move in moves if step_seconds(move) < goal]
        if not better:
            break
        best = min(better, key=step_seconds)
    return best


def _moved(layers: tuple[int, ...], giver: int, taker: int) -> tuple[int, ...]:
    """Return these numbers of layers with one moved from index `giver` to index `taker`."""
    moved = list(layers)
    moved[giver] -= 1
    moved[taker] += 1
    return tuple(moved)
