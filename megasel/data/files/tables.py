"""Reading columns from tables, a few rows at a time: CSV and TSV, Parquet and Arrow."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

from megasel.data.files.json_records import parse_line
from megasel.data.files.streams import Input
from megasel.data.files.textfiles import (
    MAX_LINE_CHARS,
    TURN_FIELDS,
    WRONG_KEY_REMEDY,
    BadRecord,
    chat_columns,
    chat_data_error,
    is_unicode,
    open_text,
)
from megasel.data.messages import first_few
from megasel.errors import UserError

# CSV and TSV. Every cell is a string, as it was written.

DELIMITERS = ",\t;|"
# A table of one column gets this delimiter, because its commas are part of its text.
NO_DELIMITER = "\x1f"
# Excel may name the delimiter on a line before the header.
EXCEL_SEPARATOR_LINE = re.compile(r"sep=.\s*")
QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')
PLAUSIBLE_COLUMN_NAME = re.compile(r"|[\w#][\w .:/()-]{0,63}")


class CsvHeader(NamedTuple):
    """The line that names a table's columns."""

    delimiter: str
    # These are the names as written, with any spaces around them.
    cells: list[str]

    @classmethod
    def parse(cls, line: str, keys: Sequence[str]) -> "CsvHeader":
        """Split the line at the delimiter that gives the columns `keys`, or else most columns."""
        candidates = []
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter), [])
            candidates.append(cls(delimiter, cells))
        return max(candidates, key=lambda header: (header.has_columns(keys), len(header.cells)))

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells]

    def has_columns(self, keys: Sequence[str]) -> bool:
        return all(self.indices_of(key) for key in keys)

    def indices_of(self, key: str) -> list[int]:
        """Return the columns named `key`. Case is ignored if no name matches exactly."""
        exact = [index for index, name in enumerate(self.names) if name == key]
        if exact:
            return exact
        return [index for index, name in enumerate(self.names) if name.lower() == key.lower()]

    def is_repeated_by(self, row: list[str]) -> bool:
        """Return whether the row is this header again, as in a file joined from several."""
        if len(row) < 2 or row[1:] != self.cells[1:]:
            return False
        # Each of the joined files may have started with a byte-order mark.
        return row[0].strip('\ufeff"') == self.cells[0]


def looks_like_csv_header(line: str, keys: Sequence[str]) -> bool:
    """Return whether a file's first line shows it to be a table, although its name does not."""
    header = CsvHeader.parse(line, keys)
    if len(header.cells) < 2 or not all(map(PLAUSIBLE_COLUMN_NAME.fullmatch, header.cells)):
        return False
    return header.has_columns(keys) or bool(chat_columns(header.cells))


class CsvTable:
    """A CSV or TSV file whose first line names its columns, of which `keys` are read."""

    def __init__(self, path: Input, text: IO[str], keys: Sequence[str]) -> None:
        self._path = path
        self._lines = _bounded_lines(path, text)
        # The csv module has one limit for the whole process, and a book exceeds its default.
        csv.field_size_limit(MAX_LINE_CHARS)
        self._header_line_number, header_line = _find_header_line(self._lines)
        self._header = CsvHeader.parse(header_line, keys)
        self._key_indices = [self._column_of(key) for key in keys] if header_line else []

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the number of the line on which each row starts, and the row's cells."""
        later_cells = self._header.cells[1:]
        # A header such as "id, text" shows that a space follows each delimiter.
        has_spaces = bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)
        reader = csv.reader(
            self._lines,
            delimiter=self._header.delimiter if later_cells else NO_DELIMITER,
            quoting=csv.QUOTE_NONE if self._has_literal_quotes() else csv.QUOTE_MINIMAL,
            skipinitialspace=has_spaces,
            strict=True,
        )
        line_number = self._header_line_number + 1
        try:
            for row in reader:
                is_blank = not any(row) or (len(row) == 1 and row[0].isspace())
                if not (is_blank or self._header.is_repeated_by(row)):
                    yield line_number, row
                line_number = self._header_line_number + 1 + reader.line_num
        except csv.Error as error:
            # The row may have swallowed others, so skipping it would lose more than a line.
            raise UserError(
                f"{self._path}, line {line_number}: not a valid row ({error}); a cell that starts "
                "with a quote must end with one, and double those inside it"
            ) from None

    def texts_of_row(self, row: list[str]) -> tuple[str, ...]:
        """Return the row's cell for each key, or raise `BadRecord`."""
        return self._cells(row, self._key_indices)

    def columns_among(self, names: Sequence[str]) -> dict[str, int]:
        """Return the index of each of the columns `names` that the table has.

        If it has none of them, return all its columns, so that a message can say what it has.
        """
        present = {name: self._column_of(name) for name in names if self._header.indices_of(name)}
        return present or {name: index for index, name in enumerate(self._header.names)}

    def record_of_row(self, row: list[str], columns: dict[str, int]) -> dict[str, str]:
        """Return the row's cell for each column from `columns_among`, or raise `BadRecord`."""
        return dict(zip(columns, self._cells(row, list(columns.values())), strict=True))

    def _cells(self, row: list[str], indices: Sequence[int]) -> tuple[str, ...]:
        header = self._header.cells
        # A delimiter at the end of each line, or of the header alone, adds no column.
        lacks_cells = any(header[len(row) :]) or len(row) <= max(indices)
        has_extra_cells = any(row[len(header) :])
        if lacks_cells or has_extra_cells:
            raise BadRecord(
                f"has {len(row)} cells where the header has {len(header)}",
                f"put quotes around a cell that holds {self._header.delimiter!r} or a line break",
            )
        texts = tuple(row[index] for index in indices)
        if any("\0" in text for text in texts):
            raise BadRecord("holds a NUL byte, as binary data does", "mend the row")
        if not all(map(is_unicode, texts)):
            raise BadRecord(
                "holds bytes that are not text in the file's encoding", "save it as UTF-8"
            )
        return texts

    def _column_of(self, key: str) -> int:
        """Return the index of the one column named `key`, or refuse the table."""
        indices = self._header.indices_of(key)
        if len(indices) > 1:
            raise UserError(f"{self._path} has several columns named {key!r}; rename the others")
        if indices:
            return indices[0]
        if chat := chat_columns([name.lower() for name in self._header.names]):
            raise chat_data_error(self._path, chat, key)
        found = first_few([repr(name[:40]) for name in self._header.names], 8)
        raise UserError(
            f"{self._path} has no column {key!r}: the first line of a CSV or TSV file "
            f"names its columns, and this one has {found}; {WRONG_KEY_REMEDY}, or leave the "
            "file out if it holds no text"
        )

    def _has_literal_quotes(self) -> bool:
        """Return whether this is a TSV file that quotes nothing, so that its quotes are text.

        In such a file every line is a whole row, and some quote does not enclose a cell. Finding
        that out takes a pass of its own, which a pipe does not allow.
        """
        if self._header.delimiter != "\t" or not isinstance(self._path, Path):
            return False
        has_loose_quote = False
        with open_text(self._path) as text:
            lines = _bounded_lines(self._path, text)
            _, header_line = _find_header_line(lines)
            for line in chain([header_line], lines):
                cells = line.rstrip("\r\n").split("\t")
                if len(cells) != len(self._header.cells) and not line.isspace():
                    return False
                has_loose_quote = has_loose_quote or any(map(_has_loose_quote, cells))
        return has_loose_quote


def _has_loose_quote(cell: str) -> bool:
    return '"' in cell and not QUOTED_CELL.fullmatch(cell)


def _find_header_line(lines: Iterator[str]) -> tuple[int, str]:
    """Return the number and text of the first line that is neither an empty row nor Excel's."""
    for number, line in enumerate(lines, start=1):
        is_empty_row = not line.strip(f'{DELIMITERS}" \r\n')
        if not (is_empty_row or EXCEL_SEPARATOR_LINE.fullmatch(line)):
            return number, line
    return 0, ""


def _bounded_lines(path: Input, text: IO[str]) -> Iterator[str]:
    """Yield the file's lines, and refuse one that is over the limit before it fills the memory."""
    while line := text.readline(MAX_LINE_CHARS + 1):
        if len(line) > MAX_LINE_CHARS:
            raise UserError(
                f"{path} has a line over the limit of {MAX_LINE_CHARS:,} characters; break it up"
            )
        yield line


# Parquet and Arrow. pyarrow is imported only when such a file is read.

PARQUET_MAGIC = b"PAR1\x15"
ARROW_FILE_MAGIC = b"ARROW1\0"
ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"
END_OF_ARROW_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
BATCH_ROWS = 64
PARQUET_BUFFER_BYTES = 1 << 20
# Some writers do not mark their strings, which then read as binary.
TEXT_TYPES = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view")


class ColumnarRow(NamedTuple):
    """The wanted cells of one row of Parquet or Arrow."""

    # The cells stay bytes for now, so that one that is not UTF-8 spoils no other row.
    cells: tuple[bytes | None, ...]
    # These are the table's columns that hold conversations, if it has any.
    chat_columns: tuple[str, ...]

    def texts(self, columns: Sequence[str]) -> tuple[str, ...]:
        """Decode the cells, whose `columns` a message may name, or raise `BadRecord`."""
        return tuple(map(_decode_cell, columns, self.cells))


def _decode_cell(column: str, cell: bytes | None) -> str:
    if cell is None:
        raise BadRecord(f"{column!r} is null, not a string", "mend the row")
    try:
        return cell.decode()
    except UnicodeDecodeError:
        raise BadRecord(f"{column!r} holds bytes that are not UTF-8", "mend the row") from None


# Given a table's schema, this returns the columns to read, or refuses the table.
ColumnChoice = Callable[[Any], Sequence[str]]


def parquet_rows(path: Input, file: IO[bytes], columns: Sequence[str]) -> Iterator[ColumnarRow]:
    """Yield the text in `columns`, row by row."""
    text = _TextColumns(path, columns)
    return chain.from_iterable(map(text.rows, _parquet_batches(path, file, text.choose)))


def arrow_rows(
    path: Input, head: bytes, stream: IO[bytes], columns: Sequence[str]
) -> Iterator[ColumnarRow]:
    """Yield the text in `columns`, row by row."""
    text = _TextColumns(path, columns)
    return chain.from_iterable(map(text.rows, _arrow_batches(path, head, stream, text.choose)))


def parquet_records(path: Input, file: IO[bytes], names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield each row's values, of any type, in those of the columns `names` that there are."""
    return _records(path, _parquet_batches(path, file, partial(_present_columns, path, names)))


def arrow_records(
    path: Input, head: bytes, stream: IO[bytes], names: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Yield each row's values, of any type, in those of the columns `names` that there are."""
    return _records(
        path, _arrow_batches(path, head, stream, partial(_present_columns, path, names))
    )


def _present_columns(path: Input, names: Sequence[str], schema: Any) -> Sequence[str]:
    """Return those of `names` that the table has, or else its first few columns, for a message."""
    for name in names:
        if schema.names.count(name) > 1:
            raise UserError(f"{path} has several columns named {name!r}; rename the others")
    return [name for name in names if name in schema.names] or schema.names[:8]


def _records(path: Input, batches: Iterator[Any]) -> Iterator[dict[str, Any]]:
    with _using_pyarrow(path, "a table of text"):
        for batch in batches:
            for row in batch.to_pylist():
                yield _fields_as_in_json(row, batch.schema)


def _fields_as_in_json(record: dict[str, Any], fields: Any) -> dict[str, Any]:
    """Return a row or a struct without its nulls, which fill in the fields that only others had."""
    return {
        name: _as_in_json(value, fields.field(name).type)
        for name, value in record.items()
        if value is not None
    }


def _as_in_json(value: Any, arrow_type: Any) -> Any:
    """Return a value of Arrow as JSON would have held it."""
    if isinstance(value, dict):
        return _fields_as_in_json(value, getattr(arrow_type, "storage_type", arrow_type))
    if isinstance(value, list):
        arrow_type = getattr(arrow_type, "storage_type", arrow_type)
        is_map = hasattr(arrow_type, "item_type")
        if is_map:
            return {str(name): _as_in_json(item, arrow_type.item_type) for name, item in value}
        return [_as_in_json(item, getattr(arrow_type, "value_type", None)) for item in value]
    if isinstance(value, bytes):
        # Bytes that are not text become lone surrogates, which `is_unicode` finds.
        return value.decode(errors="surrogateescape")
    # `datasets` stores values as JSON text where those of one column differ in type or fields.
    if isinstance(value, str) and getattr(arrow_type, "extension_name", None) == "arrow.json":
        with suppress(BadRecord):
            return parse_line(value, exact_numbers=True)
    return value


class _TextColumns:
    """Reads the columns of text `columns` from one table."""

    def __init__(self, path: Input, columns: Sequence[str]) -> None:
        self._path = path
        self._columns = columns
        self._chat_columns: tuple[str, ...] = ()

    def choose(self, schema: Any) -> Sequence[str]:
        self._chat_columns = _check_columns(self._path, schema, self._columns)
        return self._columns

    def rows(self, batch: Any) -> Iterator[ColumnarRow]:
        with _using_pyarrow(self._path, "a table of text"):
            by_column = [batch[name].cast("large_binary").to_pylist() for name in self._columns]
        return (ColumnarRow(cells, self._chat_columns) for cells in zip(*by_column, strict=True))


def _parquet_batches(path: Input, file: IO[bytes], choose: ColumnChoice) -> Iterator[Any]:
    """Yield a few rows at a time, with one page in memory however large the row groups are."""
    if not file.seekable():
        raise UserError(
            f"{path} is Parquet, which cannot be read from a pipe; give the file's path"
        )
    with _using_pyarrow(path, "Parquet"):
        table = _open_parquet(file)
        columns = choose(table.schema_arrow)
        row_count = 0
        for batch in table.iter_batches(BATCH_ROWS, columns=columns, use_threads=False):
            yield batch
            row_count += len(batch)
        # pyarrow goes by the counts in the pages' headers, which no checksum covers.
        if row_count != table.metadata.num_rows:
            raise ValueError(f"it gives {row_count:,} of its {table.metadata.num_rows:,} rows")


def _open_parquet(file: IO[bytes]) -> Any:
    from pyarrow.parquet import ParquetFile, read_metadata

    # Hiding the writer's Arrow types makes every column of strings read as plain strings. A column
    # that is read as a dictionary has its whole dictionary copied for each batch.
    footer = io.BytesIO()
    read_metadata(file).write_metadata_file(footer)
    untyped_footer = io.BytesIO(footer.getvalue().replace(b"ARROW:schema", b"ARROW:unused"))
    return ParquetFile(
        file,
        metadata=read_metadata(untyped_footer),
        # Without these two, a row group's column is read whole.
        buffer_size=PARQUET_BUFFER_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
    )


def _arrow_batches(
    path: Input, head: bytes, stream: IO[bytes], choose: ColumnChoice
) -> Iterator[Any]:
    """Yield a few rows at a time, from the stream or the file format. A file on disk is mapped."""
    with _using_pyarrow(path, "Arrow") as pyarrow:
        is_on_disk = isinstance(path, Path)
        source: Any = pyarrow.memory_map(str(path)) if is_on_disk else stream
        if not head.startswith(ARROW_FILE_MAGIC):
            reader = pyarrow.ipc.open_stream(source)
            batches = reader
            # pyarrow takes a stream that is cut off between two batches for a whole one.
            size = len(END_OF_ARROW_STREAM)
            if is_on_disk and source.read_at(size, source.size() - size) != END_OF_ARROW_STREAM:
                raise ValueError("it lacks the mark that ends a stream")
        elif is_on_disk:
            reader = pyarrow.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            raise UserError(
                f"{path} is an Arrow file, which cannot be read from a pipe; give the file's path"
            )
        columns = choose(reader.schema)
        for batch in batches:
            selected = batch.select(columns)
            selected.validate(full=True)
            for start in range(0, len(selected), BATCH_ROWS):
                yield selected.slice(start, BATCH_ROWS)


@contextmanager
def _using_pyarrow(path: Input, format_name: str) -> Iterator[Any]:
    """Give the pyarrow module, and turn its errors into one that names the damaged file."""
    try:
        import pyarrow
    except ImportError:
        raise UserError(
            f"{path} is {format_name}, which needs pyarrow; pip install pyarrow"
        ) from None
    try:
        yield pyarrow
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise UserError(
            f"{path} is cut off, damaged or not {format_name} ({reason}); copy the file again"
        ) from None


def _check_columns(path: Input, schema: Any, columns: Sequence[str]) -> tuple[str, ...]:
    """Refuse a table that lacks text in `columns`. Return the columns that hold conversations."""
    types = {field.name: _type_name(field.type) for field in schema}
    chat = _chat_columns_by_type(types)
    for name in columns:
        count = schema.names.count(name)
        if count == 0:
            problem = f"has no column {name!r}"
        elif count > 1:
            problem = f"has {count} columns named {name!r}"
        elif types[name] not in (*TEXT_TYPES, "null"):
            problem = f"holds {types[name][:80]} in column {name!r}, not strings"
        else:
            continue
        if chat and count < 2:
            raise chat_data_error(path, chat, name)
        text_columns = [repr(other) for other in types if types[other] in TEXT_TYPES]
        remedy = "give a file with a column of strings"
        if text_columns:
            remedy = f"its text is in {first_few(text_columns, 8)}; {WRONG_KEY_REMEDY}"
        raise UserError(f"{path} {problem}; {remedy}")
    return chat


def _type_name(arrow_type: Any) -> str:
    is_dictionary = hasattr(arrow_type, "index_type")
    return str(arrow_type.value_type if is_dictionary else arrow_type)


def _chat_columns_by_type(types: dict[str, str]) -> tuple[str, ...]:
    """Return the first column that is a list of turns, or else those that are named like chat."""
    candidates = []
    for name, type_name in types.items():
        is_list = "list<" in type_name
        for fields in TURN_FIELDS:
            if is_list and all(f"{field}: " in type_name for field in fields):
                return (name,)
        if is_list or type_name in TEXT_TYPES:
            candidates.append(name)
    return chat_columns(candidates)
