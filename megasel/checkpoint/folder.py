"""The --save folder, in Megatron's convention, changed only in steps that a kill cannot split.

A folder is called `iter_*` only while it is whole. Before that, and while it is being removed,
it is called `partial_*`, which nothing reads.
"""

import itertools
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from megasel.checkpoint.checksums import write_file

TRACKER = "latest_checkpointed_iteration.txt"
NEXT_TRACKER = TRACKER + ".next"
PARTIAL = "partial_"
SET_ASIDE = "set_aside_"
CHECKPOINT_NAME = re.compile(r"iter_(\d{7}|[1-9]\d{7,})", re.ASCII)

Warn = Callable[[str], None]


def checkpoint_path(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def partial_path(checkpoint: Path) -> Path:
    return checkpoint.with_name(PARTIAL + checkpoint.name)


def saved_iterations(root: Path) -> list[int]:
    """Newest first."""
    matches = (CHECKPOINT_NAME.fullmatch(p.name) for p in root.iterdir()) if root.exists() else ()
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def holds_checkpoints(root: Path) -> bool:
    return bool(saved_iterations(root)) or (root / TRACKER).exists()


def tracked_iteration(root: Path) -> int | None:
    """What the tracker says, or was about to say when its job was killed."""
    upcoming = _read_number(root / NEXT_TRACKER)
    if upcoming is not None and checkpoint_path(root, upcoming).exists():
        return upcoming
    return _read_number(root / TRACKER)


def _read_number(path: Path) -> int | None:
    try:
        return int(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def publish(root: Path, iteration: int) -> None:
    """Give the complete partial folder its name, and point the tracker at it."""
    checkpoint = checkpoint_path(root, iteration)
    sync_folder(partial_path(checkpoint))
    # Written first, so that a tracker which lags behind can be told from one that a user set back.
    write_file(root / NEXT_TRACKER, str(iteration).encode())
    partial_path(checkpoint).rename(checkpoint)
    sync_folder(root)
    (root / NEXT_TRACKER).replace(root / TRACKER)
    sync_folder(root)


def prune(root: Path, keep: int, resumable: int | None, say: Warn) -> None:
    """Call this right after `publish`, so that the newest is known to be whole.

    `resumable`, the latest iteration with an optimizer's state, always stays.
    """
    for iteration in saved_iterations(root)[keep:]:
        checkpoint = checkpoint_path(root, iteration)
        if iteration == resumable:
            say(f"also keeping {checkpoint}, since no later checkpoint has the optimizer's state")
        else:
            _remove(checkpoint.rename(partial_path(checkpoint)))


def rewind(root: Path, iteration: int, warn: Warn) -> None:
    """Leave no checkpoint later than `iteration`. Call this only with a new one to publish."""
    # A run that was loaded from elsewhere has no checkpoint here that the tracker could name.
    latest = next((each for each in saved_iterations(root) if each <= iteration), None)
    tracked = _read_number(root / TRACKER)
    if latest is None and tracked is not None:
        (root / TRACKER).unlink()
    elif tracked != latest:
        write_file(root / NEXT_TRACKER, str(latest).encode())
        (root / NEXT_TRACKER).replace(root / TRACKER)
    (root / NEXT_TRACKER).unlink(missing_ok=True)
    for later in (checkpoint_path(root, i) for i in saved_iterations(root) if i > iteration):
        names = (root / f"{SET_ASIDE}{later.name}.{n}" for n in itertools.count(1))
        moved = later.rename(next(name for name in names if not name.exists()))
        warn(f"moved {later} to {moved.name}, out of this run's way; delete it when you like")


def clear_leftovers(root: Path) -> None:
    """Remove what killed saves left."""
    for leftover in root.glob(f"{PARTIAL}iter_*"):
        _remove(leftover)


def _remove(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        pass  # Some network file systems cannot sync a folder, and do not need to.
    finally:
        os.close(descriptor)
