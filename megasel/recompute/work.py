"""What a stretch of code asks of a device: its kernels and collectives, in order.

Nothing here depends on the device's speed, so one trace can be priced for any hardware.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

KernelKind = Literal["matmul", "weight_gradient", "attention", "other"]


class Launch(NamedTuple):
    """The launch of one kernel."""

    kind: KernelKind
    # For flash attention this covers the whole square of scores, as torch counts it.
    flops: int
    # The bytes that the kernel reads and writes.
    moved: int
    # The part of `moved` that passes through exponentials, which are slow on a CPU.
    exponentiated: int = 0
    # The number of elements that the FLOPs produce. A GPU divides them among its multiprocessors.
    outputs: int = 0


class Collective(NamedTuple):
    """The start of a collective, which overlaps with everything up to its `Wait`."""

    # The name of its process group.
    group: str
    # The bytes that leave this rank.
    sent: int
    # How often the data goes round the ring: twice for an all-reduce, once for an all-gather or a
    # reduce-scatter, and never for an all-to-all.
    laps: int


class Wait(NamedTuple):
    """The point at which the device waits for a collective to finish."""

    # How many events earlier that collective started.
    distance: int


Event = Launch | Collective | Wait


@dataclass(frozen=True)
class Work:
    """A sequence of events, with its totals."""

    events: tuple[Event, ...] = ()

    @cached_property
    def launches(self) -> list[Launch]:
        return [event for event in self.events if isinstance(event, Launch)]

    @cached_property
    def collectives(self) -> list[Collective]:
        return [event for event in self.events if isinstance(event, Collective)]

    @cached_property
    def flops(self) -> int:
        return sum(launch.flops for launch in self.launches)

    @cached_property
    def moved(self) -> int:
        """The bytes that kernels other than matmuls and attention read and write."""
        return sum(launch.moved for launch in self.launches if not launch.flops)

    @cached_property
    def exponentiated(self) -> int:
        """The bytes that pass through exponentials."""
        return sum(launch.exponentiated for launch in self.launches)

    def since(self, earlier: "Work") -> "Work":
        """Return the events that came after `earlier`, which must be a prefix of this work."""
        return Work(self.events[len(earlier.events) :])
