"""A learning-rate schedule with its lengths worked out, as a checkpoint stores it."""

from dataclasses import dataclass, replace
from typing import Literal

WARMUP_FIELDS = ("lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction", "lr_warmup_init")
# An anneal begins at the rate that the run had, and lasts to the run's end.
IDLE_IN_ANNEAL = (
    "lr",
    "decoupled_lr",
    *WARMUP_FIELDS,
    "lr_decay_iters",
    "lr_decay_samples",
    "lr_wsd_decay_iters",
    "lr_wsd_decay_samples",
)
SCHEDULE_FIELDS = (
    *IDLE_IN_ANNEAL,
    "min_lr",
    "decoupled_min_lr",
    "lr_decay_style",
    "lr_wsd_decay_style",
)


@dataclass(frozen=True)
class ScheduleStart:
    """Where --new-lr-schedule began a schedule, and the rates that the run had there."""

    kind: Literal["rewarm", "anneal"]
    iteration: int
    consumed_samples: int
    trained_samples: int
    lr: float
    decoupled_lr: float | None


@dataclass(frozen=True)
class RateSchedule:
    # None for a run's first schedule.
    start: ScheduleStart | None
    initial: float
    peak: float
    floor: float
    decoupled_peak: float | None
    decoupled_floor: float
    # The shape of the decay: a --lr-decay-style, or WSD's --lr-wsd-decay-style.
    shape: Literal[
        "constant", "inverse-square-root", "linear", "cosine", "exponential", "minus_sqrt"
    ]
    # In trained samples since the start.
    warmup_end: float
    decay_start: float
    decay_end: int

    @property
    def is_anneal(self) -> bool:
        return self.start is not None and self.start.kind == "anneal"

    def is_like(self, other: "RateSchedule") -> bool:
        """A constant rate is the same however long the run is."""
        end = other.decay_end if self.shape == "constant" else self.decay_end
        return replace(self, decay_end=end) == other

    def position(self, trained_samples: int) -> int:
        return trained_samples - (self.start.trained_samples if self.start else 0)
