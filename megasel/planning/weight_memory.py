"""The memory of weights, gradients and optimizer state through an iteration.

FSDP2's buffers are not on the tape, so no trace shows them. This module adds up the bytes of the
moves that `megasel.parallel.fsdp` lists for each pass. benchmarks/memory.py compares the result
with the allocator's.

A chunk's parts are its embedding if it has one, each of its layers, and its head if it has one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from math import inf, prod
from typing import NamedTuple

from megasel.parallel.fsdp import Buckets, Move, MoveKind, ZeroPolicy
from megasel.pipeline.action import ActionKind
from megasel.recompute.costs import Peak
from megasel.recompute.graph import Graph

Shape = tuple[int, ...]

# Adam keeps two moments for each master weight, of the same size.
ADAM_MOMENTS = 2


class Phase(Enum):
    """How far a chunk has come in the iteration."""

    # It has run no pass yet.
    IDLE = auto()
    # It has run a forward pass, but no backward pass.
    HAS_WEIGHTS = auto()
    # It has run a backward pass, but its gradients are not complete.
    HAS_GRADIENTS = auto()
    # Its gradients are complete and reduced.
    FINISHED = auto()

    @classmethod
    def after(cls, forwards: int, backwards: int, microbatches: int) -> "Phase":
        """Return the phase after these numbers of forward and backward passes."""
        if backwards:
            return cls.FINISHED if backwards == microbatches else cls.HAS_GRADIENTS
        return cls.HAS_WEIGHTS if forwards else cls.IDLE


def count_elements(shapes: Sequence[Shape], shards: int = 1) -> int:
    """Return the elements of these weights, with their rows padded to a multiple of `shards`."""
    total = 0
    for shape in shapes:
        rows = shape[0]
        padding = -rows % shards
        total += (rows + padding) * prod(shape[1:])
    return total


@dataclass(frozen=True)
class ChunkWeights:
    """The shapes of a chunk's weights."""

    # For each part, the shape of each of its weights.
    parts: Sequence[Sequence[Shape]]
    has_embedding: bool
    has_head: bool
    # Whether the embedding and the head use the same word table. It is the first weight of both.
    shares_table: bool
    # The number of ranks that divide each weight's rows.
    shards: int = 1

    @classmethod
    def of(
        cls,
        parts: Sequence[Graph],
        has_embedding: bool,
        has_head: bool,
        is_tied: bool,
        shards: int = 1,
    ) -> "ChunkWeights":
        """Return the weights of a chunk whose parts have these graphs."""
        shapes = [part.weight_shapes for part in parts]
        shares_table = is_tied and has_embedding and has_head
        return cls(shapes, has_embedding, has_head, shares_table, shards)

    @classmethod
    def flat(cls, elements: int) -> "ChunkWeights":
        """Return a chunk with one long weight, for estimates that know only the total."""
        return cls([[(elements,)]], has_embedding=False, has_head=False, shares_table=False)

    @cached_property
    def part_elements(self) -> list[int]:
        """The elements of each part. A shared table counts in both of its parts."""
        return [count_elements(part) for part in self.parts]

    @cached_property
    def elements(self) -> int:
        """The elements of all weights, which is also the size of their whole gradients."""
        counted_twice = self.table_elements if self.shares_table else 0
        return sum(self.part_elements) - counted_twice

    @cached_property
    def padded_elements(self) -> int:
        """The elements of all weights with the padding that FSDP2 shards and gathers."""
        return count_elements(self.shapes_of(range(len(self.parts))), self.shards)

    @cached_property
    def table_elements(self) -> int:
        """The elements of the head's word table, or 0 without a head."""
        return max(map(prod, self.parts[-1])) if self.has_head else 0

    @cached_property
    def layer_buckets(self) -> dict[int, list[Shape]]:
        """The weights in each bucket of layers below ZeRO 2, by the bucket's first part."""
        layers = self.bucketed(ZeroPolicy()).layers
        return {bucket.parts[0]: self.shapes_of(bucket.parts) for bucket in layers}

    @cached_property
    def root_bucket(self) -> list[Shape]:
        """The weights of the embedding and the head, which form one more bucket below ZeRO 2."""
        root = self.bucketed(ZeroPolicy()).root
        return self.shapes_of(root.parts) if root else []

    def bucketed(self, policy: ZeroPolicy) -> Buckets:
        """Return the buckets that a replica of this chunk has under `policy`."""
        first_layer = 1 if self.has_embedding else 0
        end_of_layers = -1 if self.has_head else None
        layer_elements = tuple(self.part_elements[first_layer:end_of_layers])
        return Buckets(layer_elements, self.has_embedding, self.has_head, self.shares_table, policy)

    def shapes_of(self, parts: Sequence[int]) -> list[Shape]:
        """Return the weights of these parts. A shared table counts only as the embedding's."""
        shapes: list[Shape] = []
        for part in parts:
            is_tied_head = self.shares_table and part == len(self.parts) - 1
            shapes += self.parts[part][1:] if is_tied_head else self.parts[part]
        return shapes


class PassBytes(NamedTuple):
    """The bytes of a chunk's weights, gradients and FSDP2's buffers, for each part in a pass."""

    # While the part runs, without the gradients that it allocates itself.
    in_part: list[int]
    # The peak at the boundary on the part's input side. Forward passes that boundary before the
    # part, and backward after it.
    at_input: list[int]


@dataclass(frozen=True)
class WeightMemory:
    """What weights cost in bytes, under one precision and one kind of data parallelism."""

    # The bytes per element of the weights that compute.
    compute_itemsize: int
    # The bytes per element of the master weights, the gradients and each of Adam's moments.
    master_itemsize: int
    # Whether FSDP2 holds the weights. Otherwise the master weights compute.
    uses_fsdp: bool
    # The number of data-parallel ranks, and how many of them divide one set of master weights.
    ranks: int
    shards: int
    on_cpu: bool
    # The bytes per element of the gradients as they travel between data-parallel ranks.
    reduce_itemsize: int
    policy: ZeroPolicy = field(default_factory=ZeroPolicy)

    def master_bytes(self, elements: int) -> int:
        """Return the size of this rank's shard of `elements` master weights or gradients."""
        return elements * self.master_itemsize // self.shards

    def static_bytes(self, elements: int) -> int:
        """Return the bytes of the master weights and Adam's moments.

        They are always there, and the methods below return what comes on top of them.
        """
        return (1 + ADAM_MOMENTS) * self.master_bytes(elements)

    def gathered_bytes(self, elements: int) -> int:
        """Return the size of FSDP2's gathered copies of `elements` weights."""
        return elements * self.compute_itemsize if self.uses_fsdp else 0

    def resting_bytes(self, chunk: ChunkWeights, phase: Phase) -> int:
        """Return the bytes of a chunk's gathered weights and gradients between its passes."""
        if phase is Phase.IDLE:
            return 0
        if phase is Phase.FINISHED:
            return self.master_bytes(chunk.padded_elements)
        copies = 0 if self.policy.shards_weights else self.gathered_bytes(chunk.padded_elements)
        if phase is Phase.HAS_WEIGHTS:
            return copies
        if self.policy.shards_gradients:
            return copies + self.master_bytes(chunk.padded_elements)
        return copies + chunk.elements * self.master_itemsize

    def most_gathered_and_gradient_bytes(self, chunks: Sequence[ChunkWeights]) -> tuple[int, int]:
        """Return the most bytes of gathered weights, and of gradients, in a stage's chunks."""
        padded = sum(chunk.padded_elements for chunk in chunks)
        if not self.policy.shards_gradients:
            gradient_bytes = sum(chunk.elements for chunk in chunks) * self.master_itemsize
            return self.gathered_bytes(padded), gradient_bytes
        largest_bucket = max(
            count_elements(chunk.shapes_of(bucket.parts))
            for chunk in chunks
            for bucket in chunk.bucketed(self.policy).all
        )
        gathered = largest_bucket if self.policy.shards_weights else padded
        gradient_bytes = self.master_bytes(padded) + largest_bucket * self.master_itemsize
        return self.gathered_bytes(gathered), gradient_bytes

    def peaks(
        self, kind: ActionKind, chunk: ChunkWeights, phase: Phase, is_last: bool, hidden_bytes: int
    ) -> Iterator[tuple[Peak, Sequence[float]]]:
        """Yield each peak of a forward or backward pass, with the chunk's bytes at each part.

        `is_last` says whether a backward pass ends the chunk's iteration. `hidden_bytes` is the
        size of the tensor, or of its gradient, that goes from one part to the next.
        """
        if kind == ActionKind.FORWARD:
            sizes = self._forward(chunk, phase)
            yield Peak.FORWARD, sizes.in_part
            if self.policy.shards_gradients:
                yield Peak.DONE, _with_inputs(sizes.at_input, chunk, hidden_bytes)
            return

        is_first = phase is not Phase.HAS_GRADIENTS
        entry_peak, sizes = self._backward(chunk, is_first, is_last)
        allocates = self._allocates_gradients(is_first)
        yield Peak.FIRST_BACKWARD if allocates else Peak.BACKWARD, sizes.in_part
        if self.policy.shards_gradients:
            # Backward makes its first moves while all activations are still kept, and so is the
            # gradient of the word table or of the chunk's output.
            table_gradient = chunk.table_elements * self.master_itemsize
            entry_peak += table_gradient if chunk.has_head else hidden_bytes
            earlier_parts = [-inf] * (len(chunk.parts) - 1)
            yield Peak.KEPT, [*earlier_parts, entry_peak]
        yield Peak.DONE, _with_inputs(sizes.at_input, chunk, hidden_bytes)

    def during_forward(self, chunk: ChunkWeights, phase: Phase) -> list[int]:
        """Return the chunk's bytes while a forward pass is in each of its parts."""
        return self._forward(chunk, phase).in_part

    def around_backward(self, chunk: ChunkWeights, is_first: bool, is_last: bool) -> PassBytes:
        """Return the chunk's bytes when backward enters each part, and their peak as it leaves."""
        _, sizes = self._backward(chunk, is_first, is_last)
        return sizes

    def _allocates_gradients(self, is_first: bool) -> bool:
        """Return whether a microbatch allocates whole gradients, instead of adding to them."""
        return is_first or self.policy.shards_gradients

    def _forward(self, chunk: ChunkWeights, phase: Phase) -> PassBytes:
        if phase is Phase.IDLE and not self.policy.shards_gradients:
            sizes = self._gathering_for_the_iteration(chunk)
        else:
            has_weights = not (phase is Phase.IDLE or self.policy.shards_weights)
            moves = chunk.bucketed(self.policy).forward_moves(has_weights)
            tally = _Tally(self, chunk, live=self.resting_bytes(chunk, phase))
            sizes = PassBytes(in_part=[], at_input=[])
            for part in range(len(chunk.parts)):
                sizes.at_input.append(tally.apply(moves[part]))
                sizes.in_part.append(tally.live)
        if self._allocates_gradients(is_first=phase is not Phase.HAS_GRADIENTS):
            # The loss computes its table's gradient in the forward pass already.
            sizes.in_part[-1] += chunk.table_elements * self.master_itemsize
        return sizes

    def _gathering_for_the_iteration(self, chunk: ChunkWeights) -> PassBytes:
        """Return a bound for the first forward pass below ZeRO 2, wherever its gathers are made.

        They are made before the pass in a job's first iteration and in a GATHER action, and else
        during it. So all copies count from the start.
        """
        sizes = [self.resting_bytes(chunk, Phase.HAS_WEIGHTS)] * len(chunk.parts)
        if self.shards > 1 and chunk.layer_buckets:
            # Until the last bucket has arrived, another one is on its way. Its buffer takes the
            # place of its copies, but gloo stages it in a second one, and it is then copied out.
            buckets = chunk.layer_buckets.values()
            largest = max(count_elements(shapes, self.shards) for shapes in buckets)
            last_bucket_start = max(chunk.layer_buckets)
            for part in range(last_bucket_start):
                sizes[part] += self.gathered_bytes(largest)
        return PassBytes(in_part=sizes, at_input=sizes.copy())

    def _backward(
        self, chunk: ChunkWeights, is_first: bool, is_last: bool
    ) -> tuple[int, PassBytes]:
        """Return the peak of the moves that a backward pass starts with, and its later bytes."""
        buckets = chunk.bucketed(self.policy)
        # Without FSDP2 nothing is freed or reduced at the end of an iteration.
        moves = buckets.backward_moves(ends_iteration=is_last and self.uses_fsdp)
        live = self.resting_bytes(chunk, Phase.HAS_WEIGHTS if is_first else Phase.HAS_GRADIENTS)
        if self.policy.shards_weights and buckets.root:
            # The forward pass has left the head's weights in place.
            root_shapes = chunk.shapes_of(buckets.root.parts)
            live += self.gathered_bytes(count_elements(root_shapes, self.shards))
        has_shards = self.policy.shards_gradients and not is_first
        tally = _Tally(self, chunk, live, has_gradient_shards=has_shards)
        allocates = self._allocates_gradients(is_first)

        entry_peak = tally.apply(moves[-1])
        in_part = []
        at_input = []
        for part in reversed(range(len(chunk.parts))):
            if allocates and part == 0 and chunk.shares_table:
                # The head has allocated the table's gradient, which the embedding counts again.
                tally.live -= chunk.table_elements * self.master_itemsize
            in_part.append(tally.live)
            if allocates:
                tally.live += chunk.part_elements[part] * self.master_itemsize
            at_input.append(tally.apply(moves[part]))
        return entry_peak, PassBytes(in_part[::-1], at_input[::-1])


def _with_inputs(sizes: Sequence[int], chunk: ChunkWeights, hidden_bytes: int) -> list[int]:
    """Add each part's input, or its gradient, to `sizes`. An embedding has no such input."""
    with_inputs = [size + hidden_bytes for size in sizes]
    if chunk.has_embedding:
        with_inputs[0] = sizes[0]
    return with_inputs


@dataclass
class _Tally:
    """Follows the live bytes of a chunk's weights, gradients and FSDP2's buffers through moves."""

    memory: WeightMemory
    chunk: ChunkWeights
    live: int
    # Whether an earlier backward pass has left shards of the gradients, to which this one adds.
    has_gradient_shards: bool = False
    # A reduction's flat input buffer stays until the next reduction starts.
    flat_buffer: int = 0

    def apply(self, moves: Sequence[Move]) -> int:
        """Count these moves, and return the peak on the way."""
        peak = self.live
        for move in moves:
            peak = max(peak, self._apply_one(move))
        return peak

    def _apply_one(self, move: Move) -> int:
        memory = self.memory
        shapes = self.chunk.shapes_of(move.bucket.parts)
        padded = count_elements(shapes, memory.shards)
        copies = memory.gathered_bytes(padded)
        match move.kind:
            case MoveKind.START_GATHER:
                # The gather's buffer is as large as the copies. To fill it, this rank's shard is
                # first cast to the type that computes.
                self.live += copies
                is_cast = memory.compute_itemsize < memory.master_itemsize
                cast_shard = copies // memory.shards if is_cast else 0
                return self.live + cast_shard
            case MoveKind.FINISH_GATHER:
                # The weights are copied out of the buffer, which is then freed.
                return self.live + copies
            case MoveKind.FREE:
                self.live -= copies
                return self.live
            case MoveKind.REDUCE:
                return self._reduce(shapes, padded)

    def _reduce(self, shapes: Sequence[Shape], padded: int) -> int:
        """Count the reduction of one bucket, which has `padded` elements, and return its peak."""
        memory = self.memory
        is_sharded = memory.shards > 1

        # First the gradients are copied into a flat buffer, which replaces the previous one.
        self.live -= self.flat_buffer
        self.flat_buffer = padded * memory.master_itemsize
        self.live += self.flat_buffer
        while_copying = self.live
        if is_sharded and memory.on_cpu:
            # The CPU fills it from padded copies of the gradients whose rows do not divide.
            uneven = [shape for shape in shapes if shape[0] % memory.shards]
            while_copying += count_elements(uneven, memory.shards) * memory.master_itemsize

        # Then the whole gradients are freed, and the collective writes this rank's shard.
        shard = memory.master_bytes(padded)
        self.live += shard - count_elements(shapes) * memory.master_itemsize
        # With --grad-reduce-in-bf16, the collective works on a narrower copy of the flat buffer.
        is_narrowed = memory.reduce_itemsize < memory.master_itemsize
        narrowed = padded * memory.reduce_itemsize if is_narrowed else 0
        while_reducing = self.live + narrowed
        if is_sharded:
            # While it scatters, FSDP2 still holds the last of the whole gradients.
            last_gradient = prod(shapes[-1]) * memory.master_itemsize
            while_reducing += last_gradient + narrowed // memory.shards

        if self.has_gradient_shards:
            # The new shard is added to the old one, and freed.
            self.live -= shard
        return max(while_copying, while_reducing)
