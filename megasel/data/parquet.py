"""Reading columns of text from Parquet, a page at a time however large the row groups are."""

import io
from collections.abc import Iterator, Sequence
from typing import IO, Any

from megasel.data.streams import Input
from megasel.data.textfiles import first_few
from megasel.errors import UserError

BATCH_ROWS = 64
BUFFER_BYTES = 1 << 20
# Some writers do not mark their strings, which then read as binary.
TEXT_TYPES = ("string", "binary")
RIGHT_KEY = "name the right one with --json-keys (when training, --json-key)"


def read_rows(
    path: Input, file: IO[bytes], columns: Sequence[str]
) -> Iterator[tuple[bytes | None, ...]]:
    """Each row's cells. They are bytes, so that one that is not UTF-8 spoils no other."""
    if not file.seekable():
        raise UserError(
            f"{path} is Parquet, which cannot be read from a pipe; give the file's path"
        )
    try:
        import pyarrow as arrow
        from pyarrow.parquet import ParquetFile, read_metadata
    except ImportError:
        raise UserError(f"{path} is Parquet, which needs pyarrow; pip install pyarrow") from None
    try:
        # Without the writer's Arrow types, every column of strings reads as plain strings. Read as
        # a dictionary, it would be copied whole for each batch.
        read_metadata(file).write_metadata_file(footer := io.BytesIO())
        untyped = io.BytesIO(footer.getvalue().replace(b"ARROW:schema", b"ARROW:unused"))
        table = ParquetFile(
            file,
            metadata=read_metadata(untyped),
            # Without these two, a row group's column is read whole.
            buffer_size=BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        _check_columns(path, table.schema_arrow, columns)
        rows = 0
        for batch in table.iter_batches(BATCH_ROWS, columns=columns, use_threads=False):
            cells = (batch[name].cast(arrow.binary()).to_pylist() for name in columns)
            yield from zip(*cells, strict=True)
            rows += len(batch)
        # pyarrow goes by the counts in the pages' headers, which no checksum covers.
        if rows != table.metadata.num_rows:
            raise ValueError(f"it gives {rows:,} of its {table.metadata.num_rows:,} rows")
    except (arrow.ArrowException, OSError, ValueError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise UserError(
            f"{path} is cut off, damaged or not Parquet ({reason}); copy the file again"
        ) from None


def _check_columns(path: Input, schema: Any, columns: Sequence[str]) -> None:
    texts = [repr(field.name) for field in schema if str(field.type) in TEXT_TYPES]
    remedy = f"its text is in {first_few(texts, 8)}; {RIGHT_KEY}" if texts else None
    for name in columns:
        if (count := schema.names.count(name)) != 1:
            problem = f"has {count} columns named {name!r}" if count else f"has no column {name!r}"
        elif (kind := str(schema.field(name).type)) not in (*TEXT_TYPES, "null"):
            problem = f"holds {kind[:80]} in column {name!r}, not strings"
        else:
            continue
        raise UserError(f"{path} {problem}; {remedy or 'give a file with a column of strings'}")
