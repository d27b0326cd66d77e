"""Finding the few plans for a layer that are worth choosing from, among 2^ops.

A plan is here a row of flags, one for each op, that say whether it is recomputed.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from megasel.recompute.costs import Candidate, Peak, candidate, simulate_plans
from megasel.recompute.graph import Graph, internals_of, output_of

# Effort is bounded by counts and not by the clock, so the same graph gives the same candidates.
MAX_PARTIAL_PLANS, MAX_CUTS = 4096, 256
SEARCH_ROUNDS, OPS_PER_ROUND, BEAM = 8, 50_000, 32
SEARCHED_PEAKS = [Peak.KEPT, Peak.BACKWARD, Peak.FIRST_BACKWARD]

Item = TypeVar("Item")
# Kept bytes, seconds, and the ops that run again.
PartialPlan = tuple[int, float, tuple[int, ...]]


def lean_candidates(graph: Graph) -> list[Candidate]:
    """The plans with the least memory. Times play no part, so they are known before profiling."""
    everything = np.arange(len(graph.ops)) < len(graph.ops) - 1
    plans = np.array([np.zeros_like(everything), everything & graph.is_layer])
    return _improve(graph, plans, None, SEARCH_ROUNDS if graph.is_layer else 0)


def fast_candidates(graph: Graph, lean: Sequence[Candidate], peaks_matter: bool) -> list[Candidate]:
    """The plans that no other beats in time, in kept bytes and, if they matter, in peaks."""
    if not graph.is_layer:
        return list(lean)
    plans = [[op.name in each.replayed for op in graph.ops] for each in lean]
    plans += [[op in again for op in range(len(graph.ops))] for *_, again in _frontier(graph)]
    # Of plans that take as long, the one with fewer ops wins.
    seconds = np.array([op.seconds for op in graph.ops]) + 1e-15
    return _improve(graph, np.array(plans), seconds, SEARCH_ROUNDS if peaks_matter else 0)


def _frontier(graph: Graph) -> list[PartialPlan]:
    """The fastest plan for each number of kept bytes, by dynamic programming from the last op.

    A cut is the set of earlier values that backward, or a later op that runs again, will read.
    Partial plans with the same cut have the same future, so only their frontier can win. This is
    exact unless a limit is reached, and few values cross any point of a transformer layer.
    """
    sizes, last = graph.value_bytes, len(graph.ops) - 1
    by_cut: dict[frozenset[int], list[PartialPlan]] = {graph.saved: [(0, 0.0, ())]}
    for index, op in reversed(list(enumerate(graph.ops))):
        own = {internals_of(index), output_of(index)}
        extended: dict[frozenset[int], list[PartialPlan]] = defaultdict(list)
        for cut, plans in by_cut.items():
            size = sum(sizes[value] for value in cut & own)
            extended[cut - own] += [(kept + size, time, ops) for kept, time, ops in plans]
            # The last op's output is the next layer's input, which that layer keeps.
            if size and index < last:
                again = [(kept, time + op.seconds, (*ops, index)) for kept, time, ops in plans]
                extended[(cut - own).union(op.inputs)] += again
        cuts = _spread(sorted(extended, key=lambda cut: sum(sizes[v] for v in cut)), MAX_CUTS)
        by_cut = {c: _spread(_fastest(extended[c]), MAX_PARTIAL_PLANS // len(cuts)) for c in cuts}
    return [plan for plans in by_cut.values() for plan in plans]


def _fastest(plans: list[PartialPlan]) -> list[PartialPlan]:
    """Those that are faster than all leaner ones, and the one that recomputes nothing."""
    frontier: list[PartialPlan] = []
    for plan in sorted(plans):
        if not frontier or plan[1] < frontier[-1][1] or not plan[2]:
            frontier.append(plan)
    return frontier


def _spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` of `items`, evenly spaced from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(count, len(items))).round()
    return [items[int(place)] for place in places]


def _improve(graph: Graph, plans: NDArray, seconds: NDArray | None, rounds: int) -> list[Candidate]:
    """Local search: flip one op at a time, and keep the plans that no other beats.

    A peak depends on the order in which backward rebuilds things, so only a simulation tells it.
    """
    count = len(graph.ops)
    flips, quota = np.eye(count, dtype=bool)[:-1], max(2, OPS_PER_ROUND // (2 * count**2))
    explored: set[bytes] = set()
    for remaining in reversed(range(rounds + 1)):
        plans, sizes = simulate_plans([graph], plans[_distinct(plans)])
        costs = sizes[:, 0, SEARCHED_PEAKS]
        best = undominated(costs if seconds is None else np.column_stack([plans @ seconds, costs]))
        by_peak = sorted(_distinct(plans), key=lambda index: costs[index, 1])
        new = [index for index in by_peak if plans[index].tobytes() not in explored]
        if not (new and remaining):
            break
        # The lowest peak may lie beyond plans that are beaten, so some of those are explored too.
        chosen = plans[[*new[: min(BEAM, quota)], *_spread(sorted({*best} & {*new}), quota)]]
        explored.update(plan.tobytes() for plan in chosen)
        # A flip may call for a value that nobody read so far. Try both keeping and dropping it.
        starts = np.vstack([chosen, chosen | _unread(graph, chosen)])
        plans = np.vstack([plans[best], (starts[:, None] ^ flips).reshape(-1, count)])
    return [candidate(graph, plans[index], sizes[index, 0]) for index in best]


def _distinct(plans: NDArray) -> NDArray:
    """The index of one of each."""
    return np.array([*{plan.tobytes(): index for index, plan in enumerate(plans)}.values()])


def _unread(graph: Graph, plans: NDArray) -> NDArray:
    """Under each plan, the ops whose results neither backward nor a replay reads."""
    read = np.zeros((len(plans), len(graph.value_bytes)), bool)
    read[:, [*graph.saved, -1]] = True
    for index, op in enumerate(graph.ops):
        read[:, list(op.inputs)] |= plans[:, [index]]
    return ~(read[:, 1::2] | read[:, 2::2])


def undominated(costs: NDArray) -> NDArray:
    """Indices of the rows that no other row matches or beats in every column; one per tie."""
    remaining, kept = np.lexsort(costs.T[::-1]), []
    while remaining.size:
        kept.append(remaining[0])
        remaining = remaining[(costs[remaining] < costs[remaining[0]]).any(1)]
    return np.array(kept)
