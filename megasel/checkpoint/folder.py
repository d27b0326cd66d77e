"""The --save folder: the names in it, and how checkpoints are added and removed.

As in Megatron, each checkpoint is a folder such as `iter_0000100`, and a tracker file holds the
iteration to resume from.

A job may be killed at any moment, so every change takes effect through an atomic rename. A folder
is called `iter_*` only while it is complete. While it is being written or removed, it is called
`partial_iter_*`, which nothing reads.
"""

import itertools
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from megasel.checkpoint.checksums import write_file

TRACKER = "latest_checkpointed_iteration.txt"
# A new tracker is written under this name, and then renamed.
NEXT_TRACKER = TRACKER + ".next"
PARTIAL_PREFIX = "partial_"
# A run that goes back to an earlier checkpoint gives the later ones this prefix.
SET_ASIDE_PREFIX = "set_aside_"
CHECKPOINT_NAME = re.compile(r"iter_(\d{7}|[1-9]\d{7,})", re.ASCII)

# A function that shows a warning to the user.
Warn = Callable[[str], None]


def checkpoint_path(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def partial_path(checkpoint: Path) -> Path:
    """Return the path that `checkpoint` has while it is being written or removed."""
    return checkpoint.with_name(PARTIAL_PREFIX + checkpoint.name)


def saved_iterations(root: Path) -> list[int]:
    """Return the iterations that have a checkpoint in `root`, newest first."""
    if not root.exists():
        return []
    matches = (CHECKPOINT_NAME.fullmatch(path.name) for path in root.iterdir())
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def holds_checkpoints(root: Path) -> bool:
    """Return whether `root` has a checkpoint, or a tracker that shows that it once had one."""
    return bool(saved_iterations(root)) or (root / TRACKER).exists()


def tracked_iteration(root: Path) -> int | None:
    """Return the iteration that the tracker names, or was about to name when its job was killed."""
    upcoming = _read_iteration(root / NEXT_TRACKER)
    if upcoming is not None and checkpoint_path(root, upcoming).exists():
        return upcoming
    return _read_iteration(root / TRACKER)


def _read_iteration(tracker: Path) -> int | None:
    """Return the number in a tracker file, or None if the file is missing or holds no number."""
    try:
        return int(tracker.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def publish(root: Path, iteration: int) -> None:
    """Give a fully written partial folder its final name, and point the tracker at it."""
    checkpoint = checkpoint_path(root, iteration)
    sync_folder(partial_path(checkpoint))
    # The next tracker is written before the rename. Otherwise a kill could leave a tracker that
    # lags behind, which would look like one that a user has set back.
    write_file(root / NEXT_TRACKER, str(iteration).encode())
    partial_path(checkpoint).rename(checkpoint)
    sync_folder(root)
    (root / NEXT_TRACKER).replace(root / TRACKER)
    sync_folder(root)


def prune(root: Path, keep: int, resumable: int | None, say: Callable[[str], None]) -> None:
    """Remove all but the newest `keep` checkpoints.

    Call this right after `publish`, when the newest is known to be complete. `resumable` is the
    latest iteration whose checkpoint has the optimizer's state, and that one always stays.
    """
    for iteration in saved_iterations(root)[keep:]:
        checkpoint = checkpoint_path(root, iteration)
        if iteration == resumable:
            say(f"also keeping {checkpoint}, since no later checkpoint has the optimizer's state")
        else:
            partial = checkpoint.rename(partial_path(checkpoint))
            _remove(partial)


def rewind(root: Path, iteration: int, warn: Warn) -> None:
    """Set aside every checkpoint after `iteration`, and point the tracker at the newest other.

    Call this only when a new checkpoint is ready to be published, so that a job which stores
    nothing leaves the folder as it was.
    """
    saved = saved_iterations(root)
    remaining = [each for each in saved if each <= iteration]
    _set_tracker(root, max(remaining, default=None))
    for later in saved:
        if later > iteration:
            _set_aside(checkpoint_path(root, later), warn)


def _set_tracker(root: Path, iteration: int | None) -> None:
    """Make the tracker name `iteration`, and drop any next tracker that a kill has left.

    `iteration` is None for a run that was loaded from elsewhere, and so has no checkpoint here.
    """
    if _read_iteration(root / TRACKER) != iteration:
        if iteration is None:
            (root / TRACKER).unlink()
        else:
            write_file(root / NEXT_TRACKER, str(iteration).encode())
            (root / NEXT_TRACKER).replace(root / TRACKER)
    (root / NEXT_TRACKER).unlink(missing_ok=True)


def _set_aside(checkpoint: Path, warn: Warn) -> None:
    """Move `checkpoint` to the first free name of the form `set_aside_iter_*.NUMBER`."""
    for number in itertools.count(1):
        target = checkpoint.with_name(f"{SET_ASIDE_PREFIX}{checkpoint.name}.{number}")
        if not target.exists():
            break
    checkpoint.rename(target)
    warn(f"moved {checkpoint} to {target.name}, out of this run's way; delete it when you like")


def clear_leftovers(root: Path) -> None:
    """Remove the partial folders that killed jobs have left."""
    for leftover in root.glob(f"{PARTIAL_PREFIX}iter_*"):
        _remove(leftover)


def _remove(path: Path) -> None:
    """Remove a folder. If it is a link to a folder, remove only the link."""
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path)


def sync_folder(path: Path) -> None:
    """Make the names in a folder durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        pass  # Some network file systems cannot sync a folder, and do not need to.
    finally:
        os.close(descriptor)
