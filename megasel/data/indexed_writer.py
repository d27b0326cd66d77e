"""Writing Megatron's indexed datasets, in constant memory and all or nothing."""

import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from megasel.data.indexed import DTYPES, HEADER, MAGIC, VERSION, pair_paths


def token_dtype(vocab_size: int) -> np.dtype:
    """The type that Megatron's writer picks for this vocabulary."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


class IndexedWriter:
    """A context in which to `add` documents. Without a `commit` it leaves nothing behind."""

    def __init__(self, prefix: str | Path, dtype: DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        self.sequences = self.documents = self.tokens = 0
        self._code = {known: code for code, known in DTYPES.items()}[self.dtype]
        self._bin_path, self._idx_path = pair_paths(prefix)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._bin = _open_partial(self._bin_path, stack)
            self._idx = _open_partial(self._idx_path, stack)
            # The index holds three arrays in a row, so the later two wait in nameless files.
            folder = self._idx_path.parent
            self._offsets = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            self._boundaries = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            self._idx.write(bytes(HEADER.size))
            self._boundaries.write(bytes(8))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def add(self, tokens: ArrayLike, lengths: ArrayLike, sequences_per_document: ArrayLike) -> None:
        """Append documents: their tokens end to end, and the lengths of their sequences."""
        tokens = np.asarray(tokens, self.dtype)
        lengths = np.asarray(lengths, np.int64)
        counts = np.asarray(sequences_per_document, np.int64)
        if lengths.sum() != len(tokens) or counts.sum() != len(lengths):
            raise ValueError("tokens, lengths and sequence counts do not add up")
        starts = self.tokens + lengths.cumsum() - lengths
        self._bin.write(tokens.tobytes())
        self._idx.write(lengths.astype("<i4").tobytes())
        self._offsets.write((starts * self.dtype.itemsize).astype("<i8").tobytes())
        self._boundaries.write((self.sequences + counts.cumsum()).astype("<i8").tobytes())
        self.tokens += len(tokens)
        self.sequences += len(lengths)
        self.documents += len(counts)

    def commit(self) -> None:
        for part in (self._offsets, self._boundaries):
            part.seek(0)
            shutil.copyfileobj(part, self._idx)
        self._idx.seek(0)
        self._idx.write(HEADER.pack(MAGIC, VERSION, self._code, self.sequences, self.documents + 1))
        for file in (self._bin, self._idx):
            file.flush()
            os.fsync(file.fileno())
        # In this order, no moment pairs the new tokens with an old index.
        self._idx_path.unlink(missing_ok=True)
        Path(self._bin.name).replace(self._bin_path)
        Path(self._idx.name).replace(self._idx_path)


def _open_partial(path: Path, stack: ExitStack) -> IO[bytes]:
    partial = path.with_name(f"{path.name}.partial-{os.getpid()}")
    stack.callback(partial.unlink, missing_ok=True)
    return stack.enter_context(partial.open("wb"))
