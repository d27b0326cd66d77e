"""The memory of weights, gradients and optimizer state through an iteration."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from megasel.parallel.data_parallel import layers_per_bucket
from megasel.planning.moments import Phase


class Level(NamedTuple):
    """Bytes that a chunk has beyond `static`, around one part's backward pass."""

    at_start: int
    fresh_gradients: bool
    # The highest while FSDP2 reduces the gradients afterwards.
    at_exit: int


@dataclass(frozen=True)
class ChunkWeights:
    """Elements of each weight, by part."""

    parts: Sequence[Sequence[int]]
    has_embedding: bool
    has_head: bool
    # Elements that the embedding and the head share, if both are here and tied.
    shared: int

    @property
    def elements(self) -> int:
        return sum(map(sum, self.parts)) - self.shared

    @cached_property
    def buckets(self) -> list[range]:
        """The layers that FSDP2 gathers and reduces together, as ranges of parts."""
        layers = range(self.has_embedding, len(self.parts) - self.has_head)
        count = layers_per_bucket(sum(self.parts[layers[0]]))
        return [layers[at : at + count] for at in range(0, len(layers), count)]

    def elements_in(self, parts: range) -> int:
        return sum(sum(self.parts[index]) for index in parts)


@dataclass(frozen=True)
class WeightMemory:
    # Bytes per element of the weights that compute, and of masters, gradients and Adam's moments.
    compute: int
    master: int
    fsdp: bool
    shards: int
    on_cpu: bool

    def masters(self, elements: int) -> int:
        return elements * self.master // self.shards

    def static(self, elements: int) -> int:
        return 3 * self.masters(elements)

    def copies(self, elements: int) -> int:
        return elements * self.compute if self.fsdp else 0

    def resting(self, elements: int, phase: Phase) -> int:
        """A chunk's bytes beyond `static` while it is not running backward."""
        if phase == Phase.FINISHED:
            return self.masters(elements)
        gradients = elements * self.master if phase == Phase.HAS_GRADIENTS else 0
        return 0 if phase == Phase.IDLE else self.copies(elements) + gradients

    def forward_levels(self, chunk: ChunkWeights, phase: Phase, is_first: bool) -> list[int]:
        """By part, the chunk's bytes beyond `static` during a forward pass."""
        levels = [self.resting(chunk.elements, phase)] * len(chunk.parts)
        if is_first and self.shards > 1:
            # The next bucket is on its way, in a buffer that stands for its copies. gloo stages it
            # in another, and it is then copied out.
            arriving = self.copies(max(map(chunk.elements_in, chunk.buckets)))
            for index in range(chunk.buckets[-1].start):
                levels[index] += arriving
        if phase == Phase.STARTED and chunk.has_head:
            levels[-1] += max(chunk.parts[-1]) * self.master  # The loss makes its table's gradient.
        return levels

    def backward_levels(self, chunk: ChunkWeights, phase: Phase, is_last: bool) -> list[Level]:
        fresh = phase == Phase.STARTED
        # FSDP2 reduces a bucket after its first layer, and the embedding and head last of all.
        reduced: dict[int, list[int]] = {index: [] for index in range(len(chunk.parts))}
        if self.fsdp and is_last:
            for bucket in chunk.buckets:
                reduced[bucket.start].append(chunk.elements_in(bucket))
            if ends := chunk.elements - sum(map(chunk.elements_in, chunk.buckets)):
                reduced[0].append(ends)
        level, flat_buffer, levels = self.resting(chunk.elements, phase), 0, []
        for index in reversed(range(len(chunk.parts))):
            if fresh and index == 0:
                level -= chunk.shared * self.master  # The embedding's trace counts it again.
            at_start = level
            level += sum(chunk.parts[index]) * self.master * fresh
            at_exit = level
            for elements in reduced[index]:
                peak, level = self._reduce(level - flat_buffer, elements)
                at_exit, flat_buffer = max(at_exit, peak), elements * self.master
            levels.append(Level(at_start, fresh, at_exit))
        return levels[::-1]

    def _reduce(self, level: int, elements: int) -> tuple[int, int]:
        """(peak, level after) when gradients are reduced through a flat buffer, which stays."""
        flat = elements * self.master
        filled = level - self.copies(elements) + flat
        after = filled - flat + self.masters(elements)
        staging = flat if self.on_cpu and self.shards > 1 else 0  # gloo's own copy
        return max(filled, after + staging), after
