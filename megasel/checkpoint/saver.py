"""Saving a checkpoint, either at once or from a background thread.

Every rank writes its blocks into a partial folder. The leader, rank 0, then adds the tokenizer and
the manifest, gives the folder its final name, and removes old checkpoints.
"""

import dataclasses
import math
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megasel.access import groups_needed, restrict_to
from megasel.checkpoint import folder
from megasel.checkpoint.blocks import Block, StagingBuffer
from megasel.checkpoint.checksums import Checksum, write_file
from megasel.checkpoint.finding import newest_with_optimizer
from megasel.checkpoint.manifest import TOKENIZER_FOLDER, Manifest, write_manifest
from megasel.checkpoint.storage import write_blocks
from megasel.data.tokenizers import Tokenizer
from megasel.errors import UserError
from megasel.sizes import format_size


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """What one rank saves of one iteration."""

    iteration: int
    blocks: Sequence[Block]
    tokenizer: Tokenizer
    # Making the manifest reads from the dataset, so it is left to the leader, and to the
    # background thread if there is one.
    make_manifest: Callable[[], Manifest]
    # This is False while the run may be diverging, since older checkpoints may then be its only
    # good ones.
    may_prune: bool = True


class Saver:
    """Saves a job's checkpoints to the folder `root`. Every rank must make the same calls."""

    def __init__(
        self,
        root: Path,
        start_iteration: int,
        keep: int | None,
        staging: StagingBuffer | None,
        timeout: timedelta,
        say: Callable[[str], None],
        sources: Sequence[Path] = (),
    ) -> None:
        """Prepare to save for a job that starts after `start_iteration`.

        Later checkpoints are set aside once the first new one is on disk. Only the newest `keep`
        are kept, if that is given. With `staging`, saves can run in the background.
        Checkpoints are readable only by those who can read all the files in `sources`.
        """
        self._root = root
        self._keep = keep
        self._staging = staging
        self._say = say
        self._reader_groups = groups_needed(folder.checkpoint_path(root, start_iteration), sources)
        # This becomes None once the later checkpoints have been set aside.
        self._rewind_to: int | None = start_iteration
        # Saving has a process group of its own, because collectives from two threads on one group
        # would cross and hang.
        self._group = dist.new_group(backend="gloo", timeout=timeout)
        self._is_leader = dist.get_rank() == 0
        self._thread: threading.Thread | None = None
        self._background_error: BaseException | None = None

    @property
    def has_failed(self) -> bool:
        """Whether a background save has failed. Ranks learn this at different moments."""
        return self._background_error is not None

    def save(self, snapshot: Snapshot, in_background: bool = True) -> None:
        """Save `snapshot`, after waiting for the previous save.

        A background save returns as soon as the blocks are copied to the staging buffer.
        """
        self.wait()
        if self._staging is None or not in_background:
            self._write(snapshot)
            return
        staged = dataclasses.replace(snapshot, blocks=self._staging.copy(snapshot.blocks))
        self._thread = threading.Thread(
            target=self._write_in_background, args=(staged,), name="megasel-saver", daemon=True
        )
        self._thread.start()

    def wait(self) -> None:
        """Wait until the background save is published, or raise the error that stopped it."""
        if self._thread:
            self._thread.join()
        self._thread = None
        error = self._background_error
        self._background_error = None
        if error:
            raise error

    def close(self) -> None:
        """Finish a save that is under way, which is worth doing even if training has failed."""
        if self._thread:
            self._thread.join()
        if self._staging:
            self._staging.close()

    def _write_in_background(self, snapshot: Snapshot) -> None:
        try:
            self._write(snapshot)
        except BaseException as error:
            self._background_error = error

    def _write(self, snapshot: Snapshot) -> None:
        """Write and publish a checkpoint, or raise the same UserError on every rank."""
        start_time = time.perf_counter()
        checkpoint = folder.checkpoint_path(self._root, snapshot.iteration)
        partial = folder.partial_path(checkpoint)
        # No rank may write before the leader has restricted the folder. The check for non-finite
        # values is a collective, so it makes the other ranks wait for that.
        self._restrict_access(partial)
        self._refuse_non_finite_values(snapshot, partial)
        problem = None
        try:
            checksums: dict[str, Checksum] = {}
            own_checksums = write_blocks(partial, snapshot.blocks, self._group)
            for rank_checksums in self._all_gather(own_checksums):
                checksums |= rank_checksums
            if self._is_leader:
                _write_tokenizer_and_manifest(partial, snapshot, checksums)
                self._set_aside_later_checkpoints()
                folder.publish(self._root, snapshot.iteration)
                size = format_size(sum(checksum.size for checksum in checksums.values()))
                seconds = time.perf_counter() - start_time
                self._say(f"saved {checkpoint} ({size} in {seconds:.1f} s)")
                if snapshot.may_prune:
                    self._prune()
        except (OSError, UserError) as error:
            problem = getattr(error, "strerror", None) or str(error)
            self._discard(partial)
        # No rank may exit before the leader is done, or the launcher might stop the leader.
        leaders_problem = self._all_gather(problem)[0]
        if leaders_problem:
            raise UserError(
                f"cannot save {checkpoint}: {leaders_problem}. Earlier checkpoints are untouched; "
                "make room or repair the folder, and start again to resume from the last one"
            )

    def _restrict_access(self, partial: Path) -> None:
        """Create the folder with the permissions that the run's source files call for."""
        if self._is_leader and self._reader_groups:
            # If the folder cannot be made, writing the blocks fails too, and reports it.
            with suppress(OSError):
                partial.mkdir(exist_ok=True)
                restrict_to(partial, self._reader_groups)

    def _refuse_non_finite_values(self, snapshot: Snapshot, partial: Path) -> None:
        """Raise UserError on every rank if any rank's blocks hold a NaN or an infinity."""
        for key in self._all_gather(_first_non_finite_key(snapshot.blocks)):
            if key:
                self._discard(partial)
                raise UserError(
                    f"iteration {snapshot.iteration} was not saved, since {key} holds values that "
                    "are not finite. Earlier checkpoints are untouched; resume from one with a "
                    "lower --lr"
                )

    def _discard(self, partial: Path) -> None:
        if self._is_leader:
            shutil.rmtree(partial, ignore_errors=True)

    def _all_gather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, in the order of the ranks."""
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, group=self._group)
        return values

    def _set_aside_later_checkpoints(self) -> None:
        """At the job's first save, move the checkpoints that are later than its start."""
        if self._rewind_to is not None:
            folder.rewind(self._root, self._rewind_to, self._warn)
            self._rewind_to = None

    def _prune(self) -> None:
        """Remove old checkpoints. A failure is only a warning, since the new one is saved."""
        if not self._keep:
            return
        try:
            folder.prune(self._root, self._keep, newest_with_optimizer(self._root), self._say)
        except OSError as error:
            self._warn(f"cannot remove the old {error.filename}: {error.strerror}")

    def _warn(self, text: str) -> None:
        self._say(f"warning: {text}")


def _first_non_finite_key(blocks: Sequence[Block]) -> str | None:
    """Return the key of the first block that holds a NaN or an infinity, if any does."""
    for block in blocks:
        # aminmax passes a NaN on, reads the block once, and unlike `isfinite` allocates no mask.
        if not all(math.isfinite(bound) for bound in block.tensor.aminmax()):
            return block.key
    return None


def _write_tokenizer_and_manifest(
    partial: Path, snapshot: Snapshot, tensor_checksums: dict[str, Checksum]
) -> None:
    """Complete a checkpoint whose tensors are written. The manifest lists every file's checksum."""
    checksums = dict(tensor_checksums)
    tokenizer_folder = partial / TOKENIZER_FOLDER
    for name, data in snapshot.tokenizer.files.items():
        tokenizer_folder.mkdir(exist_ok=True)
        checksums[f"{TOKENIZER_FOLDER}/{name}"] = write_file(tokenizer_folder / name, data)
        folder.sync_folder(tokenizer_folder)
    write_manifest(partial, dataclasses.replace(snapshot.make_manifest(), files=checksums))
