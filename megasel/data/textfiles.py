"""Finding files of raw text and reading their lines, however they were saved."""

import gzip
import io
import json
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from megasel.errors import UserError

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
TEXT_SUFFIXES = (".txt", ".text")
MAX_LINE_CHARS = 1 << 26
MAX_EXAMPLES = 5
GZIP_MAGIC = b"\x1f\x8b"
OTHER_FORMATS = {
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    b"\xfd7zXZ\0": "an xz archive",
    b"BZh91AY&SY": "a bzip2 archive",
    b"PK\x03\x04": "a zip archive or an office document",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF",
    b"MMIDIDX\0": "the index of tokenized data",
    b"version https://git-lfs": "a Git LFS pointer to the data",
}


def first_few(names: Sequence[object], shown: int = 3) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(map(str, names[:shown])) + more


def format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_text_files(names: Sequence[str], log: Callable[[str], None]) -> list[Path]:
    """The named files in the given order, with each folder's text files in order of name."""
    files = []
    for path in map(Path, names):
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where this says no)
            files += _files_in(path, log)
        elif os.path.isfile(path):  # noqa: PTH113
            files.append(path)
        else:
            remedy = (
                "leave a pattern unquoted, for the shell" if "*" in path.name else "check the path"
            )
            raise UserError(f"{path} is not a regular file or a folder; {remedy}")
    if empty := [path for path in files if path.is_file() and not path.stat().st_size]:
        log(f"{empty[0]} is empty" + f", as are {len(empty) - 1} more" * (len(empty) > 1))
    return files


def _files_in(folder: Path, log: Callable[[str], None]) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise UserError(f"cannot list {error.filename}: {error.strerror}; check its permissions")

    found = []
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if Path(parent).resolve() in visited:
            raise UserError(f"{parent} leads to a folder that is read already; remove the link")
        visited.add(Path(parent).resolve())
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    suffixes = TEXT_SUFFIXES + JSON_SUFFIXES
    files = sorted(path for path in found if format_suffix(path) in suffixes)
    others = sorted(set(found) - set(files))
    if not files:
        indexes = [path.with_suffix("") for path in others if path.suffix == ".idx"]
        remedy = f"for tokenized data give a prefix, such as {indexes[0]}" if indexes else None
        raise UserError(
            f"{folder} holds no file that ends in {', '.join(suffixes)} (or in those and .gz); "
            f"{remedy or 'name the files themselves'}"
        )
    if others:
        shown = first_few([path.relative_to(folder) for path in others], MAX_EXAMPLES)
        log(
            f"left out {len(others)} of the files in {folder} for their endings ({shown}); "
            "name them to include them"
        )
    return files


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
        current = self._file.tell() if self._file and not self._file.closed else 0
        return self._finished_bytes + current

    def report(self, path: Path, line: int, problem: str, remedy: str) -> None:
        message = f"{path}, line {line}: {problem}"
        if not self._skip_bad_lines:
            raise UserError(f"{message}; {remedy}, or give --skip-bad-lines")
        self.skipped += 1
        if len(self._examples) < MAX_EXAMPLES:
            self._examples.append(message)

    def summary(self) -> str:
        more = "\n  ..." if self.skipped > len(self._examples) else ""
        lines = "".join(f"\n  {example}" for example in self._examples)
        return f"skipped {self.skipped:,} bad line{'s' * (self.skipped != 1)}:{lines}{more}"

    def read(self, path: Path) -> Iterator[tuple[int, str]]:
        """Numbered lines with Unix ends, from a plain or gzip file in any Unicode encoding."""
        number = 0
        try:
            with path.open("rb") as self._file, _decoded(path, self._file) as text:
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
                self._finished_bytes += self._file.tell()
        except UnicodeDecodeError as error:
            problem = f"not valid {error.encoding.upper()} ({error.reason})"
            if error.end < len(error.object) or error.end - error.start > 3:
                # Decoding cannot go on, so skipping would lose more than a line.
                raise UserError(f"{path} is {problem}; save it as UTF-8") from None
            self.report(path, number + 1, problem, "copy the file again")
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(
                f"{path}, after line {number}: the gzip data is cut off or damaged "
                f"({error}); copy the file again"
            ) from None
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}; check the path") from None


def _decoded(path: Path, file: IO[bytes]) -> IO[str]:
    is_gzip = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
    file.seek(0)
    stream: Any = gzip.GzipFile(fileobj=file) if is_gzip else file
    head = stream.read(64)
    stream.seek(0)
    for magic, name in OTHER_FORMATS.items():
        if head.startswith(magic):
            raise UserError(f"{path} is {name}; give text or JSON Lines, plain or gzip")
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
