"""How the global batch size and the learning rate change over a run.

The batch size is constant, follows a ramp, or follows a list of steps. Nothing here loops over
iterations, since a real run has millions. The learning rate's schedule is only described here,
in the form that a checkpoint stores. The trainer computes the rates.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple

from megasel.config.flag import Bounds
from megasel.sizes import MAX_INTEGER

# The batch size

MAX_BATCH_SIZE = 1 << 26
MAX_BATCH_STEPS = 1 << 12
_COUNT_SUFFIXES = {"K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}

# The value of --step-batch-size-schedule: pairs of consumed tokens and the batch size from then on.
TokenSchedule = tuple[tuple[int, int], ...]


class BatchStep(NamedTuple):
    """Batches have `size` samples once the run has consumed `threshold` samples."""

    threshold: int
    size: int


@dataclass(frozen=True)
class BatchSizes:
    """The global batch size throughout a run.

    Every method takes `consumed`, the number of samples that the run has consumed so far.
    """

    # The thresholds rise, and the first is 0.
    steps: tuple[BatchStep, ...]

    @classmethod
    def constant(cls, size: int) -> "BatchSizes":
        return cls((BatchStep(0, size),))

    @property
    def final(self) -> int:
        """The size of the last step."""
        return self.steps[-1].size

    def at(self, consumed: int) -> int:
        """Return the size of the next batch."""
        return self.steps[self._step_index(consumed)].size

    def since(self, consumed: int) -> list[int]:
        """Return the distinct sizes from the next batch on, in the order in which they come."""
        remaining_steps = self.steps[self._step_index(consumed) :]
        return list(dict.fromkeys(step.size for step in remaining_steps))

    def after(self, consumed: int, batches: int) -> int:
        """Return the samples consumed after `batches` more batches."""
        for size, count in self._sizes_and_counts(consumed):
            taken = min(count, batches)
            consumed += taken * size
            batches -= taken
        return consumed

    def batches_within(self, consumed: int, limit: int) -> int:
        """Return how many more batches fit before the run has consumed over `limit` samples."""
        batches = 0
        for size, count in self._sizes_and_counts(consumed):
            batches += min(count, max(0, limit - consumed) // size)
            consumed += count * size
        return batches

    def _step_index(self, consumed: int) -> int:
        return bisect_right(self.steps, consumed, key=lambda step: step.threshold) - 1

    def _sizes_and_counts(self, consumed: int) -> Iterator[tuple[int, int]]:
        """Yield each size that is still to come, with the number of batches that have it."""
        index = self._step_index(consumed)
        while index < len(self.steps) - 1:
            size = self.steps[index].size
            samples_to_next_step = self.steps[index + 1].threshold - consumed
            count = (samples_to_next_step + size - 1) // size
            yield size, count
            consumed += count * size
            # The last of those batches may have passed several thresholds.
            index = self._step_index(consumed)
        yield self.final, MAX_INTEGER  # The final size outlasts any run.


class Ramp(NamedTuple):
    """The value of --rampup-batch-size. The batch grows from `start` by `step` over `samples`."""

    start: int
    step: int
    samples: int

    def problem(self, final_size: int) -> str | None:
        """Return why the ramp cannot end at `final_size`, or None if it can."""
        flag = f"--rampup-batch-size {self.start} {self.step}"
        growth = final_size - self.start
        if growth < 0 or growth % self.step:
            return (
                f"{flag} does not arrive at --global-batch-size {final_size}, which must be "
                f"{self.start} plus a multiple of {self.step}; change one of them"
            )
        if growth // self.step > MAX_BATCH_STEPS:
            return (
                f"{flag} takes over {MAX_BATCH_STEPS:,} steps to reach {final_size}; "
                "take larger ones"
            )
        return None

    def steps(self, final_size: int) -> tuple[BatchStep, ...]:
        """Return the ramp's steps up to `final_size`, with the thresholds that Megatron has."""
        increments = (final_size - self.start) // self.step
        if increments == 0 or self.samples == 0:
            return (BatchStep(0, final_size),)
        samples_per_increment = self.samples / increments

        def increments_after(consumed: int) -> int:
            # Megatron divides in floating point. Exact division would move some thresholds by one.
            return int(consumed / samples_per_increment)

        steps = []
        for increment in range(increments + 1):
            threshold = bisect_left(range(self.samples + 1), increment, key=increments_after)
            steps.append(BatchStep(threshold, self.start + increment * self.step))
        return tuple(steps)


def parse_ramp(text: str) -> Ramp:
    """Parse `START STEP SAMPLES`, or raise ValueError."""
    try:
        ramp = Ramp(*map(int, text.replace(",", " ").split()))
    except (TypeError, ValueError):
        raise ValueError("takes three whole numbers, START STEP SAMPLES") from None
    if ramp.start < 1 or ramp.step < 1 or not 0 <= ramp.samples <= MAX_INTEGER:
        raise ValueError(f"needs START and STEP above 0, and SAMPLES from 0 to {MAX_INTEGER:,}")
    return ramp


def parse_token_schedule(text: str) -> TokenSchedule:
    """Parse pairs such as `0:16 2.4B:320` and sort them by their tokens, or raise ValueError."""
    pairs = []
    for entry in text.replace(",", " ").split():
        tokens, _, size = entry.partition(":")
        try:
            pairs.append((_parse_count(tokens), _parse_count(size)))
        except (OverflowError, ValueError):
            raise ValueError('takes pairs of TOKENS:SIZE, such as "0:16 2.4B:320"') from None
    thresholds = {tokens for tokens, _ in pairs}
    if min(thresholds, default=None) != 0:
        raise ValueError("must start at 0 tokens, as in 0:16")
    if len(thresholds) < len(pairs):
        raise ValueError("has two sizes for one threshold; keep one")
    if len(pairs) > MAX_BATCH_STEPS or not all(1 <= size <= MAX_BATCH_SIZE for _, size in pairs):
        raise ValueError(
            f"takes up to {MAX_BATCH_STEPS:,} sizes, each from 1 to {MAX_BATCH_SIZE:,}"
        )
    return tuple(sorted(pairs))


def _parse_count(word: str) -> int:
    """Parse a number that may have a suffix, such as `2.4B`."""
    suffix = word[-1:].upper()
    if suffix in _COUNT_SUFFIXES:
        return int(float(word[:-1]) * _COUNT_SUFFIXES[suffix])
    return int(float(word))


# The learning rate

NonNegativeInt = Annotated[int, Bounds(at_least=0)]
NonNegativeFloat = Annotated[float, Bounds(at_least=0)]

WARMUP_FIELDS = ("lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction", "lr_warmup_init")
# An anneal begins at the run's current rate and lasts to the run's end, so it reads none of these.
FIELDS_UNUSED_IN_ANNEAL = (
    "lr",
    "decoupled_lr",
    *WARMUP_FIELDS,
    "lr_decay_iters",
    "lr_decay_samples",
    "lr_wsd_decay_iters",
    "lr_wsd_decay_samples",
)
# All the fields of `OptimizerConfig` that shape the schedule.
SCHEDULE_FIELDS = (
    *FIELDS_UNUSED_IN_ANNEAL,
    "min_lr",
    "decoupled_min_lr",
    "lr_decay_style",
    "lr_wsd_decay_style",
)


@dataclass(frozen=True)
class ScheduleStart:
    """The point at which --new-lr-schedule began a schedule, and the run's rates at that point."""

    kind: Literal["rewarm", "anneal"]
    iteration: NonNegativeInt
    consumed_samples: NonNegativeInt
    trained_samples: NonNegativeInt
    lr: NonNegativeFloat
    decoupled_lr: NonNegativeFloat | None


@dataclass(frozen=True)
class RateSchedule:
    """A learning-rate schedule whose lengths are worked out in samples, as a checkpoint stores it.

    The rate rises from `initial` to `peak` during the warm-up, and later decays to `floor`.
    """

    # This is None for a run's first schedule.
    start: ScheduleStart | None
    initial: NonNegativeFloat
    peak: NonNegativeFloat
    floor: NonNegativeFloat
    # The rates of the word embeddings and the output layer, under --decoupled-lr.
    decoupled_peak: NonNegativeFloat | None
    decoupled_floor: NonNegativeFloat
    # The shape of the decay. It is the --lr-decay-style or, for WSD, the --lr-wsd-decay-style.
    shape: Literal[
        "constant", "inverse-square-root", "linear", "cosine", "exponential", "minus_sqrt"
    ]
    # These three count the samples trained since the schedule's start.
    warmup_end: NonNegativeFloat
    decay_start: float
    decay_end: NonNegativeInt
    # A length given in iterations was turned into samples with the batch sizes that follow this
    # many consumed samples. It is None for a schedule that began before checkpoint format 3, which
    # keeps the conversion of that time.
    counts_from: NonNegativeInt | None = None

    @property
    def is_anneal(self) -> bool:
        return self.start is not None and self.start.kind == "anneal"

    def is_like(self, other: "RateSchedule") -> bool:
        """Return whether the schedules are equal, ignoring where a constant schedule ends."""
        if self.shape == "constant":
            return replace(self, decay_end=other.decay_end) == other
        return self == other

    def position(self, trained_samples: int) -> int:
        """Return how many of the run's `trained_samples` came after this schedule's start."""
        return trained_samples - (self.start.trained_samples if self.start else 0)
