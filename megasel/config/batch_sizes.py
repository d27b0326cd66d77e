"""The global batch size through a run: constant, a ramp, or a schedule of steps.

Nothing here walks through iterations, since a real run has millions.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from megasel.config.flag import MAX_INTEGER

MAX_BATCH_SIZE = 1 << 26
MAX_STEPS = 1 << 12
SUFFIXES = {"K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}

# (threshold, size) in rising order of thresholds, of which the first is 0.
Steps = tuple[tuple[int, int], ...]


class Ramp(NamedTuple):
    start: int
    step: int
    samples: int

    def problem(self, final: int) -> str | None:
        name, count = f"--rampup-batch-size {self.start} {self.step}", final - self.start
        if count < 0 or count % self.step:
            return (
                f"{name} does not arrive at --global-batch-size {final}, which must be "
                f"{self.start} plus a multiple of {self.step}; change one of them"
            )
        if count // self.step > MAX_STEPS:
            return f"{name} takes over {MAX_STEPS:,} steps to reach {final}; take larger ones"
        return None

    def steps(self, final: int) -> Steps:
        """With thresholds in samples."""
        count = (final - self.start) // self.step
        if not (count and self.samples):
            return ((0, final),)
        length, consumed = self.samples / count, range(self.samples + 1)
        # In floating point, as in Megatron: exact division would move some thresholds by one.
        return tuple(
            (bisect_left(consumed, n, key=lambda c: int(c / length)), self.start + n * self.step)
            for n in range(count + 1)
        )


def parse_ramp(text: str) -> Ramp:
    try:
        ramp = Ramp(*map(int, text.replace(",", " ").split()))
    except (TypeError, ValueError):
        raise ValueError("takes three whole numbers, START STEP SAMPLES") from None
    if min(ramp.start, ramp.step) < 1 or not 0 <= ramp.samples <= MAX_INTEGER:
        raise ValueError(f"needs START and STEP above 0, and SAMPLES from 0 to {MAX_INTEGER:,}")
    return ramp


def parse_steps(text: str) -> Steps:
    """With thresholds in tokens."""
    entries = [entry.partition(":") for entry in text.replace(",", " ").split()]
    try:
        steps = sorted((_count(tokens), _count(size)) for tokens, _, size in entries)
    except (OverflowError, ValueError):
        raise ValueError('takes pairs of TOKENS:SIZE, such as "0:16 2.4B:320"') from None
    if not steps or steps[0][0] != 0:
        raise ValueError("must start at 0 tokens, as in 0:16")
    if len(dict(steps)) < len(steps):
        raise ValueError("has two sizes for one threshold; keep one")
    if len(steps) > MAX_STEPS or not all(1 <= size <= MAX_BATCH_SIZE for _, size in steps):
        raise ValueError(f"takes up to {MAX_STEPS:,} sizes, each from 1 to {MAX_BATCH_SIZE:,}")
    return tuple(steps)


def _count(word: str) -> int:
    factor = SUFFIXES.get(word[-1:].upper())
    return int(float(word[:-1]) * factor if factor else float(word))


@dataclass(frozen=True)
class BatchSizes:
    """A batch has the size of the last threshold that the samples before it have reached."""

    steps: Steps

    @classmethod
    def constant(cls, size: int) -> "BatchSizes":
        return cls(((0, size),))

    def at(self, consumed: int) -> int:
        return self.steps[self._index(consumed)][1]

    def since(self, consumed: int) -> list[int]:
        """The sizes from there on, each once."""
        return list(dict.fromkeys(size for _, size in self.steps[self._index(consumed) :]))

    def after(self, consumed: int, batches: int) -> int:
        """The samples consumed after so many more batches."""
        for size, count in self._stretches(consumed):
            taken = min(count, batches)
            consumed, batches = consumed + taken * size, batches - taken
        return consumed

    def batches_within(self, consumed: int, limit: int) -> int:
        """How many more batches end at or before sample `limit`."""
        batches = 0
        for size, count in self._stretches(consumed):
            batches += min(count, max(0, limit - consumed) // size)
            consumed += count * size
        return batches

    def _index(self, consumed: int) -> int:
        return bisect_right(self.steps, consumed, key=itemgetter(0)) - 1

    def _stretches(self, consumed: int) -> Iterator[tuple[int, int]]:
        """(size, batches of that size) from there on. The last outlasts any run."""
        while (index := self._index(consumed)) < len(self.steps) - 1:
            size, threshold = self.steps[index][1], self.steps[index + 1][0]
            count = -((consumed - threshold) // size)
            yield size, count
            consumed += count * size
        yield self.steps[-1][1], MAX_INTEGER
