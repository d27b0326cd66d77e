"""The training loop."""

import dataclasses
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from megasel.config.launch import Launch
from megasel.config.run import Config
from megasel.data.samples import Samples
from megasel.device.memory import MemoryMeter
from megasel.planning.advice import out_of_memory_error
from megasel.reporting.console import evaluation_line
from megasel.reporting.reporter import Reporter
from megasel.training.batches import BatchReader
from megasel.training.early_exit import EarlyExit
from megasel.training.measurement import MeasuredSteps
from megasel.training.saving import Checkpoints
from megasel.training.setup import Run, set_up

# From the CPU allocator; from CUDA's, the driver and NCCL; and from cuBLAS and cuDNN.
OUT_OF_MEMORY = ("can't allocate", "out of memory", "_ALLOC_FAILED")


def train(config: Config, launch: Launch, device: torch.device) -> None:
    """A whole run, on the ranks of the default process group."""
    try:
        with (
            closing(EarlyExit(config.exit)) as early_exit,
            closing(MemoryMeter(device)) as meter,
            closing(Reporter(config, is_leader=launch.rank == 0)) as reporter,
        ):
            run = set_up(config, launch, meter, reporter)
            with run.claim:
                _run(run, early_exit, reporter)
    except RuntimeError as error:
        if not any(words in str(error) for words in OUT_OF_MEMORY):
            raise
        detail = ". ".join(str(error).split(". ")[:3])
        raise out_of_memory_error(config, launch.rank, detail) from None


def _run(run: Run, early_exit: EarlyExit, reporter: Reporter) -> None:
    config, progress = run.config, run.trainer.progress
    run.start.apply(run.trainer, reporter)
    with ExitStack() as stack:
        checkpoints = None
        if config.checkpoint.save:
            root = Path(config.checkpoint.save).expanduser()
            checkpoints = stack.enter_context(closing(Checkpoints(run, root, reporter)))
        with run.mesh.failing_together():
            reporter.open(config, run.outlook, progress.iteration)
        if progress.iteration >= config.train_iters:
            reporter.notice("the run is already complete; to train on, raise its length")
        exit_reason = _iterate(run, checkpoints, early_exit, reporter)
    if exit_reason:
        reporter.say(f"exiting at iteration {progress.iteration}: {exit_reason}")
        with run.mesh.failing_together():
            if checkpoints and run.mesh.is_leader:
                early_exit.ask_for_requeue(exit_reason)
    elif run.splits.test:
        loss = _evaluate(run, run.splits.test, 0)
        reporter.say(evaluation_line(f"iteration {progress.iteration} on test set", loss))
    with run.mesh.failing_together():
        reporter.flush()
    reporter.summarize(run.outlook)


def _iterate(
    run: Run, checkpoints: Checkpoints | None, early_exit: EarlyExit, reporter: Reporter
) -> str | None:
    """Train to the end, or return the reason for exiting before it."""
    config, progress, exit_reason = run.config, run.trainer.progress, None
    steps = MeasuredSteps(run.trainer, run.meter, run.outlook, run.corpus.vocab_size)
    assert run.splits.train is not None
    with closing(BatchReader(run.splits.train, config, run.mesh)) as reader:
        while progress.iteration < config.train_iters and not exit_reason:
            record = steps.step(reader.read(progress.consumed_samples))
            is_complete = progress.iteration == config.train_iters
            interval = config.run.eval_interval
            if run.splits.valid and (progress.iteration % interval == 0 or is_complete):
                loss = _evaluate(run, run.splits.valid, (progress.iteration - 1) // interval)
                record = dataclasses.replace(record, valid_loss=loss)
            with run.mesh.failing_together():
                reporter.write(record)
            if not is_complete:
                exit_reason = early_exit.reason(progress.iteration, run.mesh)
            if checkpoints:
                checkpoints.after_iteration(is_last=is_complete or exit_reason is not None)
    return exit_reason


def _evaluate(run: Run, samples: Samples, earlier_evaluations: int) -> float:
    """As in Megatron, each evaluation goes on where the one before stopped."""
    batches, size = run.config.run.eval_iters, run.config.global_batch_size
    first = earlier_evaluations * batches * size
    with closing(BatchReader(samples, run.config, run.mesh)) as reader:
        return run.trainer.evaluate(reader.read(first + i * size) for i in range(batches))
