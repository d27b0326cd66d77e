"""Building the samples of one split from its datasets, with their orders kept in the cache."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, islice

import numpy as np
import psutil

from megasel.config.data import LongConversations
from megasel.data.cache import Arrays, Cache, identify_files
from megasel.data.chat.packs import PACKS_VERSION, ChatSamples, Packs, build_packs
from megasel.data.indexed import IndexedDataset
from megasel.data.sampling.blending import BLEND_VERSION, MegatronBlendOrder, build_blend
from megasel.data.sampling.order import (
    ORDER_VERSION,
    Epochs,
    SampleOrder,
    build_later_order,
    build_megatron_order,
    count_epochs,
    count_samples,
    normalized,
    shuffle_each_epoch,
)
from megasel.data.sampling.positions import OrderKey, Position
from megasel.data.sampling.samples import (
    BlendedSamples,
    ContinuedSamples,
    OnePass,
    PackedSamples,
    Samples,
)

# Megatron builds each dataset of a blend this much longer than its share, which can add an epoch.
SURPLUS = 0.005
# Building an order takes at least this much memory. The first two count once for each epoch.
ORDER_BYTES_PER_SEQUENCE = 4
ORDER_BYTES_PER_SAMPLE = 12
BLEND_BYTES_PER_SAMPLE = 6

# For each group of datasets, the number of tokens in each.
TokenCounts = Sequence[Sequence[int]]


@dataclass(frozen=True, eq=False)
class DatasetPart:
    """The sequences that one dataset gives to one split."""

    name: str
    dataset: IndexedDataset
    sequences: range
    # This counts the tokens in `sequences`, without those in `skipped_sequences`.
    token_count: int
    # Whether the dataset is the raw text of several paths.
    is_joined: bool
    # Whether documents end where the dataset's index says.
    has_exact_documents: bool
    # This is the checksum of the whole dataset.
    checksum: str
    has_earlier_rules: bool = False
    # If the dataset was made from raw text, this has the first sequence of each file.
    file_starts: Sequence[int] = ()
    # A held-out split skips these sequences, because another split has their text.
    skipped_sequences: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    # Once conversations are packed, `token_count` is that of the packs with their padding.
    packs: Packs | None = None

    def sample_count(self, seq_length: int) -> int:
        """Return the samples in one epoch. Conversations must have been packed."""
        return count_samples(self.token_count, seq_length, self.dataset.is_chat)

    def holds_sample(self, seq_length: int) -> bool:
        return self.token_count > (0 if self.dataset.is_chat else seq_length)


@dataclass(frozen=True)
class SplitData:
    """The data of one split. Each path has a group of parts, which share its weight by size."""

    paths: Sequence[str]
    groups: Sequence[Sequence[DatasetPart]]
    weights: Sequence[float] | None

    @cached_property
    def parts(self) -> list[DatasetPart]:
        return [part for group in self.groups for part in group]

    @property
    def token_count(self) -> int:
        return sum(part.token_count for part in self.parts)

    def with_only(self, is_kept: Callable[[DatasetPart], bool]) -> "SplitData":
        """Return the data with only some parts, and without the paths that then have none."""
        groups = [list(filter(is_kept, group)) for group in self.groups]
        return SplitData(
            paths=list(compress(self.paths, groups)),
            groups=list(compress(groups, groups)),
            weights=self.weights and list(compress(self.weights, groups)),
        )


def samples_requested(
    token_counts: TokenCounts, weights: Sequence[float] | None, count: int
) -> list[int | None]:
    """Return what Megatron asks of each dataset for a blend of `count`. None means one epoch."""
    if weights is None:
        dataset_count = sum(len(group) for group in token_counts)
        return [count] if dataset_count == 1 else [None] * dataset_count
    requested: list[int | None] = []
    for shard_tokens, share in zip(token_counts, _shares(weights, count), strict=True):
        of_group = _with_surplus(share)
        if len(shard_tokens) == 1:
            requested.append(of_group)
        else:
            requested += map(_with_surplus, _shares(shard_tokens, of_group))
    return requested


def _shares(weights: Sequence[float], count: int) -> list[int]:
    """Return each weight's share of `count` samples, rounded up."""
    return [math.ceil(count * weight) for weight in normalized(weights)]


def _with_surplus(samples: int) -> int:
    return math.ceil(samples * (1 + SURPLUS))


@dataclass(frozen=True)
class SampleBuilder:
    """Builds `Samples`. An order that cannot fit in memory raises `MemoryError`."""

    cache: Cache
    vocab_size: int
    seq_length: int
    seed: int
    long_conversations: LongConversations = "refuse"

    def packed(self, part: DatasetPart) -> DatasetPart:
        """Return a part of conversations with its packs."""
        dataset = part.dataset

        def build() -> Arrays:
            dataset.check_index(part.sequences)
            numbers = np.arange(part.sequences.start, part.sequences.stop)
            numbers = np.setdiff1d(numbers, part.skipped_sequences, assume_unique=True)
            return build_packs(dataset, numbers, self.seq_length, self.long_conversations)._asdict()

        key = {**self._key_of(part), "long_conversations": self.long_conversations}
        packs = Packs(**self.cache.arrays("packs", PACKS_VERSION, key, build, dataset.paths))
        return replace(part, packs=packs, token_count=packs.size * self.seq_length)

    def build(self, data: SplitData, count: int) -> Samples:
        """Return at least `count` samples, in Megatron's order."""
        token_counts = [[part.token_count for part in group] for group in data.groups]
        requested = samples_requested(token_counts, data.weights, count)
        datasets = []
        for part, samples in zip(data.parts, requested, strict=True):
            epochs = count_epochs(part.token_count, self.seq_length, samples)
            datasets.append(self._in_megatron_order(part, epochs))
        return self.blend(datasets, token_counts, data.weights, count)

    def one_pass(self, data: SplitData) -> OnePass:
        """Return one epoch of each part, end to end. Weights do not matter."""
        one_epoch = Epochs(1, last_apart=False)
        return OnePass.of([self._in_megatron_order(part, one_epoch) for part in data.parts])

    def blend(
        self,
        datasets: Sequence[Samples],
        token_counts: TokenCounts,
        weights: Sequence[float] | None,
        count: int,
    ) -> Samples:
        """Return Megatron's blend of `datasets`, which are as long as `samples_requested` says."""
        if weights is None and len(datasets) == 1:
            return datasets[0]
        if weights is None:
            sizes = [len(dataset) for dataset in datasets]
            order = self._blend_order(sizes, min(count, sum(sizes)))
            return BlendedSamples(count, datasets, order)

        remaining = iter(datasets)
        groups = []
        for shard_tokens, share in zip(token_counts, _shares(weights, count), strict=True):
            shards = list(islice(remaining, len(shard_tokens)))
            if len(shards) == 1:
                groups.append(shards[0])
            else:
                # Shards get a blend of their own, so that the outer blend keeps to its weights from
                # the first step on.
                groups.append(self._weighted_blend(shards, shard_tokens, _with_surplus(share)))
        return self._weighted_blend(groups, weights, count)

    def continued(self, part: DatasetPart, position: Position, count: int) -> Samples:
        """Return at least `count` samples of one dataset's series, from `position.before` on."""
        later_epochs_start = position.later_epochs_start
        end = position.before + count
        megatron_order = None
        # The job reads on from `drawn`, so it needs no order that ends before that.
        if later_epochs_start and min(position.drawn, end - 1) < later_epochs_start:
            epochs = Epochs(position.epochs, position.last_apart)
            megatron_order = self._in_megatron_order(part, epochs)
        later_epochs = None
        if end > later_epochs_start:
            epochs = count_epochs(part.token_count, self.seq_length, end - later_epochs_start)
            later_epochs = self._in_later_order(part, epochs.total, position.key)
        if megatron_order and not position.before and not later_epochs:
            return megatron_order
        size = max(end, later_epochs_start) - position.before
        return ContinuedSamples(
            size, position.before, later_epochs_start, megatron_order, later_epochs
        )

    def _in_megatron_order(self, part: DatasetPart, epochs: Epochs) -> Samples:
        if part.packs:
            return self._chat_samples(part, part.packs, epochs.total, str(self.seed))

        def build_order() -> SampleOrder:
            return build_megatron_order(
                part.dataset,
                part.sequences,
                epochs,
                self.seq_length,
                self.seed,
                part.skipped_sequences,
            )

        # The number of samples is not in the key, so runs of similar length share an order.
        key = {"epochs": [epochs.total, epochs.last_apart], "seed": self.seed}
        return self._packed_samples(part, epochs.total, key, build_order)

    def _in_later_order(self, part: DatasetPart, epochs: int, seed: OrderKey) -> Samples:
        if part.packs:
            return self._chat_samples(part, part.packs, epochs, json.dumps(seed))

        def build_order() -> SampleOrder:
            return build_later_order(
                part.dataset, part.sequences, epochs, self.seq_length, json.dumps(seed)
            )

        key = {"later_epochs": epochs, "seed": seed}
        return self._packed_samples(part, epochs, key, build_order)

    def _chat_samples(self, part: DatasetPart, packs: Packs, epochs: int, seed: str) -> Samples:
        """Return the packs so that each epoch has each once. Megatron has no order for them."""
        _require_memory(epochs * packs.size * ORDER_BYTES_PER_SEQUENCE)
        shuffle = shuffle_each_epoch(packs.size, epochs, seed)
        return ChatSamples(
            len(shuffle), part.dataset, packs, shuffle, self.seq_length, self.vocab_size
        )

    def _key_of(self, part: DatasetPart) -> dict[str, object]:
        """Return what identifies the part's samples in the cache, apart from their order."""
        key = {
            "index": identify_files([part.dataset.idx_path]),
            "sequences": [part.sequences.start, part.sequences.stop],
            "seq_length": self.seq_length,
        }
        if len(part.skipped_sequences):
            key["left_out"] = hashlib.sha256(part.skipped_sequences.tobytes()).hexdigest()
        return key

    def _packed_samples(
        self,
        part: DatasetPart,
        epochs: int,
        shuffle_key: Mapping[str, object],
        build_order: Callable[[], SampleOrder],
    ) -> PackedSamples:
        """Return the part's samples in the order that `shuffle_key` names in the cache."""
        dataset = part.dataset

        def build() -> Arrays:
            sequence_bytes = ORDER_BYTES_PER_SEQUENCE * len(part.sequences)
            sample_bytes = ORDER_BYTES_PER_SAMPLE * part.token_count // self.seq_length
            _require_memory(epochs * (sequence_bytes + sample_bytes))
            dataset.check_index(part.sequences)
            return build_order()._asdict()

        key = {**self._key_of(part), **shuffle_key}
        order = SampleOrder(**self.cache.arrays("order", ORDER_VERSION, key, build, dataset.paths))
        size = len(order.shuffle)
        return PackedSamples(size, dataset, order, self.vocab_size, part.has_exact_documents)

    def _weighted_blend(
        self, sources: Sequence[Samples], weights: Sequence[float], count: int
    ) -> Samples:
        size = sum(_shares(weights, count))
        return BlendedSamples(size, sources, self._blend_order(normalized(weights), size))

    def _blend_order(self, weights: Sequence[float], size: int) -> MegatronBlendOrder:
        def build() -> Arrays:
            _require_memory(BLEND_BYTES_PER_SAMPLE * size)
            # Megatron normalizes given weights twice, and the second time can change a last bit.
            datasets, draws = build_blend(normalized(weights), size)
            return {"datasets": datasets, "draws": draws}

        key = {"weights": weights, "size": size}
        arrays = self.cache.arrays("blend", BLEND_VERSION, key, build)
        return MegatronBlendOrder(len(weights), arrays["datasets"], arrays["draws"])


def _require_memory(size: int) -> None:
    """Fail at once. If the system overcommits memory, trying takes minutes and ends in a kill."""
    if size > psutil.virtual_memory().total:
        raise MemoryError
