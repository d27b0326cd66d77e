"""Choosing the checkpoint to load, which is the newest one whose files match their checksums."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from megasel.checkpoint.checksums import find_damage
from megasel.checkpoint.folder import (
    CHECKPOINT_NAME,
    TRACKER,
    Warn,
    checkpoint_path,
    holds_checkpoints,
    saved_iterations,
    tracked_iteration,
)
from megasel.checkpoint.manifest import (
    MANIFEST,
    METADATA,
    DamageError,
    SavedCheckpoint,
    read_manifest,
)
from megasel.checkpoint.storage import check_metadata
from megasel.errors import UserError
from megasel.parallel.mesh import Mesh

# These limit how many damaged files, and how many iterations to choose from, a message names.
MAX_NAMED_FILES = 5
MAX_NAMED_ITERATIONS = 5

Value = TypeVar("Value")
Check = Callable[[SavedCheckpoint], None]


def on_leader(mesh: Mesh | None, function: Callable[[], Value]) -> Value:
    """Call `function` on the leader, or directly in a command that has no mesh.

    Only one rank looks at the file system in this way, so all ranks act on the same view of it.
    """
    return function() if mesh is None else mesh.on_leader(function)


def find_checkpoint(
    folder: Path, warn: Warn, mesh: Mesh | None = None, check: Check | None = None
) -> SavedCheckpoint | None:
    """Return the newest whole checkpoint in `folder`, or None if it shows no sign of one.

    With a mesh, every rank must call this. `check` may refuse a checkpoint by its manifest, before
    the time to read all its files is spent.
    """
    paths = on_leader(mesh, lambda: _candidates(folder, warn))
    return _first_undamaged(folder, paths, lambda path: _read_and_verify(path, mesh, check), warn)


def newest_readable(folder: Path) -> SavedCheckpoint | None:
    """Return the newest checkpoint in `folder` whose manifest can be read.

    Unlike `find_checkpoint`, this verifies no other file, and says nothing of what it passes over.
    """

    def read(path: Path) -> SavedCheckpoint:
        return SavedCheckpoint(path, read_manifest(path))

    def say_nothing(_warning: str) -> None:
        pass

    return _first_undamaged(folder, _candidates(folder, say_nothing), read, say_nothing)


def checkpoint_at(folder: Path, iteration: int) -> Path:
    """Return the folder that --ckpt-step names, whatever the tracker file says."""
    path = checkpoint_path(folder, iteration)
    if folder.name == path.name:
        return folder
    saved = iterations_in(folder)
    if iteration in saved:
        return path
    if not saved:
        raise UserError(
            f"--ckpt-step {iteration}: there is no {path}; give a run's --save folder to --load, "
            "or drop --ckpt-step"
        )
    by_distance = sorted(saved, key=lambda each: abs(each - iteration))
    nearest = sorted(by_distance[:MAX_NAMED_ITERATIONS])
    raise UserError(
        f"--ckpt-step {iteration}: there is no {path}; give an iteration that was saved, such as "
        f"{', '.join(map(str, nearest))}"
    )


def iterations_in(folder: Path) -> list[int]:
    """Return the iterations that `folder` has checkpoints of, newest first."""
    try:
        return saved_iterations(folder)
    except OSError as error:
        raise _unreadable(folder, error) from None


def newest_with_optimizer(folder: Path) -> int | None:
    """Return the latest iteration whose checkpoint holds the optimizer's state too."""
    for iteration in iterations_in(folder):
        with suppress(UserError):
            if read_manifest(checkpoint_path(folder, iteration)).has_optimizer:
                return iteration
    return None


def _unreadable(folder: Path, error: OSError) -> UserError:
    return UserError(f"cannot read {folder}: {error.strerror}; check the path")


def _candidates(folder: Path, warn: Warn) -> list[Path]:
    """Return the checkpoints to try, best first. `folder` may itself be one checkpoint."""
    try:
        if not holds_checkpoints(folder):
            return [folder] if _looks_like_a_checkpoint(folder) else []
        saved = saved_iterations(folder)
        tracked = tracked_iteration(folder)
    except OSError as error:
        raise _unreadable(folder, error) from None

    if tracked is None or tracked not in saved:
        return _candidates_without_tracker(folder, saved, tracked, warn)
    if tracked != saved[0]:
        warn(f"{folder / TRACKER} says {tracked}, so later checkpoints are passed over")
    return [checkpoint_path(folder, iteration) for iteration in saved if iteration <= tracked]


def _looks_like_a_checkpoint(folder: Path) -> bool:
    has_files = (folder / MANIFEST).exists() or (folder / METADATA).exists()
    return has_files or bool(CHECKPOINT_NAME.fullmatch(folder.name))


def _candidates_without_tracker(
    folder: Path, saved: list[int], tracked: int | None, warn: Warn
) -> list[Path]:
    """Return the checkpoints to try where the tracker file names none that exists."""
    if tracked is None:
        problem = f"{folder / TRACKER} is missing or holds no iteration"
    else:
        problem = f"{folder / TRACKER} names {checkpoint_path(folder, tracked)}, which is missing"

    if not saved:
        # Megatron-LM keeps converted weights there. `read_manifest` will refuse them as Megatron's.
        if (folder / "release").is_dir():
            return [folder / "release"]
        raise UserError(
            f"{problem}, and there is no other checkpoint; restore it from a copy, or use another "
            "folder"
        )
    newest = saved[0]
    if tracked is not None and tracked < newest:
        # A killed job never leaves the folder in this state, so a user meant to go back.
        raise UserError(
            f"{problem}; write an iteration that was saved into it, such as {newest}, the newest"
        )
    warn(f"{problem}; looking for the newest whole checkpoint")
    return [checkpoint_path(folder, iteration) for iteration in saved]


def _first_undamaged(
    folder: Path, paths: list[Path], read: Callable[[Path], SavedCheckpoint], warn: Warn
) -> SavedCheckpoint | None:
    """Return the first of `paths` that `read` finds undamaged. Refuse a folder that has none."""
    damage = []
    for path in paths:
        try:
            checkpoint = read(path)
        except DamageError as error:
            damage.append(str(error))
            continue
        if damage:
            warn(f"a checkpoint is damaged: {'; '.join(damage)}. Falling back to {path}")
        return checkpoint
    if damage:
        raise UserError(
            f"{folder} has no whole checkpoint: {'; '.join(damage)}. Restore the files from a "
            "copy, or use another folder"
        )
    return None


def _read_and_verify(path: Path, mesh: Mesh | None, check: Check | None) -> SavedCheckpoint:
    """Return the checkpoint at `path`, or raise DamageError if any of its files has changed."""
    checkpoint = SavedCheckpoint(path, on_leader(mesh, lambda: read_manifest(path)))
    if check:
        check(checkpoint)

    damage = _damaged_files(checkpoint, mesh)
    if damage:
        message = ", ".join(damage[:MAX_NAMED_FILES])
        if len(damage) > MAX_NAMED_FILES:
            message += f" and {len(damage) - MAX_NAMED_FILES} more"
        raise DamageError(message)
    on_leader(mesh, lambda: check_metadata(path, checkpoint.manifest.files))
    return checkpoint


def _damaged_files(checkpoint: SavedCheckpoint, mesh: Mesh | None) -> list[str]:
    """Return a message for each file that does not match its checksum, the same on every rank."""
    if mesh is None:
        return _verify_share(checkpoint, rank=0, world_size=1)
    with mesh.failing_together():
        own_damage = _verify_share(checkpoint, mesh.world.rank, mesh.world.size)
    damage = []
    for rank_damage in mesh.gather(own_damage):
        damage += rank_damage
    return damage


def _verify_share(checkpoint: SavedCheckpoint, rank: int, world_size: int) -> list[str]:
    """Return the damage to this rank's files. The files are dealt out in turn, largest first."""
    checksums = checkpoint.manifest.files
    largest_first = sorted(checksums, key=lambda name: -checksums[name].size)
    damage = []
    for name in largest_first[rank::world_size]:
        message = find_damage(checkpoint.path / name, checksums[name])
        if message:
            damage.append(message)
    return damage
