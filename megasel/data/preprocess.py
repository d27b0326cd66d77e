"""From raw text to indexed datasets, as a stream."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from megasel.data.documents import DocumentReader
from megasel.data.encoding import Batch, Encoder, encode_batches
from megasel.data.indexed_writer import IndexedWriter, token_dtype
from megasel.data.tokenizers import Tokenizer
from megasel.errors import UserError

BATCH_CHARS = 1 << 18
BATCH_DOCUMENTS = 1 << 13
PROGRESS_SECONDS = 5


@dataclass(frozen=True)
class Written:
    prefix: Path
    documents: int
    empty_documents: int
    tokens: int


def write_datasets(
    reader: DocumentReader,
    tokenizer: Tokenizer,
    prefixes: Sequence[Path],
    *,
    append_eod: bool,
    workers: int | None,
    log: Callable[[str], None],
) -> list[Written]:
    """Write one pair of files for each of the reader's keys. Raises OSError if writing fails."""
    if append_eod and tokenizer.eod is None:
        raise UserError(
            f"the {tokenizer.name} tokenizer names no token to end documents with; give one that "
            "does (for Hugging Face, a folder whose tokenizer_config.json has an eos_token), or "
            "run megasel preprocess without --append-eod"
        )
    encoder = Encoder(tokenizer, tokenizer.eod if append_eod else None)
    dtype = token_dtype(tokenizer.vocab_size)
    progress = _Progress(reader, log)
    with ExitStack() as stack:
        writers = [stack.enter_context(IndexedWriter(prefix, dtype)) for prefix in prefixes]
        results = encode_batches(encoder, _batches(reader, tokenizer), workers)
        for result in stack.enter_context(closing(results)):
            for writer, encoded in zip(writers, result, strict=True):
                writer.add(*encoded)
            progress.update(writers[0])
        if not any(writer.tokens for writer in writers):
            raise reader.nothing_to_read()
        for writer in writers:
            writer.commit(keep_documents_whole=True)
    return [
        Written(prefix, writer.documents, writer.empty_documents, writer.tokens)
        for prefix, writer in zip(prefixes, writers, strict=True)
    ]


def _batches(reader: DocumentReader, tokenizer: Tokenizer) -> Iterator[Batch]:
    batch, size = [], 0
    for passage in reader.passages(tokenizer.refusal):
        batch.append(passage)
        size += sum(len(piece.text) for piece in passage.pieces)
        if size >= BATCH_CHARS or len(batch) >= BATCH_DOCUMENTS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class _Progress:
    def __init__(self, reader: DocumentReader, log: Callable[[str], None]) -> None:
        self._reader = reader
        self._log = log
        self._total_bytes = sum(path.stat().st_size for path in reader.files if path.exists())
        self._started = self._shown = time.monotonic()

    def update(self, writer: IndexedWriter) -> None:
        now = time.monotonic()
        if now - self._shown < PROGRESS_SECONDS:
            return
        self._shown = now
        done = max(1, self._reader.bytes_read)
        total = max(done, self._total_bytes)
        speed = done / (now - self._started)
        minutes, seconds = divmod(round((total - done) / speed), 60)
        self._log(
            f"{done / total:4.0%} | {writer.documents:,} documents | {writer.tokens:,} tokens | "
            f"{speed / 1e6:.1f} MB/s | {minutes}:{seconds:02} left"
        )
