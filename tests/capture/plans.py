"""Forcing plans on a model, and checking that they leave the plain model's bits."""

import random
from contextlib import contextmanager

import pytest

from megasel.recompute.capture.levels import OpRanking, TradeoffCurve
from tests.capture.models import counting_replays, stack_loss, train


def plan_at_random(monkeypatch, seed):
    """Rank the ops at random, and give each call a random level, whatever the budget."""
    draw = random.Random(seed)

    def level_of(ranking, _key):
        return draw.randrange(1, len(ranking.prices))

    def level_within(curve, _allowance):
        return draw.randrange(len(curve.kept_bytes))

    monkeypatch.setattr(OpRanking, "level_of", level_of)
    monkeypatch.setattr(TradeoffCurve, "level_within", level_within)


@contextmanager
def forced_plan(seed=None):
    """Make calls keep the least that they can, or with a `seed` a random part, at any budget."""
    level_within = TradeoffCurve.level_within
    with pytest.MonkeyPatch.context() as patch:
        if seed is None:
            patch.setattr(TradeoffCurve, "level_within", lambda curve, _: level_within(curve, 0))
        else:
            plan_at_random(patch, seed)
        yield


def recomputed(build, loss_of=stack_loss, random_plans=2, steps=3, **more):
    """Check the smallest plan and some random ones against the plain model.

    Returns the operators that the smallest plan ran again in its last step. `verify` stays off, as
    it is for most users, so only the comparison can find a difference.
    """
    plain = train(build(), loss_of, None, steps, **more)
    with forced_plan(), counting_replays() as replayed:
        model = build()
        model.register_forward_pre_hook(lambda *_: replayed.clear())
        smallest = train(model, loss_of, {"activation_budget": 1}, steps, **more)
    assert smallest == plain, "the smallest plan differs from the plain model"
    assert replayed, "nothing was recomputed"
    for seed in range(random_plans):
        with forced_plan(seed):
            planned = train(build(), loss_of, {"activation_budget": 1}, steps, **more)
        assert planned == plain, f"random plan {seed} differs from the plain model"
    return replayed


def differs():
    """Expect `recomputed` to find a difference. This is for controls, which break a mechanism."""
    return pytest.raises(AssertionError, match="differs from the plain model")
