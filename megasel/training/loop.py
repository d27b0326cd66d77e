"""The training loop.

Nearly every step here contains a collective, so all ranks must take the same branches. Each
condition therefore depends only on the flags, the counters, or what all ranks have gathered.
"""

import gc
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import torch

from megasel.config.launch import Launch
from megasel.config.run import Config
from megasel.device.memory import MemoryMeter
from megasel.errors import UserError
from megasel.reporting.reporter import Reporter
from megasel.training.batches import BatchReader
from megasel.training.budget import MEASURING_ITERATIONS, BudgetGuard, measuring
from megasel.training.checkpoints import Checkpoints, load_start_state
from megasel.training.description import checkpoints_line
from megasel.training.early_exit import EarlyExit
from megasel.training.evaluate_only import evaluate_only
from megasel.training.evaluation import Evaluator
from megasel.training.measurement import MeasuredSteps
from megasel.training.out_of_memory import explaining_out_of_memory
from megasel.training.progress import check_last_iteration
from megasel.training.setup import Run, set_up
from megasel.training.traces import Traces


def train(config: Config, launch: Launch, device: torch.device) -> None:
    """Run one job, from setting up to the summary, on the ranks of the default process group."""
    if config.run.skip_train:
        evaluate_only(config, launch, device)
        return
    with (
        explaining_out_of_memory(launch.rank),
        closing(EarlyExit(config.exit)) as early_exit,
        closing(MemoryMeter(device)) as meter,
        closing(Reporter(config, is_leader=launch.rank == 0)) as reporter,
        ExitStack() as stack,
    ):
        has_budget = config.recompute.memory_budget is not None
        with measuring(meter, has_budget) as start_up_memory:
            run = stack.enter_context(set_up(config, launch, meter, reporter))
            stack.enter_context(explaining_out_of_memory(launch.rank, lambda: _advice(run)))
            load_start_state(run, reporter)
        guard = BudgetGuard(run, reporter, start_up_memory)
        TrainingJob(run, guard, early_exit, reporter).run()


def _advice(run: Run) -> str:
    """Return the flags that would help a run which has run out of memory under its plan."""
    return run.advisor().after_out_of_memory(max(run.prediction.peak_bytes))


class TrainingJob:
    """Trains a run whose weights are loaded, until the run is complete or the job must exit."""

    def __init__(
        self, run: Run, guard: BudgetGuard, early_exit: EarlyExit, reporter: Reporter
    ) -> None:
        self._run = run
        self._config = run.config
        self._mesh = run.mesh
        self._progress = run.trainer.progress
        self._guard = guard
        self._early_exit = early_exit
        self._reporter = reporter
        self._evaluator = Evaluator(run, guard, reporter)
        self._checkpoints: Checkpoints | None = None

    @property
    def _is_complete(self) -> bool:
        return self._progress.iteration >= self._config.train_iters

    def run(self) -> None:
        """Open the outputs, train, and report how the job ended."""
        with ExitStack() as stack:
            # Undo the loop's `gc.freeze`, so that a calling script's garbage is collected again.
            stack.callback(gc.unfreeze)
            if self._config.checkpoint.save:
                root = Path(self._config.checkpoint.save)
                self._checkpoints = Checkpoints(self._run, root, self._reporter)
                stack.callback(self._checkpoints.close)
            self._begin()
            exit_reason = self._iterate()
        self._finish(exit_reason)

    def _iterate(self) -> str | None:
        """Train to the end of the run, or return the reason for exiting before it."""
        run = self._run
        progress = self._progress
        step_gather = run.trainer.step_gather
        steps = MeasuredSteps(run.trainer, run.meter, run.data.corpus.vocab_size)
        traces = Traces(run, self._reporter)
        self._early_exit.share_reasons(step_gather, self._mesh.is_leader)

        first_iteration = progress.iteration + 1
        if not self._is_complete:
            steps.add_evaluations(first_iteration, self._evaluator.baseline())

        reader = BatchReader(
            run.data.train, run.data.packing, self._config, self._mesh, step_gather
        )
        with closing(reader):
            while not self._is_complete:
                self._train_one_iteration(reader, steps, traces)
                if progress.iteration == first_iteration:
                    # A full collection would visit all of torch's objects while other ranks wait,
                    # so those are kept out of all later collections.
                    gc.collect()
                    gc.freeze()

                evaluations = self._evaluator.after_iteration()
                steps.add_evaluations(progress.iteration, evaluations)
                self._write_records(steps, at_once=bool(evaluations) or self._is_log_due(reader))

                exit_reason = self._exit_reason()
                self._save_if_due(is_last=self._is_complete or exit_reason is not None)
                if exit_reason:
                    return exit_reason
                if self._is_complete:
                    check_last_iteration(self._config.precision, progress, steps.latest_loss)
                    self._evaluator.check_end()
        return None

    def _train_one_iteration(
        self, reader: BatchReader, steps: MeasuredSteps, traces: Traces
    ) -> None:
        """Bring the plan up to date, train on the next batch, and check the memory budget."""
        run = self._run
        has_new_plan = self._guard.before_iteration()
        if run.planner.resize(self._config.microbatches_in(run.trainer.batch_size)):
            # The plan is the same, but the manager must count the kept bytes again for this batch.
            run.trainer.recompute.follow(run.prediction.plan)
        try:
            with traces.tracing(self._progress.iteration + 1):
                first_sample = self._progress.consumed_samples
                memory = steps.step(reader.read(first_sample), run.planner.current, has_new_plan)
        except UserError:
            # The record of the iteration before this one may still be unwritten.
            with suppress(UserError):
                self._reporter.write(steps.take_records())
            raise
        self._guard.after_iteration(memory)

    def _is_log_due(self, reader: BatchReader) -> bool:
        """Return whether the latest iteration's record must not wait for the next iteration."""
        is_saving = self._checkpoints is not None and self._checkpoints.is_due
        may_be_last = self._is_complete or self._exit_reason() is not None or reader.will_fail
        is_printed = self._progress.iteration % self._config.logging.log_interval == 0
        # A single rank waits for no other, so its gather costs nothing.
        return is_saving or may_be_last or is_printed or self._mesh.world.size == 1

    def _write_records(self, steps: MeasuredSteps, at_once: bool) -> None:
        """Write the records that are complete. With `at_once`, write the latest iteration's too.

        `at_once` costs two collectives: one for the measurements, and one for a failure to write.
        Without it, both travel with the next iteration's gather.
        """
        step_gather = self._run.trainer.step_gather
        if at_once:
            step_gather.take()
        with self._mesh.failing_together() if at_once else step_gather.failing_later():
            self._reporter.write(steps.take_records())

    def _exit_reason(self) -> str | None:
        """Return why the job must exit now although the run is unfinished, or None."""
        if self._is_complete:
            return None
        return self._early_exit.reason(self._progress.iteration)

    def _save_if_due(self, is_last: bool) -> None:
        """Save if a checkpoint is due, or if this is the job's last iteration."""
        if self._checkpoints is None or not (is_last or self._checkpoints.is_due):
            return
        # While the run may be diverging, its older checkpoints may be its only good ones.
        is_healthy = not self._progress.skipped_in_a_row and self._evaluator.has_finite_losses
        with self._guard.watching("saving"):
            self._checkpoints.save(in_background=not is_last, may_prune=is_healthy)

    def _begin(self) -> None:
        """Open the logs, and say what the job is about to do."""
        run = self._run
        if not self._is_complete:
            self._reporter.say(checkpoints_line(self._config))
        with self._mesh.failing_together():
            iteration = self._progress.iteration
            self._reporter.open(self._config, run.prediction, iteration, run.start.goes_back)

        if self._is_complete:
            self._reporter.notice("the run is already complete; to train on, raise its length")
            self._copy_complete_run()
            self._evaluator.show_test_loss()
        elif run.prediction.memory_budget:
            self._reporter.notice(
                "this is the leanest plan; the fastest that fits follows after "
                f"{MEASURING_ITERATIONS} iterations of measuring memory"
            )

    def _copy_complete_run(self) -> None:
        """Save a run that has nothing left to train, if it was loaded from another folder."""
        save = self._config.checkpoint.save
        if not (self._checkpoints and save):
            return
        if not self._mesh.on_leader(lambda: self._run.start.loads_from(Path(save))):
            with self._guard.watching("saving"):
                self._checkpoints.save(in_background=False)

    def _finish(self, exit_reason: str | None) -> None:
        """Report the end of the job. Its last checkpoint is on disk by now."""
        progress = self._progress
        if exit_reason:
            self._reporter.say(f"exiting at iteration {progress.iteration}: {exit_reason}")
            with self._mesh.failing_together():
                if self._checkpoints and self._mesh.is_leader:
                    self._early_exit.ask_for_requeue(exit_reason)

        has_only_overflowed = progress.skipped_in_a_row == progress.iteration
        if has_only_overflowed and not self._config.precision.loss_scale:
            self._reporter.notice(
                "every iteration so far overflowed, so the weights are unchanged; train for "
                "longer, or lower --initial-loss-scale"
            )
        with self._mesh.failing_together():
            self._reporter.sync()
        self._reporter.summarize(self._run.planner.current)
