"""The training loop."""

import dataclasses
from contextlib import closing

import torch

from megasel.config.launch import Launch
from megasel.config.run import Config
from megasel.data.samples import Samples
from megasel.device.memory import MemoryMeter
from megasel.planning.advice import out_of_memory_error
from megasel.reporting.console import evaluation_line
from megasel.reporting.reporter import Reporter
from megasel.training.batches import BatchReader
from megasel.training.measurement import MeasuredSteps
from megasel.training.setup import Run, set_up


def train(config: Config, launch: Launch, device: torch.device) -> None:
    """A whole run, on the ranks of the default process group."""
    try:
        with (
            closing(MemoryMeter(device)) as meter,
            closing(Reporter(config, is_leader=launch.rank == 0)) as reporter,
        ):
            run = set_up(config, launch, meter, reporter)
            run.trainer.initialize()
            with run.mesh.failing_together():
                reporter.open(run.outlook, run.trainer.progress.iteration)
            _iterate(run, reporter)
            reporter.summarize(run.outlook)
    except RuntimeError as error:
        # The CPU allocator has no exception type of its own.
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate" not in str(error):
            raise
        detail = ". ".join(str(error).split(". ")[:3])
        raise out_of_memory_error(config, launch.rank, detail) from None


def _iterate(run: Run, reporter: Reporter) -> None:
    config, progress = run.config, run.trainer.progress
    steps = MeasuredSteps(run.trainer, run.meter, run.outlook, run.corpus.vocab_size)
    assert run.splits.train is not None
    with closing(BatchReader(run.splits.train, config, run.mesh)) as reader:
        while progress.iteration < config.train_iters:
            record = steps.step(reader.read(progress.consumed_samples))
            earlier, remainder = divmod(progress.iteration, config.run.eval_interval)
            if run.splits.valid and (not remainder or progress.iteration == config.train_iters):
                loss = _evaluate(run, run.splits.valid, earlier - (not remainder))
                record = dataclasses.replace(record, valid_loss=loss)
            reporter.write(record)
    if run.splits.test:
        loss = _evaluate(run, run.splits.test, 0)
        reporter.say(evaluation_line(f"iteration {progress.iteration} on test set", loss))


def _evaluate(run: Run, samples: Samples, earlier_evaluations: int) -> float:
    """As in Megatron, each evaluation goes on where the one before stopped."""
    batches, size = run.config.run.eval_iters, run.config.global_batch_size
    first = earlier_evaluations * batches * size
    with closing(BatchReader(samples, run.config, run.mesh)) as reader:
        return run.trainer.evaluate(reader.read(first + i * size) for i in range(batches))
