"""The library on random layers: its costs against the real tape, its plans against brute force."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.solver import RandomLayer, budget, lower_bound, random_graph
from megasel.recompute import candidates
from megasel.recompute.allocations import Allocations
from megasel.recompute.backward import graph_input, graph_output
from megasel.recompute.candidates import pareto_front
from megasel.recompute.costs import Candidate, Peak, evaluate, simulate_plans
from megasel.recompute.manager import RecomputeManager
from megasel.recompute.plan import ONLY_KEEP, LayerPlan, Plan
from megasel.recompute.solver import Constraint, Solver, live_bytes, share_of_limit
from megasel.rng.tracker import RNGTracker


def measured(layers, plans):
    """(forward peak, kept bytes, backward peak) of a real first pass, on meta tensors."""
    manager = RecomputeManager(Plan(tuple(plans), (len(plans),)), RNGTracker(0))
    with Allocations([]) as allocations:
        hidden = graph_input(layers[0].part().new_input, torch.device("meta"))
        shape = hidden.shape
        for index, layer in enumerate(layers):
            hidden = layer.run(manager.tape(layer, index), hidden)
        end = graph_output(hidden, lambda: torch.empty(shape, device="meta"))
        del hidden
        forward, kept = allocations.take_peak(), allocations.live
        end.backward(torch.empty_like(end))
        return forward, kept, allocations.take_peak()


@pytest.mark.parametrize("two_outputs", [False, True])
@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.quick), *range(1, 12)])
def test_costs_equal_what_the_tape_allocates(seed, two_outputs):
    draw = random.Random(seed)
    sizes = [(14, seed, two_outputs), (9, seed + 100, two_outputs), (11, seed + 200, two_outputs)]
    graphs = [random_graph(*size) for size in sizes]
    assert any(len(op.outputs) == 2 for graph in graphs for op in graph.ops) == two_outputs
    plans = []
    for graph in graphs:
        share, free = draw.random(), graph.op_names[: -1 if graph is graphs[-1] else None]
        chosen = [op for op in free if draw.random() < share]
        plans.append(LayerPlan.of(chosen, [op for op in chosen if draw.random() < 0.2]))
    costs = evaluate(graphs, plans)
    later_gradients = [4 * sum(sum(g.weight_elements) for g in graphs[n + 1 :]) for n in range(3)]
    backward = Constraint(Peak.FIRST_BACKWARD, np.zeros(3), np.array(later_gradients))
    forward, kept = (Constraint.alone(peak, 3, np.inf) for peak in (Peak.FORWARD, Peak.KEPT))
    predicted = live_bytes([forward, kept, backward], costs).max(1)
    assert measured([RandomLayer(*size) for size in sizes], plans) == tuple(predicted)


def every_candidate(graph):
    flags = itertools.product([False, True], repeat=len(graph.ops) - 1)
    runs, sizes = simulate_plans([graph], np.array([(*each, False) for each in flags]))
    runs, first = np.unique(runs, axis=0, return_index=True)
    return [Candidate.of(graph, *each) for each in zip(runs, sizes[first, 0], strict=True)]


def seconds(layers):
    return sum(layer.seconds for layer in layers)


def worst_excess(graphs, constraints):
    """Over budgets from the smallest up: the solver's time over brute force's, at the worst."""
    tried = itertools.product(*map(every_candidate, graphs))
    outcomes = [(live_bytes(constraints, layers).max(), seconds(layers)) for layers in tried]
    peaks, solver, excess = sorted({peak for peak, _ in outcomes}), Solver(), 1.0
    for limit in [peaks[0] - 1, *peaks[:: max(1, len(peaks) // 8)]]:
        limited = [constraint._replace(limit=limit) for constraint in constraints]
        chosen = solver.fastest(graphs, limited)
        best = min((time for peak, time in outcomes if peak <= limit), default=None)
        if (chosen is None) != (best is None):
            return np.inf
        if chosen:
            assert share_of_limit(limited, chosen).max() <= 1
            excess = max(excess, (seconds(chosen) + 1e-12) / (best + 1e-12))
    return excess


@pytest.mark.parametrize("peak", [Peak.KEPT, Peak.BACKWARD, Peak.FIRST_BACKWARD])
@pytest.mark.parametrize("seed", range(8))
def test_one_layer_is_within_a_percent_of_brute_force(seed, peak):
    assert worst_excess([random_graph(14, seed)], [Constraint.alone(peak, 1, np.inf)]) <= 1.01


@pytest.mark.parametrize("peak", [Peak.KEPT, Peak.BACKWARD])
@pytest.mark.parametrize("seed", range(4))
def test_ops_with_two_outputs_are_within_a_percent_of_brute_force(seed, peak):
    graph = random_graph(12, seed, two_outputs=True)
    assert worst_excess([graph], [Constraint.alone(peak, 1, np.inf)]) <= 1.01


@pytest.mark.quick
def test_an_op_that_may_only_be_kept_is_never_recomputed():
    def ever_replayed(graph):
        lean = candidates.lean_candidates(graph)
        fast = candidates.fast_candidates(graph, lean, peaks_matter=True)
        return {name for candidate in lean + fast for name in candidate.replayed}

    graph = random_graph(14, seed=0)
    barred = set(sorted(ever_replayed(graph))[::2])
    ops = [replace(op, allowed_choices=ONLY_KEEP) if op.name in barred else op for op in graph.ops]
    replayed = ever_replayed(replace(graph, ops=tuple(ops)))
    assert barred
    assert replayed
    assert replayed.isdisjoint(barred)


def test_control_without_the_search_for_low_peaks_it_is_not(monkeypatch):
    monkeypatch.setattr(candidates, "SEARCH_ROUNDS", 0)
    constraints = [Constraint.alone(Peak.BACKWARD, 1, np.inf)]
    assert any(worst_excess([random_graph(14, seed)], constraints) > 1.01 for seed in range(8))


@pytest.mark.parametrize("seed", range(8))
def test_different_layers_under_several_constraints_are_within_a_percent(seed):
    draw, (one, other) = np.random.default_rng(seed), (random_graph(6, seed + n) for n in (0, 50))
    constraints = []
    for peak in (Peak.BACKWARD, Peak.FIRST_BACKWARD, Peak.DONE):
        other_bytes = draw.integers(0, 200_000, 3).astype(float)
        other_bytes[: draw.integers(0, 3)] = -np.inf
        constraints.append(Constraint(peak, draw.integers(0, 3, 3), other_bytes))
    assert worst_excess([one, other, one], constraints) <= 1.01


@pytest.mark.parametrize(("layers", "sizes"), [(1, [60]), (128, [20, 40, 60])])
def test_large_models_are_within_a_percent_of_a_lower_bound(layers, sizes):
    kinds = [random_graph(ops, seed=1) for ops in sizes]
    graphs = [kinds[layer % len(kinds)] for layer in range(layers)]
    constraints = budget(graphs, Peak.KEPT, 0.4)
    chosen, bound = Solver().fastest(graphs, constraints), lower_bound(graphs, constraints[0].limit)
    assert share_of_limit(constraints, chosen).max() <= 1
    assert bound * (1 - 1e-6) <= seconds(chosen) <= 1.01 * bound


def test_the_same_inputs_give_the_same_plan():
    def solve():
        graphs = [random_graph(30, seed=2)] * 12
        return Solver().fastest(graphs, budget(graphs, Peak.BACKWARD, 0.5))

    assert solve() == solve()


def test_pareto_front_keeps_one_of_each_tie():
    assert pareto_front(np.array([[2, 2], [1, 3], [2, 2], [3, 3], [1, 4]])).tolist() == [1, 0]
