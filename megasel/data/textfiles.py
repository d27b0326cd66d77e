"""Opening files of raw text and reading their lines, however they were saved."""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from megasel.data.streams import DamagedStream, Input, Pipe, decompressed, peek
from megasel.errors import UserError

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
TEXT_SUFFIXES = (".txt", ".text")
PARQUET_SUFFIX = ".parquet"
PARQUET_MAGIC = b"PAR1\x15"
MAX_LINE_CHARS = 1 << 26
MAX_EXAMPLES = 5
OTHER_FORMATS = {
    b"\xfd7zXZ\0": "an xz archive",
    b"BZh91AY&SY": "a bzip2 archive",
    b"PK\x03\x04": "a zip archive or an office document",
    PARQUET_MAGIC: "a Parquet file inside an archive",
    b"ARROW1\0": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow stream, as from save_to_disk()",
    b"%PDF-": "a PDF",
    b"MMIDIDX\0": "the index of tokenized data",
    b"version https://git-lfs": "a Git LFS pointer to the data",
}


def first_few(names: Sequence[object], shown: int = 3) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(map(str, names[:shown])) + more


def format_suffix(path: Input) -> str:
    if isinstance(path, Pipe):
        return ""
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".zst")).suffix


def refuse_other_formats(path: Input, head: bytes) -> None:
    for magic, name in OTHER_FORMATS.items():
        if head.startswith(magic):
            raise UserError(
                f"{path} is {name}; give Parquet, or text or JSON Lines (plain, gzip or Zstandard)"
            )


class LineReader:
    """One pass over text files. At a line that cannot be read, it stops, or skips and counts it."""

    def __init__(self, skip_bad_lines: bool) -> None:
        self._skip_bad_lines = skip_bad_lines
        self.skipped = self._finished_bytes = 0
        self._examples: list[str] = []
        self._file: IO[bytes] | None = None

    @property
    def bytes_read(self) -> int:
        """How far reading has come in the files on disk."""
        return self._finished_bytes + (self._file.tell() if self._file else 0)

    @contextmanager
    def open(self, path: Input) -> Iterator[IO[bytes]]:
        try:
            with path.open("rb") as file:
                self._file = file if isinstance(path, Path) else None
                yield file
                self._finished_bytes += path.stat().st_size if isinstance(path, Path) else 0
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}; check the path") from None
        finally:
            self._file = None

    def report(
        self, path: Input, number: int, problem: str, remedy: str, unit: str = "line"
    ) -> None:
        message = f"{path}, {unit} {number}: {problem}"
        if not self._skip_bad_lines:
            raise UserError(f"{message}; {remedy}, or give --skip-bad-lines")
        self.skipped += 1
        if len(self._examples) < MAX_EXAMPLES:
            self._examples.append(message)

    def summary(self) -> str:
        more = "\n  ..." if self.skipped > len(self._examples) else ""
        lines = "".join(f"\n  {example}" for example in self._examples)
        return f"skipped {self.skipped:,} bad line{'s' * (self.skipped != 1)}:{lines}{more}"

    def read(self, path: Input, stream: IO[bytes]) -> Iterator[tuple[int, str]]:
        """Numbered lines with Unix ends, from plain or compressed text in any Unicode encoding."""
        number = 0
        try:
            with decompressed(stream, str(path)) as plain, _decoded(path, plain) as text:
                while line := text.readline(MAX_LINE_CHARS + 1):
                    number += 1
                    if len(line) > MAX_LINE_CHARS and line[-1] != "\n":
                        problem = f"longer than the limit of {MAX_LINE_CHARS:,} characters"
                        self.report(path, number, problem, "break it up")
                        while line and line[-1] != "\n":
                            line = text.readline(1 << 20)
                    elif "\0" in line:
                        problem = "holds a NUL byte, as binary files and unmarked UTF-16 do"
                        remedy = "save it as UTF-8 text, or as UTF-16 with a byte-order mark"
                        self.report(path, number, problem, remedy)
                    elif not is_unicode(line):
                        problem = "holds bytes that are not text in the file's encoding"
                        self.report(path, number, problem, "save it as UTF-8")
                    else:
                        yield number, line
        except UnicodeDecodeError as error:
            problem = f"not valid {error.encoding.upper()} ({error.reason})"
            if error.end < len(error.object) or error.end - error.start > 3:
                # Decoding cannot go on, so skipping would lose more than a line.
                raise UserError(f"{path} is {problem}; save it as UTF-8") from None
            self.report(path, number + 1, problem, "copy the file again")
        except DamagedStream as error:
            raise UserError(f"{path}, after line {number}: {error}; copy the file again") from None


def _decoded(path: Input, stream: IO[bytes]) -> IO[str]:
    head, stream = peek(stream)
    refuse_other_formats(path, head)
    encoding = json.detect_encoding(head)
    # Either handler turns bad bytes into lone surrogates, which stay with their line.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    return io.TextIOWrapper(stream, encoding, errors, newline=None)


def is_unicode(text: str) -> bool:
    """False if `text` holds a lone surrogate, which no tokenizer takes."""
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
