"""Moving a run's state in and out of checkpoints: what is loaded, and what is saved when.

The files themselves are the subject of `megasel.checkpoint`. Every rank must make the same calls.
"""

import dataclasses
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from megasel.checkpoint.blocks import Block, StagingBuffer, blocks_of
from megasel.checkpoint.folder import clear_leftovers
from megasel.checkpoint.manifest import MANIFEST, Manifest, SavedCheckpoint
from megasel.checkpoint.saver import Saver, Snapshot
from megasel.checkpoint.storage import read_blocks, read_metadata
from megasel.checkpoint.stored_flags import with_defaults
from megasel.config.training import PrecisionConfig
from megasel.data.sampling.positions import Mix
from megasel.errors import UserError
from megasel.huggingface.origin import Origin
from megasel.reporting.reporter import Reporter
from megasel.runspec.compatibility import field_names
from megasel.runspec.saved_schedule import pipeline_schedule_to_save
from megasel.training.data import OrderFingerprint, has_consumed_same_samples
from megasel.training.setup import Run
from megasel.training.trainer import Trainer

# These patterns match the files in the folder of a Hugging Face model or tokenizer.
MODEL_FILES = ("config.json", "*.safetensors", "pytorch_model*.bin", "tokenizer*", "vocab.*")


def load_start_state(run: Run, reporter: Reporter) -> None:
    """Give the trainer its weights, and as much more of the checkpoint as the run takes."""
    start = run.start
    trainer = run.trainer
    checkpoint = start.checkpoint
    if checkpoint is None:
        trainer.initialize(reporter.warn)
        return

    load_tensors(trainer, checkpoint, with_optimizer=start.loads_optimizer)
    if not start.resumes:
        reporter.say(f"loaded the weights of {checkpoint.path}; starting at iteration 0")
        return

    saved = checkpoint.manifest
    trainer.progress.restore_position(saved.progress)
    message = f"resumed from {checkpoint.path} at iteration {saved.iteration}"
    if start.loads_optimizer:
        trainer.progress.restore_optimizer_counters(saved.progress)
        trainer.progress.restore_loss_scale(
            saved.progress, before=_saved_precision(saved), now=run.config.precision
        )
    else:
        message += ", with a new optimizer and learning-rate schedule"
    reporter.say(message)


def load_tensors(trainer: Trainer, checkpoint: SavedCheckpoint, with_optimizer: bool) -> None:
    """Read this rank's part of the weights, and of Adam's moments if `with_optimizer`."""
    # The vocabulary's padding is not stored, and must be 0.
    for weight in trainer.weights:
        weight.local.zero_()
    moments = trainer.optimizer.moments if with_optimizer else None
    with trainer.mesh.failing_together():
        metadata = read_metadata(checkpoint.path)
        read_blocks(checkpoint.path, metadata, blocks_of(trainer.stored, moments))


def _saved_precision(saved: Manifest) -> PrecisionConfig:
    flags = with_defaults(saved.flags)
    return PrecisionConfig(**{name: flags[name] for name in field_names(PrecisionConfig)})


class Checkpoints:
    """Saves a run into its --save folder, `root`."""

    def __init__(self, run: Run, root: Path, reporter: Reporter) -> None:
        self._run = run
        self._reporter = reporter
        flags = run.config.checkpoint
        mesh = run.mesh

        staging = None
        with mesh.failing_together():
            if flags.async_save and flags.save_interval:
                staging = StagingBuffer(
                    sum(block.tensor.nbytes for block in self.blocks()), mesh.device
                )
        with mesh.failing_together():
            if mesh.is_leader:
                _tidy(root)

        self._saver = Saver(
            root,
            start_iteration=run.trainer.progress.iteration,
            keep=flags.keep_last_checkpoints,
            staging=staging,
            timeout=timedelta(minutes=run.config.parallel.distributed_timeout_minutes),
            say=reporter.say,
            sources=_source_files(run) if mesh.is_leader else [],
        )
        # A run that goes back leaves the later checkpoints and logs in place until its first save.
        self._is_going_back = run.start.goes_back
        self._save_failures = run.trainer.step_gather.add_field(lambda: [self._saver.has_failed])

    def blocks(self) -> list[Block]:
        """Return the parts of tensors that this rank writes."""
        trainer = self._run.trainer
        moments = None if self._run.config.checkpoint.no_save_optim else trainer.optimizer.moments
        return blocks_of(trainer.owned_stored, moments)

    @property
    def is_due(self) -> bool:
        """Return whether there is a save to make now, or a failed one for `save` to report."""
        if self._save_failures.any_nonzero:
            return True
        interval = self._run.config.checkpoint.save_interval
        return interval is not None and self._run.trainer.progress.iteration % interval == 0

    def save(self, in_background: bool, may_prune: bool = True) -> None:
        """Save the run as it is now, or raise the error that stopped the save before.

        With --async-save and `in_background`, this returns before the checkpoint is written.
        """
        run = self._run
        # A checkpoint must never be ahead of the logs, or a resume would leave a gap in them.
        with run.mesh.failing_together():
            self._reporter.sync()

        # The counters are copied now, since the manifest may be made while training goes on.
        progress = dataclasses.asdict(run.trainer.progress)
        progress |= pipeline_schedule_to_save(run.spec, run.prediction.plan)
        snapshot = Snapshot(
            iteration=progress["iteration"],
            blocks=self.blocks(),
            tokenizer=run.data.corpus.tokenizer,
            make_manifest=partial(self._manifest, progress),
            may_prune=may_prune,
        )
        self._saver.save(snapshot, in_background and not self._is_going_back)

        if self._is_going_back:
            self._is_going_back = False
            with run.mesh.failing_together():
                self._reporter.take_over()

    def wait(self) -> None:
        """Wait until a save in the background is complete, or raise the error that stopped it."""
        self._saver.wait()

    def close(self) -> None:
        self._saver.close()

    def _manifest(self, progress: dict[str, Any]) -> Manifest:
        run = self._run
        config = run.config
        corpus = run.data.corpus
        data_mix = self._data_mix(progress)
        return Manifest(
            model=config.model,
            vocab_size=corpus.vocab_size,
            dtype_name=config.precision.dtype_name,
            tokenizer=corpus.tokenizer.describe(),
            progress=progress,
            flags=run.spec.flags_to_save,
            global_batch_size=config.global_batch_size,
            data_order=None if data_mix else self._data_order(progress),
            data_mix=data_mix,
            text_documents=config.data.text_documents or run.start.text_documents,
            unscheduled_samples=config.unscheduled_samples,
            origin=self._origin(),
            earlier_paths=run.start.earlier_paths,
        )

    def _origin(self) -> Origin | None:
        """Return the imported model's record with its name, which later commands need not give."""
        run = self._run
        if not run.data.origin:
            return None
        name = run.config.run.init_from_hf
        if not name and run.start.checkpoint:
            name = run.start.checkpoint.manifest.imported_name
        return run.data.origin | {"name": name}

    def _copied_manifest(self, progress: dict[str, Any]) -> Manifest | None:
        """Return the loaded manifest if the job only saves a complete run again.

        That run may have read other data than this job's flags name, so its record must stay.
        """
        saved = self._run.start.resumed
        return saved if saved and saved.iteration == progress["iteration"] else None

    def _data_mix(self, progress: dict[str, Any]) -> Mix | None:
        """Return the position in each dataset, which mock data does not have."""
        data = self._run.data
        copied = self._copied_manifest(progress)
        # A checkpoint without positions gains them in its copy, but only if its fingerprint shows
        # that the run consumed the same samples as this job's flags give.
        if copied and not has_consumed_same_samples(copied, data.train):
            return copied.data_mix
        if data.splits.mix_at is None:
            return None
        return data.splits.mix_at(progress["consumed_samples"])

    def _data_order(self, progress: dict[str, Any]) -> list[list[Any]] | None:
        """Return the fingerprints of the samples consumed, and of all that the run has planned."""
        copied = self._copied_manifest(progress)
        if copied:
            return copied.data_order
        consumed = OrderFingerprint.of(self._run.data.train, progress["consumed_samples"])
        return [list(consumed), list(self._planned_order)]

    @cached_property
    def _planned_order(self) -> OrderFingerprint:
        return OrderFingerprint.of(self._run.data.train, self._run.config.train_samples)


def _tidy(root: Path) -> None:
    """Remove what killed saves have left in the --save folder."""
    try:
        clear_leftovers(root)
    except OSError as error:
        raise UserError(
            f"cannot tidy --save {root}: {error.strerror}; make {error.filename} writable"
        ) from None


def _source_files(run: Run) -> list[Path]:
    """Return the user's files that the weights and the tokenizer are made from.

    A checkpoint is open only to those who may read all of them.
    """
    tokenizer = run.config.tokenizer
    checkpoint = run.start.checkpoint
    weights = checkpoint.path / MANIFEST if checkpoint else run.config.run.init_from_hf
    files = list(run.data.corpus.paths)
    tokenizer_files = (tokenizer.tokenizer_model, tokenizer.vocab_file, tokenizer.merge_file)
    for name in (weights, *tokenizer_files, run.config.data.chat_template):
        if name:
            files += _model_files_at(Path(name))
    return files


def _model_files_at(path: Path) -> list[Path]:
    """Return the file `path`, or the model's files in that folder.

    There are none for a name on the hub, or for a path that this user cannot reach.
    """
    try:
        candidates = [path]
        for pattern in MODEL_FILES:
            candidates += path.glob(pattern)
        return [candidate for candidate in candidates if candidate.is_file()]
    except OSError:
        return []
