"""How far a run has come, how fast it goes and how long it will take."""

from collections import deque
from collections.abc import Sequence
from statistics import linear_regression, median_low

from megasel.config.run import Config
from megasel.reporting.records import IterationRecord

# The time of a step is the median of so many, which leaves out those that compile or measure.
RECENT_STEPS = 100
LEAST_STEPS = 5


def duration_text(seconds: float) -> str:
    """In its two largest units."""
    whole = round(seconds)
    if whole < 60:
        return f"{whole} s"
    if whole < 3600:
        return f"{whole // 60} min {whole % 60} s"
    hours, minutes = divmod(whole // 60, 60)
    return f"{hours} h {minutes} min" if hours < 24 else f"{hours // 24} d {hours % 24} h"


class Forecast:
    """It counts the steps and the validations that are to come, at this job's speed."""

    def __init__(self, config: Config) -> None:
        self._config = config
        # The present batch size, and the seconds of its latest steps.
        self._size = 0
        self._recent: deque[float] = deque(maxlen=RECENT_STEPS)
        # The seconds of a step, by earlier batch size.
        self._earlier: dict[int, float] = {}
        self._validation_seconds = 0.0

    def add(self, record: IterationRecord) -> None:
        if record.batch_size != self._size:
            if len(self._recent) >= LEAST_STEPS:
                self._earlier[self._size] = median_low(self._recent)
            self._size = record.batch_size
            self._recent.clear()
        self._recent.append(record.step_seconds)
        for evaluation in record.evaluations:
            if evaluation.kind != "test":
                self._validation_seconds = evaluation.seconds

    def line(self, interval: Sequence[IterationRecord]) -> str:
        """After the iterations since the line before, which were all added."""
        config, latest, length = self._config, interval[-1], self._config.model.seq_length
        done, steps = latest.consumed_samples, config.train_iters - latest.iteration
        total = config.batch_sizes.after(done, steps)
        tokens = length * sum(each.batch_size for each in interval)
        fields = [
            f"{done * length:,} of {total * length:,} tokens ({100 * done // total}%)",
            f"{tokens / sum(each.step_seconds for each in interval):,.0f} tokens per second",
        ]
        if steps:
            per_step, per_sample = self._costs()
            every = config.run.eval_interval
            validations = -(-config.train_iters // every) - latest.iteration // every
            seconds = steps * per_step + (total - done) * per_sample
            seconds += validations * self._validation_seconds
            fields.append(f"{duration_text(seconds)} left")
        return f" progress: {' | '.join(fields)} |"

    def _costs(self) -> tuple[float, float]:
        """The seconds that every step takes, and those that each sample adds.

        The optimizer and a pipeline's bubble take as long at any batch size. Two sizes tell how
        long; until then, all time counts as the samples'.
        """
        present = median_low(self._recent)
        known = self._earlier | ({self._size: present} if len(self._recent) >= LEAST_STEPS else {})
        fixed = 0.0
        if len(known) > 1:
            fixed = linear_regression(list(known), list(known.values())).intercept
            fixed = min(max(0.0, fixed), present)
        return fixed, (present - fixed) / self._size
