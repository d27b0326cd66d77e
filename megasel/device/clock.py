"""Telling when a device reaches a point in its work. A GPU lags behind the host that queues it."""

import time
from collections.abc import Callable

import torch

# A function that returns the `time.time` of a point in the work. On a GPU, it waits for that point.
Moment = Callable[[], float]


class Clock:
    """Tells the times of points in a device's work."""

    def __init__(self, device: torch.device) -> None:
        """Start the clock. The device must be idle, so that it and the host agree on the start."""
        self._origin = _recorded_event() if device.type == "cuda" else None
        self._began = time.time()

    def mark(self) -> Moment:
        """Return the moment at which the work queued so far ends, without waiting for it."""
        origin = self._origin
        if origin is None:
            now = time.time()
            return lambda: now
        event = _recorded_event()

        def read() -> float:
            event.synchronize()
            return self._began + origin.elapsed_time(event) / 1000

        return read


def _recorded_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
