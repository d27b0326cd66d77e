"""The memory of weights, gradients and optimizer state through an iteration."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from megasel.parallel.data_parallel import layers_per_bucket
from megasel.planning.moments import Phase

Shape = tuple[int, ...]


class Level(NamedTuple):
    """Bytes that a chunk has beyond `static`, around one part's backward pass."""

    at_start: int
    fresh_gradients: bool
    # The highest while FSDP2 reduces the gradients afterwards.
    at_exit: int


@dataclass(frozen=True)
class ChunkWeights:
    """The shape of each weight, by part."""

    parts: Sequence[Sequence[Shape]]
    has_embedding: bool
    has_head: bool
    # The table is then the first weight of both.
    shares_table: bool

    @cached_property
    def part_elements(self) -> list[int]:
        return list(map(_elements, self.parts))

    @cached_property
    def elements(self) -> int:
        return sum(self.part_elements) - self.table * self.shares_table

    @cached_property
    def table(self) -> int:
        """Elements of the head's word table."""
        return max(map(prod, self.parts[-1])) * self.has_head

    @cached_property
    def buckets(self) -> dict[int, list[Shape]]:
        """The layers' weights that FSDP2 gathers and reduces together, by their first part."""
        layers = self.parts[: len(self.parts) - self.has_head]
        count = layers_per_bucket(self.part_elements[self.has_embedding])
        return {
            first: [shape for layer in layers[first : first + count] for shape in layer]
            for first in range(self.has_embedding, len(layers), count)
        }

    @cached_property
    def ends(self) -> list[Shape]:
        """The weights of the embedding and the head, which form one more bucket."""
        embedding = self.parts[0] if self.has_embedding else ()
        return [*embedding, *(self.parts[-1][self.shares_table :] if self.has_head else ())]


def _elements(shapes: Sequence[Shape]) -> int:
    return sum(map(prod, shapes))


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
            arriving = self.copies(max(map(_elements, chunk.buckets.values())))
            for index in range(max(chunk.buckets)):
                levels[index] += arriving
        if phase == Phase.STARTED:
            levels[-1] += chunk.table * self.master  # The loss makes its table's gradient.
        return levels

    def backward_levels(self, chunk: ChunkWeights, phase: Phase, is_last: bool) -> list[Level]:
        fresh = phase == Phase.STARTED
        level, flat_buffer, levels = self.resting(chunk.elements, phase), 0, []
        for index in reversed(range(len(chunk.parts))):
            if fresh and index == 0 and chunk.shares_table:
                level -= chunk.table * self.master  # The embedding's trace counts it again.
            at_start = level
            level += chunk.part_elements[index] * self.master * fresh
            at_exit = level
            # FSDP2 reduces a bucket after its first layer, and the ends last of all.
            buckets = [chunk.buckets.get(index), None if index else chunk.ends]
            for bucket in filter(None, buckets if self.fsdp and is_last else ()):
                peak, level = self._reduce(level - flat_buffer, bucket)
                at_exit, flat_buffer = max(at_exit, peak), _elements(bucket) * self.master
            levels.append(Level(at_start, fresh, at_exit))
        return levels[::-1]

    def _reduce(self, level: int, bucket: Sequence[Shape]) -> tuple[int, int]:
        """(peak, level after) when gradients are reduced through a flat buffer, which stays."""
        elements = _elements(bucket)
        flat = elements * self.master
        filled = level - self.copies(elements) + flat
        after = filled - flat + self.masters(elements)
        if self.shards == 1:
            return max(filled, after), after
        # The CPU fills the buffer from padded copies of the gradients that do not divide.
        uneven = _elements([shape for shape in bucket if shape[0] % self.shards])
        filled += uneven * self.master * self.on_cpu
        # While it scatters, FSDP2 still holds the last gradient, and gloo a copy of them all.
        return max(filled, after + prod(bucket[-1]) * self.master + flat * self.on_cpu), after
