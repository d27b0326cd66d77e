"""Reading documents from plain text, JSON and tables, and cutting long text into pieces."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import TextIOWrapper
from itertools import chain
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple, TypeVar

from megasel.config.data import TextDocuments
from megasel.data.files.formats import (
    LINES_TO_JUDGE,
    Format,
    guess_columnar_format,
    guess_text_format,
    looks_like_json_lines,
    refuse_unreadable_format,
)
from megasel.data.files.json_records import JsonValues, parse_line, texts_of_record
from megasel.data.files.names import JSON_SUFFIXES
from megasel.data.files.streams import Input, input_suffix, peek
from megasel.data.files.tables import ColumnarRow, CsvTable, arrow_rows, parquet_rows
from megasel.data.files.textfiles import (
    BadLines,
    BadRecord,
    NumberedLines,
    Place,
    TextFile,
    chat_data_error,
    chat_fields,
    decode_text,
    read_lines,
)
from megasel.data.messages import first_few
from megasel.errors import UserError

# The cache's version of reading, cutting and tokenizing text. Raise it whenever the same file would
# give other tokens.
TEXT_VERSION = 3
# Text without blank lines must still give --split something to divide.
MAX_PARAGRAPH_CHARS = 8192
# A long text is cut at the first end of a word after `PIECE_CHARS`. If it has none, it is cut at
# `MAX_PIECE_CHARS`.
PIECE_CHARS = 1 << 13
MAX_PIECE_CHARS = 1 << 20
# No token reaches across the end of a word. The last two marks are the Chinese stop and comma.
WORD_END = re.compile(r"(?<=[^\W_])(?=[ \t\n\u3002\uff0c])")
WRONG_TOKENIZER_REMEDY = "give the tokenizer that fits it"


class Piece(NamedTuple):
    """A whole document, or one of the pieces into which a long one is cut for the tokenizer."""

    text: str
    starts_document: bool = True
    ends_document: bool = True
    # Whether it comes from a plain text file that is one document. Such a document is stored as
    # many sequences, so that --split can divide it.
    is_divisible: bool = False
    # A record that may still be refused after it has been read says where it stands.
    place: Place | None = None


# One piece for each of a reader's keys. Plain text has one key.
PiecesByKey = tuple[Piece, ...]
# A function that says why a tokenizer cannot take some texts, or returns None if it can.
Refusal = Callable[[Sequence[str]], str | None]
Record = TypeVar("Record")


def _refuse_nothing(texts: Sequence[str]) -> None:
    return None


@dataclass
class DocumentReader:
    """Reads the documents of `files` in order, from the JSON fields or columns `keys`.

    `bad_lines`, `documents_before_file` and `bytes_read` describe the latest call of `read`.
    """

    files: Sequence[Input]
    keys: Sequence[str]
    skip_bad_lines: bool
    text_documents: TextDocuments = "file"
    refuses_chat_data: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._start_pass(_refuse_nothing)

    def _start_pass(self, refusal: Refusal) -> None:
        self.bad_lines = BadLines(self.skip_bad_lines)
        self.documents_before_file: list[int] = []
        self._refusal = refusal
        self._bytes_of_finished_files = 0
        self._open_file: IO[bytes] | None = None

    def read(self, refusal: Refusal = _refuse_nothing) -> Iterator[PiecesByKey]:
        """Yield all documents, piece by piece. Text that the tokenizer refuses is a bad line."""
        self._start_pass(refusal)
        documents = 0
        for path in self.files:
            self.documents_before_file.append(documents)
            with self._open(path) as file:
                for pieces in self._read_file(path, file):
                    if pieces[0].ends_document:
                        documents += 1
                    yield pieces

    @property
    def bytes_read(self) -> int:
        """Return how far reading has come in the files on disk."""
        return self._bytes_of_finished_files + (self._open_file.tell() if self._open_file else 0)

    def no_text_error(self) -> UserError:
        """Return the error for a pass that found no text."""
        skipped = f"; {self.bad_lines.summary()}" if self.bad_lines.skipped else ""
        return UserError(f"found no text in {first_few(self.files, 1)}; check the input{skipped}")

    @contextmanager
    def _open(self, path: Input) -> Iterator[IO[bytes]]:
        """Open one input, and keep `bytes_read` up to date."""
        try:
            with path.open("rb") as file:
                if isinstance(path, Path):
                    self._open_file = file
                yield file
                if isinstance(path, Path):
                    self._bytes_of_finished_files += path.stat().st_size
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}; check the path") from None
        finally:
            self._open_file = None

    def _read_file(self, path: Input, file: IO[bytes]) -> Iterator[PiecesByKey]:
        """Guess the format of one file, and read it in that format."""
        head, stream = peek(file)
        file_format = guess_columnar_format(path, head)
        if file_format is Format.PARQUET:
            yield from self._read_parquet(path, file)
            return
        if file_format is Format.ARROW:
            yield from self._read_arrow(path, head, stream)
            return

        with decode_text(path, stream) as text_file:
            refuse_unreadable_format(path, text_file.head)
            file_format = self._guess_text_format(path, text_file)
            if file_format is Format.CSV:
                yield from self._read_csv(path, text_file.text)
            elif file_format is Format.JSON:
                yield from self._read_json(path, text_file.text)
            else:
                first_lines, lines = _peek_lines(read_lines(path, text_file.text, self.bad_lines))
                if self._is_named_json(path) or looks_like_json_lines(path, first_lines):
                    yield from self._read_json_lines(path, lines)
                else:
                    yield from self._read_plain_text(path, lines)

    # `EarlierDocumentReader` overrides these two.

    def _guess_text_format(self, path: Input, file: TextFile) -> Format:
        return guess_text_format(path, file, self.keys)

    def _is_named_json(self, path: Input) -> bool:
        return input_suffix(path) in JSON_SUFFIXES

    # There is one method for each format. `ConversationReader` overrides them all.

    def _read_parquet(self, path: Input, file: IO[bytes]) -> Iterator[PiecesByKey]:
        return self._read_columnar(path, parquet_rows(path, file, self.keys))

    def _read_arrow(self, path: Input, head: bytes, stream: IO[bytes]) -> Iterator[PiecesByKey]:
        return self._read_columnar(path, arrow_rows(path, head, stream, self.keys))

    def _read_columnar(self, path: Input, rows: Iterable[ColumnarRow]) -> Iterator[PiecesByKey]:
        def texts_of(row: ColumnarRow) -> tuple[str, ...]:
            if None in row.cells:
                self._refuse_chat_data(path, row.chat_columns)
            return row.texts(self.keys)

        return self._read_records(path, enumerate(rows, start=1), texts_of, unit="row")

    def _read_csv(self, path: Input, text: TextIOWrapper) -> Iterator[PiecesByKey]:
        text.reconfigure(newline="")  # A line break inside a cell stays as it is.
        table = CsvTable(path, text, self.keys)
        return self._read_records(path, table.rows(), table.texts_of_row, unit="line")

    def _read_json(self, path: Input, text: IO[str]) -> Iterator[PiecesByKey]:
        def texts_of(value: Any) -> tuple[str, ...]:
            # An array may hold bare strings instead of objects.
            if isinstance(value, str) and len(self.keys) == 1:
                value = {self.keys[0]: value}
            return self._texts_of_json(path, value)

        values = enumerate(JsonValues(path, text), start=1)
        return self._read_records(path, values, texts_of, unit="record")

    def _read_json_lines(self, path: Input, lines: NumberedLines) -> Iterator[PiecesByKey]:
        def texts_of(line: str) -> tuple[str, ...]:
            return self._texts_of_json(path, parse_line(line))

        return self._read_records(path, nonblank_json_lines(lines), texts_of, unit="line")

    def _read_records(
        self,
        path: Input,
        numbered_records: Iterable[tuple[int, Record]],
        texts_of: Callable[[Record], tuple[str, ...]],
        unit: str,
    ) -> Iterator[PiecesByKey]:
        """Yield a document for each good record. `unit` is what messages call a record."""
        for number, record in numbered_records:
            try:
                texts = texts_of(record)
                if problem := self._refusal(texts):
                    raise BadRecord(problem, WRONG_TOKENIZER_REMEDY)
            except BadRecord as error:
                self.bad_lines.report(path, number, error.problem, error.remedy, unit)
            else:
                yield tuple(map(Piece, texts))

    def _texts_of_json(self, path: Input, record: Any) -> tuple[str, ...]:
        """Return the record's text for each key, and refuse the file if it is chat data."""
        try:
            return texts_of_record(record, self.keys)
        except BadRecord:
            # A bare list may be the turns of a conversation, so it is given a name for the message.
            fields = record if isinstance(record, dict) else {"the outer list": record}
            if not all(isinstance(fields.get(key), str) for key in self.keys):
                self._refuse_chat_data(path, chat_fields(fields))
            raise

    def _refuse_chat_data(self, path: Input, chat: tuple[str, ...]) -> None:
        if chat and self.refuses_chat_data:
            raise chat_data_error(path, chat, self.keys[0])

    def _read_plain_text(self, path: Input, lines: NumberedLines) -> Iterator[PiecesByKey]:
        if len(self.keys) > 1:
            raise UserError(f"{path} is plain text and has no fields; give one of --json-keys")
        if self.text_documents == "paragraph":
            pieces: Iterable[Piece] = map(Piece, self._accepted(path, _paragraphs(lines)))
        else:
            pieces = cut_into_pieces(self._accepted(path, lines))
        for piece in pieces:
            yield (piece,)

    def _accepted(self, path: Input, numbered_texts: NumberedLines) -> Iterator[str]:
        """Yield the texts that the tokenizer takes, and report the others as bad lines."""
        for number, text in numbered_texts:
            if problem := self._refusal((text,)):
                self.bad_lines.report(path, number, problem, WRONG_TOKENIZER_REMEDY)
            else:
                yield text


def _peek_lines(lines: NumberedLines) -> tuple[list[str], NumberedLines]:
    """Return the first few lines that are not blank, and an iterator that still has all lines."""
    consumed = []
    nonblank = []
    for number, line in lines:
        consumed.append((number, line))
        if not line.isspace():
            nonblank.append(line)
        if len(nonblank) == LINES_TO_JUDGE:
            break
    return nonblank, chain(consumed, lines)


def nonblank_json_lines(lines: NumberedLines) -> NumberedLines:
    """Yield the lines that should each hold a record."""
    for number, line in lines:
        # Files that were joined with cat keep their byte-order marks.
        unmarked = line.lstrip("\ufeff")
        if unmarked and not unmarked.isspace():
            yield number, unmarked


def _paragraphs(lines: NumberedLines) -> NumberedLines:
    """Yield each paragraph with the number of its first line.

    A paragraph includes the blank lines after it, so joining the paragraphs gives the text back.
    """
    paragraph: list[str] = []
    size = 0
    first_line_number = 0
    has_text = False
    follows_blank = False
    for number, line in lines:
        is_blank = line.isspace()
        starts_paragraph = has_text and follows_blank and not is_blank
        if paragraph and (starts_paragraph or size + len(line) > MAX_PARAGRAPH_CHARS):
            yield first_line_number, "".join(paragraph)
            paragraph = []
            size = 0
            has_text = False
        if len(line) > MAX_PARAGRAPH_CHARS:
            *full_pieces, line = cut_at_spaces(line, MAX_PARAGRAPH_CHARS)
            for piece in full_pieces:
                yield number, piece
        if not paragraph:
            first_line_number = number
        paragraph.append(line)
        size += len(line)
        has_text = has_text or not is_blank
        follows_blank = is_blank
    if paragraph:
        yield first_line_number, "".join(paragraph)


def cut_at_spaces(text: str, limit: int) -> Iterator[str]:
    """Yield pieces of at most `limit` characters. A space goes with the next word, as in tokens."""
    start = 0
    while len(text) - start > limit:
        space = text.rfind(" ", start + 1, start + limit + 1)
        stop = space if space > 0 else start + limit
        yield text[start:stop]
        start = stop
    yield text[start:]


def cut_into_pieces(strings: Iterable[str]) -> Iterator[Piece]:
    """Yield the one document that `strings` make up, cut at the ends of words where it has any.

    The cuts depend on the text alone, and not on how it is divided into `strings`.
    """
    pending: list[str] = []
    pending_chars = 0
    chars_before_cutting = 2 * PIECE_CHARS
    is_first = True
    # The empty string at the end forces a last round of cutting.
    for string in chain(strings, [""]):
        pending.append(string)
        pending_chars += len(string)
        if string and pending_chars < chars_before_cutting:
            continue
        text = "".join(pending)
        start = 0
        while stop := _end_of_piece(text, start):
            yield Piece(text[start:stop], is_first, ends_document=False, is_divisible=True)
            start = stop
            is_first = False
        pending = [text[start:]]
        pending_chars = len(text) - start
        # Waiting for twice as much keeps text without word ends from being searched many times.
        chars_before_cutting = 2 * max(pending_chars, PIECE_CHARS)
    if pending_chars:
        yield Piece("".join(pending), is_first, ends_document=True, is_divisible=True)


def _end_of_piece(text: str, start: int) -> int | None:
    """Return where the piece from `start` ends, or None if that depends on text still to come."""
    limit = start + MAX_PIECE_CHARS
    if word_end := WORD_END.search(text, start + PIECE_CHARS, limit):
        return word_end.start()
    return limit if limit < len(text) else None
