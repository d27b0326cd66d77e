"""Recording when a rank ran each pass and the optimizer step, for the picture of an iteration."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from megasel.device.clock import Moment

# The kind of the optimizer step's span. Every other span has an `ActionKind`.
OPTIMIZER = "optimizer"


class Span(NamedTuple):
    """When the device started and ended something, on the clock of `time.time`."""

    kind: str
    start: float
    end: float


class _QueuedSpan(NamedTuple):
    """A span that the device may not have reached yet."""

    kind: str
    start: Moment
    end: Moment


class Spans:
    """Collects spans inside `recording`, and does nothing at other times."""

    def __init__(self) -> None:
        self._queued: list[_QueuedSpan] = []
        self._mark: Callable[[], Moment] | None = None

    @property
    def recorded(self) -> list[Span]:
        """The spans of the latest recording. Reading them waits for the device."""
        return [Span(span.kind, span.start(), span.end()) for span in self._queued]

    @contextmanager
    def recording(self, mark: Callable[[], Moment]) -> Iterator[None]:
        """Start a new recording, in which `mark` is called as each span starts and ends."""
        self._queued = []
        self._mark = mark
        try:
            yield
        finally:
            self._mark = None

    def of(self, kind: str) -> AbstractContextManager[None]:
        """Return a context manager whose block is one span of this kind."""
        return self._timed(kind, self._mark) if self._mark else nullcontext()

    @contextmanager
    def _timed(self, kind: str, mark: Callable[[], Moment]) -> Iterator[None]:
        start = mark()
        yield
        self._queued.append(_QueuedSpan(kind, start, end=mark()))
