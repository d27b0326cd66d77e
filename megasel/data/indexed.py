"""Reading and writing Megatron's indexed datasets.

A dataset is a pair of files. `.bin` holds the tokens end to end. `.idx` says where each sequence
lies in it, and which sequences make up each document. docs/data.md describes the format.
"""

import hashlib
import mmap
import os
import shutil
import struct
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from megasel.access import restrict
from megasel.errors import UserError

PAIR_SUFFIXES = (".bin", ".idx")
MAGIC = b"MMIDIDX\0\0"
VERSION = 1
# The fields are the magic, the version, the code of the token type, the number of sequences, and
# the number of document boundaries.
HEADER = struct.Struct("<9sQBQQ")
DTYPE_OF_CODE: dict[int, np.dtype] = {
    1: np.dtype("u1"),
    2: np.dtype("i1"),
    3: np.dtype("<i2"),
    4: np.dtype("<i4"),
    5: np.dtype("<i8"),
    6: np.dtype("<f8"),
    7: np.dtype("<f4"),
    8: np.dtype("<u2"),
}
CODE_OF_DTYPE = {dtype: code for code, dtype in DTYPE_OF_CODE.items()}
# Two marks may follow the index, in this order. Megatron does not look there.
# The first says that documents end where the index says, and not at each end token.
EXACT_DOCUMENTS_MARK = b"TRUEDOCS"
# The second says that a shuffle must keep the sequences of each document together.
WHOLE_DOCUMENTS_MARK = b"WHOLEDOC"
# A dataset of conversations has neither. Its index ends with a digest of the chat template and this
# mark. A token that takes a loss is stored as ~token, which is negative.
CHAT_MARK = b"CHATDATA"
TEMPLATE_DIGEST_BYTES = 8
CHAT_DTYPE = np.dtype("<i4")

# Passes over an index take this many entries at a time, so that they need little memory.
CHUNK_ENTRIES = 1 << 20
# A spot check reads this many evenly spread stretches of tokens, each of this length.
SPOT_CHECKS = 64
SPOT_CHECK_TOKENS = 1 << 16
# The end token is looked for at the end of this many documents.
SPOT_CHECK_DOCUMENTS = 1000
# Checkpoints know a dataset by its fingerprint, so these two are part of their format.
FINGERPRINT_STRETCHES = 64
FINGERPRINT_STRETCH_LENGTH = 1024
DAMAGE_REMEDY = "copy both files again, or preprocess again"


class PairPaths(NamedTuple):
    """The two files of a dataset."""

    bin: Path
    idx: Path


def pair_paths(prefix: str | Path) -> PairPaths:
    return PairPaths(Path(f"{prefix}.bin"), Path(f"{prefix}.idx"))


def token_dtype(vocab_size: int) -> np.dtype:
    """Return the type that Megatron's writer picks for this vocabulary."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


class _Header(NamedTuple):
    dtype: np.dtype
    sequence_count: int
    boundary_count: int


class IndexedDataset:
    """A memory-mapped dataset, indexed by sequence. Opening it takes the same time at any size."""

    def __init__(self, prefix: str | Path) -> None:
        self.bin_path, self.idx_path = pair_paths(prefix)
        index = _map_file(self.idx_path)
        # The two marks are optional, and are the last bytes of the index.
        marks = index[-len(EXACT_DOCUMENTS_MARK + WHOLE_DOCUMENTS_MARK) :]
        self.is_chat = marks.endswith(CHAT_MARK)
        self.template_digest = marks.removesuffix(CHAT_MARK) if self.is_chat else None
        self.keeps_documents_whole = marks.endswith(WHOLE_DOCUMENTS_MARK)
        marks = marks.removesuffix(WHOLE_DOCUMENTS_MARK)
        self.has_exact_documents_mark = marks.endswith(EXACT_DOCUMENTS_MARK)
        header = self._read_header(index)
        self.dtype = header.dtype

        # Three arrays follow the header. The first two have an entry for each sequence.
        start = HEADER.size
        self.lengths = np.frombuffer(index, "<i4", header.sequence_count, start)
        start += self.lengths.nbytes
        self.byte_offsets = np.frombuffer(index, "<i8", header.sequence_count, start)
        start += self.byte_offsets.nbytes
        # The third has the first sequence of each document, and then the end of the last.
        self.document_boundaries = np.frombuffer(index, "<i8", header.boundary_count, start)
        if header.boundary_count and self.document_boundaries[-1] > header.sequence_count:
            raise self._damage_error("its documents hold more sequences than it has")
        self.tokens = self._map_tokens()

    def _read_header(self, index: mmap.mmap | bytes) -> _Header:
        """Read the header, and check that the index is as long as the header says."""
        if not MAGIC.startswith(index[: len(MAGIC)]):
            raise UserError(
                f"{self.idx_path} is not an index in Megatron's memory-mapped format; "
                "make one with megasel preprocess"
            )
        if len(index) < HEADER.size:
            raise self._damage_error("it is cut off in its header")
        _, version, code, sequence_count, boundary_count = HEADER.unpack_from(index)
        if version != VERSION:
            raise self._damage_error(f"its format version is {version}, not {VERSION}")
        if code not in DTYPE_OF_CODE:
            raise self._damage_error(f"its token type {code} is unknown")
        size = HEADER.size + (4 + 8) * sequence_count + 8 * boundary_count
        if self.has_exact_documents_mark:
            size += len(EXACT_DOCUMENTS_MARK)
        if self.keeps_documents_whole:
            size += len(WHOLE_DOCUMENTS_MARK)
        if self.is_chat:
            size += TEMPLATE_DIGEST_BYTES + len(CHAT_MARK)
        # Megatron's multimodal writer adds a byte for each sequence.
        if len(index) not in (size, size + sequence_count):
            raise self._damage_error(
                f"it has {len(index):,} bytes where its header promises {size:,}"
            )
        return _Header(DTYPE_OF_CODE[code], sequence_count, boundary_count)

    def _map_tokens(self) -> np.ndarray:
        """Map the .bin file, and check that it ends where the index says."""
        data = _map_file(self.bin_path)
        expected = 0
        if len(self):
            expected = int(self.byte_offsets[-1]) + int(self.lengths[-1]) * self.dtype.itemsize
        if len(data) != expected or expected % self.dtype.itemsize:
            cause = "is cut off or belongs" if len(data) < expected else "belongs"
            raise UserError(
                f"{self.bin_path} has {len(data):,} bytes, but {self.idx_path} describes "
                f"{expected:,}, so it {cause} to another index; {DAMAGE_REMEDY}"
            )
        return np.frombuffer(data, self.dtype)

    def _damage_error(self, reason: str) -> UserError:
        return UserError(f"{self.idx_path} is damaged: {reason}; {DAMAGE_REMEDY}")

    @property
    def paths(self) -> list[Path]:
        return [self.bin_path, self.idx_path]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, sequence: int) -> np.ndarray:
        start = int(self.byte_offsets[sequence]) // self.dtype.itemsize
        return self.tokens[start : start + int(self.lengths[sequence])]

    def token_ids(self, stored: np.ndarray) -> np.ndarray:
        """Return tokens of this dataset as plain ids, without the labels of conversations."""
        return np.where(stored < 0, ~stored, stored) if self.is_chat else stored

    def count_tokens(self, sequences: range) -> int:
        """Return the number of tokens in `sequences`, from the offsets of the first and last."""
        if not sequences:
            return 0
        first = sequences[0]
        last = sequences[-1]
        bytes_before_last = int(self.byte_offsets[last]) - int(self.byte_offsets[first])
        count = bytes_before_last // self.dtype.itemsize + int(self.lengths[last])
        if not 0 <= count <= len(self.tokens):
            raise self._damage_error(f"sequence {first} or {last} lies out of place")
        return count

    def fingerprint(self) -> str:
        """Return a quick digest of the tokens and of where their sequences end.

        Of a large dataset it reads only evenly spaced stretches, so it may miss a small edit.
        """
        arrays = [self.tokens, self.lengths]
        if self.keeps_documents_whole:
            arrays.append(self.document_boundaries)
        digest = hashlib.sha256(str([len(array) for array in arrays]).encode())
        length = FINGERPRINT_STRETCH_LENGTH
        for array in arrays:
            stride = max(length, len(array) // FINGERPRINT_STRETCHES)
            stretches = [array[start : start + length] for start in range(0, len(array), stride)]
            stretches.append(array[-length:])
            digest.update(np.concatenate(stretches).astype("<i4").tobytes())
        return digest.hexdigest()[:16]

    def document_edges(self, sequences: range) -> np.ndarray:
        """Return where documents start and end within `sequences`, counted from the first one."""
        edges = np.clip(self.document_boundaries - sequences.start, 0, len(sequences))
        return np.union1d(edges, [0, len(sequences)])

    def starts_document(self, sequences: np.ndarray) -> np.ndarray:
        """Return, for each of these sequence numbers, whether a document starts there."""
        boundaries = self.document_boundaries
        return boundaries.searchsorted(sequences, "right") > boundaries.searchsorted(sequences)

    def seems_to_hold(self, token: int) -> bool:
        """Return whether `token` ends one of the first documents, or a spot check finds it."""
        ends = self.document_boundaries[1 : SPOT_CHECK_DOCUMENTS + 1].tolist()
        last_tokens = (self[end - 1][-1:] for end in ends if end)
        return any(token in tokens for tokens in chain(last_tokens, self._spot_check_stretches()))

    def check_index(self, sequences: range) -> None:
        """Check that each of `sequences` ends where the next one starts."""
        for start in sequences[::CHUNK_ENTRIES]:
            stop = min(start + CHUNK_ENTRIES, sequences.stop)
            sizes = self.lengths[start:stop].astype(np.int64) * self.dtype.itemsize
            edges = self.byte_offsets[start : stop + 1]
            if stop == len(self):
                edges = np.append(edges, self.tokens.nbytes)
            is_wrong = (np.diff(edges) != sizes) | (sizes < 0)
            if is_wrong.any():
                raise self._damage_error(f"sequence {start + is_wrong.argmax()} has a wrong length")

    def check_tokens(self, tokens: np.ndarray, vocab_size: int) -> None:
        """Refuse `tokens` of this dataset that lie outside the vocabulary."""
        if not len(tokens):
            return
        tokens = self.token_ids(tokens)
        lowest = tokens.min().item()
        highest = tokens.max().item()
        # Tokens may be stored as floats, and this form of the test also refuses NaN.
        if not (lowest >= 0 and highest < vocab_size):
            raise UserError(
                f"{self.bin_path} holds token {lowest if lowest < 0 else highest}, outside the "
                f"vocabulary of {vocab_size:,}; give the tokenizer that wrote the file, or its "
                "--vocab-size"
            )

    def spot_check_tokens(self, vocab_size: int) -> None:
        """Apply `check_tokens` to as much of the dataset as can be read quickly."""
        for tokens in self._spot_check_stretches():
            self.check_tokens(tokens, vocab_size)

    def _spot_check_stretches(self) -> Iterator[np.ndarray]:
        """Yield all tokens of a small file, and evenly spread stretches of a large one."""
        stride = max(SPOT_CHECK_TOKENS, len(self.tokens) // SPOT_CHECKS)
        for start in range(0, len(self.tokens), stride):
            yield self.tokens[start : start + SPOT_CHECK_TOKENS]
        yield self.tokens[-SPOT_CHECK_TOKENS:]


def _map_file(path: Path) -> mmap.mmap | bytes:
    try:
        with path.open("rb") as file:
            if path.stat().st_size == 0:
                return b""  # An empty file cannot be mapped.
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise UserError(
            f"cannot read {path}: {error.strerror}; a dataset needs both its .bin and its .idx"
        ) from None


class IndexedWriter:
    """Writes a dataset in constant memory. Use it as a context: `add` documents, then `commit`.

    Without a `commit` it leaves nothing behind. `eod` is the tokenizer's end token. The dataset is
    no more readable than the files `sources` that its tokens come from.
    """

    def __init__(
        self,
        prefix: str | Path,
        dtype: DTypeLike,
        eod: int | None = None,
        sources: Sequence[Path] = (),
    ) -> None:
        self.prefix = prefix
        self.dtype = np.dtype(dtype)
        self.token_count = 0
        self.sequence_count = 0
        self.document_count = 0
        self.empty_document_count = 0
        self._sources = sources
        self._last_boundary = 0
        self._end_tokens = None if eod is None else _EndTokenCounter(eod)

    def __enter__(self) -> Self:
        paths = pair_paths(self.prefix)
        with ExitStack() as stack:
            self._bin = stack.enter_context(open_partial(paths.bin, self._sources))
            self._idx = stack.enter_context(open_partial(paths.idx, self._sources))
            # The index holds three arrays in a row, so the later two wait in nameless files.
            self._offsets = stack.enter_context(tempfile.TemporaryFile(dir=paths.idx.parent))
            self._boundaries = stack.enter_context(tempfile.TemporaryFile(dir=paths.idx.parent))
            self._idx.write(bytes(HEADER.size))  # `commit` fills the header in.
            self._boundaries.write(bytes(8))  # The first boundary is 0.
            self._open_files = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._open_files.close()

    def add(self, tokens: ArrayLike, lengths: ArrayLike, document_ends: ArrayLike) -> None:
        """Append sequences of the given `lengths`, whose `tokens` lie end to end.

        For each n in `document_ends`, a document ends after the first n of these sequences. A
        document that has not ended goes on in the next call.
        """
        tokens = np.asarray(tokens, self.dtype)
        lengths = np.asarray(lengths, np.int64)
        document_ends = np.asarray(document_ends, np.int64)
        if lengths.sum() != len(tokens) or (document_ends > len(lengths)).any():
            raise ValueError("tokens, lengths and document ends do not add up")
        sequence_edges = np.append(0, lengths.cumsum())
        byte_offsets = (self.token_count + sequence_edges[:-1]) * self.dtype.itemsize
        boundaries = np.append(self._last_boundary, self.sequence_count + document_ends)
        self._bin.write(tokens.tobytes())
        self._idx.write(lengths.astype("<i4").tobytes())
        self._offsets.write(byte_offsets.astype("<i8").tobytes())
        self._boundaries.write(boundaries[1:].astype("<i8").tobytes())

        if self._end_tokens:
            self._end_tokens.add(tokens, sequence_edges[document_ends])
        self._last_boundary = int(boundaries[-1])
        self.token_count += len(tokens)
        self.sequence_count += len(lengths)
        self.document_count += len(document_ends)
        self.empty_document_count += int((np.diff(boundaries) == 0).sum())

    def commit(self, keep_documents_whole: bool = False, template_digest: bytes = b"") -> None:
        """Finish the index, and give both files their names. Conversations have a digest."""
        for array_file in (self._offsets, self._boundaries):
            array_file.seek(0)
            shutil.copyfileobj(array_file, self._idx)
        if self._end_tokens and self._end_tokens.are_misleading:
            self._idx.write(EXACT_DOCUMENTS_MARK)
        # The mark matters only if some document has several sequences.
        nonempty_documents = self.document_count - self.empty_document_count
        if keep_documents_whole and self.sequence_count > nonempty_documents:
            self._idx.write(WHOLE_DOCUMENTS_MARK)
        if template_digest:
            self._idx.write(template_digest + CHAT_MARK)
        code = CODE_OF_DTYPE[self.dtype]
        boundary_count = self.document_count + 1
        self._idx.seek(0)
        self._idx.write(HEADER.pack(MAGIC, VERSION, code, self.sequence_count, boundary_count))
        publish(self._bin, self._idx)


class _EndTokenCounter:
    """Finds out whether the end token is the last of each document, and stands nowhere else.

    Documents without tokens do not count.
    """

    def __init__(self, eod: int) -> None:
        self._eod = eod
        self._end_tokens = 0
        self._documents = 0
        self._documents_with_final_eod = 0
        # A document may span several calls of `add`.
        self._unfinished_document_length = 0
        self._last_token_was_eod = False

    @property
    def are_misleading(self) -> bool:
        """Return whether there are end tokens, but cutting at them would give other documents."""
        match_documents = self._end_tokens == self._documents_with_final_eod == self._documents
        return self._end_tokens > 0 and not match_documents

    def add(self, tokens: np.ndarray, document_ends: np.ndarray) -> None:
        """Count `tokens`. For each n in `document_ends`, a document ends after the first n."""
        # Entry n says whether the token before position n is the end token.
        follows_eod = np.append(self._last_token_was_eod, tokens == self._eod)
        edges = np.append(-self._unfinished_document_length, document_ends)
        nonempty_ends = document_ends[np.diff(edges) > 0]
        self._end_tokens += int(follows_eod[1:].sum())
        self._documents += len(nonempty_ends)
        self._documents_with_final_eod += int(follows_eod[nonempty_ends].sum())
        self._unfinished_document_length = len(tokens) - int(edges[-1])
        self._last_token_was_eod = bool(follows_eod[-1])


@contextmanager
def open_partial(path: Path, sources: Sequence[Path] = ()) -> Iterator[IO[bytes]]:
    """Open a temporary file that `publish` renames to `path`. Otherwise it is removed.

    It is no more readable than the files `sources`.
    """
    partial = path.with_name(f"{path.name}.partial-{os.getpid()}")
    try:
        with partial.open("wb") as file:
            restrict(partial, sources)
            yield file
    finally:
        partial.unlink(missing_ok=True)


def publish(*files: IO[bytes]) -> None:
    """Give files from `open_partial` their final names.

    The old versions of all but the first are removed beforehand. So even a kill cannot leave a new
    .bin beside an old .idx.
    """
    for file in files:
        file.flush()
        os.fsync(file.fileno())
    paths = [Path(file.name).with_suffix("") for file in files]
    for path in paths[1:]:
        path.unlink(missing_ok=True)
    for file, path in zip(files, paths, strict=True):
        Path(file.name).replace(path)
