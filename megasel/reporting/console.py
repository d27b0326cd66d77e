"""The console: Megatron's iteration and validation lines, and the closing summary."""

import math
import shlex
from datetime import datetime
from pathlib import Path
from statistics import fmean

from megasel.config.run import Config
from megasel.config.sizes import format_size
from megasel.planning.prediction import Prediction
from megasel.reporting.records import IterationRecord

FLOP_CONVENTION = (
    "TFLOP/s and MFU count the model's forward and backward matmuls, with half of attention's "
    "square for the causal mask, and nothing that is recomputed"
)


def say(text: str) -> None:
    print(text, flush=True)


def microbatches_text(config: Config) -> str:
    counts = config.microbatch_counts
    return f"{min(counts)} to {max(counts)}" if len(counts) > 1 else str(config.microbatches)


def perplexity(loss: float) -> float:
    """Capped, as in Megatron."""
    return math.exp(min(20, loss))


def evaluation_line(where: str, loss: float) -> str:
    return (
        f" validation loss at {where} | lm loss value: {loss:.6E} | "
        f"lm loss PPL: {perplexity(loss):.6E} |"
    )


class Console:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._interval: list[IterationRecord] = []
        self._latest: IterationRecord | None = None
        self._peak_bytes: list[int] | None = None
        self._tokens = self._seconds = 0.0

    def write(self, record: IterationRecord) -> None:
        self._interval.append(record)
        self._latest = record
        self._peak_bytes = record.peak_bytes or self._peak_bytes
        self._tokens += record.tokens_per_second * record.step_seconds
        self._seconds += record.step_seconds
        is_last = record.iteration == self._config.train_iters
        if record.iteration % self._config.logging.log_interval == 0 or is_last:
            say(self._iteration_line(record))
            self._interval.clear()
        if record.valid_loss is not None:
            say(evaluation_line(f"iteration {record.iteration}", record.valid_loss))

    def _iteration_line(self, record: IterationRecord) -> str:
        seconds = fmean(each.step_seconds for each in self._interval)
        losses = [each.loss for each in self._interval if not each.skipped]
        fields = [
            f"iteration {record.iteration:8d}/{self._config.train_iters:8d}",
            f"consumed samples: {record.consumed_samples:12d}",
            f"elapsed time per iteration (ms): {seconds * 1000:.1f}",
        ]
        batch_size = fmean(each.batch_size for each in self._interval)
        to_mean = record.step_seconds / seconds * batch_size / record.batch_size
        if self._config.logging.log_throughput:
            fields.append(f"throughput per GPU (TFLOP/s/GPU): {record.tflops * to_mean:.1f}")
        not_finite = sum(not math.isfinite(each.loss) for each in self._interval)
        fields.append(f"learning rate: {record.lr:.6E}")
        if record.decoupled_lr is not None:
            fields.append(f"decoupled learning rate: {record.decoupled_lr:.6E}")
        fields += [
            f"global batch size: {record.batch_size:5d}",
            *([f"lm loss: {fmean(losses):.6E}"] if losses else []),
            f"loss scale: {record.loss_scale:.1f}",
            f"grad norm: {record.grad_norm:.3f}",
            f"number of skipped iterations: {len(self._interval) - len(losses):3d}",
            f"number of nan iterations: {not_finite:3d}",
        ]
        if self._config.logging.log_throughput and record.mfu is not None:
            fields.append(f"MFU: {record.mfu * to_mean:.1%}")
        return f" [{datetime.now():%Y-%m-%d %H:%M:%S.%f}] {' | '.join(fields)} |"

    def summarize(self, prediction: Prediction, tensorboard_dir: Path) -> None:
        if self._latest is None:
            return
        lines = ["", "Summary"]
        for index, plain in enumerate((prediction.baseline or prediction).activation_bytes):
            held = self._latest.activation_bytes[index]
            line = f"  stage {index}: activations {format_size(held)}"
            if held < plain:
                saved = 1 - held / plain
                line += f" instead of {format_size(plain)} ({saved:.0%} saved)"
            if self._peak_bytes:
                line += f"; peak {format_size(self._peak_bytes[index])}"
                line += f", predicted {format_size(self._latest.predicted_peak_bytes[index])}"
            lines.append(line)
        cost = "nothing was recomputed"
        if prediction.slowdown > 0:
            cost = (
                f"recomputation adds {prediction.slowdown:.1%} to forward and backward, as profiled"
            )
        lines.append(f"  cost: {cost}; {self._tokens / self._seconds:,.0f} tokens per second")
        lines.append(f"  curves: tensorboard --logdir {shlex.quote(str(tensorboard_dir))}")
        say("\n".join(lines))
