"""Choosing a candidate for each layer, for the least time with all live bytes within their limits.

`candidates` finds each layer's options. This module chooses among them with an integer program.
"""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megasel.recompute.candidates import fast_candidates, lean_candidates, pareto_front
from megasel.recompute.costs import Candidate, Peak, evaluate
from megasel.recompute.graph import Graph
from megasel.recompute.plan import LayerPlan

# A predicted peak must fit the budget with this share to spare. It covers what no trace shows:
# scratch space inside kernels, and buffers that a communication thread frees late.
HEADROOM = 0.02
# HiGHS stops this close to the optimum. A limit on nodes, unlike one on time, is deterministic.
MILP_OPTIONS = {"mip_rel_gap": 0.002, "node_limit": 2000}
# The program has few constraints, so branching finds a fast plan in a third of the time that these
# heuristics of HiGHS take.
WITHOUT_HEURISTICS = {
    f"mip_heuristic_run_{name}": False
    for name in ("rins", "rens", "root_reduced_cost", "feasibility_jump")
}
# HiGHS may exceed a limit by about this share of it.
MILP_TOLERANCE = 1e-6
# The prices of a byte that `Solver.least_seconds` tries, as multiples of a typical price.
PRICE_FACTORS = np.geomspace(1e-4, 1e2, 256)
STDOUT_DESCRIPTOR = 1


class Constraint(NamedTuple):
    """A limit on the live bytes during one microbatch's pass through some layers.

    While the pass is in a layer, four things are live: that layer's bytes at `peak`, what the
    pass's earlier layers keep, what the other microbatches in flight keep, and `other_bytes`.
    """

    peak: Peak
    # By layer: the number of other microbatches that wait for their backward pass.
    in_flight: NDArray
    # By layer: weights, gradients and the like, or -inf if the pass does not visit the layer.
    other_bytes: NDArray
    limit: float = np.inf

    @classmethod
    def alone(cls, peak: Peak, layers: int, limit: float) -> "Constraint":
        """Return the constraint for one microbatch in all layers, with nothing else in memory."""
        return cls(peak, np.zeros(layers), np.zeros(layers), limit)


def live_bytes(constraints: Sequence[Constraint], layers: Sequence[Candidate]) -> NDArray:
    """Return the live bytes by [constraint, the layer that its pass is in]."""
    peaks = np.array([constraint.peak for constraint in constraints])
    in_flight = np.array([constraint.in_flight for constraint in constraints])
    other_bytes = np.array([constraint.other_bytes for constraint in constraints])
    # By [Peak, layer].
    sizes = np.array([layer.live_bytes for layer in layers], float).T
    kept_by_others = in_flight @ sizes[Peak.KEPT]
    kept_by_pass = sizes[Peak.KEPT] * np.isfinite(other_bytes)
    kept_earlier = kept_by_pass.cumsum(axis=1) - kept_by_pass
    return kept_by_others[:, None] + kept_earlier + sizes[peaks] + other_bytes


def share_of_limit(constraints: Sequence[Constraint], layers: Sequence[Candidate]) -> NDArray:
    """Return `live_bytes` as shares of their limits. The layers fit if no share exceeds 1."""
    return live_bytes(constraints, layers) / [[constraint.limit] for constraint in constraints]


class _Goal(Enum):
    """What the integer program minimises."""

    # The time of recomputation, with every limit met.
    SECONDS = "seconds"
    # The highest share of a limit, which may exceed 1.
    MEMORY = "memory"


class _Point(NamedTuple):
    """The moment at which one constraint's pass is in one layer, as an index into `live_bytes`."""

    constraint: int
    layer: int


class Solver:
    """Finds plans for layers. It caches each graph's candidates, which take most of the time."""

    def __init__(self) -> None:
        lean = cache(lean_candidates)
        self._lean_candidates = lean
        self._fast_candidates = cache(
            lambda graph, peaks_matter: fast_candidates(graph, lean(graph), peaks_matter)
        )

    def fastest(
        self, graphs: Sequence[Graph], constraints: Sequence[Constraint]
    ) -> list[Candidate] | None:
        """Return the candidates that meet all constraints in the least time, or None if none do."""
        # Where there is room to keep everything, no candidates need to be found.
        plain = _without_recomputation(graphs)
        if share_of_limit(constraints, plain).max() <= 1:
            return plain
        chosen = _choose(self._fast_options(graphs, constraints), constraints, _Goal.SECONDS)
        if chosen is None:
            # HiGHS may call a barely feasible budget infeasible.
            chosen = self.leanest(graphs, constraints)
        return chosen if share_of_limit(constraints, chosen).max() <= 1 else None

    def leanest(
        self, graphs: Sequence[Graph], constraints: Sequence[Constraint]
    ) -> list[Candidate]:
        """Return the candidates with the lowest `share_of_limit`, however long they take."""
        options = [self._lean_candidates(graph) for graph in graphs]
        return _choose(options, constraints, _Goal.MEMORY) or _first_of_each(options)

    def least_seconds(self, graphs: Sequence[Graph], constraints: Sequence[Constraint]) -> float:
        """Return a lower bound on the seconds of `fastest`, without an integer program.

        This is a Lagrangian relaxation. It looks only at the fullest point, and charges a price for
        the bytes there instead of limiting them. Any price gives a bound, so many are tried.
        """
        shares = share_of_limit(constraints, _without_recomputation(graphs))
        if shares.max() <= 1:
            return 0.0
        point = _fullest_point(shares)
        constraint = constraints[point.constraint]
        # At the typical price, the limit's bytes cost as much as recomputing everything does.
        typical_price = sum(graph.forward_seconds for graph in graphs) / constraint.limit
        prices = typical_price * PRICE_FACTORS
        bounds = prices * (constraint.other_bytes[point.layer] - constraint.limit)
        options = self._fast_options(graphs, constraints)
        for candidates, copies in zip(options, _live_copies(constraint, point.layer), strict=True):
            seconds = np.array([candidate.seconds for candidate in candidates])
            sizes = np.array([candidate.live_bytes for candidate in candidates]) @ copies
            bounds += (seconds + np.outer(prices, sizes)).min(axis=1)
        return max(0.0, bounds.max())

    def _fast_options(
        self, graphs: Sequence[Graph], constraints: Sequence[Constraint]
    ) -> list[list[Candidate]]:
        peaks_matter = any(constraint.peak != Peak.KEPT for constraint in constraints)
        return [self._fast_candidates(graph, peaks_matter) for graph in graphs]


def _without_recomputation(graphs: Sequence[Graph]) -> list[Candidate]:
    return evaluate(graphs, [LayerPlan()] * len(graphs))


def _first_of_each(options: Sequence[list[Candidate]]) -> list[Candidate]:
    return [candidates[0] for candidates in options]


def _fullest_point(shares: NDArray) -> _Point:
    return _Point(*divmod(int(shares.argmax()), shares.shape[1]))


def _live_copies(constraint: Constraint, current_layer: int) -> NDArray:
    """Return by [layer, Peak] how often those bytes are live while the pass is in one layer."""
    layer_count = len(constraint.other_bytes)
    is_visited = np.isfinite(constraint.other_bytes)
    is_earlier = is_visited & (np.arange(layer_count) < current_layer)
    copies = np.zeros((layer_count, len(Peak)))
    copies[:, Peak.KEPT] = constraint.in_flight + is_earlier
    copies[current_layer, constraint.peak] += 1
    return copies


def _choose(
    options: Sequence[list[Candidate]], constraints: Sequence[Constraint], goal: _Goal
) -> list[Candidate] | None:
    """Return one of each layer's `options`, or None if HiGHS finds no solution.

    There are thousands of points, but few of them bind. So the program starts with none, and gets
    the fullest point of each solution until that one is met. The first of a layer's options must be
    its best by `goal`.
    """
    chosen: list[Candidate] | None = _first_of_each(options)
    # The points that are in the program, and the share of its limit that each may use.
    allowed_shares: dict[_Point, float] = {}
    while chosen:
        shares = share_of_limit(constraints, chosen)
        fullest = _fullest_point(shares)
        if goal is _Goal.SECONDS:
            acceptable_share = 1.0
        else:
            acceptable_share = max((shares[point] for point in allowed_shares), default=0)
        if shares[fullest] <= acceptable_share:
            break
        if fullest in allowed_shares:
            # HiGHS exceeded this limit within its tolerance, so it gets a slightly lower one.
            allowed_shares[fullest] -= MILP_TOLERANCE
        else:
            allowed_shares[fullest] = 1
        chosen = _solve_at_points(options, constraints, allowed_shares, goal)
    return chosen


class _Variable(NamedTuple):
    """An unknown of the integer program: how many layers of a pool take this candidate."""

    pool: int
    candidate: Candidate
    # By point: the live bytes that each such layer adds.
    sizes: NDArray


def _solve_at_points(
    options: Sequence[list[Candidate]],
    constraints: Sequence[Constraint],
    allowed_shares: dict[_Point, float],
    goal: _Goal,
) -> list[Candidate] | None:
    """Return one of each layer's `options`, looking only at the points in `allowed_shares`.

    Layers that have the same options, and that count alike at each of these points, form a pool.
    They are interchangeable, so the program only decides how many of them take each candidate.
    """
    copies_by_point = []
    limits = []
    other_bytes = []
    for point, share in allowed_shares.items():
        constraint = constraints[point.constraint]
        copies_by_point.append(_live_copies(constraint, point.layer))
        limits.append(constraint.limit * share)
        other_bytes.append(constraint.other_bytes[point.layer])
    # By [layer, point, Peak].
    copies = np.stack(copies_by_point, axis=1)

    layers_by_likeness = defaultdict(list)
    for layer, candidates in enumerate(options):
        layers_by_likeness[id(candidates), copies[layer].tobytes()].append(layer)
    pools = list(layers_by_likeness.values())

    variables = []
    for pool, layers in enumerate(pools):
        variables += _variables_of(pool, options[layers[0]], copies[layers[0]], goal)
    pool_sizes = [len(layers) for layers in pools]
    counts = _run_milp(variables, pool_sizes, np.array(limits), np.array(other_bytes), goal)
    if counts is None:
        return None

    taken: list[_Variable] = []
    for variable, count in zip(variables, counts, strict=True):
        taken += [variable] * count
    # Within a pool the leanest candidates go first, which lowers the peaks of the layers between.
    taken.sort(key=lambda variable: (variable.pool, variable.candidate.kept_bytes))
    layers_in_pool_order = [layer for layers in pools for layer in layers]
    variable_of_layer = dict(zip(layers_in_pool_order, taken, strict=True))
    return [variable_of_layer[layer].candidate for layer in range(len(options))]


def _variables_of(
    pool: int, candidates: list[Candidate], copies: NDArray, goal: _Goal
) -> list[_Variable]:
    """Return a variable for each candidate that no other beats. `copies` is by [point, Peak]."""
    sizes = np.array([candidate.live_bytes for candidate in candidates]) @ copies.T
    costs = sizes
    if goal is _Goal.SECONDS:
        costs = np.column_stack([[candidate.seconds for candidate in candidates], sizes])
    return [_Variable(pool, candidates[index], sizes[index]) for index in pareto_front(costs)]


def _run_milp(
    variables: list[_Variable],
    pool_sizes: list[int],
    limits: NDArray,
    other_bytes: NDArray,
    goal: _Goal,
) -> list[int] | None:
    """Return the count of each variable, or None if HiGHS finds no solution.

    The unknowns are the counts, and last a share. The counts of a pool add up to its size. At each
    point, `sizes . counts + other_bytes <= share * limit`.
    """
    from scipy.optimize import LinearConstraint, milp  # Slow to import, and only one rank needs it.

    if goal is _Goal.SECONDS:
        seconds = np.array([variable.candidate.seconds for variable in variables])
        objective = [*(seconds / (seconds.max() or 1)), 0]
        largest_share = 1.0
        options = MILP_OPTIONS | WITHOUT_HEURISTICS
    else:
        objective = [0] * len(variables) + [1]
        largest_share = np.inf
        options = MILP_OPTIONS | {"mip_rel_gap": 0}

    sizes = [variable.sizes for variable in variables]
    # HiGHS's tolerances are absolute, so the sizes are scaled to at most 1.
    scale = np.max(sizes) + 1
    fits = LinearConstraint(np.column_stack([*sizes, -limits]) / scale, ub=-other_bytes / scale)
    is_in_pool = np.zeros((len(pool_sizes), len(variables) + 1), bool)
    is_in_pool[[variable.pool for variable in variables], range(len(variables))] = True
    fills_pools = LinearConstraint(is_in_pool, lb=pool_sizes, ub=pool_sizes)
    with _silencing_highs():
        solution = milp(
            objective,
            integrality=[1] * len(variables) + [0],
            bounds=(0, [np.inf] * len(variables) + [largest_share]),
            constraints=[fits, fills_pools],
            options=options,
        )
    if solution.x is None:
        return None
    return solution.x[:-1].round().astype(int).tolist()


@contextmanager
def _silencing_highs() -> Iterator[None]:
    """Discard what HiGHS prints, and SciPy's warnings about its options.

    HiGHS has a debugging printf that no option turns off, and the output of `--json` must stay
    JSON. SciPy warns of the options that it only passes on, and of those that an older HiGHS lacks.
    """
    with (
        os.fdopen(os.dup(STDOUT_DESCRIPTOR), "wb") as original,
        Path(os.devnull).open("wb") as devnull,
    ):
        os.dup2(devnull.fileno(), STDOUT_DESCRIPTOR)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Unrecognized options")
                yield
        finally:
            os.dup2(original.fileno(), STDOUT_DESCRIPTOR)
