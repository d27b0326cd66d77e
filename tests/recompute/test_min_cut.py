"""The levels of small graphs, against trying every set of ops."""

from itertools import pairwise, product

import numpy as np
import pytest

from megasel.recompute import min_cut
from megasel.recompute.min_cut import MAX_LEVELS, NO_OP, Dataflow, levels_of

SEEDS = range(60)


def random_flow(seed):
    """Up to eight ops with one or two results each. Some values cannot be kept."""
    draw = np.random.default_rng(seed)
    makers, reads = [NO_OP] * draw.integers(1, 3), []
    ops = draw.integers(2, 9)
    for op in range(ops):
        reads += [(op, value) for value in draw.integers(len(makers), size=draw.integers(3))]
        makers += [op] * draw.integers(1, 3)
    makers, is_saved = np.array(makers), draw.random(len(makers)) < 0.6
    sizes = draw.choice([0, 64, 256, 1000, 4096], len(makers)).astype(float)
    sizes[(draw.random(len(makers)) < 0.2) & ~is_saved & (makers != NO_OP)] = np.inf
    readers, read_values = np.array(reads, int).reshape(-1, 2).T
    return Dataflow(10 ** draw.uniform(-5, -3, ops), sizes, makers, is_saved, readers, read_values)


def chain(seconds):
    """Each op reads the value before it and makes the next. All take 1 byte, and are saved."""
    ops = np.arange(len(seconds))
    is_saved = np.ones(len(ops) + 1, bool)
    return Dataflow(np.array(seconds), is_saved * 1.0, np.append(NO_OP, ops), is_saved, ops, ops)


def cost_of(flow, is_replayed):
    """The bytes kept and the seconds added, worked out without the module's help."""
    replayed = {op for op, flag in enumerate(is_replayed) if flag}
    needed = {value for value, flag in enumerate(flow.is_saved) if flag}
    needed |= {v for op, v in zip(flow.readers, flow.read_values, strict=True) if op in replayed}
    kept = sum(flow.sizes[value] for value in needed if flow.makers[value] not in replayed)
    return kept, sum(flow.seconds[op] for op in replayed)


def all_costs(flow):
    plans = product([False, True], repeat=len(flow.seconds))
    costs = np.array([cost_of(flow, plan) for plan in plans])
    return costs[np.isfinite(costs[:, 0])].T


def is_on_or_above_the_levels(levels, kept, seconds):
    """Whether no plan is faster than the straight line between the two levels around its bytes."""
    line = np.interp(kept, *zip(*(level[1:] for level in reversed(levels)), strict=True))
    return bool(np.all(seconds >= line * (1 - 1e-5)))


@pytest.mark.parametrize("seed", SEEDS)
def test_levels_go_from_nothing_to_the_least_by_the_fastest_way(monkeypatch, seed):
    monkeypatch.setattr(min_cut, "SMALLEST_GAP", 0)
    flow = random_flow(seed)
    levels, (kept, seconds) = levels_of(flow), all_costs(flow)
    assert not levels[0].is_replayed.any()
    assert levels[-1].kept_bytes == kept.min()
    assert is_on_or_above_the_levels(levels, kept, seconds)
    for level in levels:
        assert level[1:] == pytest.approx(cost_of(flow, level.is_replayed))
    for light, heavy in pairwise(levels):
        assert heavy.kept_bytes < light.kept_bytes
        assert (heavy.is_replayed >= light.is_replayed).all()


def test_control_without_the_levels_in_between_some_plans_are_faster(monkeypatch):
    monkeypatch.setattr(min_cut, "MAX_LEVELS", 2)
    flows = list(map(random_flow, SEEDS[:10]))
    assert not all(is_on_or_above_the_levels(levels_of(flow), *all_costs(flow)) for flow in flows)


@pytest.mark.quick
def test_the_cheapest_op_of_a_chain_is_replayed_first():
    levels = levels_of(chain([3.0, 1.0, 2.0]))
    assert [level.is_replayed.nonzero()[0].tolist() for level in levels] == [
        [],
        [1],
        [1, 2],
        [0, 1, 2],
    ]


def test_a_graph_without_ops_has_only_the_plain_level():
    flow = chain([])
    assert [level[1:] for level in levels_of(flow)] == [(1, 0)]


def test_thousands_of_ops_get_a_bounded_number_of_small_steps():
    levels = levels_of(chain(np.random.default_rng(0).uniform(1e-5, 1e-3, 3000)))
    assert (len(levels), levels[-1].kept_bytes) == (MAX_LEVELS, 1)
    assert max(a.kept_bytes - b.kept_bytes for a, b in pairwise(levels)) < 3000 / 10
