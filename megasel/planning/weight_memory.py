"""The memory of weights, gradients and optimizer state through an iteration."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megasel.planning.moments import Phase


class Level(NamedTuple):
    """Bytes that a chunk has beyond `static`, around one part's backward pass."""

    at_start: int
    fresh_gradients: bool
    # The highest while FSDP2 converts and reduces the gradients afterwards.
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

    def is_layer(self, part: int) -> bool:
        is_embedding = part == 0 and self.has_embedding
        return not is_embedding and not (part == len(self.parts) - 1 and self.has_head)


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

    def gather_buffer(self, chunk: ChunkWeights) -> int:
        """In the first forward pass, FSDP2 holds the buffer of the layer that it gathered last."""
        layers = (sum(part) for index, part in enumerate(chunk.parts) if chunk.is_layer(index))
        return self.copies(max(layers, default=0)) if self.shards > 1 else 0

    def resting(self, elements: int, phase: Phase) -> int:
        """A chunk's bytes beyond `static` while it is not running backward."""
        if phase == Phase.FINISHED:
            return self.masters(elements)
        gradients = elements * self.master if phase == Phase.HAS_GRADIENTS else 0
        return 0 if phase == Phase.IDLE else self.copies(elements) + gradients

    def backward_levels(self, chunk: ChunkWeights, phase: Phase, is_last: bool) -> list[Level]:
        is_first, mixed = phase == Phase.STARTED, self.compute != self.master
        # 16-bit gradients are always made anew, and then added to the fp32 ones.
        fresh = is_first or mixed
        level, reduce_buffer = self.resting(chunk.elements, phase), 0
        root = [n for i, part in enumerate(chunk.parts) if not chunk.is_layer(i) for n in part]
        levels = []
        for index in reversed(range(len(chunk.parts))):
            at_start = at_exit = level
            level += sum(chunk.parts[index]) * self.compute if fresh else 0
            # The head's gradient for a shared weight waits in autograd for the embedding's.
            holds_shared = bool(chunk.shared) and index == len(chunk.parts) - 1
            if holds_shared and not fresh:
                level += chunk.shared * self.compute
            if index == 0:
                level -= chunk.shared * self.compute
            # FSDP2 treats each layer as a unit, and what is left of the chunk as one more.
            units = [(chunk.parts[index], 0)] if chunk.is_layer(index) else []
            units += [(root, chunk.shared)] if index == 0 and root else []
            for weights, twice in units if self.fsdp else ():
                elements = sum(weights) - twice
                peak, level = self._accumulate(level, elements, max(weights), is_first, is_last)
                at_exit = max(at_exit, peak)
                if is_last:
                    peak, level = self._reduce(level - reduce_buffer, elements, is_first)
                    at_exit, reduce_buffer = max(at_exit, peak), elements * self.master
            levels.append(Level(at_start, fresh or holds_shared, at_exit))
        return levels[::-1]

    def _accumulate(
        self, level: int, elements: int, largest: int, is_first: bool, is_last: bool
    ) -> tuple[int, int]:
        """(peak, level after) when a unit's 16-bit gradients go into its fp32 ones."""
        if self.compute == self.master or (is_first and is_last):
            return level, level
        if is_first:
            after = level + elements * (self.master - self.compute)
            return after + largest * self.compute, after
        # The CPU converts an operand before adding it.
        return level + largest * self.master * self.on_cpu, level - elements * self.compute

    def _reduce(self, level: int, elements: int, is_first: bool) -> tuple[int, int]:
        """(peak, level after) when a unit's gradients are reduced; its flat buffer stays."""
        flat = elements * self.master
        filled = level - self.copies(elements) + flat
        after = filled - elements * (self.compute if is_first else self.master)
        after += self.masters(elements)
        staging = flat if self.on_cpu and self.shards > 1 else 0  # gloo's own copy
        return max(filled, after + staging), after
