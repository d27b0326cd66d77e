"""Asking all ranks where they are, through the job's store, which works when collectives hang.

Answering takes a rank the same few requests in a job of any size.
"""

import itertools
import json
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch.distributed as dist

NAMED_RANGES, NAMED_PLACES = 16, 3
# A rank's answer is this, or the place in the code where it is busy.
WAITING = ""


class RollCall:
    """A call has a name. Any rank may open it, and each answers it once."""

    def __init__(self, store: dist.Store, rank: int, world_size: int) -> None:
        self._store, self._rank, self._world_size = store, rank, world_size

    def is_open(self, call: str) -> bool:
        return self._store.check([f"{call}/callers"])

    def open(self, call: str) -> bool:
        """Whether this rank was the first to."""
        return self._store.add(f"{call}/callers", 1) == 1

    def answer(self, call: str, place: str) -> None:
        line = json.dumps([self._rank, place]) + "\n"
        self._store.append(f"{call}/answers", line)  # type: ignore[attr-defined]
        self._store.add(f"{call}/count", 1)

    def collect(self, call: str, deadline: float) -> dict[int, str] | None:
        """The answers by rank, once all are in or the time is up. Give this rank's own first."""
        if self._store.add(f"{call}/count", 0) < self._world_size and time.monotonic() < deadline:
            return None
        return dict(map(json.loads, self._store.get(f"{call}/answers").splitlines()))


def awaited(answers: Mapping[int, str], world_size: int) -> str | None:
    """The ranks that hold the job up: those that are silent, or else those that do not wait."""
    if silent := [rank for rank in range(world_size) if rank not in answers]:
        return f"{name_ranks(silent)}, which did not answer"
    by_place = defaultdict(list)
    for rank, place in answers.items():
        by_place[place].append(rank)
    if not by_place.pop(WAITING, None):
        return None
    # The rarest places first, since one rank that is stuck can stall many.
    places = sorted(by_place, key=lambda place: len(by_place[place]))
    named = [f"{name_ranks(by_place[place])}, busy in {place}" for place in places[:NAMED_PLACES]]
    if others := [rank for place in places[NAMED_PLACES:] for rank in by_place[place]]:
        named.append(name_ranks(others))
    return ", and ".join(named) or None


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as `rank 3` or `ranks 0, 8-15`."""
    ordered = sorted(ranks)
    groups = itertools.groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0])
    ranges = [[rank for _, rank in group] for _, group in groups]
    text = ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in ranges[:NAMED_RANGES])
    if more := sum(map(len, ranges[NAMED_RANGES:])):
        text += f" and {more} more"
    return f"rank{'s' if len(ordered) > 1 else ''} {text}"
