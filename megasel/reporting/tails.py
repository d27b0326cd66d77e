"""Shortening a log without losing what is cut off."""

import itertools
import os
import shutil
from pathlib import Path


def numbered(path: Path) -> Path:
    """The first of `path.1`, `path.2`, ... that is free."""
    names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def move_tail(log: Path, length: int, target: Path) -> None:
    """Move all after `length` bytes to the new file `target`, which is on disk before the cut."""
    with log.open("r+b") as source, target.open("xb") as tail:
        source.seek(length)
        shutil.copyfileobj(source, tail)
        tail.flush()
        os.fsync(tail.fileno())
        source.truncate(length)
