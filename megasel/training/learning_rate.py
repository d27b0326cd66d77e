"""Megatron's learning-rate schedules, which count samples."""

import math

from megasel.config.rate_schedule import RateSchedule, ScheduleStart
from megasel.config.run import Config
from megasel.errors import UserError

# From the share of a decay that has passed to the share of the rate that is left.
_DECAYS = {
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (math.cos(math.pi * passed) + 1) / 2,
    "exponential": lambda passed: 2 * 0.5**passed - 1,
    "minus_sqrt": lambda passed: 1 - math.sqrt(passed),
}


class LearningRate:
    def __init__(self, config: Config) -> None:
        self.schedule = config.resumed_schedule or schedule_of(config)

    def has_run_out(self, samples: int) -> bool:
        """Whether a rate above 0 has decayed to 0 for good."""
        is_over = self.schedule.position(samples) >= self.schedule.decay_end
        is_zero = not (self.at(samples) or self.decoupled_at(samples))
        return self.schedule.peak > 0 and is_over and is_zero

    def at(self, samples: int) -> float:
        """The rate of the step that follows `samples` trained samples."""
        return self._between(self.schedule.peak, self.schedule.floor, samples)

    def decoupled_at(self, samples: int) -> float | None:
        """The same for the word tables, if they have a rate of their own."""
        peak, floor = self.schedule.decoupled_peak, self.schedule.decoupled_floor
        return None if peak is None else self._between(peak, floor, samples)

    def _between(self, peak: float, floor: float, samples: int) -> float:
        schedule, samples = self.schedule, self.schedule.position(samples)
        warmup, start, end = schedule.warmup_end, schedule.decay_start, schedule.decay_end
        if warmup and samples <= warmup:
            return schedule.initial + (peak - schedule.initial) * samples / warmup
        if schedule.shape == "constant":
            return peak
        if samples > end:
            return floor
        if schedule.shape == "inverse-square-root":
            return max(floor, peak * math.sqrt(max(warmup, 1) / max(samples, 1)))
        passed = max(0, samples - start) / (end - start)
        return floor + _DECAYS[schedule.shape](passed) * (peak - floor)


def schedule_of(config: Config, start: ScheduleStart | None = None) -> RateSchedule:
    """What the flags describe. Their lengths count from `start`, or else from iteration 0."""
    flags, sizes = config.optimizer, config.batch_sizes
    done, consumed = (start.iteration, start.consumed_samples) if start else (0, 0)

    def length(iterations: int | None, samples: int | None) -> int:
        if start:
            return samples or sizes.after(consumed, iterations or 0) - consumed
        # As in Megatron, whatever the ramp.
        return samples or (iterations or 0) * config.global_batch_size

    # A decay ends at the iteration that was named, also if the batch size has changed since.
    moved = config.samples_at_end - sizes.after(consumed, config.train_iters - done)
    moved -= 0 if start else config.unscheduled_samples
    in_samples = config.run.train_samples
    if start and start.kind == "anneal":
        return _anneal(config, start, (in_samples or config.samples_at_end) - consumed)

    whole_run = length(config.train_iters - done, in_samples and in_samples - consumed)
    end = length(flags.lr_decay_iters, flags.lr_decay_samples) or whole_run
    warmup = (flags.lr_warmup_fraction or 0) * end or length(
        flags.lr_warmup_iters, flags.lr_warmup_samples
    )
    final_decay = length(flags.lr_wsd_decay_iters, flags.lr_wsd_decay_samples)
    if warmup > end:
        raise UserError(
            f"the learning rate's warm-up takes {warmup:g} samples, but its schedule has {end}; "
            "lower --lr-warmup-iters, or raise --lr-decay-iters"
        )
    if not flags.lr_decay_samples and (flags.lr_decay_iters or not in_samples):
        # As in Megatron, the warm-up may reach into WSD's final decay.
        end = max(end + moved, min(end, math.ceil(warmup + final_decay)), 1)
    style = flags.lr_decay_style
    return RateSchedule(
        start=start,
        initial=flags.lr_warmup_init,
        peak=flags.lr,
        floor=flags.min_lr,
        decoupled_peak=flags.decoupled_lr,
        decoupled_floor=flags.decoupled_floor,
        shape=flags.lr_wsd_decay_style if style == "WSD" else style,
        warmup_end=warmup,
        decay_start=end - final_decay if style == "WSD" else warmup,
        decay_end=end,
    )


def _anneal(config: Config, start: ScheduleStart, samples: int) -> RateSchedule:
    flags, style = config.optimizer, config.optimizer.lr_decay_style
    if start.lr <= flags.min_lr:
        raise UserError(
            f"there is nothing to anneal: the learning rate after iteration {start.iteration} is "
            f"{start.lr:.3e}, and --min-lr is {flags.min_lr:g}; anneal an earlier checkpoint with "
            "--ckpt-step, or give --new-lr-schedule rewarm"
            + (", or lower --min-lr" if start.lr else "")
        )
    shape = flags.lr_wsd_decay_style if style == "WSD" else style
    return RateSchedule(
        start=start,
        initial=0.0,
        peak=start.lr,
        floor=flags.min_lr,
        decoupled_peak=start.decoupled_lr,
        decoupled_floor=min(flags.decoupled_floor, start.decoupled_lr or 0.0),
        shape=shape if shape in _DECAYS else "linear",
        warmup_end=0,
        decay_start=0,
        decay_end=samples,
    )
