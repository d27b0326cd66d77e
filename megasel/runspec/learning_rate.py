"""Megatron's learning-rate schedules: building one from the flags, and reading rates from it.

A schedule counts samples, as in Megatron, so lengths that are given in iterations are converted
when it is built. This module imports no torch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from megasel.config.run import Config
from megasel.config.schedules import BatchSizes, RateSchedule, ScheduleStart
from megasel.errors import UserError

# Each function maps the share of a decay that has passed to the share of the rate that is left.
DECAY_CURVES: dict[str, Callable[[float], float]] = {
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (math.cos(math.pi * passed) + 1) / 2,
    "exponential": lambda passed: 2 * 0.5**passed - 1,
    "minus_sqrt": lambda passed: 1 - math.sqrt(passed),
}


@dataclass(frozen=True)
class LearningRate:
    """The rates of a schedule, as a function of the samples that the run has trained on."""

    schedule: RateSchedule

    def at(self, trained_samples: int) -> float:
        """Return the rate of the step that follows `trained_samples`."""
        return self._rate(self.schedule.peak, self.schedule.floor, trained_samples)

    def decoupled_at(self, trained_samples: int) -> float | None:
        """Return the rate of the word embeddings and the output layer, if they have their own."""
        schedule = self.schedule
        if schedule.decoupled_peak is None:
            return None
        return self._rate(schedule.decoupled_peak, schedule.decoupled_floor, trained_samples)

    def is_warming_up(self, trained_samples: int) -> bool:
        return self.schedule.position(trained_samples) < self.schedule.warmup_end

    def has_run_out(self, trained_samples: int) -> bool:
        """Return whether a rate that was above 0 has decayed to 0 for good."""
        is_over = self.schedule.position(trained_samples) >= self.schedule.decay_end
        is_zero = not (self.at(trained_samples) or self.decoupled_at(trained_samples))
        return self.schedule.peak > 0 and is_over and is_zero

    def _rate(self, peak: float, floor: float, trained_samples: int) -> float:
        """Return the rate on the schedule's curve, scaled to reach `peak` and end at `floor`."""
        schedule = self.schedule
        position = schedule.position(trained_samples)
        if schedule.warmup_end and position <= schedule.warmup_end:
            return schedule.initial + (peak - schedule.initial) * position / schedule.warmup_end
        if schedule.shape == "constant":
            return peak
        if position > schedule.decay_end:
            return floor
        if schedule.shape == "inverse-square-root":
            return max(floor, peak * math.sqrt(max(schedule.warmup_end, 1) / max(position, 1)))
        decay_length = schedule.decay_end - schedule.decay_start
        passed = max(0, position - schedule.decay_start) / decay_length
        return floor + DECAY_CURVES[schedule.shape](passed) * (peak - floor)


def new_schedule(config: Config, start: ScheduleStart | None = None) -> RateSchedule:
    """Return the schedule that the flags describe, for a schedule that begins in this job.

    With a `start`, --new-lr-schedule begins it there. Without one, it begins with a new optimizer.
    """
    counts_from = start.consumed_samples if start else config.resumed_samples
    return build_schedule(config, start, counts_from)


def build_schedule(
    config: Config, start: ScheduleStart | None, counts_from: int | None
) -> RateSchedule:
    """Return the schedule that the flags describe, which may have begun in an earlier job.

    `start` is where --new-lr-schedule began it, if that flag did. Its lengths in iterations are
    counted from the sample `counts_from`, which is None if it began before checkpoint format 3.
    """
    if start and start.kind == "anneal":
        return _build_anneal(config, start)

    flags = config.optimizer
    counter = _sample_counter(config, start, counts_from)
    decay_end = _planned_decay_end(config, start, counter)
    warmup_end = _warmup_samples(config, counter, decay_end)
    wsd_samples = flags.lr_wsd_decay_samples
    if not wsd_samples:
        wsd_samples = counter.samples_in_last(flags.lr_wsd_decay_iters or 0, decay_end)
    if warmup_end > decay_end:
        raise UserError(
            f"the learning rate's warm-up takes {warmup_end:g} samples, but its schedule has "
            f"{decay_end}; lower --lr-warmup-iters, or raise --lr-decay-iters"
        )

    if _decay_ends_at_an_iteration(config):
        # The decay ends at that iteration even if earlier jobs had other batch sizes. Those must
        # not make the schedule shorter than its warm-up plus WSD's final decay. As in Megatron,
        # the two may overlap if the flags themselves ask for that.
        shifted_end = decay_end + _shift_by_earlier_batch_sizes(config, start)
        earliest_end = min(decay_end, math.ceil(warmup_end + wsd_samples))
        decay_end = max(shifted_end, earliest_end, 1)

    style = flags.lr_decay_style
    return RateSchedule(
        start=start,
        initial=flags.lr_warmup_init,
        peak=flags.lr,
        floor=flags.min_lr,
        decoupled_peak=flags.decoupled_lr,
        decoupled_floor=flags.decoupled_floor,
        shape=flags.lr_wsd_decay_style if style == "WSD" else style,
        warmup_end=warmup_end,
        decay_start=decay_end - wsd_samples if style == "WSD" else warmup_end,
        decay_end=decay_end,
        counts_from=counts_from,
    )


def _build_anneal(config: Config, start: ScheduleStart) -> RateSchedule:
    """Return a decay from the rates that the run had at `start` to --min-lr at the run's end."""
    flags = config.optimizer
    if start.lr <= flags.min_lr:
        or_lower = ", or lower --min-lr" if start.lr else ""
        raise UserError(
            f"there is nothing to anneal: the learning rate after iteration {start.iteration} is "
            f"{start.lr:.3e}, and --min-lr is {flags.min_lr:g}; anneal an earlier checkpoint with "
            f"--ckpt-step, or give --new-lr-schedule rewarm{or_lower}"
        )
    style = flags.lr_decay_style
    shape = flags.lr_wsd_decay_style if style == "WSD" else style
    run_end = config.run.train_samples or config.samples_at_end
    return RateSchedule(
        start=start,
        initial=0.0,
        peak=start.lr,
        floor=flags.min_lr,
        decoupled_peak=start.decoupled_lr,
        decoupled_floor=min(flags.decoupled_floor, start.decoupled_lr or 0.0),
        shape=shape if shape in DECAY_CURVES else "linear",
        warmup_end=0,
        decay_start=0,
        decay_end=run_end - start.consumed_samples,
    )


@dataclass(frozen=True)
class _SampleCounter:
    """Converts a schedule's lengths from iterations to samples, while the batch size may grow."""

    batch_sizes: BatchSizes
    # This is the number of samples that the run had consumed when the schedule began.
    first_sample: int

    def samples_in_first(self, iterations: int) -> int:
        """Return the samples in the schedule's first `iterations`."""
        return self.batch_sizes.after(self.first_sample, iterations) - self.first_sample

    def samples_in_last(self, iterations: int, end: int) -> int:
        """Return the samples in the last `iterations` before the schedule's sample `end`."""
        available = self._iterations_within(end)
        earlier = max(0, available - iterations)
        samples = self.samples_in_first(available) - self.samples_in_first(earlier)
        # Iterations that would lie before the schedule's beginning count at its first batch size.
        missing = max(0, iterations - available)
        return samples + missing * self.samples_in_first(1)

    def samples_in_fraction(self, fraction: float, end: int) -> float:
        """Return the samples in the first `fraction` of the iterations before sample `end`."""
        is_constant = len(self.batch_sizes.since(self.first_sample)) == 1
        if is_constant:
            return fraction * end
        whole_iterations, rest = divmod(fraction * self._iterations_within(end), 1)
        before = self.samples_in_first(int(whole_iterations))
        after = self.samples_in_first(int(whole_iterations) + 1)
        return before + rest * (after - before)

    def _iterations_within(self, samples: int) -> int:
        return self.batch_sizes.batches_within(self.first_sample, self.first_sample + samples)


class _Format2SampleCounter(_SampleCounter):
    """The simpler counting of a schedule that began before checkpoint format 3.

    Such a schedule must keep its rates, so it goes on counting in this way.
    """

    def samples_in_last(self, iterations: int, end: int) -> int:
        return self.samples_in_first(iterations)

    def samples_in_fraction(self, fraction: float, end: int) -> float:
        return fraction * end


def _sample_counter(
    config: Config, start: ScheduleStart | None, counts_from: int | None
) -> _SampleCounter:
    """Return the counter for a schedule. `counts_from` is None if it began before format 3."""
    if counts_from is not None:
        return _SampleCounter(config.batch_sizes, counts_from)
    if start:
        return _Format2SampleCounter(config.batch_sizes, start.consumed_samples)
    # A run's first schedule counted batches of the last size, whatever the ramp.
    return _Format2SampleCounter(BatchSizes.constant(config.global_batch_size), first_sample=0)


def _decay_ends_at_an_iteration(config: Config) -> bool:
    """Return whether the flags place the end of the decay by iterations, and not by samples."""
    if config.optimizer.lr_decay_samples:
        return False
    return bool(config.optimizer.lr_decay_iters) or not config.run.train_samples


def _planned_decay_end(config: Config, start: ScheduleStart | None, counter: _SampleCounter) -> int:
    """Return the samples from the schedule's start to the end of its decay, by the flags alone."""
    flags = config.optimizer
    if flags.lr_decay_samples:
        return flags.lr_decay_samples
    if flags.lr_decay_iters:
        return counter.samples_in_first(flags.lr_decay_iters)

    # By default the decay ends with the run.
    start_iteration = start.iteration if start else 0
    start_sample = start.consumed_samples if start else 0
    if config.run.train_samples and config.run.train_samples != start_sample:
        return config.run.train_samples - start_sample
    return counter.samples_in_first(config.train_iters - start_iteration)


def _warmup_samples(config: Config, counter: _SampleCounter, decay_end: int) -> float:
    """Return the length of the warm-up, which need not be whole if it is given as a fraction."""
    flags = config.optimizer
    if not flags.lr_warmup_fraction:
        return flags.lr_warmup_samples or counter.samples_in_first(flags.lr_warmup_iters or 0)
    if _decay_ends_at_an_iteration(config):
        return counter.samples_in_fraction(flags.lr_warmup_fraction, decay_end)
    return flags.lr_warmup_fraction * decay_end


def _shift_by_earlier_batch_sizes(config: Config, start: ScheduleStart | None) -> int:
    """Return how many more samples the run will consume than this job's batch sizes suggest.

    It is not 0 if an earlier job trained part of the schedule with other batch sizes.
    """
    if start:
        iterations = config.train_iters - start.iteration
        return config.samples_at_end - config.batch_sizes.after(start.consumed_samples, iterations)
    # Changes that were made under format 1 did not move the schedule, and still do not.
    return config.sample_offset - config.unscheduled_samples
