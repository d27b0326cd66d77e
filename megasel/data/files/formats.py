"""Guessing the format of a file from its name and its first bytes.

The guesses come in three steps, since each needs the file opened a little further:

1. `guess_columnar_format` looks at the bytes on disk.
2. `guess_text_format` looks at the start of the text, after decompression and decoding.
3. `looks_like_json_lines` looks at the first lines, if the text is to be read line by line.

Another guess would give users other tokens, so any change here needs a new `TEXT_VERSION`.
"""

import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from megasel.data.files.json_records import is_json_object
from megasel.data.files.names import (
    ARROW_SUFFIXES,
    JSON_SUFFIXES,
    PARQUET_SUFFIX,
    TABLE_SUFFIXES,
    TEXT_SUFFIXES,
)
from megasel.data.files.streams import Input, Pipe, input_suffix
from megasel.data.files.tables import (
    ARROW_FILE_MAGIC,
    ARROW_STREAM_MAGIC,
    PARQUET_MAGIC,
    looks_like_csv_header,
)
from megasel.data.files.textfiles import TextFile
from megasel.errors import UserError


class Format(Enum):
    """How a file holds its documents."""

    PARQUET = auto()
    ARROW = auto()
    # CSV or TSV.
    CSV = auto()
    # JSON that is not laid out in lines, such as an array of objects.
    JSON = auto()
    # JSON Lines or plain text.
    LINES = auto()


class UnreadableFormat(NamedTuple):
    """A format that megasel recognises only to refuse it."""

    magic: bytes
    description: str
    remedy: str


OTHER_FORMAT_REMEDY = "give text, JSON, CSV, TSV, Parquet or Arrow"
UNREADABLE_FORMATS = (
    UnreadableFormat(
        b"PK\x03\x04", "a zip archive or an office document", "unpack it, or save it as CSV or text"
    ),
    UnreadableFormat(b"7z\xbc\xaf\x27\x1c", "a 7z archive", "unpack it"),
    UnreadableFormat(b"Rar!\x1a\x07", "a RAR archive", "unpack it"),
    UnreadableFormat(b"\x04\x22\x4d\x18", "packed with LZ4", "unpack it"),
    # These three are readable on disk, so they are refused only after decompression.
    UnreadableFormat(PARQUET_MAGIC, "a Parquet file inside an archive", "unpack it"),
    UnreadableFormat(ARROW_FILE_MAGIC, "an Arrow file inside an archive", "unpack it"),
    UnreadableFormat(ARROW_STREAM_MAGIC, "an Arrow stream inside an archive", "unpack it"),
    UnreadableFormat(b"%PDF-", "a PDF", OTHER_FORMAT_REMEDY),
    UnreadableFormat(b"SQLite format 3\0", "an SQLite database", OTHER_FORMAT_REMEDY),
    UnreadableFormat(b"MMIDIDX\0", "the index of tokenized data", OTHER_FORMAT_REMEDY),
    UnreadableFormat(
        b"version https://git-lfs", "a Git LFS pointer to the data", "fetch that with git lfs pull"
    ),
)
TAR_MAGIC = (b"ustar\0", b"ustar  \0")
TAR_MAGIC_OFFSET = 257

# These match the start of a file's text.
STARTS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
ARRAY_OF_OBJECTS = re.compile(r'\[\s*\{\s*"[^"\n]*"\s*:')
ANY_ARRAY = re.compile(r'\[\s*([]["{]|$)')
MULTILINE_OBJECT = re.compile(r'\{[ \t]*[\r\n]\s*"[^"\n]*"\s*:')
# `looks_like_json_lines` judges by this many lines that are not blank.
LINES_TO_JUDGE = 3


def refuse_unreadable_format(path: Input, head: bytes) -> None:
    """Refuse a file that starts like an archive, a PDF or another format that holds no text."""
    for unreadable in UNREADABLE_FORMATS:
        if head.startswith(unreadable.magic):
            raise UserError(f"{path} is {unreadable.description}; {unreadable.remedy}")


def guess_columnar_format(path: Input, head: bytes) -> Format | None:
    """Return `PARQUET` or `ARROW`, or None if the file is to be decoded as text."""
    if head.startswith(PARQUET_MAGIC):
        return Format.PARQUET
    if head.startswith((ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC)):
        return Format.ARROW
    refuse_unreadable_format(path, head)
    name = path.name.lower()
    if name.endswith(ARROW_SUFFIXES):
        return Format.ARROW
    if name.endswith(PARQUET_SUFFIX):
        return Format.PARQUET
    return None


def guess_text_format(path: Input, file: TextFile, keys: Sequence[str]) -> Format:
    """Return `CSV`, `JSON` or `LINES`. A table with another suffix is known by its `keys`."""
    if file.head.startswith(TAR_MAGIC, TAR_MAGIC_OFFSET):
        raise UserError(f"{path} is a tar archive; unpack it, and give the folder")
    suffix = input_suffix(path)
    if suffix in TABLE_SUFFIXES:
        return Format.CSV
    start = file.head.decode(file.encoding, "replace").lstrip()
    if ARRAY_OF_OBJECTS.match(start):
        return Format.JSON
    if MULTILINE_OBJECT.match(start) and suffix not in TEXT_SUFFIXES:
        return Format.JSON
    if suffix in JSON_SUFFIXES:
        return Format.JSON if ANY_ARRAY.match(start) else Format.LINES
    if start and looks_like_csv_header(start.splitlines()[0], keys):
        return Format.CSV
    return Format.LINES


def looks_like_json_lines(path: Input, first_lines: Sequence[str]) -> bool:
    """Return whether the first lines that are not blank show JSON Lines, and not plain text."""
    # A pipe has no suffix to say that broken JSON is not plain text, so its start must do.
    if isinstance(path, Pipe):
        start = "".join(line[:100] for line in first_lines)
        if STARTS_LIKE_JSON.match(start):
            return True
    if first_lines and is_json_object(first_lines[0]):
        return True
    # A shard that was cut by size starts with half a record.
    return len(first_lines) == LINES_TO_JUDGE and all(map(is_json_object, first_lines[1:]))
