"""What a trainer reads: numbered samples of seq_length + 1 tokens.

`PackedSamples` and `MockSamples` hold tokens, as `ChatSamples` in `chat/packs.py` does. The other
classes only pick samples from others.
"""

import hashlib
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from megasel.data.indexed import IndexedDataset
from megasel.data.sampling.blending import BlendOrder
from megasel.data.sampling.order import SampleOrder

# A fingerprint reads about this many samples.
FINGERPRINT_PROBES = 256
# This is 2**64 over the golden ratio, and its multiples choose those samples. A fixed stride could
# match the period of a blend, and then miss whole datasets.
GOLDEN_STEP = 0x9E3779B97F4A7C15
MOCK_MEAN_RUN_LENGTH = 8


class Sample(NamedTuple):
    """One sample, as the batch reader gets it."""

    # There are seq_length + 1 tokens, in int64. All but the last are the model's inputs, and all
    # but the first are its labels.
    tokens: np.ndarray
    # For each token, a boolean says whether predicting it takes a loss. None means that all do. The
    # flags for padding and end tokens may mask more.
    loss_mask: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Samples(ABC):
    """A numbered collection of samples. Indexing gives the tokens, and `sample` also the loss mask.

    Reading changes nothing, so any thread may read any sample.
    """

    size: int

    def __len__(self) -> int:
        return self.size

    @abstractmethod
    def _read(self, index: int) -> np.ndarray:
        """Return the tokens of a sample whose index is in range."""

    def __getitem__(self, index: int) -> np.ndarray:
        self._check_index(index)
        return self._read(int(index))

    def _check_index(self, index: int) -> None:
        if not 0 <= index < self.size:
            raise IndexError(f"sample {index} of {self.size}")

    def sample(self, index: int) -> Sample:
        """Return the sample with its loss mask. Data that masks some tokens overrides this."""
        return Sample(self[index])

    def document_ends(self, index: int) -> np.ndarray | None:
        """Return, for each token of a sample, whether it is the last of its document.

        None means that the data does not say, so that only end tokens can tell.
        """
        return None

    def draws(self, count: int) -> list[int]:
        """Return how many of the first `count` samples come from each dataset or shard."""
        return [count]

    def order_fingerprint(self, count: int) -> str:
        """Return a digest of the first `count` samples. If they are many, it reads only some."""
        count = min(count, len(self))
        if count <= FINGERPRINT_PROBES:
            probes = set(range(count))
        else:
            probes = {count - 1}
            for probe in range(FINGERPRINT_PROBES):
                fraction_of_2_to_64 = probe * GOLDEN_STEP % 2**64
                probes.add(fraction_of_2_to_64 * count // 2**64)
        digest = hashlib.sha256(str(count).encode())
        for index in sorted(probes):
            digest.update(self[index].astype("<i8").tobytes())
        return digest.hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class PackedSamples(Samples):
    """Samples that are cut from one dataset's shuffled sequences, laid end to end."""

    dataset: IndexedDataset
    order: SampleOrder
    vocab_size: int
    # Whether documents end where the dataset's index says.
    has_exact_documents: bool = False

    def _read(self, index: int) -> np.ndarray:
        _, pieces = self._pieces(index)
        tokens = np.concatenate(pieces)
        self.dataset.check_tokens(tokens, self.vocab_size)
        return tokens.astype(np.int64)

    def document_ends(self, index: int) -> np.ndarray | None:
        if not self.has_exact_documents:
            return None
        sequences, pieces = self._pieces(index)
        following = sequences[1:]
        # A split, or a shuffle of single sequences, may also cut a document short.
        is_jump = following != sequences[:-1] + 1
        piece_ends_document = self.dataset.starts_document(following) | is_jump
        last_tokens = np.cumsum([len(piece) for piece in pieces]) - 1
        ends = np.zeros(last_tokens[-1] + 1, bool)
        ends[last_tokens[:-1][piece_ends_document]] = True
        return ends

    def _pieces(self, index: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the numbers of a sample's sequences, and the tokens that each gives to it."""
        sample = int(self.order.shuffle[index])
        start, next_start = self.order.starts[sample : sample + 2].tolist()
        first, first_offset = start
        last, last_offset = next_start
        sequences = self.order.sequences[first : last + 1]
        pieces = [self.dataset[number] for number in sequences.tolist()]
        # A sample's last token is the next one's first.
        pieces[-1] = pieces[-1][: last_offset + 1]
        pieces[0] = pieces[0][first_offset:]
        return sequences, pieces


@dataclass(frozen=True, eq=False)
class MockSamples(Samples):
    """Generated samples: runs of consecutive tokens, most of which start at a low token.

    A model learns the skew within a few steps and the counting after that, so the loss falls.
    """

    seq_length: int
    vocab_size: int
    seed: int
    # This is 0, 1 or 2, for training, validation or test.
    split_index: int

    def _read(self, index: int) -> np.ndarray:
        random = np.random.default_rng([self.seed, self.split_index, index])
        break_draws, exponents = random.random((2, self.seq_length + 1))
        positions = np.arange(self.seq_length + 1, dtype=np.int64)
        starts_run = break_draws < 1 / MOCK_MEAN_RUN_LENGTH
        run_starts = np.maximum.accumulate(np.where(starts_run, positions, 0))
        first_tokens = (self.vocab_size**exponents).astype(np.int64) - 1
        return (first_tokens[run_starts] + positions - run_starts) % self.vocab_size


@dataclass(frozen=True, eq=False)
class IndirectSamples(Samples):
    """The base of all classes that pick each sample from other `Samples`."""

    @abstractmethod
    def _locate(self, index: int) -> tuple[Samples, int]:
        """Return where a sample comes from, and its index there."""

    def _read(self, index: int) -> np.ndarray:
        source, source_index = self._locate(index)
        return source[source_index]

    def sample(self, index: int) -> Sample:
        self._check_index(index)
        source, source_index = self._locate(int(index))
        return source.sample(source_index)

    def document_ends(self, index: int) -> np.ndarray | None:
        source, source_index = self._locate(index)
        return source.document_ends(source_index)


@dataclass(frozen=True, eq=False)
class BlendedSamples(IndirectSamples):
    """Samples that are drawn from several sources in turn. One that runs out starts over."""

    sources: Sequence[Samples]
    order: BlendOrder

    def _locate(self, index: int) -> tuple[Samples, int]:
        number, draw = self.order.at(index)
        source = self.sources[number]
        return source, draw % len(source)

    def draws(self, count: int) -> list[int]:
        draws = []
        for source, drawn in zip(self.sources, self.order.counts(count), strict=True):
            draws += source.draws(drawn)
        return draws


@dataclass(frozen=True, eq=False)
class OnePass(IndirectSamples):
    """Every sample of each source once, for an evaluation that leaves nothing out."""

    sources: Sequence[Samples]
    # This is the index of each source's first sample.
    starts: Sequence[int]

    @classmethod
    def of(cls, sources: Sequence[Samples]) -> Self:
        *starts, size = accumulate(map(len, sources), initial=0)
        return cls(size, sources, starts)

    def _locate(self, index: int) -> tuple[Samples, int]:
        number = bisect_right(self.starts, index) - 1
        return self.sources[number], index - self.starts[number]


@dataclass(frozen=True, eq=False)
class ContinuedSamples(IndirectSamples):
    """One dataset's endless series of samples, from a position on. See positions.py."""

    # This many samples of the series were read before the current mix came into force.
    skipped: int
    # At this index of the series, the later epochs take over from Megatron's order.
    later_epochs_start: int
    # Each of these is None if the job reads none of it.
    megatron_order: Samples | None
    later_epochs: Samples | None

    def _locate(self, index: int) -> tuple[Samples, int]:
        draw = self.skipped + index
        if draw >= self.later_epochs_start and self.later_epochs:
            return self.later_epochs, draw - self.later_epochs_start
        if self.megatron_order is None:
            raise IndexError(f"sample {index} was read before this job")
        return self.megatron_order, draw % len(self.megatron_order)


@dataclass(frozen=True, eq=False)
class OffsetSamples(IndirectSamples):
    """A blend that came into force at sample `start`, numbered as in the whole run."""

    start: int
    blend: Samples

    def _locate(self, index: int) -> tuple[Samples, int]:
        return self.blend, index - self.start

    def draws(self, count: int) -> list[int]:
        return self.blend.draws(count - self.start)
