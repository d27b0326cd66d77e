"""Where a run starts: afresh, from another run's weights, or where it was stopped.

This module finds and verifies the checkpoint. It also refuses a start that would silently lose
work, such as a new run after a mistyped --load, or one that saves over another run.
"""

import re
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Protocol

from megasel.checkpoint.finding import checkpoint_at, find_checkpoint, iterations_in, on_leader
from megasel.checkpoint.folder import CHECKPOINT_NAME, checkpoint_path, holds_checkpoints
from megasel.checkpoint.manifest import Manifest, SavedCheckpoint
from megasel.config.checkpoint import CheckpointConfig
from megasel.config.data import TextDocuments
from megasel.config.launch import Launch
from megasel.config.run import Config
from megasel.data.sampling.positions import Mix
from megasel.errors import UserError
from megasel.parallel.mesh import Mesh
from megasel.runspec.command_line import (
    ckpt_step_problem,
    finetunes_from_checkpoint,
    loads_optimizer,
    missing_checkpoint_problem,
    saves_to_load_folder,
)
from megasel.runspec.compatibility import (
    check_data_is_named,
    check_has_optimizer,
    check_imported_model,
    check_shape,
)
from megasel.runspec.resume import as_restarted, inherit_model


class Messages(Protocol):
    """Where a job's messages to the user go. The trainer passes its `Reporter`."""

    def say(self, text: str) -> None: ...

    def notice(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...


@dataclass(frozen=True)
class StartState:
    """Which checkpoint a run loads, and how much of it. The default is a run that loads none."""

    checkpoint: SavedCheckpoint | None = None
    # The run goes on at the checkpoint's iteration. With --finetune it takes the weights alone.
    resumes: bool = False
    loads_optimizer: bool = False
    # The run that is resumed also has later checkpoints than this one.
    goes_back: bool = False
    # Under --sft, this is the leader's date, since the ranks may start on either side of midnight.
    today: str | None = None

    @property
    def resumed(self) -> Manifest | None:
        """Return the checkpoint's manifest if the run resumes, and None for a new run."""
        return self.checkpoint.manifest if self.checkpoint and self.resumes else None

    @property
    def iteration(self) -> int:
        """Return the number of iterations that earlier jobs of this run have done."""
        return self.resumed.iteration if self.resumed else 0

    @property
    def consumed_samples(self) -> int:
        return self.resumed.consumed_samples if self.resumed else 0

    @property
    def trained_samples(self) -> int:
        """Return the learning rate's position. As in Megatron, it is loaded with the optimizer."""
        return self.resumed.trained_samples if self.resumed and self.loads_optimizer else 0

    @property
    def data_mix(self) -> Mix | None:
        """Return the position in each dataset, if the run resumes and its checkpoint has that."""
        return self.resumed.data_mix if self.resumed else None

    @property
    def text_documents(self) -> TextDocuments:
        """Return the default of --text-documents, with which a resumed run keeps its data."""
        return self.resumed.text_documents if self.resumed else "file"

    @property
    def earlier_paths(self) -> list[str]:
        """Return the paths that the run reads by the rules of checkpoint formats 1 and 2."""
        return self.resumed.earlier_paths if self.resumed else []

    def loads_from(self, folder: Path) -> bool:
        """Return whether the checkpoint that the run starts from is one of this folder's."""
        return self.checkpoint is not None and self.checkpoint.path.parent.samefile(folder)


def find_start(config: Config, launch: Launch, mesh: Mesh, messages: Messages) -> StartState:
    """Find and verify the checkpoint that the run starts from, if there is one.

    Every rank must call this, and gets the same answer or the same refusal.
    """
    _check_load_is_given(config)
    flags = config.checkpoint
    if launch.is_restart and on_leader(mesh, lambda: as_restarted(config) is not None):
        flags = _resuming_from_save(flags)

    start = _find_in_load(flags, config, mesh, messages) if flags.load else StartState()
    on_leader(mesh, lambda: _check_save_folder(flags, start))

    if start.checkpoint is None and not config.run.skip_train:
        _check_import_has_data(config)
        if flags.load:
            messages.notice(f"--load {flags.load} holds no checkpoint, so this is a new run")
    if start.goes_back and flags.ckpt_step and flags.save:
        messages.warn(
            f"--ckpt-step {flags.ckpt_step} goes back behind later checkpoints; once this job has "
            "saved, drop the flag, or the next start goes back again"
        )
    if config.data.sft:
        start = replace(start, today=on_leader(mesh, lambda: date.today().isoformat()))
    return start


def _resuming_from_save(flags: CheckpointConfig) -> CheckpointConfig:
    """Return the flags of a restarted job, which goes on with its own work however it began."""
    needs_new_optimizer = flags.no_save_optim and flags.no_load_optim
    return CheckpointConfig(save=flags.save, load=flags.save, no_load_optim=needs_new_optimizer)


def _find_in_load(
    flags: CheckpointConfig, config: Config, mesh: Mesh, messages: Messages
) -> StartState:
    """Return the start from `flags.load`. After a restart, `flags` replace `config.checkpoint`."""
    assert flags.load is not None
    folder = Path(flags.load)
    # As in Megatron, --ckpt-step 0 means the newest.
    if flags.ckpt_step:
        folder = on_leader(mesh, partial(checkpoint_at, folder, flags.ckpt_step))

    check = partial(_check_checkpoint, config=config, ckpt_step=flags.ckpt_step)
    checkpoint = find_checkpoint(folder, messages.warn, mesh, check)
    if checkpoint is None:
        on_leader(mesh, lambda: _check_new_run_is_meant(folder, config))
        return StartState()

    if loads_optimizer(flags):
        on_leader(mesh, lambda: check_has_optimizer(checkpoint))
    resumes = not flags.finetune
    return StartState(
        checkpoint=checkpoint,
        resumes=resumes,
        loads_optimizer=loads_optimizer(flags),
        goes_back=resumes and on_leader(mesh, lambda: _has_later_checkpoints(checkpoint)),
    )


def _has_later_checkpoints(checkpoint: SavedCheckpoint) -> bool:
    iterations = iterations_in(checkpoint.path.parent)
    return any(iteration > checkpoint.manifest.iteration for iteration in iterations)


def _check_load_is_given(config: Config) -> None:
    """Refuse flags that mean nothing without --load."""
    problem = ckpt_step_problem(config.checkpoint)
    if problem:
        raise UserError(problem)
    if finetunes_from_checkpoint(config) and not config.checkpoint.load:
        raise UserError("--finetune has no weights to start from; give --load, or drop the flag")


def _check_checkpoint(checkpoint: SavedCheckpoint, config: Config, ckpt_step: int | None) -> None:
    """Refuse a checkpoint that does not suit the command, as far as its manifest shows that."""
    iteration = checkpoint.manifest.iteration
    if ckpt_step and iteration != ckpt_step:
        raise UserError(
            f"--ckpt-step {ckpt_step}: {checkpoint.path} holds iteration {iteration}; give the "
            "folder its own name back"
        )
    check_shape(checkpoint, inherit_model(checkpoint.manifest, config))
    check_data_is_named(checkpoint, config.data)
    check_imported_model(checkpoint, config.run.init_from_hf)


def _check_import_has_data(config: Config) -> None:
    """Refuse to train a published model on the demo corpus."""
    if config.run.init_from_hf and not (config.data.mock_data or config.data.paths_by_flag):
        raise UserError(
            f"this command names no data to train {config.run.init_from_hf} on; give --data-path"
        )


def _check_new_run_is_meant(folder: Path, config: Config) -> None:
    """Refuse a --load folder without a checkpoint, unless the command is meant to begin a run."""
    flags = config.checkpoint
    missing = f"--load {folder} holds no checkpoint"
    if (folder / "config.json").exists():
        raise UserError(f"{missing}; if it is a Hugging Face model, give it to --init-from-hf")
    if folder.is_symlink() and not folder.exists():
        raise UserError(f"--load {folder} is a link that leads nowhere; is its disk mounted?")
    if re.fullmatch(r"iter_\d+", folder.name):
        raise UserError(f"{missing}; the names have seven digits, as in iter_0001000")
    problem = missing_checkpoint_problem(config)
    if problem:
        raise UserError(problem)

    if saves_to_load_folder(flags):
        return
    # Later checks have better messages for --skip-train, and for a --save that holds another run.
    if config.run.skip_train or (flags.save and iterations_in(Path(flags.save))):
        return
    # Without --save, an empty folder is taken for that of a run which has not saved yet.
    if flags.save or not folder.is_dir() or any(folder.iterdir()):
        raise UserError(
            f"{missing}; check the path. For a new run, drop --load, or give it the --save folder"
        )


def _check_save_folder(flags: CheckpointConfig, start: StartState) -> None:
    """Refuse a --save folder that holds the checkpoints of another run."""
    if not flags.save:
        return
    root = Path(flags.save)
    try:
        if not holds_checkpoints(root):
            return
        if start.checkpoint and start.resumes and start.loads_from(root):
            _check_not_renamed(start.checkpoint)
            return
    except OSError as error:
        raise UserError(f"cannot use --save {root}: {error.strerror}; give a folder") from None
    and_drop = " and drop --finetune" if flags.finetune else ""
    raise UserError(
        f"--save {root} holds another run's checkpoints; to continue that run give --load {root}"
        f"{and_drop}, and for a new run give another --save"
    )


def _check_not_renamed(checkpoint: SavedCheckpoint) -> None:
    """Refuse a checkpoint under another iteration's name, which saving would set aside or prune."""
    iteration = checkpoint.manifest.iteration
    proper_path = checkpoint_path(checkpoint.path.parent, iteration)
    if CHECKPOINT_NAME.fullmatch(checkpoint.path.name) and checkpoint.path != proper_path:
        raise UserError(
            f"{checkpoint.path} holds iteration {iteration}; rename it to {proper_path.name}, or "
            "give another --save"
        )
