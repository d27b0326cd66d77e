"""Decoding text files into lines, and what happens to a line or record that cannot be used.

A record is what holds one document: a JSON object, or a row of a table.
"""

import io
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from megasel.data.files.streams import DamagedStream, Input, decompressed, peek
from megasel.data.messages import MAX_EXAMPLES, count_of
from megasel.errors import UserError

MAX_LINE_CHARS = 1 << 26
# The rest of a line that is over the limit is skipped in blocks of this size.
SKIP_BLOCK_CHARS = 1 << 20
WRONG_KEY_REMEDY = "name the right one with --json-keys (when training, --json-key)"

# Lines with their numbers, which start at 1.
NumberedLines = Iterator[tuple[int, str]]


class TextFile(NamedTuple):
    """An open text file."""

    # The first bytes after decompression. `text` still starts with them.
    head: bytes
    encoding: str
    text: io.TextIOWrapper


@contextmanager
def decode_text(path: Input, stream: IO[bytes]) -> Iterator[TextFile]:
    """Open a plain or compressed stream in UTF-8, UTF-16 or UTF-32. `path` is for messages."""
    try:
        with decompressed(stream, str(path)) as plain:
            head, plain = peek(plain)
            encoding = json.detect_encoding(head)
            # Either handler turns bad bytes into lone surrogates. Decoding then goes on, and
            # `is_unicode` finds the lines that had them.
            errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
            with io.TextIOWrapper(plain, encoding, errors, newline=None) as text:
                yield TextFile(head, encoding, text)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is {_decoding_problem(error)}; save it as UTF-8") from None
    except DamagedStream as error:
        raise UserError(f"{path}: {error}; copy the file again") from None


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open a file on disk with `decode_text`."""
    with path.open("rb") as stream, decode_text(path, stream) as file:
        yield file.text


def _decoding_problem(error: UnicodeDecodeError) -> str:
    return f"not valid {error.encoding.upper()} ({error.reason})"


def is_unicode(text: str) -> bool:
    """Return whether `text` is free of lone surrogates, which no tokenizer takes."""
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


class BadRecord(Exception):
    """A line or row cannot be used. It stops the run, unless --skip-bad-lines is given."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(problem, remedy)
        self.problem = problem
        self.remedy = remedy


class Place(NamedTuple):
    """Where a record stands. `unit` is what messages call a record, such as "line"."""

    file: str
    number: int
    unit: str


class BadLines:
    """Stops one pass over the input at its first bad line, or counts the lines that it skips."""

    def __init__(self, skip: bool) -> None:
        self._skip = skip
        self.skipped = 0
        self._examples: list[str] = []

    def report(
        self, path: Input | str, number: int, problem: str, remedy: str, unit: str = "line"
    ) -> None:
        """Raise `UserError` for a bad line, or count it if bad lines are skipped."""
        message = f"{path}, {unit} {number}: {problem}"
        if not self._skip:
            raise UserError(f"{message}; {remedy}, or give --skip-bad-lines")
        self.skipped += 1
        if len(self._examples) < MAX_EXAMPLES:
            self._examples.append(message)

    def summary(self) -> str:
        """Return a notice that counts the skipped lines and shows the first few."""
        lines = [f"skipped {count_of(self.skipped, 'bad line')}:", *self._examples]
        if self.skipped > len(self._examples):
            lines.append("...")
        return "\n  ".join(lines)


def read_lines(path: Input, text: IO[str], bad_lines: BadLines) -> NumberedLines:
    """Yield the lines that are text, and report the others to `bad_lines`."""
    number = 0
    try:
        while line := text.readline(MAX_LINE_CHARS + 1):
            number += 1
            if len(line) > MAX_LINE_CHARS and line[-1] != "\n":
                problem = f"longer than the limit of {MAX_LINE_CHARS:,} characters"
                bad_lines.report(path, number, problem, "break it up")
                while line and line[-1] != "\n":
                    line = text.readline(SKIP_BLOCK_CHARS)
            elif "\0" in line:
                problem = "holds a NUL byte, as binary files and unmarked UTF-16 do"
                remedy = "save it as UTF-8 text, or as UTF-16 with a byte-order mark"
                bad_lines.report(path, number, problem, remedy)
            elif not is_unicode(line):
                problem = "holds bytes that are not text in the file's encoding"
                bad_lines.report(path, number, problem, "save it as UTF-8")
            else:
                yield number, line
    except UnicodeDecodeError as error:
        # Decoding cannot go on after an error. So it counts as one bad line only if the file ends
        # in the middle of a character, which takes up to four bytes.
        is_cut_off = error.end >= len(error.object) and error.end - error.start < 4
        if not is_cut_off:
            raise
        bad_lines.report(path, number + 1, _decoding_problem(error), "copy the file again")


# Without --sft, records of chat data get a clear error. They are never skipped.

# These fields usually hold a list of turns.
TURN_LIST_FIELDS = ("messages", "conversations", "conversation")
# These are the fields of one turn, in the layouts of OpenAI, ShareGPT and Gemini.
TURN_FIELDS = (("role", "content"), ("from", "value"), ("role", "parts"))
# A record is chat data if it has all the fields of one of these layouts.
CHAT_LAYOUTS = (
    *((field,) for field in TURN_LIST_FIELDS),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("prompt", "chosen"),
    ("instruction", "output"),
    ("instruction", "response"),
    *TURN_FIELDS,
)


def chat_columns(names: Collection[str]) -> tuple[str, ...]:
    """Return the columns that make a table chat data, or none if it is not."""
    for layout in CHAT_LAYOUTS:
        if all(field in names for field in layout):
            return layout
    return ()


def chat_fields(record: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the fields that make a JSON object chat data. A list of turns may have any name."""
    for name, value in record.items():
        if isinstance(value, list) and value and _is_turn(value[0]):
            return (name,)
    return chat_columns([name for name, value in record.items() if isinstance(value, str | list)])


def _is_turn(value: object) -> bool:
    return isinstance(value, dict) and any(set(fields) <= value.keys() for fields in TURN_FIELDS)


def chat_data_error(path: Input, fields: tuple[str, ...], key: str) -> UserError:
    """Return the error for a file that has conversations in `fields`, and no text under `key`."""
    return UserError(
        f"{path} holds chat data (conversations in {' and '.join(map(repr, fields))}); to train on "
        "the assistant's turns, give --sft. To train on every turn as plain text, write each "
        f"conversation as one string under {key!r}"
    )
