"""Tokenizing raw text into indexed datasets, as a stream and always in the input's order.

Both `megasel preprocess` and a training run that is given raw text come here.
"""

import multiprocessing
import os
import signal
import threading
import time
from array import array
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from megasel.data.files.documents import (
    MAX_PIECE_CHARS,
    DocumentReader,
    Piece,
    PiecesByKey,
    cut_into_pieces,
)
from megasel.data.files.streams import Input, paths_of
from megasel.data.indexed import IndexedWriter, token_dtype
from megasel.data.messages import Log
from megasel.data.tokenizers import Tokenizer
from megasel.errors import UserError

# A batch is full when it reaches either of these.
BATCH_CHARS = 1 << 18
BATCH_DOCUMENTS = 1 << 13
# This is enough that no worker waits, and memory still does not grow with the input.
BATCHES_PER_WORKER = 3
# The tokenizer's own threads finish a smaller input sooner than workers can be started for it.
MIN_BYTES_FOR_WORKERS = 1 << 22
# --split counts sequences, so a file that is one document is stored as sequences of this length.
DIVISIBLE_SEQUENCE_TOKENS = 64
# A tokenizer needs 40 bytes or more for each character, so it gets a long record in such portions.
PIECES_AT_ONCE = 32
# This stands for the word before a piece. Every tokenizer takes it, even the one for bare ids.
STAND_IN_WORD = "0"
PROGRESS_SECONDS = 5

TextBatch = Sequence[PiecesByKey]
Result = TypeVar("Result", covariant=True)


class BatchEncoder(Protocol[Result]):
    """Turns a batch of documents into tokens. It is pickled for worker processes."""

    def encode(self, batch: TextBatch, threads: int) -> Result: ...


def write_datasets(
    reader: DocumentReader,
    tokenizer: Tokenizer,
    prefixes: Sequence[Path],
    *,
    append_eod: bool,
    workers: int | None,
    log: Log,
) -> list[IndexedWriter]:
    """Write one dataset for each of the reader's keys, and return the writers for their counts.

    Without `workers`, the tokenizer's own threads do the work. A failed write raises `OSError`.
    """
    if append_eod and tokenizer.eod is None:
        raise UserError(
            f"the {tokenizer.name} tokenizer names no token to end documents with; give one that "
            "does (for Hugging Face, a folder whose tokenizer_config.json has an eos_token), or "
            "run megasel preprocess without --append-eod"
        )
    encoder = Encoder(tokenizer, appended_eod=tokenizer.eod if append_eod else None)
    results = encoded_batches(reader, encoder, tokenizer, workers)
    progress = Progress(reader, log)
    dtype = token_dtype(tokenizer.vocab_size)
    with ExitStack() as stack:
        writers = []
        for prefix in prefixes:
            writer = IndexedWriter(prefix, dtype, tokenizer.eod, paths_of(reader.files))
            writers.append(stack.enter_context(writer))
        stack.enter_context(closing(results))
        for encoded_by_key in results:
            for writer, encoded in zip(writers, encoded_by_key, strict=True):
                writer.add(encoded.tokens, encoded.lengths, encoded.document_ends)
            progress.update(writers[0])
        if not any(writer.token_count for writer in writers):
            raise reader.no_text_error()
        for writer in writers:
            writer.commit(keep_documents_whole=True)
    return writers


def encoded_batches(
    reader: DocumentReader, encoder: BatchEncoder[Result], tokenizer: Tokenizer, workers: int | None
) -> Generator[Result, None, None]:
    """Yield the encoder's result for each batch of the reader's documents, in order."""
    batches = _read_batches(reader, tokenizer)
    total_bytes = _total_bytes(reader.files)
    is_small = total_bytes is not None and total_bytes < MIN_BYTES_FOR_WORKERS
    if workers is None or is_small:
        return _encode_in_threads(encoder, batches)
    return _encode_in_workers(encoder, batches, workers)


def _read_batches(reader: DocumentReader, tokenizer: Tokenizer) -> Iterator[TextBatch]:
    batch = []
    chars = 0
    for pieces in reader.read(tokenizer.refusal):
        batch.append(pieces)
        chars += sum(len(piece.text) for piece in pieces)
        if chars >= BATCH_CHARS or len(batch) >= BATCH_DOCUMENTS:
            yield batch
            batch = []
            chars = 0
    if batch:
        yield batch


def _total_bytes(files: Sequence[Input]) -> int | None:
    """Return the size of the input, or None if it includes a pipe."""
    paths = [file for file in files if isinstance(file, Path)]
    if len(paths) < len(files):
        return None
    return sum(path.stat().st_size for path in paths if path.exists())


class Progress:
    """Logs a line every few seconds."""

    def __init__(self, reader: DocumentReader, log: Log) -> None:
        self._reader = reader
        self._total_bytes = _total_bytes(reader.files)
        self._log = log
        self._started = time.monotonic()
        self._last_logged = self._started

    def update(self, writer: IndexedWriter) -> None:
        now = time.monotonic()
        if now - self._last_logged >= PROGRESS_SECONDS:
            self._log(self._line(writer, elapsed=now - self._started))
            self._last_logged = now

    def _line(self, writer: IndexedWriter, elapsed: float) -> str:
        written = f"{writer.document_count:,} documents | {writer.token_count:,} tokens"
        if self._total_bytes is None:
            return written
        done = max(1, self._reader.bytes_read)
        total = max(done, self._total_bytes)
        speed = done / elapsed
        minutes, seconds = divmod(round((total - done) / speed), 60)
        time_left = f"{minutes}:{seconds:02} left"
        return f"{done / total:4.0%} | {written} | {speed / 1e6:.1f} MB/s | {time_left}"


class Encoded(NamedTuple):
    """The tokens of one batch and key, as `IndexedWriter.add` takes them."""

    tokens: np.ndarray
    lengths: list[int]
    document_ends: list[int]


@dataclass(frozen=True)
class Encoder:
    """Turns batches of text into tokens, with the special tokens around each document."""

    tokenizer: Tokenizer
    appended_eod: int | None

    def encode(self, batch: TextBatch, threads: int) -> list[Encoded]:
        """Return one result for each key."""
        return [self._encode_key(pieces, threads) for pieces in zip(*batch, strict=True)]

    def _encode_key(self, pieces: Sequence[Piece], threads: int) -> Encoded:
        prefix = array("i", self.tokenizer.prefix)
        suffix = list(self.tokenizer.suffix)
        if self.appended_eod is not None and suffix[-1:] != [self.appended_eod]:
            suffix.append(self.appended_eod)
        short_pieces = [piece for piece in pieces if len(piece.text) <= MAX_PIECE_CHARS]
        tokens_of_short_pieces = iter(self._encode_pieces(short_pieces, threads))

        tokens = array("i")
        lengths = []
        document_ends = []
        for piece in pieces:
            start = len(tokens)
            if len(piece.text) > MAX_PIECE_CHARS:
                tokens.extend(self._encode_long_text(piece.text, threads))
            else:
                # `extend` would grow the array token by token.
                tokens.fromlist(next(tokens_of_short_pieces))
            # As in Megatron, an empty document has no sequence and gets no end token.
            is_empty = piece.starts_document and len(tokens) == start
            if piece.starts_document and not is_empty:
                tokens[start:start] = prefix
            if piece.ends_document and not is_empty:
                tokens.extend(suffix)

            size = len(tokens) - start
            if piece.is_divisible:
                full_sequences, size = divmod(size, DIVISIBLE_SEQUENCE_TOKENS)
                lengths += [DIVISIBLE_SEQUENCE_TOKENS] * full_sequences
            if size:
                lengths.append(size)
            if piece.ends_document:
                document_ends.append(len(lengths))
        dtype = token_dtype(self.tokenizer.vocab_size)
        return Encoded(np.array(tokens, dtype), lengths, document_ends)

    def _encode_long_text(self, text: str, threads: int) -> Iterator[int]:
        pieces = cut_into_pieces([text])
        while portion := list(islice(pieces, PIECES_AT_ONCE)):
            yield from chain.from_iterable(self._encode_pieces(portion, threads))

    def _encode_pieces(self, pieces: Sequence[Piece], threads: int) -> list[list[int]]:
        """Return the tokens that each piece has as a part of its whole document.

        A tokenizer may put a space before a text, which must not end up inside a document. So a
        later piece is encoded after a stand-in word, whose tokens are then removed.
        """
        texts = [
            piece.text if piece.starts_document else STAND_IN_WORD + piece.text for piece in pieces
        ]
        encoded = self.tokenizer.encode_batch(texts, threads)
        if all(piece.starts_document for piece in pieces):
            return encoded
        stand_in = self.tokenizer.encode(STAND_IN_WORD)
        for piece, tokens in zip(pieces, encoded, strict=True):
            if piece.starts_document:
                continue
            if tokens[: len(stand_in)] == stand_in:
                del tokens[: len(stand_in)]
            else:
                # The piece starts inside a word, and the stand-in has merged with that word.
                tokens[:] = self.tokenizer.encode(piece.text)
        return encoded


def _encode_in_threads(
    encoder: BatchEncoder[Result], batches: Iterable[TextBatch]
) -> Generator[Result, None, None]:
    """Encode in this process, with a thread of the tokenizer for each core."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count()
    for batch in batches:
        yield encoder.encode(batch, threads=cores or 1)


def _encode_in_workers(
    encoder: BatchEncoder[Result], batches: Iterable[TextBatch], workers: int
) -> Generator[Result, None, None]:
    """Encode in worker processes, and yield the results in the order of the batches."""
    # A forked child would inherit the locks of the tokenizer's threads, but not the threads.
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(workers, context, initializer=_Worker.start, initargs=(encoder,))
    pending: deque[Future[Result]] = deque()
    try:
        for batch in batches:
            pending.append(pool.submit(_Worker.encode, batch))
            if len(pending) >= BATCHES_PER_WORKER * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise UserError("a worker was killed, perhaps for its memory; lower --workers") from None
    finally:
        pool.shutdown(cancel_futures=True)


class _Worker:
    """What runs in a worker process. It gets the tokenizer once, since that can be megabytes."""

    encoder: BatchEncoder[Any]

    @classmethod
    def start(cls, encoder: BatchEncoder[Any]) -> None:
        cls.encoder = encoder
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        # Ctrl-C reaches the whole process group, and the parent decides what happens.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        threading.Thread(target=cls._exit_with_parent, daemon=True).start()

    @classmethod
    def encode(cls, batch: TextBatch) -> Any:
        return cls.encoder.encode(batch, threads=1)

    @staticmethod
    def _exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)
