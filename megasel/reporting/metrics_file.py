"""`--metrics-file`: one JSON object per iteration."""

import json
import math
import os
from pathlib import Path

from megasel.config.textfile import set_aside
from megasel.errors import UserError
from megasel.reporting.console import say
from megasel.reporting.records import IterationRecord

KEYS = (
    "iteration",
    "consumed_samples",
    "loss",
    "grad_norm",
    "lr",
    "loss_scale",
    "skipped",
    "step_seconds",
    "tokens_per_second",
    "tflops",
    "mfu",
    "activation_bytes",
    "peak_bytes",
    "peak_reserved_bytes",
    "predicted_peak_bytes",
    "memory_budget_bytes",
    "valid_loss",
)
ROW_START = b'{"iteration"'


class MetricsFile:
    def __init__(self, path: str, resumed_at: int) -> None:
        """Keeps the rows up to iteration `resumed_at`, and goes on from there."""
        file = Path(path).expanduser()
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            if file.is_file():
                _spare_other_contents(file, resumed_at)
            self._file = file.open("ab")
            self._is_regular = file.is_file()
            if self._is_regular:
                self._file.truncate(_length_through(file, resumed_at))
        except OSError as error:
            raise UserError(f"cannot write --metrics-file {path}: {error.strerror}") from None

    def write(self, record: IterationRecord) -> None:
        values = {key: value for key in KEYS if (value := getattr(record, key)) is not None}
        # JSON has no NaN, which is what an fp16 overflow leaves.
        broken = [k for k, v in values.items() if isinstance(v, float) and not math.isfinite(v)]
        self._file.write(json.dumps(values | dict.fromkeys(broken)).encode() + b"\n")
        self._file.flush()

    def flush(self) -> None:
        if self._is_regular:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _spare_other_contents(file: Path, resumed_at: int) -> None:
    with file.open("rb") as contents:
        start = contents.read(len(ROW_START))
    if not ROW_START.startswith(start):
        raise UserError(
            f"--metrics-file {file} holds something other than metrics; give a new file"
        )
    if start and not resumed_at:
        say(f"notice: kept an earlier run's {file} as {set_aside(file).name}")


def _length_through(file: Path, iteration: int) -> int:
    length = 0
    with file.open("rb") as lines:
        for line in lines:
            try:
                # A killed job may have left half a row.
                if not line.endswith(b"\n") or json.loads(line)["iteration"] > iteration:
                    break
            except (ValueError, KeyError, TypeError):
                break
            length += len(line)
    return length
