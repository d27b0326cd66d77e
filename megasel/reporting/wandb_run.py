"""Logging to Weights & Biases. Whatever goes wrong there costs one warning, never the training.

The wandb library runs in another process, since it may prompt on a terminal, wait for its server
without end, or interrupt the main thread.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from megasel.config.logs import WandbConfig
from megasel.reporting import wandb_process
from megasel.reporting.event_files import VS_SAMPLES
from megasel.reporting.records import IterationRecord

# This file in the --save folder lets a resumed job go on in the same W&B run.
RUN_ID_FILE = "wandb_run_id.txt"
# Megatron's name for the consumed samples, which a chart can take as its x axis.
SAMPLES_TAG = "samples vs steps"


class WandbRun:
    """Logs the scalars that TensorBoard hands to `add`. W&B is started at the first record."""

    def __init__(
        self,
        flags: WandbConfig,
        *,
        hyperparameters: Mapping[str, Any],
        save: str | None,
        default_dir: Path,
        resumed_at: int,
        goes_back: bool,
        warn: Callable[[str], None],
    ) -> None:
        """Prepare the W&B run of a job that starts after iteration `resumed_at`.

        W&B shows `hyperparameters` as the run's configuration. `save` is the --save folder. W&B
        cannot take steps back, so a job that `goes_back` starts another run there.
        """
        # This becomes None once the id is written to it.
        self._id_file = Path(save, RUN_ID_FILE) if save else None
        self._goes_back = goes_back
        self._warn = warn
        run_id = flags.wandb_run_id or os.environ.get("WANDB_RUN_ID")
        if not run_id and self._id_file and resumed_at and not goes_back:
            with suppress(OSError, UnicodeError):
                run_id = self._id_file.read_text("utf-8").strip()
        self._id = run_id or secrets.token_hex(6)
        self._init_arguments = {
            "project": flags.wandb_project,
            "entity": flags.wandb_entity,
            "name": flags.wandb_exp_name,
            "id": self._id,
            "resume": "allow",
            "dir": flags.wandb_save_dir or os.environ.get("WANDB_DIR") or save or str(default_dir),
            "config": dict(hyperparameters),
            "settings": {"program": sys.argv[0], "console": "off"},
        }
        # The scalars that are yet to be sent, by step and then by tag.
        self._unsent: defaultdict[int, dict[str, float]] = defaultdict(dict)
        self._process: _WandbProcess | None = None
        self._has_failed = False

    def add(self, tag: str, value: float, step: int) -> None:
        """Queue a scalar. Curves against samples are left out, since W&B can change its x axis."""
        if not tag.endswith(VS_SAMPLES):
            self._unsent[step][tag] = value

    def write(self, record: IterationRecord) -> None:
        """Send the queued scalars. Call this after TensorBoard has written `record`."""
        scalars_by_step = self._unsent
        self._unsent = defaultdict(dict)
        if not (self._process or self._has_failed):
            self._start()
        if self._process and self._process.has_ended:
            self._fail(self._process.finish() or "its process ended early")
        if not self._process:
            return
        # A baseline evaluation belongs to the step before that of the record which holds it.
        samples_by_step = {each.iteration: each.consumed_samples for each in record.evaluations}
        samples_by_step[record.iteration] = record.consumed_samples
        for step in sorted(scalars_by_step):
            scalars = scalars_by_step[step] | {SAMPLES_TAG: samples_by_step[step]}
            self._process.send({"step": step, "scalars": scalars})

    def sync(self) -> None:
        """Store the run's id, which a resume from the coming checkpoint must find.

        A job that goes back leaves the earlier run's id in place until it takes over.
        """
        if self._id_file and not self._goes_back:
            self._id_file.write_text(f"{self._id}\n", "utf-8")
            self._id_file = None

    def take_over(self) -> None:
        self._goes_back = False
        self.sync()

    def close(self) -> None:
        """Finish the W&B run. It is marked as failed if an exception is ending the job."""
        if self._process:
            self._process.send({"exit_code": 0 if sys.exception() is None else 1})
            problem = self._process.finish()
            if problem:
                self._fail(problem)

    def _start(self) -> None:
        spec = find_spec("wandb")
        # W&B's folder of logs in the working directory passes for a package, but has no origin.
        if spec is None or not spec.origin:
            self._fail("the package is missing; install megasel's wandb extra")
            return
        try:
            self._process = _WandbProcess()
        except OSError as error:
            self._fail(f"its process did not start: {error.strerror}")
        else:
            self._process.send(self._init_arguments)

    def _fail(self, problem: str) -> None:
        self._process = None
        self._has_failed = True
        self._warn(f"Weights & Biases is off for the rest of this job: {problem}")


class _WandbProcess:
    """The process that runs `wandb_process.py`. Only `finish` ever waits for it."""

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
        # A thread writes to the pipe, so that training goes on when the pipe is full.
        self._writer = ThreadPoolExecutor(1, "megasel-wandb")

    def send(self, message: Mapping[str, Any]) -> None:
        line = json.dumps(message, default=str)
        self._writer.submit(print, line, file=self._process.stdin, flush=True)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def finish(self) -> str | None:
        """End the process after its last upload, and return what went wrong, if anything."""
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
        if status == 0:
            return None
        # A negative status means a signal, which left the script no time to say why it ended.
        if status > 0 and lines:
            return lines[-1]
        return f"its process ended with status {status}"
