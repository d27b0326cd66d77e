"""What a run is told, or refused, about its schedule and its changes since the checkpoint."""

import bisect

from megasel.checkpoint.compatibility import (
    has_other_schedule,
    model_changes,
    run_changes,
)
from megasel.config.run import Config
from megasel.data.corpus import Corpus
from megasel.errors import UserError, raise_problems
from megasel.reporting.reporter import Reporter
from megasel.training.learning_rate import LearningRate
from megasel.training.schedule_changes import idle_fields, report_schedule
from megasel.training.start import Start


def check_schedule(start: Start, config: Config, reporter: Reporter) -> None:
    """Before the slow steps, refuse a schedule that is impossible or leaves nothing to learn."""
    rate, consumed = LearningRate(config), config.resumed_samples
    saved = start.found.manifest if start.found and start.resumes else None
    done = saved.iteration if saved else 0
    trained = saved.progress["trained_samples"] if saved and start.loads_optimizer else 0
    left = range(config.train_iters - done)
    raise_problems(config.batch_size_problems()[:1] if left else ())
    if start.found and start.resumes and left:
        report_schedule(start.found, config, trained, start.overruled, reporter)

    def trained_after(batches: int) -> int:
        return trained + config.batch_sizes.after(consumed, batches) - consumed

    if left and rate.schedule.position(trained_after(len(left))) < rate.schedule.warmup_end:
        reporter.warn(
            f"the run ends before its warm-up of {rate.schedule.warmup_end:g} samples does, so it "
            "never reaches --lr"
        )
    useful = bisect.bisect_left(left, True, key=lambda n: rate.has_run_out(trained_after(n)))
    if useful == len(left):
        return
    remedy = "raise --lr-decay-iters or --lr-decay-samples, or give a --min-lr"
    if saved and config.checkpoint.keeps_schedule:
        remedy = "give --new-lr-schedule instead of --use-checkpoint-opt-param-scheduler"
    problem = (
        f"the learning rate is 0 from iteration {done + useful + 1} to {config.train_iters}, "
        f"since its decay ends after {rate.schedule.decay_end} samples; {remedy}"
    )
    # A run that planned such an end, and is only started again, may finish.
    if saved and not useful and has_other_schedule(saved, config):
        raise UserError(f"{problem}. To train with frozen weights, give --lr 0")
    reporter.warn(problem)


def warn_of_changes(start: Start, config: Config, corpus: Corpus, reporter: Reporter) -> None:
    if start.found is None:
        return
    changes = list(model_changes(start.found, config.model, corpus.tokenizer))
    if start.resumes:
        saved = start.found.manifest
        changes += run_changes(saved, config, idle_fields(saved, config))
    for change in changes:
        reporter.warn(change)
