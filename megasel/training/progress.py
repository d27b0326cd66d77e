"""How far a run has come, its loss scale, and when an overflow must stop it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megasel.config.schedules import RateSchedule
from megasel.config.training import PrecisionConfig
from megasel.errors import UserError

# A fixed loss scale that overflows this often in a row will not recover by itself.
MAX_SKIPPED_IN_A_ROW = 20
DIVERGENCE_REMEDY = "lower --lr or lengthen the warm-up"


@dataclass
class Progress:
    """A run's counters. With the weights and Adam's moments, they are all of its state.

    A checkpoint stores these fields by their names.
    """

    iteration: int = 0
    consumed_samples: int = 0
    # These two leave out the iterations that overflowed. They drive Adam and the learning rate.
    optimizer_steps: int = 0
    trained_samples: int = 0
    loss_scale: float = 1.0
    # This multiplies the loss scale of a run that began before format 3: see checkpoint/migrate.py.
    loss_scale_factor: int = 1
    # A dynamic loss scale doubles after --loss-scale-window iterations in a row without overflow.
    # `overflows_left` counts down from --hysteresis, and from 0 on each overflow halves the scale.
    clean_iterations: int = 0
    overflows_left: int = 0
    skipped_in_a_row: int = 0
    # The learning rate's schedule is stored so that a later job can go on with it.
    schedule: RateSchedule | None = None

    @classmethod
    def at_start(
        cls, precision: PrecisionConfig, schedule: RateSchedule | None = None
    ) -> "Progress":
        """Return the progress of a run that has not taken a step."""
        loss_scale = 1.0
        if precision.fp16:
            loss_scale = precision.loss_scale or precision.initial_loss_scale
        return cls(loss_scale=loss_scale, overflows_left=precision.hysteresis, schedule=schedule)

    def restore_position(self, saved: Mapping[str, Any]) -> None:
        """Go on at a checkpoint's iteration, and at its place in the data."""
        self.iteration = saved["iteration"]
        self.consumed_samples = saved["consumed_samples"]

    def restore_optimizer_counters(self, saved: Mapping[str, Any]) -> None:
        """Go on with a checkpoint's optimizer. As in Megatron, the learning rate goes with it."""
        self.optimizer_steps = saved["optimizer_steps"]
        self.trained_samples = saved["trained_samples"]
        self.skipped_in_a_row = saved["skipped_in_a_row"]

    def restore_loss_scale(
        self, saved: Mapping[str, Any], before: PrecisionConfig, now: PrecisionConfig
    ) -> None:
        """Go on with a checkpoint's loss scale, unless the flags now name another to start from."""
        if not (before.fp16 and now.fp16) or before.loss_scale != now.loss_scale:
            return
        is_dynamic = not now.loss_scale
        if is_dynamic and before.initial_loss_scale != now.initial_loss_scale:
            return
        self.loss_scale_factor = saved["loss_scale_factor"]
        if is_dynamic:
            self.loss_scale = max(saved["loss_scale"], now.min_loss_scale)
            self.clean_iterations = saved["clean_iterations"]
            self.overflows_left = saved["overflows_left"] + now.hysteresis - before.hysteresis

    def count_iteration(self, batch_size: int, overflowed: bool) -> None:
        """Count an iteration. One that overflowed consumes its samples, but trains on none."""
        self.iteration += 1
        self.consumed_samples += batch_size
        if overflowed:
            self.skipped_in_a_row += 1
        else:
            self.skipped_in_a_row = 0
            self.optimizer_steps += 1
            self.trained_samples += batch_size

    def adjust_loss_scale(self, precision: PrecisionConfig, overflowed: bool) -> None:
        """Update a dynamic loss scale after an iteration, by Megatron's rule."""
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
            self.clean_iterations = 0
            self.overflows_left = precision.hysteresis
            self.loss_scale *= 2


def check_overflow(
    precision: PrecisionConfig, progress: Progress, loss: float, grad_norm: float
) -> None:
    """Stop the run at an iteration that is not finite, unless skipping the iteration may help."""
    if not precision.fp16:
        remedy = DIVERGENCE_REMEDY
    elif precision.loss_scale:
        if progress.skipped_in_a_row + 1 < MAX_SKIPPED_IN_A_ROW:
            return
        remedy = (
            f"the {progress.skipped_in_a_row} before it overflowed too, so "
            f"{_fp16_remedy(precision, loss)}"
        )
    else:
        if progress.loss_scale > precision.min_loss_scale:
            return
        remedy = (
            f"the loss scale is already at --min-loss-scale, so use --bf16, {DIVERGENCE_REMEDY}"
        )
    raise UserError(
        f"iteration {progress.iteration + 1} is not finite (loss {loss}, gradient norm "
        f"{grad_norm}), and was stopped before it reached the weights; {remedy}"
    )


def check_last_iteration(precision: PrecisionConfig, progress: Progress, loss: float) -> None:
    """Fail a run that ends in overflow, which it may do before `check_overflow` would stop it."""
    skipped = progress.skipped_in_a_row
    skipped_second_half = precision.loss_scale and 2 * skipped > progress.iteration
    if not math.isfinite(loss) or skipped_second_half:
        raise UserError(
            f"the run ended in overflow: its last {skipped} of {progress.iteration} iterations "
            f"were skipped, and the last loss is {loss}; {_fp16_remedy(precision, loss)}"
        )


def _fp16_remedy(precision: PrecisionConfig, loss: float) -> str:
    """Return the remedy for repeated overflows. With a finite loss, only the scale is too high."""
    if precision.loss_scale and math.isfinite(loss):
        return (
            f"lower --loss-scale {precision.loss_scale:g}, or give --initial-loss-scale in its "
            "place for a dynamic scale"
        )
    return f"go back to an earlier checkpoint with --ckpt-step, and use --bf16, {DIVERGENCE_REMEDY}"
