"""Tokenizing batches of documents, here or in worker processes, always in the input's order."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from megasel.data.indexed_writer import token_dtype
from megasel.data.tokenizers import Tokenizer
from megasel.errors import UserError

# Enough that no worker waits, few enough that memory does not grow with the input.
BATCHES_PER_WORKER = 3

# One list of texts per JSON key.
Batch = Sequence[Sequence[str]]


class Encoded(NamedTuple):
    """The arguments of `IndexedWriter.add`."""

    tokens: np.ndarray
    lengths: np.ndarray
    sequences_per_document: np.ndarray


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    eod: int | None

    def encode(self, batch: Batch, threads: int) -> list[Encoded]:
        return [self._pack(self.tokenizer.encode_batch(texts, threads)) for texts in batch]

    def _pack(self, documents: list[list[int]]) -> Encoded:
        lengths = np.fromiter(map(len, documents), np.int64, len(documents))
        dtype = token_dtype(self.tokenizer.vocab_size)
        tokens = np.fromiter(chain.from_iterable(documents), dtype, int(lengths.sum()))
        # As in Megatron, an empty document has no sequence and gets no end token.
        has_tokens = lengths > 0
        lengths = lengths[has_tokens]
        if self.eod is not None:
            tokens = np.insert(tokens, lengths.cumsum(), self.eod)
            lengths += 1
        return Encoded(tokens, lengths, has_tokens)


def encode_batches(
    encoder: Encoder, batches: Iterable[Batch], workers: int | None
) -> Generator[list[Encoded], None, None]:
    """Without `workers`, the tokenizer's own threads do the work, and no process is started."""
    if workers is None:
        has_affinity = hasattr(os, "sched_getaffinity")
        cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
        yield from (encoder.encode(batch, cores) for batch in batches)
        return
    # A forked child would inherit the locks of the tokenizer's threads, but not the threads.
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(workers, context, _Worker.start, (encoder,))
    pending: deque[Future[list[Encoded]]] = deque()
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
    """A worker process. It gets the tokenizer once, since that can be many megabytes."""

    encoder: Encoder

    @classmethod
    def start(cls, encoder: Encoder) -> None:
        cls.encoder = encoder
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        # Ctrl-C reaches the whole process group, and the parent decides what happens.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        threading.Thread(target=cls._exit_with_parent, daemon=True).start()

    @classmethod
    def encode(cls, batch: Batch) -> list[Encoded]:
        return cls.encoder.encode(batch, threads=1)

    @staticmethod
    def _exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)
