"""How far a run has read each dataset, and which text it gave to each split.

Checkpoints store these records, so the names of their fields are part of that format.

Each dataset is read as one endless series of samples. The series opens with the order that Megatron
gave the dataset when the run began, which depends on how many samples were asked of it then. The
"later epochs" follow. They are shuffled one by one, so they are the same however many are needed.
"""

import base64
import re
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np

from megasel.data.sampling.order import count_samples, normalized

# Two mixes have the same weights if their shares agree in this many digits.
WEIGHT_DIGITS = 12


class OrderKey(NamedTuple):
    """All that a dataset's series of samples depends on. As JSON, it seeds the later epochs."""

    contents: str
    first_sequence: int
    end_sequence: int
    seq_length: int
    seed: int


@dataclass(frozen=True)
class Position:
    """How far a run has read one dataset or shard."""

    # The name is the dataset's path, as the latest job gave it.
    name: str
    # Whether the dataset is the raw text of several paths.
    is_joined: bool
    # This identifies the dataset. It is the dataset's fingerprint, followed by "-N" for the Nth
    # copy in one blend, and by ".CHECKSUM" after an edit that left the fingerprint as it was.
    # Conversations of which some are truncated have ".cut" before those.
    contents: str
    # These give the dataset's training split, and the number of tokens in it.
    first_sequence: int
    end_sequence: int
    tokens: int
    seq_length: int
    seed: int
    # Megatron's order has this many epochs, of which the last may be shuffled apart.
    epochs: int = 1
    last_apart: bool = False
    # That order is read this many times, which is more than once if the run outlasted it. It is 0
    # for a dataset that joined the run later.
    passes: int = 0
    # This many samples were read before the current mix came into force.
    before: int = 0
    # This many were read in all.
    drawn: int = 0
    # This covers all tokens, while a fingerprint may skip some. Format 2 has no checksum.
    checksum: str | None = None
    # Whether a run that began before checkpoint format 3 trained on it. See earlier_runs.py.
    has_earlier_rules: bool = False
    # Whether the samples are packs of conversations. `tokens` then includes their padding.
    is_chat: bool = False

    @property
    def fingerprint(self) -> str:
        """Return `contents` without the suffixes for a copy or an edit."""
        return re.split(r"[-.]", self.contents)[0]

    @property
    def was_read_by_earlier_rules(self) -> bool:
        return self.has_earlier_rules or self.checksum is None

    @property
    def sequences(self) -> range:
        return range(self.first_sequence, self.end_sequence)

    @property
    def key(self) -> OrderKey:
        return OrderKey(
            self.contents, self.first_sequence, self.end_sequence, self.seq_length, self.seed
        )

    @property
    def order_size(self) -> int:
        """Return the number of samples in Megatron's order."""
        return self._samples_in(self.epochs)

    @property
    def epoch_size(self) -> int:
        """Return the number of samples in one epoch."""
        return self._samples_in(1)

    @property
    def later_epochs_start(self) -> int:
        """Return the index in the series at which the later epochs start."""
        return self.passes * self.order_size

    @property
    def epochs_before(self) -> int:
        """Return how many whole epochs were read before the current mix came into force."""
        upper_bound = 2 * (self.before + 1) * self.seq_length // self.tokens + 1
        return bisect_right(range(1, upper_bound + 1), self.before, key=self.end_of_epoch)

    def end_of_epoch(self, epochs: int) -> int:
        """Return the index in the series at which its first `epochs` epochs end."""
        whole_passes = min(self.passes, epochs // self.epochs)
        further_epochs = epochs - whole_passes * self.epochs
        return whole_passes * self.order_size + self._samples_in(further_epochs)

    def _samples_in(self, epochs: int) -> int:
        return count_samples(epochs * self.tokens, self.seq_length, self.is_chat) if epochs else 0


class DigestText:
    """Digests of passages in a form that JSON can hold: eight bytes each, in Base64."""

    @staticmethod
    def encode(digests: np.ndarray) -> str:
        return base64.b64encode(digests.astype("<u8").tobytes()).decode()

    @staticmethod
    def decode(text: str) -> np.ndarray:
        return np.frombuffer(base64.b64decode(text, validate=True), "<u8")

    @classmethod
    def check(cls, text: str) -> None:
        """Raise `ValueError` for other text. `megasel.schema` calls this for annotated fields."""
        try:
            cls.decode(text)
        except ValueError:
            raise ValueError("must be digests of eight bytes each, in Base64") from None


class RangeKey(NamedTuple):
    """What identifies a `UsedRange`, whatever its dataset is called."""

    split: str
    checksum: str
    first_sequence: int
    end_sequence: int


@dataclass(frozen=True)
class UsedRange:
    """A range of one dataset that the run has given to a split."""

    name: str
    split: Annotated[str, Literal["train", "valid", "test"]]
    checksum: str
    first_sequence: int
    end_sequence: int
    # These are the digests of some of its passages, by which it is recognised in other data.
    witnesses: Annotated[str, DigestText]

    @classmethod
    def of(cls, name: str, key: RangeKey, witnesses: str) -> Self:
        return cls(name, key.split, key.checksum, key.first_sequence, key.end_sequence, witnesses)

    @property
    def sequences(self) -> range:
        return range(self.first_sequence, self.end_sequence)

    @property
    def key(self) -> RangeKey:
        return RangeKey(self.split, self.checksum, self.first_sequence, self.end_sequence)


@dataclass(frozen=True)
class History:
    """What keeps a run's splits apart across its resumes. See held_out.py."""

    # These are all ranges that any job of the run has given to a split.
    uses: list[UsedRange] = field(default_factory=list)
    # Each held-out split skips these passages, because a split before it has them.
    left_out: dict[str, Annotated[str, DigestText]] = field(default_factory=dict)


@dataclass(frozen=True)
class Mix:
    """The training data that is in force, and the position of every dataset that the run read."""

    # The mix came into force at this sample of the run. A mix from sample 0 is Megatron's blend.
    start: int
    # The run asks for this many samples in all.
    samples: int
    # Each group has a weight, which its datasets share by size. Without weights there is one group.
    weights: list[float] | None
    groups: list[list[Position]]
    # These datasets were only in earlier mixes. The latest come first.
    dropped: list[Position]
    # Format 2 has no history.
    history: History | None = None

    @property
    def positions(self) -> list[Position]:
        """Return the positions of the datasets that are in force."""
        return [position for group in self.groups for position in group]

    @property
    def all_positions(self) -> list[Position]:
        return [*self.positions, *self.dropped]

    @property
    def shares(self) -> list[float]:
        """Return each group's share of the samples."""
        return normalized(self.weights or [1])

    @property
    def token_counts(self) -> list[list[int]]:
        return [[position.tokens for position in group] for group in self.groups]

    @property
    def repeats_its_order(self) -> bool:
        """Return whether this is Megatron's blend without weights, which repeats after one pass."""
        return self.start == 0 and self.weights is None and len(self.groups[0]) > 1

    def has_same_blend(self, other: "Mix") -> bool:
        """Return whether the same data has the same shares, in whatever order the paths come."""
        if (self.weights is None) != (other.weights is None):
            return False
        return self._share_by_group() == other._share_by_group()

    def _share_by_group(self) -> dict[frozenset[OrderKey], str]:
        return {
            frozenset(position.key for position in group): f"{share:.{WEIGHT_DIGITS}g}"
            for group, share in zip(self.groups, self.shares, strict=True)
        }
