import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megasel.recompute import solver
from megasel.recompute.solver import Choice, fastest, leanest, undominated


def random_problem(seed):
    draw = np.random.default_rng(seed)
    gauges, choices = draw.integers(1, 4), []
    for part in range(draw.integers(1, 6)):
        shape = draw.integers(1, 6), gauges
        hold, before, spike = (draw.integers(0, 20, shape).astype(float) for _ in range(3))
        spike[:, (draw.random(gauges) < 0.3) & (part > 0)] = -np.inf
        choices.append(Choice(draw.integers(0, 30, shape[0]).astype(float), hold, before, spike))
    return choices, draw.integers(10, 25, gauges) * float(len(choices))


def reading(choices, picks, gauge):
    """The definition, written out."""
    rows = list(zip(choices, picks, strict=True))
    return sum(c.hold[p, gauge] for c, p in rows) + max(
        sum(c.before[p, gauge] for c, p in rows[:j]) + choice.spike[pick, gauge]
        for j, (choice, pick) in enumerate(rows)
    )


def fullness(choices, picks, limits):
    return max(reading(choices, picks, gauge) / limit for gauge, limit in enumerate(limits))


def seconds(choices, picks):
    return sum(choice.seconds[pick] for choice, pick in zip(choices, picks, strict=True))


def every_pick(choices):
    return itertools.product(*(range(len(choice.seconds)) for choice in choices))


@settings(max_examples=150)
@given(st.integers(0, 2**32))
def test_the_solver_equals_brute_force(seed):
    choices, limits = random_problem(seed)
    how_full = {picks: fullness(choices, picks, limits) for picks in every_pick(choices)}
    assert how_full[tuple(leanest(choices, limits))] == min(how_full.values())
    feasible = [picks for picks, full in how_full.items() if full <= 1]
    found = fastest(choices, limits)
    assert (found is None) == (not feasible)
    if feasible:
        assert tuple(found) in feasible
        assert seconds(choices, found) == min(seconds(choices, picks) for picks in feasible)


@given(st.integers(0, 2**32))
def test_limits_hold_however_hard_the_search_is_thinned(seed):
    choices, limits = random_problem(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(solver, "EXHAUSTIVE_STATES", 1)
        patch.setattr(solver, "FRONTIER_STATES", 2)
        found, least = fastest(choices, limits), leanest(choices, limits)
    assert found is not None or fullness(choices, least, limits) > 1
    assert found is None or fullness(choices, found, limits) <= 1


def test_a_deep_model_is_within_a_hair_of_the_exact_knapsack():
    draw = random.Random(0)
    options = [(draw.randint(10, 300), draw.random()) for _ in range(12)]
    kept = np.array([[size] for size, _ in options], dtype=float)
    times = np.array([time / size for size, time in options]) + 1 / kept[:, 0]
    choices, limit = [Choice(times, kept, 0 * kept, 0 * kept)] * 64, 64 * 90
    best = np.zeros(limit + 1)
    for _ in choices:
        padded = np.concatenate([np.full(300, np.inf), best])
        best = np.min(
            [
                padded[300 - s : len(padded) - s] + t
                for (s, _), t in zip(options, times, strict=True)
            ],
            0,
        )
    assert (
        best[-1]
        <= seconds(choices, fastest(choices, np.array([limit]))) + 1e-12
        <= 1.002 * best[-1]
    )


def test_undominated_keeps_one_of_each_tie():
    assert undominated(np.array([[2, 2], [1, 3], [2, 2], [3, 3], [1, 4]])).tolist() == [0, 1]
