"""Choosing a call's level, and dividing a budget among calls."""

import math
import random
from itertools import accumulate, pairwise, product

import pytest

from megasel.recompute.capture.levels import TradeoffCurve, divide_budget

SEEDS = range(200)


def random_curve(draw):
    """Each level keeps less than the one before it, at a higher price."""
    kept = sorted(draw.sample(range(10, 1000), draw.randint(1, 4)), reverse=True)
    return TradeoffCurve(kept[0], kept, [0, *sorted(draw.random() for _ in kept[1:])])


def random_case(seed):
    """Some curves, and for each a limit that may be too small, tight or ample."""
    draw = random.Random(seed)
    curves = [random_curve(draw) for _ in range(draw.randint(1, 4))]
    plain = accumulate(curve.plain_bytes for curve in curves)
    return curves, [total * draw.uniform(0.3, 1.3) for total in plain]


def seconds_of(curves, kept):
    return sum(
        price * (before - after)
        for curve, own in zip(curves, kept, strict=True)
        for price, (before, after) in zip(curve.prices[1:], pairwise(curve.kept_bytes), strict=True)
        if after >= own
    )


def is_fastest_for_its_bytes(curves, kept):
    plans = product(*(curve.kept_bytes for curve in curves))
    fastest = min(seconds_of(curves, plan) for plan in plans if sum(plan) <= sum(kept))
    return seconds_of(curves, kept) <= fastest + 1e-9


def only_the_last(limits):
    return [math.inf] * (len(limits) - 1) + limits[-1:]


@pytest.mark.parametrize(("allowance", "level"), [(200, 0), (100, 0), (99, 2), (40, 3), (0, 3)])
def test_the_first_level_that_fits_or_else_the_smallest(allowance, level):
    # A ranking from another call may make a level keep more than the one before it.
    assert TradeoffCurve(100, [100, 120, 70, 40, 40, 50]).level_within(allowance) == level


@pytest.mark.quick
def test_the_calls_up_to_each_fit_its_limit_or_keep_their_least():
    for curves, limits in map(random_case, SEEDS):
        kept = divide_budget(curves, limits)
        assert all(own in curve.kept_bytes for own, curve in zip(kept, curves, strict=True))
        least = accumulate(curve.least_bytes for curve in curves)
        for total, limit, smallest in zip(accumulate(kept), limits, least, strict=True):
            assert total <= max(limit, smallest)


def test_calls_after_the_last_tight_limit_keep_everything():
    for curves, limits in map(random_case, SEEDS):
        kept = divide_budget(curves, limits[:1] + [math.inf] * (len(limits) - 1))
        assert kept[0] == curves[0].kept_bytes[curves[0].level_within(limits[0])]
        assert kept[1:] == [curve.plain_bytes for curve in curves[1:]]


def test_with_one_limit_more_of_it_never_makes_a_call_keep_less():
    for curves, limits in map(random_case, SEEDS):
        tight = divide_budget(curves, only_the_last(limits))
        ample = divide_budget(curves, [1.2 * limit for limit in only_the_last(limits)])
        assert all(less <= more for less, more in zip(tight, ample, strict=True))


def test_with_one_limit_no_plan_that_keeps_as_little_is_faster():
    for curves, limits in map(random_case, SEEDS):
        assert is_fastest_for_its_bytes(curves, divide_budget(curves, only_the_last(limits)))


def test_control_dividing_without_the_prices_is_slower():
    def is_fastest_without_prices(curves, limits):
        free = [curve._replace(prices=[0] * len(curve.prices)) for curve in curves]
        return is_fastest_for_its_bytes(curves, divide_budget(free, only_the_last(limits)))

    assert not all(is_fastest_without_prices(*random_case(seed)) for seed in SEEDS)


def test_levels_that_save_nothing_are_passed_over():
    uneven = TradeoffCurve(100, [100, 120, 100, 60], [0, 1, 2, 3])
    costly = TradeoffCurve(100, [100, 10], [0, 4])
    assert divide_budget([uneven, costly], [math.inf, 170]) == [60, 100]


def test_a_scaled_curve_keeps_in_proportion():
    assert divide_budget([TradeoffCurve(100, [100, 50, 10], [0, 1, 2]).scaled(1.5)], [80]) == [75]
