"""Digests by which a dataset's text is recognised wherever else it stands.

The unit of comparison is a passage. That is one sequence, which is usually a whole document.

A file of plain text is different. It is stored in sequences of a fixed length, which an edit would
shift. So it is cut into "stretches" at places that its own tokens decide, and those are its
passages. The same text then gives the same stretches, whatever comes before it.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from megasel.data.cache import Arrays, Cache, identify_files
from megasel.data.indexed import CHUNK_ENTRIES, IndexedDataset

# Checkpoints store digests and checksums, so all that decides them is part of their format.
PASSAGES_VERSION = 1
# Shorter passages, such as headings and phrases, come up in unrelated text. They get the digest 0,
# which matches nothing.
MIN_DOCUMENT_TOKENS = 8
MIN_STRETCH_TOKENS = 32
MEAN_STRETCH_TOKENS = 64
# A dataset is cut into passages in chunks of about this many tokens.
CHUNK_TOKENS = 1 << 18
# The digests of a chunk are computed in blocks of this many tokens.
BLOCK_TOKENS = 1 << 15
# The digest of the tokens t1, t2, ... is (t1 + 1) * BASE + (t2 + 1) * BASE**2 + ..., modulo 2**64.
# Adding 1 makes the token 0 count. The base is odd, so its powers can be divided out.
BASE = 0x9E3779B97F4A7C15
MODULUS = 2**64
# Reading a dataset of this size takes long enough to deserve a notice.
MIN_BYTES_FOR_NOTICE = 1 << 30


@dataclass(frozen=True, eq=False)
class Passages:
    """All passages of one dataset, in order."""

    dataset: IndexedDataset
    eod: int | None
    # The checksum changes with any token, and with where any sequence or document ends.
    checksum: str
    highest_token: int
    # These two have an entry for each passage. The offsets are those in the .bin file.
    digests: np.ndarray
    byte_offsets: np.ndarray

    @classmethod
    def of(cls, dataset: IndexedDataset, cache: Cache, eod: int | None = None) -> Self:
        """Return the dataset's passages. If the cache lacks them, this reads all its tokens."""

        def build() -> Arrays:
            if dataset.tokens.nbytes >= MIN_BYTES_FOR_NOTICE:
                cache.log(f"reading {dataset.bin_path} once, to recognise it from now on")
            return _digest_dataset(dataset, eod)

        key = [identify_files(dataset.paths), eod]
        arrays = cache.arrays("passages", PASSAGES_VERSION, key, build, dataset.paths)
        return cls(
            dataset,
            eod,
            checksum=arrays["checksum"].tobytes().hex(),
            highest_token=int(arrays["highest_token"][0]),
            digests=arrays["digests"],
            byte_offsets=arrays.get("byte_offsets", dataset.byte_offsets),
        )

    def digests_in(self, sequences: range) -> np.ndarray:
        """Return the digests of the passages that start in `sequences`."""
        return self.digests[self._passages_in(sequences)]

    def sequences_with(self, digests: np.ndarray, sequences: range) -> np.ndarray:
        """Return those of `sequences` that overlap a passage with one of the sorted `digests`."""
        span = self._passages_in(sequences)
        own_digests = self.digests[span]
        if not _has_plain_text(self.dataset):
            return span.start + np.flatnonzero(is_among(own_digests, digests))

        # Shared plain text does not end at a cut. So each match is widened on both sides, up to and
        # including the nearest passage that is long enough to have a digest.
        with_digest = np.flatnonzero(own_digests)
        matches = np.flatnonzero(is_among(own_digests[with_digest], digests))
        # After this padding, entries k and k + 2 are the neighbours of entry k of `with_digest`.
        neighbours = span.start + np.concatenate([[0], with_digest, [len(own_digests) - 1]])
        passage_edges = np.append(self.byte_offsets, self.dataset.tokens.nbytes)
        first_bytes = passage_edges[neighbours[matches]]
        end_bytes = passage_edges[neighbours[matches + 2] + 1]

        firsts = self.dataset.byte_offsets.searchsorted(first_bytes, "right") - 1
        stops = self.dataset.byte_offsets.searchsorted(end_bytes).clip(max=sequences.stop)
        runs = map(np.arange, firsts, stops)
        return np.unique(np.concatenate([np.zeros(0, np.int64), *runs]))

    def _passages_in(self, sequences: range) -> slice:
        if not _has_plain_text(self.dataset):
            return slice(sequences.start, sequences.stop)
        first_byte = int(self.dataset.byte_offsets[sequences.start])
        end_byte = first_byte + self.dataset.count_tokens(sequences) * self.dataset.dtype.itemsize
        start, stop = self.byte_offsets.searchsorted([first_byte, end_byte])
        return slice(start, stop)


def is_among(digests: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Do what `np.isin` does for a sorted `known`, in little memory. The digest 0 matches none."""
    found = np.zeros(len(digests), bool)
    if not len(known):
        return found
    for start in range(0, len(digests), CHUNK_ENTRIES):
        chunk = digests[start : start + CHUNK_ENTRIES]
        nearest = known.take(known.searchsorted(chunk), mode="clip")
        found[start : start + CHUNK_ENTRIES] = (nearest == chunk) & (chunk != 0)
    return found


def _has_plain_text(dataset: IndexedDataset) -> bool:
    """Return whether the dataset holds a file of plain text, whose passages are stretches.

    Only such a file gives a document of several sequences, and only then is this flag set.
    """
    return dataset.keeps_documents_whole


def _digest_dataset(dataset: IndexedDataset, eod: int | None) -> Arrays:
    """Read the whole dataset, and return the arrays that `Passages.of` keeps in the cache."""
    dataset.check_index(range(len(dataset)))
    token_bytes = dataset.dtype.itemsize
    digester = _Digester()
    checksum = hashlib.sha256()
    highest_token = 0
    digests_by_chunk = [np.zeros(0, np.uint64)]
    offsets_by_chunk = [np.zeros(0, np.int64)]
    for sequences in _chunks_of_sequences(dataset):
        starts = dataset.byte_offsets[sequences.start : sequences.stop] // token_bytes
        first_token = starts[0]
        tokens = dataset.tokens[first_token : first_token + dataset.count_tokens(sequences)]
        starts = starts - first_token
        is_document = np.ones(len(starts), bool)
        if _has_plain_text(dataset):
            starts, is_document = _cut_plain_text(dataset, sequences, tokens, starts)
            offsets_by_chunk.append((first_token + starts) * token_bytes)
        highest_token = int(dataset.token_ids(tokens).max(initial=highest_token))
        digests = digester.digest(tokens, starts)
        checksum.update(digests.astype("<u8").tobytes())

        lengths = np.diff(starts, append=len(tokens))
        if eod is not None and len(tokens):
            # A document is the same with or without --append-eod, so each counts as having one.
            lacks_eod = is_document & (tokens[starts + lengths - 1] != eod)
            lengths += lacks_eod
            powers = np.uint64(BASE) ** lengths[lacks_eod].astype(np.uint64)
            digests[lacks_eod] += np.uint64(eod + 1) * powers
        min_lengths = np.where(is_document, MIN_DOCUMENT_TOKENS, MIN_STRETCH_TOKENS)
        digests_by_chunk.append(np.where(lengths < min_lengths, 0, digests))

    checksum.update(dataset.lengths.data)
    checksum.update(dataset.document_boundaries.data)
    arrays: Arrays = {
        "checksum": np.frombuffer(checksum.digest()[:8], np.uint8),
        "highest_token": np.array([highest_token]),
        "digests": np.concatenate(digests_by_chunk),
    }
    if _has_plain_text(dataset):
        arrays["byte_offsets"] = np.concatenate(offsets_by_chunk)
    return arrays


def _chunks_of_sequences(dataset: IndexedDataset) -> Iterator[range]:
    """Yield all sequences, in chunks of about `CHUNK_TOKENS` tokens."""
    for first in range(0, len(dataset), CHUNK_ENTRIES):
        ends = dataset.lengths[first : first + CHUNK_ENTRIES].cumsum(dtype=np.int64)
        cuts = first + 1 + np.flatnonzero(np.diff(ends // CHUNK_TOKENS))
        for start, stop in pairwise([first, *cuts, first + len(ends)]):
            yield range(start, stop)


def _cut_plain_text(
    dataset: IndexedDataset, sequences: range, tokens: np.ndarray, sequence_starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return where each passage starts in `tokens`, and whether it is a whole document.

    A document of one sequence stays one passage. Longer ones are cut into stretches.
    """
    is_boundary = dataset.starts_document(np.arange(sequences.start, sequences.stop + 1))
    starts_document = is_boundary[:-1]
    is_whole_document = starts_document & is_boundary[1:]
    sequence_lengths = np.diff(sequence_starts, append=len(tokens))
    in_whole_document = np.repeat(is_whole_document, sequence_lengths)

    # A hash of the three tokens before a place decides whether to cut there.
    terms = tokens.astype(np.uint64) + 1
    base = np.uint64(BASE)
    hashes = ((terms[:-3] * base + terms[1:-2]) * base + terms[2:-1]) * base
    content_cuts = 3 + np.flatnonzero(hashes < MODULUS // MEAN_STRETCH_TOKENS)
    content_cuts = content_cuts[~in_whole_document[content_cuts]]

    cuts = np.union1d([0, *sequence_starts[starts_document]], content_cuts)
    cuts = cuts[cuts < len(tokens)]
    return cuts, in_whole_document[cuts]


class _Digester:
    """Computes the digests of many passages at once.

    It takes running sums of the polynomial over all tokens. A passage's digest is the difference of
    the sums at its two ends, divided by the power of `BASE` at its start.
    """

    def __init__(self) -> None:
        # NumPy's unsigned arithmetic wraps around, which is arithmetic modulo 2**64.
        self._powers = np.full(BLOCK_TOKENS, BASE, np.uint64).cumprod()
        self._inverse_powers = np.full(BLOCK_TOKENS, pow(BASE, -1, MODULUS), np.uint64).cumprod()

    def digest(self, tokens: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Return the digest of each passage, which reaches from its start to the next one."""
        edges = np.append(starts, len(tokens))
        sums_at_edges = np.zeros(len(edges), np.uint64)
        inverse_powers_at_edges = np.ones(len(edges), np.uint64)
        sum_before_block = 0
        for first in range(0, len(tokens), BLOCK_TOKENS):
            terms = tokens[first : first + BLOCK_TOKENS].astype(np.uint64)
            terms += 1
            terms *= self._powers[: len(terms)]
            sums = terms.cumsum()

            # The block's own powers start anew, so its sums are scaled to its place in `tokens`.
            scale = pow(BASE, first, MODULUS)
            inverse_scale = np.uint64(pow(scale, -1, MODULUS))
            in_block = slice(*edges.searchsorted([first, first + len(terms)], "right"))
            before_edges = edges[in_block] - first - 1
            scaled_sums = sums[before_edges] * np.uint64(scale)
            sums_at_edges[in_block] = scaled_sums + np.uint64(sum_before_block)
            inverse_powers_at_edges[in_block] = self._inverse_powers[before_edges] * inverse_scale
            sum_before_block = (sum_before_block + int(sums[-1]) * scale) % MODULUS
        return np.diff(sums_at_edges) * inverse_powers_at_edges[:-1]
