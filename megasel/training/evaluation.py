"""The loss on held-out data, and when a training run evaluates it.

Evaluating changes no state, so no later number of the run depends on it.
"""

import math
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from megasel.config.schedules import BatchSizes
from megasel.data.sampling.samples import IndirectSamples, OnePass, Samples
from megasel.errors import UserError
from megasel.reporting.records import Evaluation, EvaluationKind
from megasel.reporting.reporter import Reporter
from megasel.training.batches import BatchReader
from megasel.training.budget import BudgetGuard
from megasel.training.progress import DIVERGENCE_REMEDY
from megasel.training.setup import Run


class Evaluator:
    """Evaluates a training run before its first step, at intervals, and at its end.

    Every rank must make the same calls. The methods that evaluate return a list, which is empty if
    nothing is due or the run has no data for it.
    """

    def __init__(self, run: Run, guard: BudgetGuard, reporter: Reporter) -> None:
        self._run = run
        self._guard = guard
        self._reporter = reporter
        self._latest: list[Evaluation] = []
        self._test_error: UserError | None = None

    def baseline(self) -> list[Evaluation]:
        """Validate loaded weights before the first step, so that the job's curves have a start."""
        run = self._run
        if not (run.start.checkpoint or run.config.run.init_from_hf):
            return []
        # A job that goes on in the folder that it loads from adds to curves that have a start.
        save = run.config.checkpoint.save
        if save and run.mesh.on_leader(lambda: run.start.loads_from(Path(save))):
            return []
        return self._evaluate_and_show("baseline")

    def after_iteration(self) -> list[Evaluation]:
        """Run the evaluations that are due after the latest iteration.

        The test loss belongs in the last iteration's record, so it comes before the last save.
        """
        config = self._run.config
        iteration = self._run.trainer.progress.iteration
        is_complete = iteration == config.train_iters
        self._latest = []
        if is_complete or iteration % config.run.eval_interval == 0:
            self._latest += self._evaluate("valid")
        if is_complete:
            try:
                self._latest += self._evaluate("test")
            except UserError as error:
                # Damaged test data must not cost the last save, so `check_end` raises this.
                self._test_error = error
        return self._latest

    @property
    def has_finite_losses(self) -> bool:
        """Return whether the evaluations after the latest iteration, if any, were finite."""
        return all(math.isfinite(evaluation.loss) for evaluation in self._latest)

    def check_end(self) -> None:
        """Fail a run whose last evaluations went wrong. Call this after the last save."""
        check_final_losses(self._latest)
        if self._test_error:
            raise self._test_error

    def show_test_loss(self) -> None:
        """Evaluate and show the test loss of a run that was already complete before this job."""
        check_final_losses(self._evaluate_and_show("test"))

    def _evaluate(self, kind: EvaluationKind) -> list[Evaluation]:
        run = self._run
        if not has_data_for(run, kind):
            return []
        earlier_evaluations = 0
        if kind != "test":
            # A baseline at iteration 0 gets 0 too, so it reads the first validation's samples.
            iteration = run.trainer.progress.iteration
            earlier_evaluations = max(0, iteration - 1) // run.config.run.eval_interval
        with self._guard.watching("evaluation"):
            return [evaluate(run, kind, earlier_evaluations)]

    def _evaluate_and_show(self, kind: EvaluationKind) -> list[Evaluation]:
        evaluations = self._evaluate(kind)
        for evaluation in evaluations:
            self._reporter.show_evaluation(evaluation)
        return evaluations


def has_data_for(run: Run, kind: EvaluationKind) -> bool:
    splits = run.data.splits
    if kind == "test":
        return bool(splits.test)
    return bool(splits.valid_sets or splits.valid)


def evaluate(run: Run, kind: EvaluationKind, earlier_evaluations: int = 0) -> Evaluation:
    """Evaluate the weights. As in Megatron, this skips the samples of `earlier_evaluations`."""
    started = time.perf_counter()
    splits = run.data.splits
    samples = splits.test if kind == "test" else splits.valid
    loss_by_set = {}
    if kind != "test":
        for name, set_samples in splits.valid_sets.items():
            loss_by_set[name] = _mean_loss(run, set_samples, earlier_evaluations)
    loss = _mean_loss(run, samples, earlier_evaluations) if samples else fmean(loss_by_set.values())
    return Evaluation(
        kind=kind,
        iteration=run.trainer.progress.iteration,
        consumed_samples=run.trainer.progress.consumed_samples,
        loss=loss,
        by_set=loss_by_set,
        seconds=time.perf_counter() - started,
    )


def _mean_loss(run: Run, samples: Samples, earlier_evaluations: int) -> float:
    """Return the loss on one set, in batches of the run's last size, whatever the size is now."""
    batch_size = run.config.global_batch_size
    if isinstance(samples, OnePass):
        # With --full-validation, every evaluation reads all samples once.
        first = 0
        end = len(samples)
        samples = _PaddedSamples(math.ceil(end / batch_size) * batch_size, samples)
    else:
        count = run.config.run.eval_iters * batch_size
        first = earlier_evaluations * count
        end = first + count

    reader = BatchReader(
        samples,
        run.data.packing,
        run.config,
        run.mesh,
        sizes=BatchSizes.constant(batch_size),
        masked_from=end,
    )
    with closing(reader):
        return run.trainer.evaluate(map(reader.read, range(first, end, batch_size)))


@dataclass(frozen=True, eq=False)
class _PaddedSamples(IndirectSamples):
    """Samples whose last is repeated to fill a batch, since all microbatches need one shape."""

    samples: Samples

    def _locate(self, index: int) -> tuple[Samples, int]:
        return self.samples, min(index, len(self.samples) - 1)


def check_final_losses(evaluations: Iterable[Evaluation]) -> None:
    """Fail a job whose last validation or test loss is not finite."""
    for evaluation in evaluations:
        if not math.isfinite(evaluation.loss):
            split = "test" if evaluation.kind == "test" else "validation"
            raise UserError(
                f"the run ended with a {split} loss of {evaluation.loss}; go back to an earlier "
                f"checkpoint with --ckpt-step, and {DIVERGENCE_REMEDY}"
            )
