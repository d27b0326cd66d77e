"""Choosing an option for each part of a stage, by dynamic programming over the parts.

A gauge is a quantity with a limit, such as the memory at one moment of the schedule. It reads

    sum of hold[j] over all parts  +  max over parts j of (sum of before[i] for i < j) + spike[j]

The search is exhaustive while there are at most EXHAUSTIVE_STATES partial choices. Beyond that it
keeps those that no other beats in both time and room left, thinned to FRONTIER_STATES. With one
gauge that is a plain sum, only the thinning can lose the optimum. Limits always hold exactly.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

EXHAUSTIVE_STATES = 4096
FRONTIER_STATES = 512


@dataclass(frozen=True)
class Choice:
    """The options of one part. All but `seconds` are indexed [option, gauge]."""

    seconds: NDArray
    hold: NDArray
    before: NDArray
    # -inf where the gauge does not look at this part.
    spike: NDArray

    @classmethod
    def joined(cls, choices: Sequence["Choice"]) -> "Choice":
        """The same options under the gauges of all `choices`."""
        arrays = zip(*((c.hold, c.before, c.spike) for c in choices), strict=True)
        return cls(choices[0].seconds, *(np.hstack(alike) for alike in arrays))

    def for_gauges(self, gauges: Sequence[int] | NDArray) -> "Choice":
        return Choice(self.seconds, *(a[:, gauges] for a in (self.hold, self.before, self.spike)))


def readings(choices: Sequence[Choice], picks: Sequence[int]) -> NDArray:
    """What each gauge reads when part j takes option picks[j]."""
    hold, before, spike = (
        np.array([getattr(choice, name)[pick] for choice, pick in zip(choices, picks, strict=True)])
        for name in ("hold", "before", "spike")
    )
    return hold.sum(0) + (before.cumsum(0) - before + spike).max(0)


def fastest(choices: Sequence[Choice], limits: NDArray) -> list[int] | None:
    """The quickest picks that keep every gauge within its limit, if any do."""
    quickest = [int(choice.seconds.argmin()) for choice in choices]
    if (readings(choices, quickest) <= limits).all():
        return quickest
    if found := _search(choices, limits, timed=True):
        return found
    # What `leanest` reports to the user as feasible must be feasible here too.
    picks = leanest(choices, limits)
    return picks if (readings(choices, picks) <= limits).all() else None


def leanest(choices: Sequence[Choice], limits: NDArray) -> list[int]:
    """The picks whose fullest gauge, relative to its limit, is the least full."""
    picks = _search(choices, limits, timed=False)
    assert picks is not None
    return picks


def _search(choices: Sequence[Choice], limits: NDArray, timed: bool) -> list[int] | None:
    gauges = _binding_gauges(choices, limits)
    choices, limits = [choice.for_gauges(gauges) for choice in choices], limits[gauges]
    # A state is a choice for the parts so far: its time, and per gauge the sum that later parts
    # build on and the highest reading yet.
    seconds, base, top = np.zeros(1), np.zeros((1, len(limits))), np.full((1, len(limits)), -np.inf)
    trail: list[tuple[NDArray, NDArray]] = []
    exhaustive = True
    for choice, (rest_hold, rest_top) in zip(choices, _best_cases(choices), strict=True):
        options = _useful_options(choice, timed)
        hold, before, spike = choice.hold[options], choice.before[options], choice.spike[options]
        top = (np.maximum(top[:, None], base[:, None] + spike) + hold).reshape(-1, len(limits))
        base = (base[:, None] + (hold + before)).reshape(-1, len(limits))
        bound = np.maximum(top + rest_hold, base + rest_top)
        fullness = (bound / limits).max(1)
        if timed:
            seconds = (seconds[:, None] + choice.seconds[options]).ravel()
            alive = np.flatnonzero((bound <= limits).all(1))
        else:
            # In place of time, prefer what leaves later parts the most room.
            seconds, alive = (base / limits).max(1), np.arange(len(base))
        if not alive.size:
            return None
        if len(trail) == len(choices) - 1:
            first, second = (seconds, fullness) if timed else (fullness, seconds)
            alive = alive[np.lexsort((second[alive], first[alive]))[:1]]
        elif not exhaustive or alive.size > EXHAUSTIVE_STATES:
            exhaustive = False
            alive = alive[_frontier(fullness[alive], seconds[alive])]
        seconds, base, top = seconds[alive], base[alive], top[alive]
        trail.append((alive // len(options), options[alive % len(options)]))
    state, picks = 0, []
    for parents, picked in reversed(trail):
        picks.append(int(picked[state]))
        state = parents[state]
    return picks[::-1]


def _best_cases(choices: Sequence[Choice]) -> list[tuple[NDArray, NDArray]]:
    """After each part, the least that the remaining ones add to old readings and to new ones."""
    hold = np.zeros(choices[0].hold.shape[1])
    top = np.full_like(hold, -np.inf)
    cases = []
    for choice in reversed(choices):
        cases.append((hold, top))
        here = (choice.hold + choice.spike).min(0) + hold
        top = np.maximum(here, (choice.hold + choice.before).min(0) + top)
        hold = hold + choice.hold.min(0)
    return cases[::-1]


def _binding_gauges(choices: Sequence[Choice], limits: NDArray) -> NDArray:
    """Leave out each gauge that never reads nearer its limit than some other."""
    terms = [(choice.hold, choice.before, choice.spike - limits) for choice in choices]
    return undominated(-np.concatenate([array for term in terms for array in term]).T)


def _useful_options(choice: Choice, timed: bool) -> NDArray:
    columns = [choice.hold, choice.hold + choice.before, choice.hold + choice.spike]
    return undominated(np.column_stack([choice.seconds, *columns] if timed else columns))


def undominated(costs: NDArray) -> NDArray:
    """Indices of the rows that no other row matches or beats in every column; one per tie."""
    remaining = np.argsort(np.where(np.isfinite(costs), costs, 0).sum(1), kind="stable")
    kept: list[int] = []
    while remaining.size:
        best = costs[remaining[0]]
        kept.append(remaining[0])
        remaining = remaining[(costs[remaining] < best).any(1)]
    return np.sort(kept)


def _frontier(fullness: NDArray, seconds: NDArray) -> NDArray:
    order = np.argsort(fullness)
    ordered = seconds[order]
    front = order[np.concatenate([[True], ordered[1:] < np.minimum.accumulate(ordered)[:-1]])]
    # Of equally full states, the last is the quickest.
    front = front[np.append(np.diff(fullness[front]) > 0, True)]
    if len(front) > FRONTIER_STATES:
        marks = np.linspace(fullness[front[0]], fullness[front[-1]], FRONTIER_STATES)
        front = front[np.unique(np.searchsorted(fullness[front], marks, side="right") - 1)]
    return front
