"""Reading conversations from all the file formats that text is read from."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from io import TextIOWrapper
from typing import IO, Any, Self, TypeVar

from megasel.data.chat.layouts import (
    LAYOUTS_REMEDY,
    MEND,
    ROW_FIELDS,
    conversation_of,
    turns_in_text,
)
from megasel.data.files.documents import DocumentReader, Piece, PiecesByKey, nonblank_json_lines
from megasel.data.files.json_records import JsonValues, parse_line
from megasel.data.files.streams import Input
from megasel.data.files.tables import CsvTable, arrow_records, parquet_records
from megasel.data.files.textfiles import BadRecord, NumberedLines, Place, is_unicode
from megasel.errors import UserError

Record = TypeVar("Record")


@dataclass
class ConversationReader(DocumentReader):
    """Reads a conversation from each row. A piece's text is its `Conversation`, as JSON.

    So the same conversation has the same text in any format, and `without_repeats` finds it.
    """

    @classmethod
    def of(cls, files: Sequence[Input], skip_bad_lines: bool) -> Self:
        return cls(files, ("messages",), skip_bad_lines)

    def _read_parquet(self, path: Input, file: IO[bytes]) -> Iterator[PiecesByKey]:
        rows = enumerate(parquet_records(path, file, ROW_FIELDS), start=1)
        return self._read_rows(path, rows, _without_filler, unit="row")

    def _read_arrow(self, path: Input, head: bytes, stream: IO[bytes]) -> Iterator[PiecesByKey]:
        rows = enumerate(arrow_records(path, head, stream, ROW_FIELDS), start=1)
        return self._read_rows(path, rows, _without_filler, unit="row")

    def _read_csv(self, path: Input, text: TextIOWrapper) -> Iterator[PiecesByKey]:
        text.reconfigure(newline="")  # A line break inside a cell stays as it is.
        table = CsvTable(path, text, keys=())

        def row_of(cells: list[str]) -> dict[str, Any]:
            row: dict[str, Any] = table.record_of_row(cells, ROW_FIELDS)
            # Either could be text that only looks like turns, but hardly both.
            lists = {name: turns_in_text(row.get(name, "")) for name in ("prompt", "completion")}
            return row | lists if all(lists.values()) else row

        return self._read_rows(path, table.rows(), row_of, unit="line")

    def _read_json(self, path: Input, text: IO[str]) -> Iterator[PiecesByKey]:
        rows = enumerate(JsonValues(path, text, exact_numbers=True), start=1)
        return self._read_rows(path, rows, lambda row: row, unit="record")

    def _read_json_lines(self, path: Input, lines: NumberedLines) -> Iterator[PiecesByKey]:
        def row_of(line: str) -> Any:
            return parse_line(line, exact_numbers=True)

        return self._read_rows(path, nonblank_json_lines(lines), row_of, unit="line")

    def _read_plain_text(self, path: Input, lines: NumberedLines) -> Iterator[PiecesByKey]:
        if any(not line.isspace() for _, line in lines):
            raise UserError(
                f"{path} is plain text, but --sft reads conversations; drop the flag, or save a "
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


def _as_json(row: Any) -> str:
    # A table may hold a value that JSON lacks, such as a date among a tool's arguments.
    text = json.dumps(conversation_of(row), ensure_ascii=False, default=str)
    if not is_unicode(text):
        raise BadRecord("holds half of a surrogate pair, or bytes that are not text", MEND)
    return text


def _without_filler(value: Any) -> Any:
    """Return a value of Parquet or Arrow as JSON would have held it.

    There every object has the fields of all the others in its column, with null for those it lacks.
    """
    if isinstance(value, dict):
        return {name: _without_filler(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_filler(item) for item in value]
    # Bytes that are not text become lone surrogates, which `_as_json` refuses.
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
