"""When a training run evaluates: before its first step, at intervals, and at its end."""

import math
from pathlib import Path

from megasel.checkpoint.finding import on_leader
from megasel.errors import UserError
from megasel.reporting.records import Evaluation, EvaluationKind
from megasel.reporting.reporter import Reporter
from megasel.training.budget import BudgetGuard
from megasel.training.evaluation import evaluate, has_data_for
from megasel.training.health import check_final_losses
from megasel.training.setup import Run


class Evaluator:
    """Every rank makes the same calls."""

    def __init__(self, run: Run, guard: BudgetGuard, reporter: Reporter) -> None:
        self._run, self._guard, self._reporter = run, guard, reporter
        self._latest: list[Evaluation] = []
        self._test_error: UserError | None = None

    def baseline(self) -> list[Evaluation]:
        """Of loaded weights, unless the job goes on in their folder, whose curves have a start."""
        run, save = self._run, self._run.config.checkpoint.save
        if not (run.start.found or run.config.run.init_from_hf):
            return []
        if save and on_leader(run.mesh, lambda: run.start.is_in(Path(save))):
            return []
        return self._shown(self._evaluate("baseline"))

    def after_iteration(self) -> list[Evaluation]:
        """Those that are due. The test is in the last record, so it comes before the last save."""
        config, iteration = self._run.config, self._run.trainer.progress.iteration
        is_complete = iteration == config.train_iters
        is_due = is_complete or iteration % config.run.eval_interval == 0
        self._latest = self._evaluate("valid") if is_due else []
        if is_complete:
            try:
                self._latest += self._evaluate("test")
            except UserError as error:
                self._test_error = error  # Damaged test data must not cost that save.
        return self._latest

    @property
    def is_healthy(self) -> bool:
        """Whether the losses after the latest iteration, if any, were finite."""
        return all(math.isfinite(each.loss) for each in self._latest)

    def check_end(self) -> None:
        """Call after the last save."""
        check_final_losses(self._latest)
        if self._test_error:
            raise self._test_error

    def test_again(self) -> None:
        """For a run that was complete before this job."""
        check_final_losses(self._shown(self._evaluate("test")))

    def _evaluate(self, kind: EvaluationKind) -> list[Evaluation]:
        """One evaluation, or none if the run has no data for it."""
        run = self._run
        if not has_data_for(run, kind):
            return []
        # So a baseline at iteration 0 has the samples of the first validation.
        earlier = max(0, run.trainer.progress.iteration - 1) // run.config.run.eval_interval
        with self._guard.watching("evaluation"):
            return [evaluate(run, kind, 0 if kind == "test" else earlier)]

    def _shown(self, evaluations: list[Evaluation]) -> list[Evaluation]:
        for evaluation in evaluations:
            self._reporter.show_evaluation(evaluation)
        return evaluations
