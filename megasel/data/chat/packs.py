"""Packing whole conversations into samples, and what happens to those that are too long.

A run's position counts packs, so another way of packing would change the order of a stored run.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megasel.config.data import LongConversations
from megasel.data.indexed import IndexedDataset
from megasel.data.messages import count_of, first_few
from megasel.data.sampling.samples import Sample, Samples
from megasel.errors import UserError

PACKS_VERSION = 1


class Packs(NamedTuple):
    """The sequences of each sample. The cache stores these names."""

    # These are sequence numbers, one pack after another.
    sequences: np.ndarray
    # This says where each pack starts among them, and where the last ends.
    bounds: np.ndarray

    @property
    def size(self) -> int:
        """Return the number of packs."""
        return len(self.bounds) - 1


def build_packs(
    dataset: IndexedDataset, sequences: np.ndarray, seq_length: int, policy: LongConversations
) -> Packs:
    """Return packs of those among `sequences` that `policy` keeps."""
    kept = np.setdiff1d(sequences, _left_out(dataset, seq_length, policy), assume_unique=True)
    pack_numbers = best_fit_decreasing(np.minimum(dataset.lengths[kept], seq_length), seq_length)
    bounds = np.append(0, np.bincount(pack_numbers).cumsum())
    return Packs(kept[np.argsort(pack_numbers, kind="stable")], bounds)


def best_fit_decreasing(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Return each length's pack. From the longest on, each goes where it leaves the least room."""
    pack_numbers = np.empty(len(lengths), np.int64)
    packs_with_room: dict[int, list[int]] = defaultdict(list)
    # These are the distinct amounts of room that some pack has, in ascending order.
    rooms: list[int] = []
    pack_count = 0
    for item in np.argsort(-lengths, kind="stable"):
        length = int(lengths[item])
        tightest = bisect_left(rooms, length)
        if tightest == len(rooms):
            pack, room = pack_count, capacity
            pack_count += 1
        else:
            room = rooms[tightest]
            pack = packs_with_room[room].pop()
            if not packs_with_room[room]:
                del rooms[tightest]
        pack_numbers[item] = pack
        room -= length
        if not packs_with_room[room]:
            insort(rooms, room)
        packs_with_room[room].append(pack)
    return pack_numbers


def _left_out(dataset: IndexedDataset, seq_length: int, policy: LongConversations) -> np.ndarray:
    """Return the sequences that no sample gets because they, or their conversations, are long."""
    too_long = np.flatnonzero(dataset.lengths > seq_length)
    if policy == "truncate":
        keeps_label = [(dataset[number][:seq_length] < 0).any() for number in too_long.tolist()]
        return too_long[~np.array(keeps_label, bool)]
    documents = _documents_of(dataset, np.arange(len(dataset)))
    return np.flatnonzero(np.isin(documents, documents[too_long]))


def _documents_of(dataset: IndexedDataset, sequences: np.ndarray) -> np.ndarray:
    return dataset.document_boundaries.searchsorted(sequences, "right") - 1


def check_lengths(
    datasets: Mapping[str, IndexedDataset], seq_length: int, policy: LongConversations
) -> str | None:
    """Refuse conversations that are too long, or return a notice if `policy` deals with them."""
    counts = {}
    for name, dataset in datasets.items():
        too_long = np.flatnonzero(dataset.lengths > seq_length)
        if len(too_long):
            counts[name] = len(np.unique(_documents_of(dataset, too_long)))
    if not counts:
        return None
    total = sum(counts.values())
    longest = max(int(datasets[name].lengths.max()) for name in counts)
    found = (
        f"{count_of(total, 'conversation')} in {first_few(list(counts))} "
        f"{'is' if total == 1 else 'are'} longer than --seq-length {seq_length}"
    )
    if policy == "refuse":
        raise UserError(
            f"{found}; give --seq-length {longest}, which holds them all, or --long-conversations "
            "skip or truncate"
        )
    if policy == "skip":
        return f"{found}, and skipped; --seq-length {longest} would hold them all"
    unlabelled = sum(len(_left_out(datasets[name], seq_length, policy)) for name in counts)
    return (
        f"{found}, and cut there; --seq-length {longest} would hold them all. The cut leaves "
        f"{unlabelled:,} without an answer, which are skipped"
    )


@dataclass(frozen=True, eq=False)
class ChatSamples(Samples):
    """Samples of whole conversations. The padding after them is a document that takes no loss."""

    dataset: IndexedDataset
    packs: Packs
    # For each step, this is the pack that is read.
    shuffle: np.ndarray
    seq_length: int
    vocab_size: int

    def _read(self, index: int) -> np.ndarray:
        return self.sample(index).tokens

    def sample(self, index: int) -> Sample:
        self._check_index(index)
        stored = np.zeros(self.seq_length + 1, np.int64)
        filled = np.concatenate(self._sequences(index))
        self.dataset.check_tokens(filled, self.vocab_size)
        stored[: len(filled)] = filled
        return Sample(self.dataset.token_ids(stored), loss_mask=stored < 0)

    def document_ends(self, index: int) -> np.ndarray:
        ends = np.zeros(self.seq_length + 1, bool)
        ends[np.cumsum(list(map(len, self._sequences(index)))) - 1] = True
        return ends

    def _sequences(self, index: int) -> list[np.ndarray]:
        pack = int(self.shuffle[index])
        start, stop = self.packs.bounds[pack : pack + 2]
        numbers = self.packs.sequences[start:stop].tolist()
        return [self.dataset[number][: self.seq_length] for number in numbers]
