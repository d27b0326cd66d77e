"""What training prints: Megatron's iteration and validation lines, the progress, and a summary."""

import math
import shlex
from collections import deque
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from statistics import fmean, linear_regression, median_low
from typing import NamedTuple

from megasel.config.logs import LoggingConfig
from megasel.config.run import Config
from megasel.config.schedules import BatchSizes
from megasel.planning.prediction import Prediction
from megasel.reporting.records import Evaluation, IterationRecord, perplexity
from megasel.sizes import format_size
from megasel.tables import format_seconds

FLOP_CONVENTION = (
    "TFLOP/s and MFU count the model's forward and backward matmuls, with half of attention's "
    "square for the causal mask, and nothing that is recomputed"
)
# The forecast takes the median time of this many steps, which leaves out those that compile or
# measure.
RECENT_STEPS = 100
# It compares the times at two batch sizes only once each size has had this many steps.
MIN_STEPS_PER_BATCH_SIZE = 5


def say(text: str) -> None:
    """Print a line at once, also when the output goes to a file."""
    print(text, flush=True)


def microbatches_text(config: Config) -> str:
    """Return the number of microbatches per rank, or its range if the batch size changes."""
    counts = config.microbatch_counts
    if len(counts) > 1:
        return f"{min(counts)} to {max(counts)}"
    return str(config.microbatches)


def evaluation_lines(evaluation: Evaluation, names_set: bool = False) -> str:
    """Return Megatron's line for an evaluation, or a line for each of several validation sets.

    Megatron always says "on test set". It says "on validation set" only outside of training, which
    `names_set` asks for.
    """
    where = f"iteration {evaluation.iteration}"
    if evaluation.kind == "test":
        where += " on test set"
    elif names_set:
        where += " on validation set"
    losses = evaluation.losses_by_suffix("-")
    if evaluation.by_set:
        del losses[""]  # The mean of the sets gets no line.
    return "\n".join(
        f" validation{suffix} loss at {where} | lm loss value: {loss:.6E} | "
        f"lm loss PPL: {perplexity(loss):.6E} |"
        for suffix, loss in losses.items()
    )


class Console:
    """Prints an iteration line and a progress line every --log-interval, and each evaluation."""

    def __init__(self, flags: LoggingConfig, train_iters: int, forecast: "Forecast") -> None:
        self._flags = flags
        self._train_iters = train_iters
        self._forecast = forecast
        # The records since the last iteration line.
        self._interval: list[IterationRecord] = []

    def write(self, record: IterationRecord) -> None:
        self._interval.append(record)
        self._forecast.add(record)
        is_last = record.iteration == self._train_iters
        if record.iteration % self._flags.log_interval == 0 or is_last:
            say(self._iteration_line(record))
            say(self._forecast.progress_line(self._interval))
            self._interval.clear()
        for evaluation in record.evaluations:
            if evaluation.kind != "baseline":  # A baseline was shown before the first step.
                say(evaluation_lines(evaluation))

    def _iteration_line(self, record: IterationRecord) -> str:
        """Return Megatron's line for `record`. Losses and speeds are means over the interval."""
        interval = self._interval
        mean_seconds = fmean(each.step_seconds for each in interval)
        mean_batch_size = fmean(each.batch_size for each in interval)
        # The interval's samples per second, relative to those of this iteration.
        relative_speed = record.step_seconds / mean_seconds * mean_batch_size / record.batch_size
        losses = [each.loss for each in interval if not each.skipped]
        not_finite = sum(not math.isfinite(each.loss) for each in interval)

        fields = [
            f"iteration {record.iteration:8d}/{self._train_iters:8d}",
            f"consumed samples: {record.consumed_samples:12d}",
            f"elapsed time per iteration (ms): {mean_seconds * 1000:.1f}",
        ]
        if self._flags.log_throughput:
            fields.append(f"throughput per GPU (TFLOP/s/GPU): {record.tflops * relative_speed:.1f}")
        fields.append(f"learning rate: {record.lr:.6E}")
        if record.decoupled_lr is not None:
            fields.append(f"decoupled learning rate: {record.decoupled_lr:.6E}")
        fields.append(f"global batch size: {record.batch_size:5d}")
        if losses:
            fields.append(f"lm loss: {fmean(losses):.6E}")
        fields += _routing_fields(interval)
        fields.append(f"loss scale: {record.loss_scale:.1f}")
        fields.append(f"grad norm: {record.grad_norm:.3f}")
        if record.num_zeros is not None:
            fields.append(f"num zeros: {record.num_zeros}")
        if record.params_norm is not None:
            fields.append(f"params norm: {record.params_norm:.3f}")
        fields.append(f"number of skipped iterations: {len(interval) - len(losses):3d}")
        fields.append(f"number of nan iterations: {not_finite:3d}")
        if self._flags.log_throughput and record.mfu is not None:
            fields.append(f"MFU: {record.mfu * relative_speed:.1%}")
        return f" [{datetime.now():%Y-%m-%d %H:%M:%S.%f}] {' | '.join(fields)} |"


def _routing_fields(interval: Sequence[IterationRecord]) -> list[str]:
    """Return the means of the routers' figures over the iterations that were not skipped."""
    rows = [each.routing.scalars() for each in interval if each.routing and not each.skipped]
    if not rows:
        return []
    return [f"{name}: {fmean(row[name] for row in rows):.6E}" for name in rows[0]]


class Forecast:
    """Tells how far a run has come, how fast it goes, and how long it will still take.

    The time left counts the steps and the validations that are to come, at this job's speed.
    """

    def __init__(
        self, train_iters: int, batch_sizes: BatchSizes, seq_length: int, eval_interval: int
    ) -> None:
        self._train_iters = train_iters
        self._batch_sizes = batch_sizes
        self._seq_length = seq_length
        self._eval_interval = eval_interval
        # The present batch size, and the times of the latest steps at that size.
        self._batch_size = 0
        self._recent_seconds: deque[float] = deque(maxlen=RECENT_STEPS)
        # The median time of a step at each earlier batch size.
        self._seconds_by_earlier_size: dict[int, float] = {}
        self._validation_seconds = 0.0

    def add(self, record: IterationRecord) -> None:
        """Note the times of an iteration and of its validation."""
        if record.batch_size != self._batch_size:
            self._seconds_by_earlier_size = self._seconds_by_batch_size()
            self._batch_size = record.batch_size
            self._recent_seconds.clear()
        self._recent_seconds.append(record.step_seconds)
        for evaluation in record.evaluations:
            if evaluation.kind != "test":
                self._validation_seconds = evaluation.seconds

    def progress_line(self, interval: Sequence[IterationRecord]) -> str:
        """Return the line that follows the iterations in `interval`, which must have been added."""
        latest = interval[-1]
        steps_left = self._train_iters - latest.iteration
        samples_done = latest.consumed_samples
        samples_at_end = self._batch_sizes.after(samples_done, steps_left)
        percent = 100 * samples_done // samples_at_end
        interval_tokens = self._seq_length * sum(each.batch_size for each in interval)
        interval_seconds = sum(each.step_seconds for each in interval)
        fields = [
            f"{samples_done * self._seq_length:,} of {samples_at_end * self._seq_length:,} tokens "
            f"({percent}%)",
            f"{interval_tokens / interval_seconds:,.0f} tokens per second",
        ]
        if steps_left:
            seconds = self._training_seconds(steps_left, samples_at_end - samples_done)
            seconds += self._validations_after(latest.iteration) * self._validation_seconds
            fields.append(f"{duration_text(seconds)} left")
        return f" progress: {' | '.join(fields)} |"

    def _validations_after(self, iteration: int) -> int:
        """Count the validations to come: one at every --eval-interval, and one at the end."""
        in_all = math.ceil(self._train_iters / self._eval_interval)
        return in_all - iteration // self._eval_interval

    def _training_seconds(self, steps: int, samples: int) -> float:
        """Estimate the time of `steps` more steps, which have `samples` samples in all.

        A part of each step, such as the optimizer and a pipeline's bubble, takes as long at any
        batch size. The times at two batch sizes tell how long. Until there are two, all time
        counts as growing with the samples.
        """
        present_seconds = median_low(self._recent_seconds)
        by_size = self._seconds_by_batch_size()
        seconds_per_step = 0.0
        if len(by_size) > 1:
            intercept = linear_regression(list(by_size), list(by_size.values())).intercept
            seconds_per_step = min(max(0.0, intercept), present_seconds)
        seconds_per_sample = (present_seconds - seconds_per_step) / self._batch_size
        return steps * seconds_per_step + samples * seconds_per_sample

    def _seconds_by_batch_size(self) -> dict[int, float]:
        """Return the median time of a step at each batch size that has had enough steps."""
        by_size = dict(self._seconds_by_earlier_size)
        if len(self._recent_seconds) >= MIN_STEPS_PER_BATCH_SIZE:
            by_size[self._batch_size] = median_low(self._recent_seconds)
        return by_size


def duration_text(seconds: float) -> str:
    """Return a duration in its two largest units, such as "2 h 5 min"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    if hours:
        return f"{hours} h {minutes} min"
    if minutes:
        return f"{minutes} min {seconds} s"
    return f"{seconds} s"


class _TimedIteration(NamedTuple):
    """An iteration whose recomputation was timed."""

    step_seconds: float
    # The most that any rank spent on recomputation.
    recompute_seconds: float


class Summary:
    """Collects a job's records, to tell at its end what recomputation saved and cost."""

    def __init__(self) -> None:
        self._latest: IterationRecord | None = None
        # From the latest iteration whose memory was measured.
        self._peak_bytes: list[int] | None = None
        self._tokens = 0.0
        self._seconds = 0.0
        # The present plan is in force after this iteration, and these were timed under it.
        self._planned_at = 0
        self._timed: list[_TimedIteration] = []

    def change_plan(self, iteration: int) -> None:
        """Count only the recomputation after `iteration`, whose own record may be yet to come."""
        self._planned_at = iteration
        self._timed = []

    def write(self, record: IterationRecord) -> None:
        self._latest = record
        self._peak_bytes = record.peak_bytes or self._peak_bytes
        self._tokens += record.tokens_per_second * record.step_seconds
        self._seconds += record.step_seconds
        if record.recompute_seconds and record.iteration > self._planned_at:
            self._timed.append(_TimedIteration(record.step_seconds, max(record.recompute_seconds)))

    def text(self, prediction: Prediction, tensorboard_dir: Path) -> str | None:
        """Return the summary, or None if the job has trained nothing."""
        if self._latest is None:
            return None
        lines = ["", "Summary"]
        stages = len(prediction.layer_indices)
        for stage in range(stages):
            lines.append(self._memory_line(stage, self._latest, prediction))
        speed = self._tokens / self._seconds
        lines.append(f"  cost: {_predicted_cost(prediction)}; {speed:,.0f} tokens per second")
        if self._timed:
            lines.append(self._measured_cost_line(stages))
        lines.append(f"  curves: tensorboard --logdir {shlex.quote(str(tensorboard_dir))}")
        return "\n".join(lines)

    def _memory_line(self, stage: int, latest: IterationRecord, prediction: Prediction) -> str:
        """Return a line on the activations that a stage kept and saved, and on its peak."""
        kept = latest.activation_bytes[stage]
        without_recomputation = (prediction.baseline or prediction).activation_bytes[stage]
        line = f"  stage {stage}: activations {format_size(kept)}"
        if kept < without_recomputation:
            saved = 1 - kept / without_recomputation
            line += f" instead of {format_size(without_recomputation)} ({saved:.0%} saved)"
        if self._peak_bytes:
            line += f"; peak {format_size(self._peak_bytes[stage])}"
            line += f", predicted {format_size(latest.predicted_peak_bytes[stage])}"
        return line

    def _measured_cost_line(self, stages: int) -> str:
        """Return a line on the mean time that recomputation took in the timed iterations."""
        step = fmean(each.step_seconds for each in self._timed)
        recompute = fmean(each.recompute_seconds for each in self._timed)
        where = " on the stage with the most" if stages > 1 else ""
        iterations = "iterations" if len(self._timed) > 1 else "iteration"
        return (
            f"  measured: recomputation took {format_seconds(recompute)} of a step's "
            f"{format_seconds(step)} ({recompute / step:.1%}){where}, "
            f"in {len(self._timed):,} timed {iterations}"
        )


def _predicted_cost(prediction: Prediction) -> str:
    """Say how much time the plan's recomputation should add, according to the profile."""
    if not any(layer.replayed for layer in prediction.layers):
        return "nothing was recomputed"
    is_pipelined = len(prediction.layer_indices) > 1
    if is_pipelined and round(prediction.slowdown, 3) <= 0:
        return "the pipeline's waits hide all recomputation, as profiled"
    return f"recomputation adds {prediction.slowdown:.1%} to forward and backward, as profiled"
