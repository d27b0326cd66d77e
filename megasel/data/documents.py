"""Reading documents from plain text, JSON Lines and Parquet."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import IO, Any

from megasel.config.data import TextDocuments
from megasel.data.parquet import RIGHT_KEY, read_rows
from megasel.data.pieces import Piece, cut_into_pieces
from megasel.data.streams import Input, Pipe, peek
from megasel.data.textfiles import (
    JSON_SUFFIXES,
    PARQUET_MAGIC,
    PARQUET_SUFFIX,
    LineReader,
    first_few,
    format_suffix,
    is_unicode,
    refuse_other_formats,
)
from megasel.errors import UserError

# Covers reading, cutting and encoding: raise it when the same file would give other tokens.
TEXT_VERSION = 1
MAX_NESTING = 256
# Parsed, a character of numbers and brackets takes up to 30 bytes.
MAX_CHARS_OUTSIDE_STRINGS = 1 << 24
STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
BRACKET = re.compile(r"[][{}]")
# Text without blank lines must still give --split something to divide.
MAX_PARAGRAPH_CHARS = 8192
ARRAY_OF_RECORDS = re.compile(r"\s*\[\s*(\{|$)")
START_OF_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
FITTING_TOKENIZER = "give the tokenizer that fits it"
JSON_TYPES = {type(None): "null", bool: "true or false", float: "a number", list: "a list"}
# Raw tabs in strings are harmless, and integers are never used, however long.
DECODER = json.JSONDecoder(strict=False, parse_int=float)

Lines = Iterator[tuple[int, str]]
# Says why a tokenizer cannot take some texts, if so.
Refusal = Callable[[Sequence[str]], str | None]
# A document, or a piece of one, for each key.
Passage = tuple[Piece, ...]


@dataclass
class DocumentReader:
    """The documents of `files` in order, as a stream of passages."""

    files: Sequence[Input]
    keys: Sequence[str]
    skip_bad_lines: bool
    text_documents: TextDocuments = "file"

    def passages(self, refusal: Refusal = lambda _: None) -> Iterator[Passage]:
        """`lines` then tells of this pass."""
        self.lines = LineReader(self.skip_bad_lines)
        for path in self.files:
            with self.lines.open(path) as file:
                head, stream = peek(file)
                if _is_parquet(path, head):
                    yield from self._read_parquet(path, file, refusal)
                else:
                    yield from self._read(path, self.lines.read(path, stream), refusal)

    def nothing_to_read(self) -> UserError:
        skipped = f"; {self.lines.summary()}" if self.lines.skipped else ""
        return UserError(f"found no text in {first_few(self.files, 1)}; check the input{skipped}")

    def _read_parquet(self, path: Input, file: IO[bytes], refusal: Refusal) -> Iterator[Passage]:
        for number, cells in enumerate(read_rows(path, file, self.keys), start=1):
            try:
                texts = list(map(_text_of_cell, self.keys, cells))
                if problem := refusal(texts):
                    raise _BadRecord(problem, FITTING_TOKENIZER)
            except _BadRecord as error:
                self.lines.report(path, number, error.args[0], error.args[1], "row")
            else:
                yield tuple(map(Piece, texts))

    def _read(self, path: Input, lines: Lines, refusal: Refusal) -> Iterator[Passage]:
        def is_taken(number: int, *texts: str) -> bool:
            if problem := refusal(texts):
                self.lines.report(path, number, problem, FITTING_TOKENIZER)
            return not problem

        head, filled = [], []
        for numbered in lines:
            head.append(numbered)
            if not numbered[1].isspace():
                filled.append(numbered[1])
            if len(filled) == 3:
                break
        lines = chain(head, lines)
        records = [_is_record(line) for line in filled]
        is_json = format_suffix(path) in JSON_SUFFIXES
        if isinstance(path, Pipe):  # It has no ending to say that broken JSON is not prose.
            is_json = bool(START_OF_JSON.match("".join(line[:100] for line in filled)))
        if is_json and filled and ARRAY_OF_RECORDS.match(filled[0]):
            raise UserError(
                f"{path} is one JSON array, not JSON Lines; put one object on each line, as "
                "jq -c '.[]' does"
            )
        # A shard that was cut by size starts with half a record.
        if is_json or records[:1] == [True] or records[1:] == [True, True]:
            for number, texts in self._records(path, lines):
                if is_taken(number, *texts):
                    yield tuple(map(Piece, texts))
        elif len(self.keys) > 1:
            raise UserError(f"{path} is plain text and has no fields; give one of --json-keys")
        elif self.text_documents == "paragraph":
            for number, text in paragraphs(lines):
                if is_taken(number, text):
                    yield (Piece(text),)
        else:
            taken = (line for number, line in lines if is_taken(number, line))
            yield from ((piece,) for piece in cut_into_pieces(taken))

    def _records(self, path: Input, lines: Lines) -> Iterator[tuple[int, tuple[str, ...]]]:
        for number, line in lines:
            # Files joined with cat keep their byte-order marks.
            line = line.lstrip("\ufeff")
            if not line or line.isspace():
                continue
            try:
                texts = self._texts_in(line)
            except _BadRecord as error:
                self.lines.report(path, number, *error.args)
            else:
                yield number, texts

    def _texts_in(self, line: str) -> tuple[str, ...]:
        if _is_too_wide(line):
            problem = f"over the limit of {MAX_CHARS_OUTSIDE_STRINGS:,} characters outside strings"
            raise _BadRecord(problem, "drop the fields that hold no text")
        if _is_too_deep(line):
            raise _BadRecord(f"nested deeper than the limit of {MAX_NESTING}", "flatten it")
        try:
            record = DECODER.decode(line)
        except json.JSONDecodeError as error:
            problem = f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1})"
            raise _BadRecord(problem, "keep to one whole object a line, and no comments") from None
        if not isinstance(record, dict):
            raise _BadRecord("not a JSON object", 'put one like {"text": "..."} on each line')
        return tuple([_text_at(record, key) for key in self.keys])


class _BadRecord(Exception):
    """Its arguments are the problem and the remedy."""


def _text_at(record: dict[str, Any], key: str) -> str:
    if key not in record:
        present = ", ".join(repr(name[:40]) for name in list(record)[:8]) or "none"
        raise _BadRecord(f"no key {key!r} (it has {present})", RIGHT_KEY)
    text = record[key]
    if not isinstance(text, str):
        found = JSON_TYPES.get(type(text), "an object")
        raise _BadRecord(f"{key!r} is {found}, not a string", "mend the line")
    if not is_unicode(text):
        raise _BadRecord(f"{key!r} holds half of a surrogate pair", "mend the line")
    return text


def _text_of_cell(column: str, cell: bytes | None) -> str:
    if cell is None:
        raise _BadRecord(f"{column!r} is null, not a string", "mend the row")
    try:
        return cell.decode()
    except UnicodeDecodeError:
        raise _BadRecord(f"{column!r} holds bytes that are not UTF-8", "mend the row") from None


def _is_parquet(path: Input, head: bytes) -> bool:
    if head.startswith(PARQUET_MAGIC):
        return True
    refuse_other_formats(path, head)
    return path.name.lower().endswith(PARQUET_SUFFIX)


def _is_record(line: str) -> bool:
    if _is_too_wide(line):
        return line.startswith("{")
    try:
        return isinstance(DECODER.decode(line), dict)
    except (ValueError, RecursionError):
        return False


def _is_too_wide(line: str) -> bool:
    if len(line) <= MAX_CHARS_OUTSIDE_STRINGS:
        return False
    # An empty string costs as much as a bracket, so the quotes count as outside.
    inside = sum(string.end() - string.start() - 2 for string in STRING.finditer(line))
    return len(line) - inside > MAX_CHARS_OUTSIDE_STRINGS


def _is_too_deep(line: str) -> bool:
    if line.count("[") + line.count("{") <= MAX_NESTING:
        return False
    brackets = BRACKET.findall(STRING.sub("", line))
    return max(accumulate(1 if each in "[{" else -1 for each in brackets), default=0) > MAX_NESTING


def paragraphs(lines: Lines) -> Iterator[tuple[int, str]]:
    """Cut text after each run of blank lines. Joined, the pieces give the text back."""
    held: list[str] = []
    size = first_line = 0
    has_text = after_blank = False
    for number, line in lines:
        is_blank = line.isspace()
        starts_paragraph = has_text and after_blank and not is_blank
        if held and (starts_paragraph or size + len(line) > MAX_PARAGRAPH_CHARS):
            yield first_line, "".join(held)
            held, size, has_text = [], 0, False
        if len(line) > MAX_PARAGRAPH_CHARS:
            *pieces, line = cut_at_spaces(line, MAX_PARAGRAPH_CHARS)
            yield from ((number, piece) for piece in pieces)
        if not held:
            first_line = number
        held.append(line)
        size += len(line)
        has_text = has_text or not is_blank
        after_blank = is_blank
    if held:
        yield first_line, "".join(held)


def cut_at_spaces(text: str, limit: int) -> Iterator[str]:
    """Pieces of at most `limit` characters. A space goes with the word after it, as in tokens."""
    start = 0
    while len(text) - start > limit:
        space = text.rfind(" ", start + 1, start + limit + 1)
        stop = space if space > 0 else start + limit
        yield text[start:stop]
        start = stop
    yield text[start:]
