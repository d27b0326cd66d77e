"""The `--metrics-file`, which has one row of JSON for each iteration."""

import json
import math
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from megasel.errors import UserError
from megasel.reporting.console import say
from megasel.reporting.records import Evaluation, IterationRecord, perplexity
from megasel.reporting.resumable_log import ResumableLog, move_tail, next_numbered_path

# The fields of an IterationRecord that go into its row, unless they are None.
KEYS = (
    "iteration",
    "consumed_samples",
    "batch_size",
    "loss",
    "grad_norm",
    "params_norm",
    "num_zeros",
    "lr",
    "decoupled_lr",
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
    "recompute_seconds",
)
# Every row starts with these bytes, which tell a metrics file from any other.
ROW_START = b'{"iteration"'
# This key marks the rows that --skip-train writes, which belong to no training run.
SKIP_TRAIN_KEY = "skip_train"


class MetricsFile(ResumableLog):
    """A training run's metrics file. It may also be a pipe or a device, which is only written to.

    Rows that are replaced move to `NAME.1`, `NAME.2` and so on. A job that goes back writes to
    `NAME.unsaved.1` and so on until it takes over.
    """

    def __init__(
        self, path: str, resumed_at: int, goes_back: bool, per_layer: bool = False
    ) -> None:
        """Continue the file after iteration `resumed_at`. `per_layer` adds each router's losses."""
        super().__init__(resumed_at, goes_back)
        self._per_layer = per_layer
        self._path = Path(path)
        # The size of the rows up to iteration `resumed_at`, which stay where they are.
        self._kept_bytes = 0
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if self._path.is_file():
                _refuse_other_contents(self._path)
            # It is opened now, so that a file that cannot be written stops the job at once.
            self._log = self._path.open("ab")
            self._is_regular_file = self._path.is_file()
            if self._is_regular_file:
                self._kept_bytes = _length_through(self._path, resumed_at)
        except OSError as error:
            raise _unwritable(path, error) from None

    def write(self, record: IterationRecord) -> None:
        values = {}
        for key in KEYS:
            value = getattr(record, key)
            if value is not None:
                values[key] = value
        if record.routing:
            values |= record.routing.scalars(self._per_layer)
        file = self._file_for_records()
        file.write(_encode_row(values, record.evaluations))
        file.flush()

    def sync(self) -> None:
        """Wait until all rows so far are on the disk."""
        if self._file and self._is_regular_file:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._log:
            if self._file:
                self._file.close()

    def _has_later_rows(self) -> bool:
        return self._is_regular_file and os.fstat(self._log.fileno()).st_size > self._kept_bytes

    def _may_hold_stored_work(self) -> bool:
        return self._kept_bytes > 0 and self._has_later_rows()

    def _set_aside_later_records(self) -> None:
        if not self._has_later_rows():
            return
        target = next_numbered_path(self._path)
        move_tail(self._path, self._kept_bytes, target)
        what = "an earlier run's"
        if self._resumed_at:
            what = f"the rows after iteration {self._resumed_at} of"
        say(f"notice: kept {what} {self._path} as {target.name}")

    def _open_log(self) -> BinaryIO:
        return self._log

    def _open_waiting_file(self) -> BinaryIO:
        path = next_numbered_path(self._path.with_name(f"{self._path.name}.unsaved"))
        file = path.open("xb")
        say(f"notice: {self._path} stays as it is until a save; new rows go to {path}")
        return file

    def _adopt_waiting_file(self, waiting: BinaryIO) -> BinaryIO:
        waiting.close()
        waiting_path = Path(waiting.name)
        # The log is opened anew, in case the file was replaced during the wait.
        self._log.close()
        self._log = self._path.open("ab")
        with waiting_path.open("rb") as rows:
            shutil.copyfileobj(rows, self._log)
        self._log.flush()
        os.fsync(self._log.fileno())
        waiting_path.unlink()
        return self._log


def append_evaluations(path: str, evaluations: Sequence[Evaluation]) -> None:
    """Append one row with the results of --skip-train, unless the file is a training run's."""
    file = Path(path)
    values = {
        "iteration": evaluations[0].iteration,
        "consumed_samples": evaluations[0].consumed_samples,
        SKIP_TRAIN_KEY: True,
    }
    try:
        if file.is_file() and not _is_empty_or_from_skip_train(file):
            say(f"notice: {path} stays as it is; for a row, give --metrics-file a new file")
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as rows:
            rows.write(_encode_row(values, evaluations))
    except OSError as error:
        raise _unwritable(path, error) from None


def _is_empty_or_from_skip_train(file: Path) -> bool:
    with file.open("rb") as rows:
        first_row = rows.readline()
    return not first_row or json.dumps(SKIP_TRAIN_KEY).encode() in first_row


def _encode_row(values: dict[str, Any], evaluations: Sequence[Evaluation]) -> bytes:
    """Return a line of JSON with `values`, and with the losses of `evaluations`."""
    row = dict(values)
    for evaluation in evaluations:
        for suffix, loss in evaluation.losses_by_suffix("/").items():
            row[f"{evaluation.kind}_loss{suffix}"] = loss
            row[f"{evaluation.kind}_ppl{suffix}"] = perplexity(loss)
    # JSON has no NaN or infinity, which an fp16 overflow leaves.
    for key, value in row.items():
        if isinstance(value, float) and not math.isfinite(value):
            row[key] = None
    return json.dumps(row).encode() + b"\n"


def _refuse_other_contents(file: Path) -> None:
    """Raise UserError unless `file` is empty or starts like a row of metrics."""
    with file.open("rb") as contents:
        start = contents.read(len(ROW_START))
    if not ROW_START.startswith(start):
        raise UserError(
            f"--metrics-file {file} holds something other than metrics; give a new file"
        )


def _length_through(file: Path, iteration: int) -> int:
    """Return how many bytes at the start of `file` are whole training rows up to `iteration`."""
    length = 0
    with file.open("rb") as lines:
        for line in lines:
            if not line.endswith(b"\n"):  # A killed job may have left half a row.
                break
            try:
                row = json.loads(line)
                if row["iteration"] > iteration or SKIP_TRAIN_KEY in row:
                    break
            except (ValueError, KeyError, TypeError, RecursionError):
                break
            length += len(line)
    return length


def _unwritable(path: str, error: OSError) -> UserError:
    return UserError(f"cannot write --metrics-file {path}: {error.strerror}")
