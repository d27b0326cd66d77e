"""How far a run has come. With the weights and Adam's moments, this is all its state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megasel.config.rate_schedule import RateSchedule
from megasel.config.training import PrecisionConfig


@dataclass
class Progress:
    iteration: int = 0
    consumed_samples: int = 0
    # Without the iterations that overflowed. These two drive Adam and the learning rate.
    optimizer_steps: int = 0
    trained_samples: int = 0
    loss_scale: float = 1.0
    # Dynamic loss scaling: clean iterations in a row, and overflows left before the scale halves.
    clean_iterations: int = 0
    overflows_left: int = 0
    skipped_in_a_row: int = 0
    # The learning rate's, so that a later job can go on with it. Older checkpoints have none.
    schedule: RateSchedule | None = None

    @classmethod
    def at_start(cls, precision: PrecisionConfig) -> "Progress":
        scale = (precision.loss_scale or precision.initial_loss_scale) if precision.fp16 else 1.0
        return cls(loss_scale=scale, overflows_left=precision.hysteresis)

    def restore(self, saved: Mapping[str, Any], with_optimizer: bool, with_scale: bool) -> None:
        """As in Megatron, the learning rate and the loss scale go with the optimizer."""
        names = ["iteration", "consumed_samples"]
        if with_optimizer:
            names += ["optimizer_steps", "trained_samples", "skipped_in_a_row"]
        if with_optimizer and with_scale:
            names += ["loss_scale", "clean_iterations", "overflows_left"]
        for name in names:
            setattr(self, name, saved[name])

    def adjust_loss_scale(self, precision: PrecisionConfig, overflowed: bool) -> None:
        """Megatron's rule."""
        if not precision.fp16 or precision.loss_scale:
            return
        if overflowed:
            self.clean_iterations = 0
            self.overflows_left -= 1
            if self.overflows_left <= 0:
                self.loss_scale = max(self.loss_scale / 2, precision.min_loss_scale)
            return
        self.clean_iterations += 1
        if self.clean_iterations >= precision.loss_scale_window:
            self.clean_iterations, self.overflows_left = 0, precision.hysteresis
            self.loss_scale *= 2
