"""Weights & Biases. Whatever goes wrong there costs one warning, and never the training.

Its library runs in another process, since it may prompt on a terminal, wait for its server
without end, and interrupt the main thread.
"""

import dataclasses
import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from megasel.config.run import Config, config_groups
from megasel.reporting import wandb_process
from megasel.reporting.event_files import VS_SAMPLES
from megasel.reporting.records import IterationRecord

# In the --save folder.
RUN_ID_FILE = "wandb_run_id.txt"
# Megatron's name for the samples consumed, which a chart can take as its x axis.
SAMPLES = "samples vs steps"


class WandbRun:
    """Logs the scalars that TensorBoard hands to `add`. It starts with the first record."""

    def __init__(
        self,
        config: Config,
        default_dir: Path,
        resumed_at: int,
        goes_back: bool,
        warn: Callable[[str], None],
    ) -> None:
        """W&B cannot take steps back, so a job that `goes_back` starts another run there."""
        flags, save = config.wandb, config.checkpoint.save
        self._id_file = Path(save, RUN_ID_FILE) if save else None
        self._goes_back, self._warn = goes_back, warn
        self._id = flags.wandb_run_id or os.environ.get("WANDB_RUN_ID")
        if self._id_file and resumed_at and not (goes_back or self._id):
            with suppress(OSError, UnicodeError):
                self._id = self._id_file.read_text("utf-8").strip()
        self._id = self._id or secrets.token_hex(6)
        self._arguments = {
            "project": flags.wandb_project,
            "entity": flags.wandb_entity,
            "name": flags.wandb_exp_name,
            "id": self._id,
            "resume": "allow",
            "dir": flags.wandb_save_dir or os.environ.get("WANDB_DIR") or save or str(default_dir),
            "config": _flags(config),
            "settings": {"program": sys.argv[0], "console": "off"},
        }
        self._rows: defaultdict[int, dict[str, float]] = defaultdict(dict)
        self._sender: _Sender | None = None
        self._has_failed = False

    def add(self, tag: str, value: float, step: int) -> None:
        if not tag.endswith(VS_SAMPLES):
            self._rows[step][tag] = value

    def write(self, record: IterationRecord) -> None:
        """Call after TensorBoard has written `record`."""
        rows, self._rows = self._rows, defaultdict(dict)
        if not (self._sender or self._has_failed):
            self._start()
        if self._sender and self._sender.has_ended:
            self._fail(self._sender.finish() or "its process ended early")
        if self._sender:
            # A baseline is one step earlier than the record that holds it.
            samples = {each.iteration: each.consumed_samples for each in record.evaluations}
            samples[record.iteration] = record.consumed_samples
            for step in sorted(rows):
                self._sender.send([step, rows[step] | {SAMPLES: samples[step]}])

    def flush(self) -> None:
        """A checkpoint follows, whose resume must find the run's id."""
        if self._id_file and not self._goes_back:
            self._id_file.write_text(f"{self._id}\n", "utf-8")
            self._id_file = None

    def take_over(self) -> None:
        self._goes_back = False
        self.flush()

    def close(self) -> None:
        if self._sender:
            # The job has failed if an exception is on its way out.
            self._sender.send(int(sys.exception() is not None))
            if problem := self._sender.finish():
                self._fail(problem)

    def _start(self) -> None:
        # W&B's folder of logs in the working directory passes for a package without an origin.
        if not getattr(find_spec("wandb"), "origin", None):
            self._fail("the package is missing; install megasel's wandb extra")
            return
        try:
            self._sender = _Sender()
        except OSError as error:
            self._fail(f"its process did not start: {error.strerror}")
        else:
            self._sender.send(self._arguments)

    def _fail(self, problem: str) -> None:
        self._sender, self._has_failed = None, True
        self._warn(f"Weights & Biases is off for the rest of this job: {problem}")


class _Sender:
    """The other process. Nothing but `finish` waits for it."""

    def __init__(self) -> None:
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        # In a session of its own, it outlives a job that is killed, and sends what is left.
        self._process = subprocess.Popen(
            [sys.executable, "-P", wandb_process.__file__],
            stdin=subprocess.PIPE,
            stdout=self._output,
            start_new_session=True,
            text=True,
        )
        self._writer = ThreadPoolExecutor(1, "megasel-wandb")

    def send(self, message: Any) -> None:
        line = json.dumps(message, default=str)
        self._writer.submit(print, line, file=self._process.stdin, flush=True)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def finish(self) -> str | None:
        """Returns what went wrong, if anything."""
        assert self._process.stdin is not None
        self._writer.submit(self._process.stdin.close)
        self._writer.shutdown(wait=False)
        with self._output:
            try:
                status = self._process.wait(wandb_process.FINISH_SECONDS)
            except subprocess.TimeoutExpired:
                return "its upload did not end in time; `wandb sync` can send the rest"
            finally:
                self._process.kill()
                self._process.wait()
            self._output.seek(0)
            lines = self._output.read().splitlines()
        if status > 0 and lines:
            return lines[-1]
        return f"its process ended with status {status}" if status else None


def _flags(config: Config) -> dict[str, Any]:
    groups = (dataclasses.asdict(getattr(config, name)) for name in config_groups())
    flags = {name: value for group in groups for name, value in group.items()}
    return flags | {
        "world_size": config.world_size,
        "global_batch_size": config.global_batch_size,
        "train_iters": config.train_iters,
    }
