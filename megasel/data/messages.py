"""Helpers for the notices and errors that name files and datasets."""

from collections.abc import Callable, Sequence

# A function that shows one line to the user.
Log = Callable[[str], None]
# A notice about skipped lines or files names at most this many of them.
MAX_EXAMPLES = 5


def log_nothing(line: str) -> None:
    """Serve as the `Log` where no notice is wanted."""


def first_few(names: Sequence[object], shown: int = 3) -> str:
    """Return the first names and a count of the rest, as in "a, b, c and 4 more"."""
    listed = ", ".join(map(str, names[:shown]))
    if len(names) > shown:
        return f"{listed} and {len(names) - shown} more"
    return listed


def count_of(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 file" or "2,000 files"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
