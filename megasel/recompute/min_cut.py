"""Ordering a graph's ops from the cheapest to recompute per byte to the most expensive.

At a given price in seconds for each kept byte, the best set of ops to recompute is a minimum cut.
Raising the price gives a chain of growing sets, from the empty set to the one that keeps the least.
Each set of that chain is a level. The time is polynomial, so this serves the graphs that
`selective_recompute` records, which can have thousands of ops.
"""

import heapq
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_LEVELS = 32
# No level is sought between two levels that differ by less than this share of all bytes.
SMALLEST_GAP = 0.004
# SciPy's capacities are 32-bit integers. The cost of a cut that is known to exist is scaled to
# KNOWN_CUT, so no minimum cut contains an edge of capacity UNCUTTABLE.
KNOWN_CUT = 1 << 28
UNCUTTABLE = 1 << 30
# The nodes of the flow network are these two, then the ops, and then the values.
SOURCE = 0
SINK = 1
FIRST_OP_NODE = 2
# The maker of a value that no op can make again. As an index, it selects the last entry, so an
# array by op gets one entry appended for it.
NO_OP = -1


@dataclass(frozen=True)
class Dataflow:
    """A graph of ops and values, as arrays. Both are identified by their index."""

    # By op: the time that it takes to run again.
    seconds: NDArray
    # By value: the bytes that keeping it takes, or infinity if it cannot be kept.
    sizes: NDArray
    # By value: the op that can make it again, or NO_OP.
    makers: NDArray
    # By value: whether backward reads it.
    is_saved: NDArray
    # These two have an entry for each time that an op reads a value: the op, and the value.
    readers: NDArray
    read_values: NDArray

    def is_needed(self, is_replayed: NDArray) -> NDArray:
        """Return for each value whether backward or a replayed op reads it."""
        is_needed = self.is_saved.copy()
        is_needed[self.read_values[is_replayed[self.readers]]] = True
        return is_needed

    def is_kept(self, is_replayed: NDArray) -> NDArray:
        """Return for each value whether it is needed, and no replayed op makes it."""
        is_rebuilt = np.append(is_replayed, False)[self.makers]
        return self.is_needed(is_replayed) & ~is_rebuilt


class Level(NamedTuple):
    """A set of ops to recompute, with its costs."""

    # By op.
    is_replayed: NDArray
    kept_bytes: float
    seconds: float


class _Gap(NamedTuple):
    """Two neighbouring levels, between which there may be another. The widest gap sorts first."""

    # The change in kept bytes from the lower level to the higher, which is negative.
    change_in_bytes: float
    # The indices of the level that recomputes less, and of the one that recomputes more.
    lower: int
    higher: int


class _Edges(NamedTuple):
    """Edges of the flow network. A field that is a single number applies to all of them."""

    starts: NDArray | int
    ends: NDArray | int
    costs: NDArray | float


def levels_of(flow: Dataflow) -> list[Level]:
    """Return the levels, from the one that recomputes nothing to the one that keeps the least.

    Each level recomputes all that the one before it does, and is the fastest for its bytes.
    """
    no_ops = np.zeros(len(flow.seconds), bool)
    plain = _level(flow, no_ops)
    if not plain.kept_bytes or not len(flow.seconds):
        return [plain]
    leanest = _cheapest_level(
        flow,
        seconds=np.zeros_like(flow.seconds),
        price=1,
        must_replay=no_ops,
        may_replay=~no_ops,
        known_cost=plain.kept_bytes,
    )
    if leanest.kept_bytes >= plain.kept_bytes:
        return [plain]

    levels = [plain, leanest]
    gaps = [_gap(levels, 0, 1)]
    while gaps and len(levels) < MAX_LEVELS:
        gap = heapq.heappop(gaps)
        if -gap.change_in_bytes <= SMALLEST_GAP * plain.kept_bytes:
            break
        middle = _level_between(flow, levels[gap.lower], levels[gap.higher])
        if middle is not None:
            index = len(levels)
            levels.append(middle)
            heapq.heappush(gaps, _gap(levels, gap.lower, index))
            heapq.heappush(gaps, _gap(levels, index, gap.higher))
    return sorted(levels, key=lambda level: -level.kept_bytes)


def _gap(levels: list[Level], lower: int, higher: int) -> _Gap:
    return _Gap(levels[higher].kept_bytes - levels[lower].kept_bytes, lower, higher)


def _level(flow: Dataflow, is_replayed: NDArray) -> Level:
    kept_bytes = flow.sizes[flow.is_kept(is_replayed)].sum()
    return Level(is_replayed, float(kept_bytes), float(flow.seconds[is_replayed].sum()))


def _level_between(flow: Dataflow, lower: Level, higher: Level) -> Level | None:
    """Return the best level at the price at which both of these cost the same, if it is new."""
    price = (higher.seconds - lower.seconds) / (lower.kept_bytes - higher.kept_bytes)
    middle = _cheapest_level(
        flow,
        seconds=flow.seconds,
        price=price,
        must_replay=lower.is_replayed,
        may_replay=higher.is_replayed,
        known_cost=lower.seconds + price * lower.kept_bytes,
    )
    return middle if lower.kept_bytes > middle.kept_bytes > higher.kept_bytes else None


def _cheapest_level(
    flow: Dataflow,
    seconds: NDArray,
    price: float,
    must_replay: NDArray,
    may_replay: NDArray,
    known_cost: float,
) -> Level:
    """Return the smallest set of ops with the least `seconds + price * kept bytes`.

    `known_cost` is that sum for some allowed set. An op on the source's side of the cut runs again,
    and a value on that side is needed.
    """
    from scipy.sparse import csr_array  # Slow to import, and the trainer does not need it.
    from scipy.sparse.csgraph import breadth_first_order, maximum_flow

    op_nodes = FIRST_OP_NODE + np.arange(len(seconds))
    value_nodes = FIRST_OP_NODE + len(op_nodes) + np.arange(len(flow.sizes))
    node_count = FIRST_OP_NODE + len(op_nodes) + len(value_nodes)
    maker_nodes = np.append(op_nodes, SINK)[flow.makers]
    all_edges = [
        # Backward needs the saved values.
        _Edges(SOURCE, value_nodes[flow.is_saved], np.inf),
        _Edges(SOURCE, op_nodes[must_replay], np.inf),
        # An op that runs again pays its seconds, and needs all that it reads.
        _Edges(op_nodes, SINK, np.where(may_replay, seconds, np.inf)),
        _Edges(op_nodes[flow.readers], value_nodes[flow.read_values], np.inf),
        # A needed value pays for its bytes, unless the op that makes it runs again.
        _Edges(value_nodes, maker_nodes, price * flow.sizes),
    ]
    as_arrays = [np.broadcast_arrays(*edges) for edges in all_edges]
    starts, ends, costs = map(np.concatenate, zip(*as_arrays, strict=True))
    capacities = costs * (KNOWN_CUT / known_cost)
    network = csr_array((capacities, (starts, ends)), shape=(node_count, node_count))
    network.data = np.ceil(network.data.clip(max=UNCUTTABLE)).astype(np.int32)

    residual = network - maximum_flow(network, SOURCE, SINK).flow
    residual.eliminate_zeros()
    source_side = breadth_first_order(residual, SOURCE, return_predecessors=False)
    return _level(flow, np.isin(op_nodes, source_side))
