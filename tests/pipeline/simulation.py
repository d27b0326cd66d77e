"""Timing lists of actions as the planner does, without a model."""

from megasel.pipeline.simulation import Dependencies, with_holdings, with_recomputation


def simulate(orders, seconds, transfer_seconds=0.0, replays=()):
    """Return each stage's passes, given its list of actions and the time that each pass takes."""
    timing = Dependencies(orders).time(with_recomputation(seconds, replays), transfer_seconds)
    return with_holdings(timing, replays)
