"""Megatron's learning-rate schedules, which count samples."""

import math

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
        self.flags = flags = config.optimizer

        def length(iterations: int | None, samples: int | None) -> int:
            return samples or (iterations or 0) * config.global_batch_size

        whole_run = length(config.train_iters, config.run.train_samples)
        self.decay_end = length(flags.lr_decay_iters, flags.lr_decay_samples) or whole_run
        self.warmup = (flags.lr_warmup_fraction or 0) * self.decay_end or length(
            flags.lr_warmup_iters, flags.lr_warmup_samples
        )
        self.final_decay = length(flags.lr_wsd_decay_iters, flags.lr_wsd_decay_samples)
        if (ramps := self.warmup + self.final_decay) > self.decay_end:
            raise UserError(
                f"the learning rate's warm-up and final decay take {ramps:g} samples, but its "
                f"schedule has {self.decay_end}; lower --lr-warmup-iters or --lr-wsd-decay-iters, "
                "or raise --lr-decay-iters"
            )
        if not flags.lr_decay_samples and (flags.lr_decay_iters or not config.run.train_samples):
            # The decay ends at the iteration that was named, also if the batch size has changed.
            moved = config.sample_offset - config.unscheduled_samples
            self.decay_end = max(self.decay_end + moved, math.ceil(ramps), 1)

    def has_run_out(self, samples: int) -> bool:
        """Whether a rate above 0 has decayed to 0 for good."""
        return self.flags.lr > 0 and samples >= self.decay_end and self.at(samples) == 0

    def at(self, samples: int) -> float:
        """The rate of the step that follows `samples` trained samples."""
        return self._between(self.flags.lr, self.flags.min_lr, samples)

    def decoupled_at(self, samples: int) -> float | None:
        """The same for the word tables, if they have a rate of their own."""
        peak = self.flags.decoupled_lr
        return None if peak is None else self._between(peak, self.flags.decoupled_floor, samples)

    def _between(self, peak: float, floor: float, samples: int) -> float:
        flags, style = self.flags, self.flags.lr_decay_style
        if self.warmup and samples <= self.warmup:
            return flags.lr_warmup_init + (peak - flags.lr_warmup_init) * samples / self.warmup
        if style == "constant":
            return peak
        if samples > self.decay_end:
            return floor
        if style == "inverse-square-root":
            return max(floor, peak * math.sqrt(max(self.warmup, 1) / max(samples, 1)))
        start, decay = self.warmup, _DECAYS[flags.lr_wsd_decay_style if style == "WSD" else style]
        if style == "WSD":
            start = self.decay_end - self.final_decay
        passed = max(0, samples - start) / (self.decay_end - start)
        return floor + decay(passed) * (peak - floor)
