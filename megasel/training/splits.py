"""The run's samples, and how their order relates to its checkpoint's."""

from collections.abc import Iterator

from megasel.checkpoint.manifest import Manifest
from megasel.config.run import Config
from megasel.data.corpus import Corpus, Splits
from megasel.data.samples import Samples
from megasel.errors import UserError
from megasel.reporting.reporter import Reporter
from megasel.training.start import Start


def open_splits(corpus: Corpus, config: Config, start: Start, reporter: Reporter) -> Splits:
    """The counts are Megatron's, since the order of the samples depends on them."""
    run, batch = config.run, config.global_batch_size
    first, left = config.resumed_samples, config.train_iters - config.resumed_iterations
    splits = corpus.splits(
        seq_length=config.model.seq_length,
        seed=run.seed,
        train_samples=config.train_samples,
        valid_samples=config.valid_samples,
        test_samples=run.eval_iters * batch,
        to_come=range(first, config.batch_sizes.after(first, left)),
    )
    if splits.train is None:
        raise UserError(
            f"--split {config.data.split} leaves no training data; raise its first share"
        )
    if start.found and start.resumes and reporter.is_leader:
        for change in _order_changes(start.found.manifest, splits.train):
            reporter.warn(change)
    return splits


def _order_changes(saved: Manifest, samples: Samples) -> Iterator[str]:
    (consumed, past), (planned, whole) = saved.data_order
    cause = "It follows from the data, --split, --seed, --seq-length and the length of the run"
    if consumed <= len(samples) and samples.order_fingerprint(consumed) != past:
        yield (
            f"the data order has changed since the checkpoint: the run goes on at sample "
            f"{consumed} of a new order, so it will repeat some samples and miss others. {cause}"
        )
    elif planned <= len(samples) and samples.order_fingerprint(planned) != whole:
        yield f"the data order of the samples still to come has changed. {cause}"
