"""When a rank ran each pass, and the optimizer step."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

# Beside the kinds of a schedule's passes.
OPTIMIZER = "optimizer"


class Span(NamedTuple):
    kind: str
    # On the host's clock, as `time.time` tells it.
    start: float
    end: float


class Spans:
    """Notes nothing outside `recording`."""

    def __init__(self) -> None:
        # Of the latest recording.
        self.recorded: list[Span] = []
        self._at_ends: Callable[[], None] | None = None

    @contextmanager
    def recording(self, at_ends: Callable[[], None]) -> Iterator[None]:
        """`at_ends` is called when a span starts and when it ends."""
        self.recorded, self._at_ends = [], at_ends
        try:
            yield
        finally:
            self._at_ends = None

    def of(self, kind: str) -> AbstractContextManager[None]:
        return self._timed(kind, self._at_ends) if self._at_ends else nullcontext()

    @contextmanager
    def _timed(self, kind: str, at_ends: Callable[[], None]) -> Iterator[None]:
        at_ends()
        start = time.time()
        yield
        self.recorded.append(Span(kind, start, time.time()))
        at_ends()
