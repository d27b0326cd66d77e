"""The one object through which training reports: to the console, to files and to W&B."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

from megasel.config.run import Config, config_groups
from megasel.errors import UserError
from megasel.planning.job import save_plan
from megasel.planning.prediction import Prediction
from megasel.reporting.console import Console, Forecast, Summary, evaluation_lines, say
from megasel.reporting.metrics_file import MetricsFile, append_evaluations
from megasel.reporting.records import Evaluation, IterationRecord
from megasel.reporting.tables import plan_text, recomputed_table, stage_table, stall_text


class Log(Protocol):
    """An output that outlasts the job, and so has to stay in step with the checkpoints."""

    def write(self, record: IterationRecord) -> None:
        """Add the record of one iteration."""

    def sync(self) -> None:
        """Store all that a resume from a checkpoint of this moment would need."""

    def take_over(self) -> None:
        """Replace the records of the checkpoints that the job went back from with its own."""

    def close(self) -> None:
        """Write what is left, and release the files."""


class Reporter:
    """All the outputs of a job. Every rank has a Reporter, but only the leader's writes anything.

    Messages can be shown at any time. Plans and records need `open` first.
    """

    def __init__(self, config: Config, is_leader: bool) -> None:
        self.is_leader = is_leader
        self._summary = Summary()
        self._logs: list[Log] = []
        self._accepts_records = is_leader
        self._budget_warning: str | None = None

        named_dir = config.logging.tensorboard_dir
        if not named_dir and config.checkpoint.save:
            named_dir = f"{config.checkpoint.save}/tensorboard"
        self._tensorboard_dir = Path(named_dir or f"runs/{datetime.now():%Y-%m-%d-%H%M%S}")
        # As in Megatron, traces go beside TensorBoard's folder. But all runs share `runs/`, so
        # there the traces go inside it.
        parent = self._tensorboard_dir.absolute().parent if named_dir else self._tensorboard_dir
        self.traces_dir = parent / "torch_profile"

    def say(self, text: str) -> None:
        if self.is_leader:
            say(text)

    def notice(self, text: str) -> None:
        self.say(f"notice: {text}")

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def warn_of_overrun(self, text: str, remedy: str) -> None:
        """Warn that memory has exceeded the budget, both now and after the summary."""
        self._budget_warning = text
        self.warn(f"{text}. {remedy}")

    def open(
        self, config: Config, prediction: Prediction, resumed_at: int, goes_back: bool
    ) -> None:
        """Open the logs and show the plan, for a job that starts after iteration `resumed_at`.

        `config` is given again because a checkpoint may have changed it, as in the run's length.
        Existing logs stay as they are until the first record. If the job `goes_back` from later
        checkpoints, they stay so until `take_over`.
        """
        if not self.is_leader:
            return
        self._config = config
        forecast = Forecast(
            config.train_iters,
            config.batch_sizes,
            config.model.seq_length,
            config.run.eval_interval,
        )
        self._console = Console(config.logging, config.train_iters, forecast)
        self._open_logs(config, resumed_at, goes_back)
        for stall in prediction.graphs.stalls:
            self.warn(stall_text(stall))
        self._show_plan(prediction, resumed_at, console_text=plan_text(prediction))

    def _open_logs(self, config: Config, resumed_at: int, goes_back: bool) -> None:
        # Importing TensorBoard and matplotlib takes a second, which only the leader need spend.
        from megasel.reporting.tensorboard import TensorBoard
        from megasel.reporting.wandb_run import WandbRun

        flags = config.logging
        self._tensorboard = TensorBoard(
            self._tensorboard_dir,
            flags.tensorboard_log_interval,
            resumed_at,
            goes_back,
            world_size=config.world_size if flags.log_world_size_to_tensorboard else None,
            per_layer=flags.moe_per_layer_logging,
        )
        self._logs.append(self._tensorboard)
        if config.wandb.wandb_project:
            wandb = WandbRun(
                config.wandb,
                hyperparameters=_hyperparameters(config),
                save=config.checkpoint.save,
                default_dir=self._tensorboard_dir,
                resumed_at=resumed_at,
                goes_back=goes_back,
                warn=self.warn,
            )
            # W&B gets its scalars from TensorBoard, and so must come after it in the list.
            self._tensorboard.listeners.append(wandb.add)
            self._logs.append(wandb)
        if flags.metrics_file:
            per_layer = flags.moe_per_layer_logging
            self._logs.append(MetricsFile(flags.metrics_file, resumed_at, goes_back, per_layer))

    def change_plan(self, prediction: Prediction, iteration: int) -> None:
        """Show the new plan that is in force after `iteration`."""
        if self.is_leader:
            self._summary.change_plan(iteration)
            tables = f"{recomputed_table(prediction)}\n\n{stage_table(prediction)}"
            self._show_plan(prediction, iteration, console_text=tables)

    def _show_plan(self, prediction: Prediction, iteration: int, console_text: str) -> None:
        """Send a plan to --save-recompute-plan, to the console and to TensorBoard."""
        save_plan(self._config, prediction)
        with _write_errors_as_user_errors():
            say(f"\n{console_text}\n")
            full_text = f"{plan_text(prediction)}\n\nLayers:\n{recomputed_table(prediction)}"
            self._tensorboard.write_plan(full_text, prediction, iteration)

    def write(self, records: Sequence[IterationRecord]) -> None:
        """Write records to every output. After a failure, write no more, so no log has a gap."""
        if not self._accepts_records:
            return
        # This stays False if anything below raises.
        self._accepts_records = False
        with _write_errors_as_user_errors():
            for record in records:
                for log in self._logs:
                    log.write(record)
                self._console.write(record)
                self._summary.write(record)
        self._accepts_records = True

    def show_evaluation(self, evaluation: Evaluation, names_set: bool = False) -> None:
        """Print an evaluation that no iteration's record is about to show."""
        self.say(evaluation_lines(evaluation, names_set))

    def write_evaluations(self, config: Config, evaluations: Sequence[Evaluation]) -> None:
        """Add the results of --skip-train to the metrics file. This needs no `open`."""
        if self.is_leader and config.logging.metrics_file:
            append_evaluations(config.logging.metrics_file, evaluations)

    def sync(self) -> None:
        """Wait until every record so far is on the disk."""
        with _write_errors_as_user_errors():
            for log in self._logs:
                log.sync()

    def take_over(self) -> None:
        """Put this job's records in place of the later ones, now that it has a checkpoint."""
        with _write_errors_as_user_errors():
            for log in self._logs:
                log.take_over()

    def summarize(self, prediction: Prediction) -> None:
        """Print the summary at the end of a job, and repeat any warning about the budget."""
        text = self._summary.text(prediction, self._tensorboard_dir)
        if text:
            self.say(text)
        if self._budget_warning:
            self.warn(self._budget_warning)

    def close(self) -> None:
        while self._logs:
            # A full disk is already on its way to the user as another error.
            with suppress(OSError):
                self._logs.pop().close()


def _hyperparameters(config: Config) -> dict[str, Any]:
    """Return every flag's value by its field name, with the sizes that follow from the flags."""
    values: dict[str, Any] = {}
    for section in config_groups():
        values |= dataclasses.asdict(getattr(config, section))
    values["world_size"] = config.world_size
    values["global_batch_size"] = config.global_batch_size
    values["train_iters"] = config.train_iters
    return values


@contextmanager
def _write_errors_as_user_errors() -> Iterator[None]:
    """Turn an OSError, which is most often a full disk, into a message with the remedy."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot write the run's logs: {error.strerror}; make room for the console output, "
            "--tensorboard-dir and --metrics-file, and start again"
        ) from None
