"""Reading conversations from all the file formats that text is read from."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from io import TextIOWrapper
from typing import IO, Any, Self, TypeVar

from megasel.data.chat.layouts import (
    ANSWER_FIELDS,
    LAYOUTS_REMEDY,
    ROW_FIELDS,
    TYPED_REMEDY,
    conversation_of,
    spells_turns,
)
from megasel.data.chat.values import MEND
from megasel.data.files.documents import DocumentReader, Piece, PiecesByKey, nonblank_json_lines
from megasel.data.files.formats import Format
from megasel.data.files.json_records import JsonValues, check_nesting, parse_line
from megasel.data.files.streams import Input
from megasel.data.files.tables import CsvHeader, CsvTable, arrow_records, parquet_records
from megasel.data.files.textfiles import (
    MAX_LINE_CHARS,
    BadRecord,
    NumberedLines,
    Place,
    TextFile,
    chat_columns,
    is_unicode,
)
from megasel.errors import UserError

Record = TypeVar("Record")
# A line that starts like this is one conversation, and not an array of rows.
BARE_LIST_OF_TURNS = re.compile(r'\[\{"(role|from)": ?"(system|user|human)"')


@dataclass
class ConversationReader(DocumentReader):
    """Reads a conversation from each row. A piece's text is its `Conversation`, as JSON.

    So the same conversation has the same text in any format, and `without_repeats` finds it.
    """

    @classmethod
    def of(cls, files: Sequence[Input], skip_bad_lines: bool) -> Self:
        return cls(files, ("messages",), skip_bad_lines)

    def _guess_text_format(self, path: Input, file: TextFile) -> Format:
        start = file.head.decode(file.encoding, "replace").lstrip()
        if BARE_LIST_OF_TURNS.match(start):
            return Format.LINES
        # A pipe has no suffix, and a table of conversations may have a single column.
        if start and start[0] not in "[{":
            header = CsvHeader.parse(start.splitlines()[0].lower(), keys=())
            if chat_columns(header.names):
                return Format.CSV
        return super()._guess_text_format(path, file)

    def _read_parquet(self, path: Input, file: IO[bytes]) -> Iterator[PiecesByKey]:
        rows = enumerate(parquet_records(path, file, ROW_FIELDS), start=1)
        return self._read_rows(path, rows, dict, unit="row")

    def _read_arrow(self, path: Input, head: bytes, stream: IO[bytes]) -> Iterator[PiecesByKey]:
        rows = enumerate(arrow_records(path, head, stream, ROW_FIELDS), start=1)
        return self._read_rows(path, rows, dict, unit="row")

    def _read_csv(self, path: Input, text: TextIOWrapper) -> Iterator[PiecesByKey]:
        text.reconfigure(newline="")  # A line break inside a cell stays as it is.
        table = CsvTable(path, text, keys=())
        columns = table.columns_among(ROW_FIELDS)

        def row_of(cells: list[str]) -> dict[str, str]:
            row = table.record_of_row(cells, columns)
            _check_cells_are_of_one_kind(row)
            return row

        return self._read_rows(path, table.rows(), row_of, unit="line")

    def _read_json(self, path: Input, text: IO[str]) -> Iterator[PiecesByKey]:
        def row_of(value: Any) -> Any:
            check_nesting(value)
            return value

        rows = enumerate(JsonValues(path, text, exact_numbers=True), start=1)
        return self._read_rows(path, rows, row_of, unit="record")

    def _read_json_lines(self, path: Input, lines: NumberedLines) -> Iterator[PiecesByKey]:
        def row_of(line: str) -> Any:
            return parse_line(line, exact_numbers=True)

        return self._read_rows(path, nonblank_json_lines(lines), row_of, unit="line")

    def _read_plain_text(self, path: Input, lines: NumberedLines) -> Iterator[PiecesByKey]:
        if any(not line.isspace() for _, line in lines):
            raise UserError(
                f"{path} is plain text, but --sft reads conversations; give --sft false, or save a "
                f"JSON object on each line and {LAYOUTS_REMEDY}"
            )
        return iter(())

    def _read_rows(
        self,
        path: Input,
        numbered_records: Iterable[tuple[int, Record]],
        row_of: Callable[[Record], Any],
        unit: str,
    ) -> Iterator[PiecesByKey]:
        for number, record in numbered_records:
            try:
                text = _as_json(row_of(record))
            except BadRecord as error:
                self.bad_lines.report(path, number, error.problem, error.remedy, unit)
            else:
                yield (Piece(text, place=Place(str(path), number, unit)),)


def _check_cells_are_of_one_kind(row: dict[str, str]) -> None:
    """Refuse a prompt and an answer of which only one looks like turns, since it may be text."""
    answer = next((field for field in ANSWER_FIELDS if row.get(field)), None)
    if answer and row.get("prompt") and spells_turns(row["prompt"]) != spells_turns(row[answer]):
        raise BadRecord(
            f"one of 'prompt' and {answer!r} looks like a list of turns, but may be text",
            TYPED_REMEDY,
        )


def _as_json(row: Any) -> str:
    conversation = conversation_of(row)
    try:
        # A table may hold a value that JSON lacks, such as a date among a tool's arguments.
        text = json.dumps(conversation, ensure_ascii=False, allow_nan=False, default=str)
    except ValueError:
        raise BadRecord("holds NaN, or a number that is too large", MEND) from None
    if len(text) > MAX_LINE_CHARS:
        raise BadRecord(f"longer than the limit of {MAX_LINE_CHARS:,} characters", "break it up")
    if not is_unicode(text):
        raise BadRecord("holds half of a surrogate pair, or bytes that are not text", MEND)
    return text
