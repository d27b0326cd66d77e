"""Turning datasets into the samples of one split, with their orders kept in the cache."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import psutil

from megasel.data.blend import BLEND_VERSION, build_blend, with_surplus
from megasel.data.cache import Cache, identify_files
from megasel.data.indexed import IndexedDataset
from megasel.data.order import ORDER_VERSION, SampleOrder, build_order, count_epochs, normalized
from megasel.data.samples import BlendedSamples, PackedSamples, Samples
from megasel.data.turns import ListedTurns

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class DatasetShare:
    """What one path of the training data gives."""

    name: str
    # Of the samples that are still to come, and how many those are.
    share: float
    samples: int
    # When the run ends, with all that it read before this job.
    epochs: float


@dataclass(frozen=True)
class Splits:
    train: Samples | None
    valid: Samples | None
    test: Samples | None
    notices: list[str]
    # By name. Under --multiple-validation-sets, these replace `valid`.
    valid_sets: dict[str, Samples] = field(default_factory=dict)
    shares: list[DatasetShare] = field(default_factory=list)


@dataclass(frozen=True)
class Part:
    """The sequences that one dataset gives to one split."""

    name: str
    dataset: IndexedDataset
    sequences: range
    tokens: int


@dataclass(frozen=True)
class Parts:
    """One split's data, by the paths that name it. The parts of a group share its weight."""

    names: Sequence[str]
    groups: Sequence[Sequence[Part]]
    weights: Sequence[float] | None

    @cached_property
    def all(self) -> list[Part]:
        return [part for group in self.groups for part in group]


@dataclass(frozen=True)
class SampleBuilder:
    cache: Cache
    vocab_size: int
    seq_length: int
    seed: int

    def build(self, parts: Parts, count: int) -> Samples:
        """At least `count` samples."""
        return self._blend(parts.groups, parts.weights, count)

    def _blend(
        self, groups: Sequence[Sequence[Part]], weights: Sequence[float] | None, count: int
    ) -> Samples:
        if weights is not None:
            weights = normalized(weights)
            shares = [math.ceil(count * weight) for weight in weights]
            mixed = [self._mix(g, with_surplus(n)) for g, n in zip(groups, shares, strict=True)]
            return BlendedSamples(sum(shares), mixed, self._turns(weights, sum(shares)))
        parts = [part for group in groups for part in group]
        if len(parts) == 1:
            return self._pack(parts[0], count)
        packed = [self._pack(part, None) for part in parts]
        sizes = [len(samples) for samples in packed]
        return BlendedSamples(count, packed, self._turns(sizes, min(count, sum(sizes))))

    def _mix(self, shards: Sequence[Part], count: int) -> Samples:
        """A blend of its own, so that the outer one keeps its weights from the first step on."""
        if len(shards) == 1:
            return self._pack(shards[0], count)
        return self._blend([[shard] for shard in shards], [shard.tokens for shard in shards], count)

    def _pack(self, part: Part, count: int | None) -> PackedSamples:
        dataset, sequences = part.dataset, part.sequences
        epochs, last_apart = count_epochs(part.tokens, self.seq_length, count)

        def build() -> Arrays:
            _check_memory(epochs * (4 * len(sequences) + 12 * part.tokens // self.seq_length))
            dataset.check_index(sequences)
            order = build_order(dataset, sequences, epochs, last_apart, self.seq_length, self.seed)
            return order._asdict()

        # The count is not in the key, so runs of similar length share an order.
        key = {
            "index": identify_files([dataset.idx_path]),
            "sequences": [sequences.start, sequences.stop],
            "epochs": [epochs, last_apart],
            "seq_length": self.seq_length,
            "seed": self.seed,
        }
        order = SampleOrder(**self._cached("order", ORDER_VERSION, key, build))
        return PackedSamples(len(order.shuffle), dataset, order, self.vocab_size)

    def _turns(self, weights: Sequence[float], size: int) -> ListedTurns:
        def build() -> Arrays:
            _check_memory(6 * size)
            # Megatron normalizes given weights twice, and the second time can change a last bit.
            datasets, draws = build_blend(normalized(weights), size)
            return {"datasets": datasets, "draws": draws}

        key = {"weights": weights, "size": size}
        return ListedTurns(len(weights), **self._cached("blend", BLEND_VERSION, key, build))

    def _cached(self, kind: str, version: int, key: object, build: Callable[[], Arrays]) -> Arrays:
        def save(folder: Path) -> None:
            for name, array in build().items():
                np.save(folder / f"{name}.npy", array)

        files = self.cache.entry(kind, version, key, save).glob("*.npy")
        # A plain array over the same mapping indexes several times faster than a np.memmap.
        return {file.stem: np.asarray(np.load(file, mmap_mode="r")) for file in files}


def _check_memory(least_bytes: int) -> None:
    """Where the system overcommits memory, trying would take minutes and end in a kill."""
    if least_bytes > psutil.virtual_memory().total:
        raise MemoryError
