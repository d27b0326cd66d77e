"""Opening a run's data, and saying how the order of its samples relates to its checkpoint's.

A checkpoint normally holds the run's position in each dataset, in `data_mix`. One of mock data, or
one in format 1, holds only fingerprints of the order of the samples, in `data_order`. Its run goes
on at the same index of the order that the flags now give.
"""

from dataclasses import dataclass
from typing import NamedTuple

from megasel.checkpoint.manifest import Manifest
from megasel.checkpoint.stored_flags import with_defaults
from megasel.config.run import Config
from megasel.data.corpus import Corpus, Splits, open_corpus
from megasel.data.sampling.mixing import MixChanges
from megasel.data.sampling.samples import Samples
from megasel.errors import UserError
from megasel.huggingface.origin import Origin, read_origin
from megasel.reporting.reporter import Reporter
from megasel.runspec.spec import RunSpec
from megasel.runspec.start import StartState
from megasel.runspec.tokenizer import check_vocabulary, inherited_tokenizer
from megasel.training.packing import Packing


@dataclass(frozen=True)
class RunData:
    """A run's datasets and tokenizer, and the samples that it draws from them."""

    corpus: Corpus
    splits: Splits
    packing: Packing
    # This describes the Hugging Face model that the run began with, if there was one.
    origin: Origin | None

    @property
    def train(self) -> Samples:
        """Return the training samples, which every run has unless it has --skip-train."""
        assert self.splits.train is not None
        return self.splits.train


class OrderFingerprint(NamedTuple):
    """An entry of `Manifest.data_order`, which identifies the order of the first samples."""

    sample_count: int
    digest: str

    @classmethod
    def of(cls, samples: Samples, sample_count: int) -> "OrderFingerprint":
        return cls(sample_count, samples.order_fingerprint(sample_count))

    def differs_from(self, samples: Samples) -> bool:
        """Return whether there are enough `samples` to compare, and they have another order."""
        return self.sample_count <= len(samples) and not self.matches(samples)

    def matches(self, samples: Samples) -> bool:
        if self.sample_count > len(samples):
            return False
        return samples.order_fingerprint(self.sample_count) == self.digest


class OpenCorpus(NamedTuple):
    """A run's data before it is divided into splits."""

    corpus: Corpus
    origin: Origin | None

    def with_splits(self, splits: Splits, config: Config) -> RunData:
        packing = Packing.of(config.loss, self.corpus.tokenizer, is_chat=config.data.sft)
        return RunData(self.corpus, splits, packing, self.origin)


def open_run_corpus(spec: RunSpec, reporter: Reporter) -> OpenCorpus:
    """Open the run's corpus with the right tokenizer."""
    config = spec.config
    start = spec.start
    checkpoint = start.checkpoint

    tokenizer = None
    if checkpoint:
        flags = spec.tokenizer_as_given
        tokenizer = inherited_tokenizer(checkpoint, flags, start.resumes, reporter.notice)
    corpus = open_corpus(
        config.data,
        config.tokenizer,
        reporter.say,
        text_documents=start.text_documents,
        loaded=tokenizer,
        earlier_paths=start.earlier_paths,
        saved=start.data_mix,
    )

    origin = checkpoint.manifest.origin if checkpoint else None
    if not origin:
        origin = read_origin(config, corpus.tokenizer, reporter.warn)
    if checkpoint:
        check_vocabulary(checkpoint, config.tokenizer, corpus, start.resumes)
    return OpenCorpus(corpus, origin)


def with_length_in_epochs(spec: RunSpec, corpus: Corpus) -> RunSpec:
    """Return a run in epochs with the length that its data gives it."""
    samples = corpus.samples_per_epoch(spec.config.model.seq_length)
    if not samples:
        raise _no_training_data_error(spec.config)
    _check_epoch_is_unchanged(spec.start, samples)
    return spec.with_epoch_size(samples)


def _check_epoch_is_unchanged(start: StartState, samples_per_epoch: int) -> None:
    """Refuse to count the samples that a resumed run has read as part of an epoch of another size.

    The run would end before it had read all its data, or even seem complete at once.
    """
    if not (start.data_mix and start.consumed_samples):
        return
    earlier_size = sum(position.epoch_size for position in start.data_mix.positions)
    if earlier_size != samples_per_epoch:
        raise UserError(
            f"the run's length is in epochs, but an epoch had {earlier_size:,} samples and now has "
            f"{samples_per_epoch:,}, since the data, --split, --seq-length or --long-conversations "
            f"has changed; to train for one such epoch more, give --train-samples "
            f"{start.consumed_samples + samples_per_epoch}, or start a new run with --finetune"
        )


def _no_training_data_error(config: Config) -> UserError:
    return UserError(f"--split {config.data.split} leaves no training data; raise its first share")


def training_splits(spec: RunSpec, reporter: Reporter, corpus: Corpus) -> Splits:
    """Return the splits for training, and report how they differ from those of a resumed run."""
    config = spec.config
    first_sample = spec.start.consumed_samples
    remaining_samples = range(
        first_sample, first_sample + spec.samples_in_next(spec.iterations_left)
    )
    # The counts are Megatron's, since the order of the samples depends on them.
    splits = corpus.splits(
        seq_length=config.model.seq_length,
        seed=config.run.seed,
        train_samples=config.train_samples,
        valid_samples=config.valid_samples,
        test_samples=config.run.eval_iters * config.global_batch_size,
        remaining_samples=remaining_samples,
        saved=spec.start.data_mix,
    )
    if splits.train is None:
        raise _no_training_data_error(config)

    saved = spec.start.resumed
    if saved and saved.data_mix is None:
        _check_split_is_unchanged(saved, config, splits)
        if reporter.is_leader:
            _warn_of_new_order(saved, splits.train, reporter)
    elif saved and reporter.is_leader:
        _report_mix_changes(saved, splits, remaining_samples, reporter)
    return splits


def _report_mix_changes(
    saved: Manifest, splits: Splits, remaining_samples: range, reporter: Reporter
) -> None:
    """Say which datasets have come, gone, changed their weights or must start afresh."""
    assert saved.data_mix is not None
    if splits.mix_at is None:
        reporter.warn(
            "the data order has changed to mock data, so later checkpoints will not hold the "
            "positions of the run's datasets"
        )
    elif remaining_samples:
        changes = MixChanges(saved.data_mix, splits.mix_at(remaining_samples.start))
        for warning in changes.warnings():
            reporter.warn(warning)
        for notice in changes.notices():
            reporter.notice(notice)


def has_consumed_same_samples(saved: Manifest, samples: Samples) -> bool:
    """Return whether the checkpoint has a fingerprint, and that shows that it read `samples`."""
    if saved.data_order is None:
        return False
    consumed, _planned = _fingerprints(saved)
    return consumed.matches(samples)


def _fingerprints(saved: Manifest) -> tuple[OrderFingerprint, OrderFingerprint]:
    """Return the fingerprints of the samples that the run had consumed, and had planned in all."""
    assert saved.data_order is not None
    consumed, planned = saved.data_order
    return OrderFingerprint(*consumed), OrderFingerprint(*planned)


def _check_split_is_unchanged(saved: Manifest, config: Config, splits: Splits) -> None:
    """Refuse to hold out data that a run with a format 1 checkpoint may have trained on.

    Such a checkpoint has only the fingerprints. New data or a new --split changes those, but so do
    a new seed, sequence length or run length, which are harmless.
    """
    assert splits.train is not None
    is_divided_by_split = config.data.data_path and saved.flags["data_path"]
    holds_data_out = splits.valid or splits.valid_sets or splits.test
    if not (is_divided_by_split and holds_data_out):
        return
    if has_consumed_same_samples(saved, splits.train):
        return

    saved_flags = with_defaults(saved.flags)
    _consumed, planned = _fingerprints(saved)
    has_harmless_cause = (
        saved_flags["seed"] != config.run.seed
        or saved.model.seq_length != config.model.seq_length
        or planned.sample_count != config.train_samples
    )
    if saved_flags["split"] != config.data.split or not has_harmless_cause:
        raise UserError(
            "the data or --split has changed since the checkpoint, which is too old to say what "
            "it was trained on, so the held-out splits may hold some of that; resume with the "
            "data and --split that the run had and save, and change them after that"
        )


def _warn_of_new_order(saved: Manifest, samples: Samples, reporter: Reporter) -> None:
    """Warn if a checkpoint's fingerprints show that the samples now come in another order."""
    consumed, planned = _fingerprints(saved)
    cause = "It follows from the data, --split, --seed, --seq-length and the length of the run"
    if not saved.flags["mock_data"]:
        cause += (
            ". This checkpoint is too old to hold each dataset's position; one that is saved from "
            "it with its own flags will"
        )
    if consumed.differs_from(samples):
        reporter.warn(
            "the data order has changed since the checkpoint: the run goes on at sample "
            f"{consumed.sample_count} of a new order, so it will repeat some samples and miss "
            f"others. {cause}"
        )
    elif planned.differs_from(samples):
        reporter.warn(f"the data order of the samples still to come has changed. {cause}")
