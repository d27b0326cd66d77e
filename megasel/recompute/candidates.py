"""Finding the few plans for a layer that are worth choosing from, among its 2^ops plans.

Dynamic programming finds the fastest plan for each number of kept bytes. A local search then looks
for plans with lower peaks. In this module a plan is a row of flags, one for each op, which say
whether the op is recomputed.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from megasel.recompute.costs import Candidate, Peak, simulate_plans
from megasel.recompute.graph import NO_PRODUCER, Graph, Value
from megasel.recompute.plan import Choice

# The effort is limited by counts and not by the clock, so a graph always gets the same candidates.
# After each op, the dynamic program keeps at most this many sets of needed values, and this many
# plans in all.
MAX_NEEDED_SETS = 256
MAX_PARTIAL_PLANS = 4096
SEARCH_ROUNDS = 8
# A round of the local search simulates about this many ops, summed over the plans that it tries.
OPS_PER_ROUND = 50_000
# Each round also explores up to this many plans with the lowest peaks, even if they are dominated.
BEAM_WIDTH = 32
# The sizes by which the local search compares plans.
SEARCHED_PEAKS = [Peak.KEPT, Peak.BACKWARD, Peak.FIRST_BACKWARD]
# This is added to each op's time, so that of two plans that take as long the shorter one wins.
TIE_BREAK_SECONDS = 1e-15

Item = TypeVar("Item")
# The earlier values that backward, or a later op that is recomputed, will read.
NeededValues = frozenset[Value]


class _PartialPlan(NamedTuple):
    """The choices for a layer's ops from some op to the last."""

    kept_bytes: int
    seconds: float
    # The indices of the recomputed ops.
    recomputed: tuple[int, ...]


def lean_candidates(graph: Graph) -> list[Candidate]:
    """Return the plans with the least memory, sorted by their kept bytes.

    Times play no part in them, so they are known before the ops are timed.
    """
    everything = _may_recompute(graph)
    plans = np.array([np.zeros_like(everything), everything])
    rounds = SEARCH_ROUNDS if everything.any() else 0
    return _local_search(graph, plans, None, rounds)


def fast_candidates(graph: Graph, lean: Sequence[Candidate], peaks_matter: bool) -> list[Candidate]:
    """Return the plans that no other beats in both time and memory, sorted by their time.

    `lean` are the graph's lean candidates. The search for low peaks runs only if `peaks_matter`.
    """
    if lean and not _may_recompute(graph).any():
        return list(lean)
    plans = [[op.name in candidate.replayed for op in graph.ops] for candidate in lean]
    for plan in _fastest_by_kept_bytes(graph):
        plans.append([index in plan.recomputed for index in range(len(graph.ops))])
    seconds = np.array([op.seconds for op in graph.ops]) + TIE_BREAK_SECONDS
    rounds = SEARCH_ROUNDS if peaks_matter else 0
    return _local_search(graph, np.array(plans), seconds, rounds)


def pareto_front(costs: NDArray) -> NDArray:
    """Return the indices of the rows that no other row matches or beats in every column.

    Of several equal rows, the first is returned. The result is sorted by the first column.
    """
    remaining = np.lexsort(costs.T[::-1])
    front = []
    while remaining.size:
        best = remaining[0]
        front.append(best)
        is_better_somewhere = (costs[remaining] < costs[best]).any(axis=1)
        remaining = remaining[is_better_somewhere]
    return np.array(front)


def _may_recompute(graph: Graph) -> NDArray:
    """Return for each op whether a candidate may recompute it."""
    may_recompute = np.array([Choice.RECOMPUTE in op.allowed_choices for op in graph.ops])
    # Each layer is planned alone, so it must leave its output for the next layer to keep.
    may_recompute[-1] = False
    return may_recompute


def _fastest_by_kept_bytes(graph: Graph) -> list[_PartialPlan]:
    """Return the fastest plan for each number of kept bytes, by dynamic programming.

    The ops are decided from the last to the first. Partial plans that need the same values have the
    same choices left, so only the best of them can win. This is exact unless one of the limits is
    reached, and few values cross any point of a transformer layer.
    """
    may_recompute = _may_recompute(graph)
    plans_by_needed: dict[NeededValues, list[_PartialPlan]] = {
        graph.saved: [_PartialPlan(0, 0.0, ())]
    }
    for index, op in reversed(list(enumerate(graph.ops))):
        results = frozenset(op.results)
        inputs = frozenset(op.inputs)
        extended: dict[NeededValues, list[_PartialPlan]] = defaultdict(list)
        for needed, plans in plans_by_needed.items():
            needed_bytes = _total_bytes(needed & results)
            earlier = needed - results
            if not needed_bytes:
                extended[earlier] += plans
                continue
            extended[earlier] += [
                _PartialPlan(kept_bytes + needed_bytes, seconds, recomputed)
                for kept_bytes, seconds, recomputed in plans
            ]
            if may_recompute[index]:
                extended[earlier | inputs] += [
                    _PartialPlan(kept_bytes, seconds + op.seconds, (*recomputed, index))
                    for kept_bytes, seconds, recomputed in plans
                ]
        needed_sets = _evenly_spaced(sorted(extended, key=_total_bytes), MAX_NEEDED_SETS)
        plans_per_set = MAX_PARTIAL_PLANS // len(needed_sets)
        plans_by_needed = {
            needed: _evenly_spaced(_undominated_plans(extended[needed]), plans_per_set)
            for needed in needed_sets
        }
    return [plan for plans in plans_by_needed.values() for plan in plans]


def _total_bytes(values: NeededValues) -> int:
    return sum([value.bytes for value in values])


def _undominated_plans(plans: list[_PartialPlan]) -> list[_PartialPlan]:
    """Return the plans that are faster than all leaner ones, and the one that keeps everything."""
    best: list[_PartialPlan] = []
    for plan in sorted(plans):
        if not best or plan.seconds < best[-1].seconds or not plan.recomputed:
            best.append(plan)
    return best


def _evenly_spaced(items: list[Item], count: int) -> list[Item]:
    """Return at most `count` of `items`, evenly spaced from the first to the last."""
    if len(items) <= count:
        return items
    indices = np.linspace(0, len(items) - 1, count).round()
    return [items[int(index)] for index in indices]


def _local_search(
    graph: Graph, plans: NDArray, seconds: NDArray | None, rounds: int
) -> list[Candidate]:
    """Improve `plans` by flipping one op at a time, and return the best that were found.

    A peak depends on the order in which backward rebuilds values, so only a simulation can tell
    it. Plans are compared by their sizes, and also by time if the ops' `seconds` are given.
    """
    # A plan has about two neighbours for each op, and simulating one of them visits every op.
    plans_per_round = max(2, OPS_PER_ROUND // (2 * len(graph.ops) ** 2))
    explored: set[bytes] = set()
    for rounds_left in reversed(range(rounds + 1)):
        simulation = simulate_plans([graph], plans[_distinct_rows(plans)])
        # From here on, a plan lists only the ops that really run again.
        plans = simulation.is_replayed
        live_bytes = simulation.live_bytes[:, 0]
        costs = live_bytes[:, SEARCHED_PEAKS]
        if seconds is not None:
            costs = np.column_stack([plans @ seconds, costs])
        best = pareto_front(costs)
        if not rounds_left:
            break

        by_peak = sorted(_distinct_rows(plans), key=lambda row: live_bytes[row, Peak.BACKWARD])
        unexplored = [row for row in by_peak if plans[row].tobytes() not in explored]
        if not unexplored:
            break
        # The lowest peak may lie beyond plans that are dominated, so some of those are explored.
        lowest_peaks = unexplored[: min(BEAM_WIDTH, plans_per_round)]
        on_the_front = _evenly_spaced(sorted(set(best) & set(unexplored)), plans_per_round)
        chosen = plans[lowest_peaks + on_the_front]
        explored.update(plan.tobytes() for plan in chosen)
        plans = np.vstack([plans[best], _neighbours(graph, chosen)])
    return [Candidate.of(graph, plans[row], live_bytes[row]) for row in best]


def _neighbours(graph: Graph, plans: NDArray) -> NDArray:
    """Return the plans that differ from one of `plans` in the choice for one op."""
    may_recompute = _may_recompute(graph)
    # A flip may call for a value that nobody has read so far, so try both keeping and dropping it.
    dropping_unread = plans | (_is_unread(graph, plans) & may_recompute)
    starts = np.vstack([plans, dropping_unread])
    flips = np.eye(len(graph.ops), dtype=bool)[may_recompute]
    return (starts[:, None] ^ flips).reshape(-1, len(graph.ops))


def _is_unread(graph: Graph, plans: NDArray) -> NDArray:
    """Return by [plan, op] whether neither backward nor a replay reads any of the op's results."""
    is_saved = np.array([not graph.saved.isdisjoint(op.results) for op in graph.ops])
    # By [reading op, producing op].
    reads_from = np.zeros((len(graph.ops), len(graph.ops)), bool)
    for index, op in enumerate(graph.ops):
        for value in op.inputs:
            if value.producer != NO_PRODUCER:
                reads_from[index, value.producer] = True
    return ~(is_saved | (plans @ reads_from))


def _distinct_rows(plans: NDArray) -> NDArray:
    """Return the index of one row for each different plan."""
    row_of_plan = {plan.tobytes(): row for row, plan in enumerate(plans)}
    return np.array(list(row_of_plan.values()))
