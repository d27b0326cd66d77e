"""Turning datasets into the samples of one split, with their orders kept in the cache."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from megasel.data.blend import BLEND_VERSION, build_blend, share_of, with_surplus
from megasel.data.cache import Cache, identify_files
from megasel.data.indexed import IndexedDataset
from megasel.data.order import (
    ORDER_VERSION,
    SampleOrder,
    build_order,
    count_epochs,
    map_array,
    normalized,
)
from megasel.data.samples import BlendedSamples, PackedSamples, Samples


@dataclass(frozen=True)
class Splits:
    train: Samples | None
    valid: Samples | None
    test: Samples | None
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Part:
    """The sequences that one dataset gives to one split."""

    name: str
    dataset: IndexedDataset
    sequences: range

    @property
    def tokens(self) -> int:
        return self.dataset.count_tokens(self.sequences)


@dataclass(frozen=True)
class SampleBuilder:
    cache: Cache
    vocab_size: int
    seq_length: int
    seed: int

    def build(self, parts: Sequence[Part], weights: Sequence[float] | None, count: int) -> Samples:
        """At least `count` samples."""
        if weights is not None:
            weights = normalized(weights)
            shares = [share_of(count, weight) for weight in weights]
            packed = [self._pack(p, with_surplus(n)) for p, n in zip(parts, shares, strict=True)]
            return BlendedSamples(packed, *self._blend(weights, sum(shares)), sum(shares))
        if len(parts) == 1:
            return self._pack(parts[0], count)
        packed = [self._pack(part, None) for part in parts]
        sizes = [len(samples) for samples in packed]
        return BlendedSamples(packed, *self._blend(sizes, min(count, sum(sizes))), count)

    def _pack(self, part: Part, count: int | None) -> PackedSamples:
        dataset, sequences = part.dataset, part.sequences
        epochs, last_apart = count_epochs(part.tokens, self.seq_length, count)

        def build(folder: Path) -> None:
            _check_memory(epochs * (4 * len(sequences) + 12 * part.tokens // self.seq_length))
            dataset.check_index(sequences)
            build_order(
                dataset.lengths,
                sequences,
                dataset.shuffled_runs(sequences),
                epochs=epochs,
                last_apart=last_apart,
                seq_length=self.seq_length,
                seed=self.seed,
            ).save(folder)

        # The count is not in the key, so runs of similar length share an order.
        key = {
            "index": identify_files([dataset.idx_path]),
            "sequences": [sequences.start, sequences.stop],
            "epochs": [epochs, last_apart],
            "seq_length": self.seq_length,
            "seed": self.seed,
        }
        order = SampleOrder.load(self.cache.entry("order", ORDER_VERSION, key, build))
        return PackedSamples(dataset, order, self.vocab_size)

    def _blend(self, weights: Sequence[float], size: int) -> tuple[np.ndarray, np.ndarray]:
        def build(folder: Path) -> None:
            _check_memory(6 * size)
            # Megatron normalizes given weights twice, and the second time can change a last bit.
            datasets, draws = build_blend(normalized(weights), size)
            np.save(folder / "datasets.npy", datasets)
            np.save(folder / "draws.npy", draws)

        folder = self.cache.entry("blend", BLEND_VERSION, {"weights": weights, "size": size}, build)
        return map_array(folder / "datasets.npy"), map_array(folder / "draws.npy")


def _check_memory(least_bytes: int) -> None:
    """Where the system overcommits memory, trying would take minutes and end in a kill."""
    if least_bytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise MemoryError
