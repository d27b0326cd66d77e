"""File permissions that keep what megasel writes no more readable than what it was made from.

Tokenized text, checkpoints and exports can reveal the data behind them. So whoever cannot read
all the source files is not allowed to read the result either.
"""

import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class _ModeBits(NamedTuple):
    """The bits of a file's mode that give one right to its group and to everyone else."""

    group: int
    others: int


_READ_FILE = _ModeBits(group=stat.S_IRGRP, others=stat.S_IROTH)
_ENTER_FOLDER = _ModeBits(group=stat.S_IXGRP, others=stat.S_IXOTH)


def restrict(derived: Path, sources: Iterable[Path]) -> None:
    """Close the file or folder `derived` to all who cannot read every file in `sources`.

    Call it before writing the contents. It never gives a right that the umask withheld.
    """
    restrict_to(derived, groups_needed(derived, sources))


def groups_needed(derived: Path, sources: Iterable[Path]) -> set[int | None]:
    """Return the ids of the groups that a user must be in to read all of `sources`.

    The set is empty if everyone can read them. It holds None if only the owner can.
    """
    groups: set[int | None] = set()
    # A folder above `derived` protects it as much as it protects a source, so it needs no check.
    known_folders = set(derived.resolve().parents)
    for source in map(Path.resolve, sources):
        folders = [folder for folder in source.parents if folder not in known_folders]
        known_folders.update(folders)
        if not source.is_file():
            groups.add(None)  # A pipe does not tell where its bytes come from.
            continue
        groups |= _groups_needed_for(source, _READ_FILE)
        for folder in folders:
            groups |= _groups_needed_for(folder, _ENTER_FOLDER)
    return groups


def restrict_to(derived: Path, groups: set[int | None]) -> None:
    """Close `derived` to all who are not in each of `groups`, which `groups_needed` returned.

    This is the second half of `restrict`, for a file that is written when its sources may be gone.
    """
    if not groups:
        return
    bits_to_clear = stat.S_IRWXO
    if not _give_to_single_group(derived, groups):
        bits_to_clear |= stat.S_IRWXG
    mode = stat.S_IMODE(derived.stat().st_mode)
    if mode & bits_to_clear:
        derived.chmod(mode & ~bits_to_clear)


def _groups_needed_for(path: Path, right: _ModeBits) -> set[int | None]:
    """Return the groups that a user must be in to have `right` on this one path."""
    status = path.stat()
    if not status.st_mode & right.group:
        return {None}
    if not status.st_mode & right.others:
        return {status.st_gid}
    return set()


def _give_to_single_group(derived: Path, groups: set[int | None]) -> bool:
    """Give `derived` to the group in `groups`, if there is just one. Return whether that worked."""
    group, *others = groups
    if group is None or others:
        return False
    try:
        if derived.stat().st_gid != group:
            os.chown(derived, -1, group)
    except OSError:
        return False
    return True
