"""Setting a run up: its checkpoint, its data, its plan and its model.

Every rank must make the same calls. `set_up` is for training, and `evaluate_only.py` sets up from
the same builders.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from megasel.checkpoint.claim import claim_save_folder
from megasel.config.launch import Launch
from megasel.config.notices import flag_notices
from megasel.config.run import Config
from megasel.device.kernels import Kernels, choose_kernels
from megasel.device.memory import MemoryMeter
from megasel.errors import UserError
from megasel.huggingface.architectures import choose_architecture
from megasel.model.context import ModelContext
from megasel.parallel.mesh import Mesh, build_mesh
from megasel.planning.prediction import Prediction
from megasel.recompute.manager import RecomputeManager
from megasel.recompute.plan import Plan
from megasel.reporting.reporter import Reporter
from megasel.runspec.compatibility import model_changes, run_changes
from megasel.runspec.schedule_checks import check_schedule, ineffective_fields
from megasel.runspec.spec import RunSpec, resolve
from megasel.runspec.start import StartState, find_start
from megasel.runspec.tokenizer import tokenizer_changes
from megasel.search.advice import Advisor
from megasel.training.data import RunData, open_run_corpus, training_splits, with_length_in_epochs
from megasel.training.description import job_lines, training_lines, weights_line
from megasel.training.out_of_memory import explaining_out_of_memory
from megasel.training.planner import RunPlanner, plan_run
from megasel.training.trainer import Trainer


@dataclass(frozen=True)
class Run:
    """One rank's part of a run that has been set up."""

    spec: RunSpec
    mesh: Mesh
    data: RunData
    planner: RunPlanner
    meter: MemoryMeter
    trainer: Trainer

    @property
    def config(self) -> Config:
        return self.spec.config

    @property
    def start(self) -> StartState:
        return self.spec.start

    @property
    def prediction(self) -> Prediction:
        """Return the prediction for the plan that is in force."""
        return self.planner.prediction

    def advisor(self) -> Advisor:
        """Return an advisor that knows which flags would make this run need less memory."""
        vocab_size = self.data.corpus.vocab_size
        return Advisor(self.config, vocab_size, self.mesh.device.type, self.prediction.graphs)


@contextmanager
def set_up(
    config: Config,
    launch: Launch,
    meter: MemoryMeter,
    reporter: Reporter,
    kernels: Kernels | None = None,
) -> Iterator[Run]:
    """Set up a run for training, and keep other jobs out of its --save folder during the block.

    The weights are allocated, but not yet initialised or loaded. `kernels` replace the device's
    own, for benchmarks.
    """
    mesh = build_mesh(config, meter.device)
    for notice in flag_notices(config):
        reporter.notice(notice)

    with ExitStack() as stack:
        # The folder is claimed before --load is read, since a job that is being pre-empted may
        # still add a checkpoint or remove one.
        if config.checkpoint.save:
            stack.enter_context(claim_save_folder(Path(config.checkpoint.save), mesh))
            _say_if_not_exportable(config, reporter)
        spec = resolve(config, find_start(config, launch, mesh, reporter), reporter.notice)

        with mesh.failing_together():
            is_in_epochs = spec.config.train_epochs is not None
            # Opening the data may take long, so the schedule is checked first wherever it can be.
            if not is_in_epochs:
                check_schedule(spec, reporter)
            kernels = kernels or choose_kernels(spec.config, mesh.device)
            opened = open_run_corpus(spec, reporter)
            if is_in_epochs:
                spec = with_length_in_epochs(spec, opened.corpus)
                check_schedule(spec, reporter)
            data = opened.with_splits(training_splits(spec, reporter, opened.corpus), spec.config)
            if mesh.is_leader:
                warn_of_model_changes(spec, data, reporter)
                _warn_of_run_changes(spec, reporter)
        describe_job(spec, data, kernels, mesh, reporter)
        for line in training_lines(spec, data.splits):
            reporter.say(line)

        advisor = Advisor(spec.config, data.corpus.vocab_size, mesh.device.type)
        yield build_run(
            spec, data, kernels, mesh, launch, meter, reporter, advisor.after_out_of_memory
        )


def build_run(
    spec: RunSpec,
    data: RunData,
    kernels: Kernels,
    mesh: Mesh,
    launch: Launch,
    meter: MemoryMeter,
    reporter: Reporter,
    out_of_memory_advice: Callable[[], str],
) -> Run:
    """Plan the run, and build its trainer for that plan."""
    context = ModelContext.on_mesh(spec.config, data.corpus.vocab_size, mesh, kernels)
    with explaining_out_of_memory(launch.rank, out_of_memory_advice):
        planner = plan_run(spec, context, mesh, launch, reporter)
        # The planner's flags may have the checkpoint's pipeline schedule in place of `auto`.
        spec = replace(spec, config=planner.config)
        prediction = planner.prediction
        partial_gradients = prediction.graphs.partial_gradients
        trainer = build_trainer(spec, context, mesh, prediction.plan, partial_gradients)
    reporter.say(weights_line(spec, trainer.count_parameters()))
    return Run(spec, mesh, data, planner, meter, trainer)


def build_trainer(
    spec: RunSpec, context: ModelContext, mesh: Mesh, plan: Plan, partial_gradients: Collection[str]
) -> Trainer:
    """Return a trainer that follows `plan`. Its weights have no values yet."""
    config = spec.config
    verifies = config.recompute.recompute_verify
    recompute = RecomputeManager.agreed(plan, config.run.seed, mesh, verifies)
    return Trainer(config, context, mesh, recompute, partial_gradients, spec.lr_schedule)


def describe_job(
    spec: RunSpec, data: RunData, kernels: Kernels, mesh: Mesh, reporter: Reporter
) -> None:
    """Print the notices about the data, and then the model, layout, kernels and data."""
    for notice in (*data.splits.notices, *data.packing.notices(data.corpus)):
        reporter.notice(notice)
    for line in job_lines(spec.config, kernels, data.corpus, mesh.device):
        reporter.say(line)


def warn_of_model_changes(spec: RunSpec, data: RunData, reporter: Reporter) -> None:
    """Warn wherever loaded weights will not compute what they did when they were saved."""
    checkpoint = spec.start.checkpoint
    if checkpoint is None:
        return
    for change in model_changes(checkpoint.manifest.model, spec.config.model):
        reporter.warn(change)
    for change in tokenizer_changes(checkpoint, data.corpus.tokenizer):
        reporter.warn(change)


def _warn_of_run_changes(spec: RunSpec, reporter: Reporter) -> None:
    """Warn wherever a resumed run will not train as the run that was stopped did."""
    saved = spec.start.resumed
    if saved is None:
        return
    # `check_schedule` has already spoken of the flags that have no effect.
    for change in run_changes(saved, spec.config, ignored=ineffective_fields(spec)):
        reporter.warn(change)


def _say_if_not_exportable(config: Config, reporter: Reporter) -> None:
    """Say now, and not after all the training, that no Hugging Face model has this shape."""
    try:
        choose_architecture(config.model, may_be_qwen2=True)
    except UserError as error:
        reporter.notice(f"`megasel export` will refuse this run's checkpoints: {error}")
