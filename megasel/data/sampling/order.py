"""The order of samples within one dataset, equal to Megatron's for the same seed.

The sequences are shuffled and laid end to end, epoch after epoch, into one stream of tokens. Sample
k of that stream starts at token k * seq_length. A second shuffle says which sample comes when.
"""

import hashlib
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from megasel.data.indexed import CHUNK_ENTRIES, IndexedDataset

ORDER_VERSION = 1
# If the run uses less than this share of its last epoch, that epoch is shuffled apart from the
# others. Otherwise the unread samples would come from all epochs, so some text could be skipped in
# several of them.
MIN_SHARE_OF_LAST_EPOCH = 0.8


class SampleOrder(NamedTuple):
    """Megatron's document index, sample index and shuffle index. The cache stores these names."""

    # This is the stream, as sequence numbers.
    sequences: np.ndarray
    # Each sample has a row with its first sequence's index in the stream, and its first token's
    # offset in that sequence. A last row says the same for the end of the last sample.
    starts: np.ndarray
    # For each step, this is the sample of the stream that is read.
    shuffle: np.ndarray


class Epochs(NamedTuple):
    """How many epochs an order has, and whether the last is shuffled apart from the others."""

    total: int
    last_apart: bool


def normalized(weights: Sequence[float]) -> list[float]:
    """Return the weights divided by their sum."""
    # This is NumPy's sum, as in Megatron, since the last bit can move a boundary or break a tie.
    array = np.array(weights, np.float64)
    return list(map(float, array / array.sum()))


def split_ranges(shares: Sequence[float], sequence_count: int) -> list[range]:
    """Return the sequences that each share of --split gets."""
    fractions = accumulate(normalized(shares), initial=0.0)
    edges = [round(fraction * sequence_count) for fraction in fractions]
    return [range(start, stop) for start, stop in pairwise(edges)]


def count_samples(token_count: int, seq_length: int, is_chat: bool = False) -> int:
    """Return how many samples the tokens give.

    In text, each sample's last token is the next one's first. Packs of conversations share none,
    and their `token_count` includes the padding.
    """
    return (token_count if is_chat else token_count - 1) // seq_length


def count_epochs(token_count: int, seq_length: int, samples: int | None) -> Epochs:
    """Return the epochs that Megatron builds for `samples`. None asks for exactly one epoch."""
    if samples is None or samples * seq_length < token_count:
        return Epochs(1, last_apart=False)
    epochs = samples * seq_length // token_count + 1
    used_of_last = samples - count_samples((epochs - 1) * token_count, seq_length)
    threshold = int(MIN_SHARE_OF_LAST_EPOCH * count_samples(token_count, seq_length))
    return Epochs(epochs, last_apart=used_of_last < threshold)


def build_megatron_order(
    dataset: IndexedDataset,
    sequences: range,
    epochs: Epochs,
    seq_length: int,
    seed: int,
    skipped_sequences: np.ndarray | None = None,
) -> SampleOrder:
    """Return Megatron's order of `sequences`, which shuffles its epochs together."""
    random = np.random.RandomState(seed)
    together = epochs.total - 1 if epochs.last_apart else epochs.total
    shuffle_ends = [together, epochs.total]
    return _build_order(
        dataset, sequences, shuffle_ends, seq_length, random, random, skipped_sequences
    )


def build_later_order(
    dataset: IndexedDataset, sequences: range, epochs: int, seq_length: int, seed: str
) -> SampleOrder:
    """Return an order that shuffles each epoch apart, so that more epochs only add to its end."""
    seeds = _seeds_of(seed).reshape(2, -1)
    sequence_random = np.random.RandomState(seeds[0])
    sample_random = np.random.RandomState(seeds[1])
    shuffle_ends = range(1, epochs + 1)
    return _build_order(
        dataset, sequences, shuffle_ends, seq_length, sequence_random, sample_random
    )


def shuffle_each_epoch(samples_per_epoch: int, epochs: int, seed: str) -> np.ndarray:
    """Return the numbers of an epoch's samples, in a new order for each of the `epochs`."""
    shuffle = np.tile(np.arange(samples_per_epoch, dtype=_index_dtype(samples_per_epoch)), epochs)
    ends = range(samples_per_epoch, len(shuffle) + 1, samples_per_epoch)
    _shuffle_segments(shuffle, ends, np.random.RandomState(_seeds_of(seed)))
    return shuffle


def _seeds_of(text: str) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(text.encode()).digest(), "<u4")


def _build_order(
    dataset: IndexedDataset,
    sequences: range,
    shuffle_ends: Sequence[int],
    seq_length: int,
    sequence_random: np.random.RandomState,
    sample_random: np.random.RandomState,
    skipped_sequences: np.ndarray | None = None,
) -> SampleOrder:
    """Build an order in which the epochs between one of `shuffle_ends` and the next are mixed."""
    # Sequences are numbered from the first of `sequences` until the samples are located.
    lengths = np.array(dataset.lengths[sequences.start : sequences.stop])
    skipped = [] if skipped_sequences is None else skipped_sequences - sequences.start
    lengths[skipped] = 0
    epoch_tokens = int(lengths.sum(dtype=np.int64))

    stream = _shuffled_stream(dataset, sequences, shuffle_ends, sequence_random)
    if len(skipped):
        stream = stream[~np.isin(stream, skipped)]
    sample_ends = [count_samples(end * epoch_tokens, seq_length) for end in shuffle_ends]
    sample_count = sample_ends[-1]
    starts = _locate_samples(lengths, stream, sample_count, seq_length)
    stream += sequences.start

    shuffle = np.arange(sample_count, dtype=_index_dtype(sample_count))
    _shuffle_segments(shuffle, sample_ends, sample_random)
    return SampleOrder(stream, starts, shuffle)


def _shuffled_stream(
    dataset: IndexedDataset,
    sequences: range,
    shuffle_ends: Sequence[int],
    random: np.random.RandomState,
) -> np.ndarray:
    """Return all epochs' sequences, shuffled singly or, if the dataset says so, by document."""
    edges = dataset.document_edges(sequences) if dataset.keeps_documents_whole else None
    units_per_epoch = len(sequences) if edges is None else len(edges) - 1
    epochs = shuffle_ends[-1]
    units = np.tile(np.arange(units_per_epoch, dtype=_index_dtype(sequences.stop)), epochs)
    _shuffle_segments(units, [end * units_per_epoch for end in shuffle_ends], random)
    return units if edges is None else _sequences_of_documents(units, edges)


def _index_dtype(size: int) -> type[np.signedinteger]:
    return np.int32 if size < 2**31 else np.int64


def _shuffle_segments(
    array: np.ndarray, ends: Sequence[int], random: np.random.RandomState
) -> None:
    for start, end in pairwise([0, *ends]):
        random.shuffle(array[start:end])


def _sequences_of_documents(documents: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Replace each document k with its sequences, from `edges[k]` up to `edges[k + 1]`."""
    firsts = edges[documents]
    sizes = np.diff(edges)[documents]
    # The result is a running sum of steps of 1, with a jump wherever a document starts.
    steps = np.ones(sizes.sum(), documents.dtype)
    previous_lasts = np.append(0, (firsts + sizes - 1)[:-1])
    steps[sizes.cumsum() - sizes] = firsts - previous_lasts
    return steps.cumsum(out=steps)


def _locate_samples(
    lengths: np.ndarray, stream: np.ndarray, sample_count: int, seq_length: int
) -> np.ndarray:
    """Return `SampleOrder.starts`. It takes the stream in chunks, to need little more memory."""
    starts = np.empty((sample_count + 1, 2), _index_dtype(len(stream)))
    located = 0
    tokens_so_far = 0
    for first in range(0, len(stream), CHUNK_ENTRIES):
        sizes = lengths[stream[first : first + CHUNK_ENTRIES]]
        sequence_ends = tokens_so_far + sizes.cumsum(dtype=np.int64)
        tokens_so_far = int(sequence_ends[-1])
        stop = count_samples(tokens_so_far, seq_length) + 1
        first_tokens = np.arange(located, stop, dtype=np.int64) * seq_length
        indices = np.searchsorted(sequence_ends, first_tokens, side="right")
        starts[located:stop, 0] = first + indices
        starts[located:stop, 1] = first_tokens - (sequence_ends[indices] - sizes[indices])
        located = stop
    return starts
