"""The memory of weights, gradients and optimizer state through an iteration.

FSDP2's buffers are not on the tape, so no trace shows them. This module adds up the bytes of the
moves that `megasel.parallel.fsdp` lists for each pass. benchmarks/memory.py compares the result
with the allocator's.

A chunk's parts are its embedding if it has one, each of its layers, and its head if it has one.

Each weight has a `ReplicaGroup`, whose ranks may shard it. A bucket's weights of one group are a
unit for FSDP2, and each move is made for one unit after another.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property, lru_cache
from math import inf, prod
from typing import NamedTuple

from megasel.parallel.fsdp import Buckets, Move, MoveKind, ZeroPolicy
from megasel.pipeline.action import ActionKind
from megasel.recompute.costs import Peak
from megasel.recompute.graph import Graph, LocalWeight, ReplicaGroup

Shape = tuple[int, ...]
# A number for each `ReplicaGroup`, in their order.
ByGroup = tuple[int, ...]

UNSHARDED = (1,) * len(ReplicaGroup)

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


def sum_by_group(counts: Iterable[ByGroup]) -> ByGroup:
    """Add up one or more counts, group by group."""
    return tuple(map(sum, zip(*counts, strict=True)))


class Replicas(NamedTuple):
    """The ranks of one `ReplicaGroup`."""

    process_group: str
    ranks: int
    # How many of them divide one set of master weights.
    shards: int


class Unit(NamedTuple):
    """Weights with the same replicas, which FSDP2 moves together."""

    shapes: Sequence[Shape]
    # The number of ranks that divide each weight's rows.
    shards: int

    @property
    def elements(self) -> int:
        return count_elements(self.shapes)

    @property
    def padded_elements(self) -> int:
        """The elements with the padding that FSDP2 shards and gathers."""
        return count_elements(self.shapes, self.shards)


@dataclass(frozen=True)
class ChunkWeights:
    """The shapes and the replicas of a chunk's weights."""

    # The weights of each part.
    parts: Sequence[Sequence[LocalWeight]]
    has_embedding: bool = False
    has_head: bool = False
    # Whether the embedding and the head use the same word table. It is the first weight of both.
    shares_table: bool = False
    # The number of ranks that divide each weight's rows.
    shards: ByGroup = UNSHARDED
    _units: dict[tuple[int, ...], list[Unit]] = field(
        default_factory=dict, init=False, compare=False
    )

    @classmethod
    def of(
        cls,
        parts: Sequence[Graph],
        has_embedding: bool,
        has_head: bool,
        is_tied: bool,
        shards: ByGroup = UNSHARDED,
    ) -> "ChunkWeights":
        """Return the weights of a chunk whose parts have these graphs."""
        weights = [part.weights for part in parts]
        shares_table = is_tied and has_embedding and has_head
        return cls(weights, has_embedding, has_head, shares_table, shards)

    @cached_property
    def part_elements(self) -> list[int]:
        """The elements of each part. A shared table counts in both of its parts."""
        return [sum(prod(weight.shape) for weight in part) for part in self.parts]

    @cached_property
    def group_elements(self) -> ByGroup:
        """The elements of each group's weights."""
        return tuple(unit.elements for unit in self.units_of(range(len(self.parts))))

    @cached_property
    def padded_group_elements(self) -> ByGroup:
        """The same, with the padding that FSDP2 shards and gathers."""
        return tuple(unit.padded_elements for unit in self.units_of(range(len(self.parts))))

    @cached_property
    def elements(self) -> int:
        """The elements of all weights, which is also the size of their whole gradients."""
        return sum(self.group_elements)

    @cached_property
    def padded_elements(self) -> int:
        return sum(self.padded_group_elements)

    @cached_property
    def table_elements(self) -> int:
        """The elements of the head's word table, or 0 without a head."""
        return max(prod(weight.shape) for weight in self.parts[-1]) if self.has_head else 0

    @cached_property
    def group_table_elements(self) -> ByGroup:
        """The same, as a count for each group."""
        table = ChunkWeights([[LocalWeight((self.table_elements,))]])
        return table.group_elements

    @cached_property
    def layer_buckets(self) -> dict[int, list[Unit]]:
        """The units in each bucket of layers below ZeRO 2, by the bucket's first part."""
        layers = self.bucketed(ZeroPolicy()).layers
        return {bucket.parts[0]: self.units_of(bucket.parts) for bucket in layers}

    @cached_property
    def unit_counts(self) -> ByGroup:
        """How many buckets have weights of each group, below ZeRO 2."""
        buckets = [self.units_of(bucket.parts) for bucket in self.bucketed(ZeroPolicy()).all]
        return tuple(sum(1 for units in buckets if units[group].shapes) for group in ReplicaGroup)

    def bucketed(self, policy: ZeroPolicy) -> Buckets:
        """Return the buckets that a replica of this chunk has under `policy`."""
        first_layer = 1 if self.has_embedding else 0
        end_of_layers = -1 if self.has_head else None
        layer_elements = tuple(self.part_elements[first_layer:end_of_layers])
        return Buckets(layer_elements, self.has_embedding, self.has_head, self.shares_table, policy)

    def units_of(self, parts: Iterable[int]) -> list[Unit]:
        """Return the weights of these parts, as a unit for each group, which may be empty.

        A shared table counts only as the embedding's.
        """
        parts = tuple(parts)
        if parts not in self._units:
            shapes: list[list[Shape]] = [[] for _ in ReplicaGroup]
            for part in parts:
                is_tied_head = self.shares_table and part == len(self.parts) - 1
                for weight in self.parts[part][1:] if is_tied_head else self.parts[part]:
                    shapes[weight.replicas].append(weight.shape)
            self._units[parts] = list(map(Unit, shapes, self.shards))
        return self._units[parts]


@lru_cache(maxsize=4096)
def _flat_chunk(elements: ByGroup) -> ChunkWeights:
    """Return a chunk with one long weight in each group, for estimates that know no more."""
    return ChunkWeights([[LocalWeight((elements[group],), group) for group in ReplicaGroup]])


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
    # The ranks of each `ReplicaGroup`.
    replicas: tuple[Replicas, ...]
    on_cpu: bool
    # The bytes per element of the gradients as they travel between data-parallel ranks.
    reduce_itemsize: int
    policy: ZeroPolicy = field(default_factory=ZeroPolicy)
    # A search asks for the same few chunks very often.
    _least_bytes: dict[tuple, int] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def shards(self) -> ByGroup:
        return tuple(each.shards for each in self.replicas)

    def master_bytes(self, elements: ByGroup) -> int:
        """Return the size of this rank's shard of `elements` master weights or gradients."""
        size = 0
        for count, shards in zip(elements, self.shards, strict=True):
            size += count * self.master_itemsize // shards
        return size

    def static_bytes(self, elements: ByGroup) -> int:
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
            return self.master_bytes(chunk.padded_group_elements)
        copies = 0 if self.policy.shards_weights else self.gathered_bytes(chunk.padded_elements)
        if phase is Phase.HAS_WEIGHTS:
            return copies
        if self.policy.shards_gradients:
            return copies + self.master_bytes(chunk.padded_group_elements)
        return copies + chunk.elements * self.master_itemsize

    def least_chunk_bytes(self, elements: ByGroup, phase: Phase) -> int:
        """Return the static and the resting bytes of a chunk of this size, without any padding."""
        key = elements, phase
        if key not in self._least_bytes:
            resting = self.resting_bytes(_flat_chunk(elements), phase)
            self._least_bytes[key] = self.static_bytes(elements) + resting
        return self._least_bytes[key]

    def most_gathered_and_gradient_bytes(self, chunks: Sequence[ChunkWeights]) -> tuple[int, int]:
        """Return the most bytes of gathered weights, and of gradients, in a stage's chunks."""
        padded = sum(chunk.padded_elements for chunk in chunks)
        if not self.policy.shards_gradients:
            gradient_bytes = sum(chunk.elements for chunk in chunks) * self.master_itemsize
            return self.gathered_bytes(padded), gradient_bytes
        largest_bucket = max(
            sum(unit.elements for unit in chunk.units_of(bucket.parts))
            for chunk in chunks
            for bucket in chunk.bucketed(self.policy).all
        )
        gathered = largest_bucket if self.policy.shards_weights else padded
        shard_bytes = sum(self.master_bytes(chunk.padded_group_elements) for chunk in chunks)
        gradient_bytes = shard_bytes + largest_bucket * self.master_itemsize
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
        if chunk.layer_buckets:
            # Until the last bucket has arrived, another one is on its way. Its buffer takes the
            # place of its copies, but gloo stages it in a second one, and it is then copied out.
            buckets = chunk.layer_buckets.values()
            largest = max(
                sum(unit.padded_elements for unit in units if unit.shards > 1) for units in buckets
            )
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
            for unit in chunk.units_of(buckets.root.parts):
                live += self.gathered_bytes(unit.padded_elements)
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
            for unit in self.chunk.units_of(move.bucket.parts):
                if unit.shapes:
                    peak = max(peak, self._apply_one(move.kind, unit))
        return peak

    def _apply_one(self, kind: MoveKind, unit: Unit) -> int:
        memory = self.memory
        copies = memory.gathered_bytes(unit.padded_elements)
        is_cast = memory.compute_itemsize < memory.master_itemsize
        match kind:
            case MoveKind.START_GATHER if unit.shards == 1:
                # With no other shard to fetch, FSDP2 needs no buffer.
                return self.live
            case MoveKind.FINISH_GATHER if unit.shards == 1:
                # It casts and copies one master weight after another.
                self.live += copies
                largest = max(map(prod, unit.shapes))
                return self.live + (memory.gathered_bytes(largest) if is_cast else 0)
            case MoveKind.START_GATHER:
                # The gather's buffer is as large as the copies. To fill it, this rank's shard is
                # first cast to the type that computes.
                self.live += copies
                cast_shard = copies // unit.shards if is_cast else 0
                return self.live + cast_shard
            case MoveKind.FINISH_GATHER:
                # The weights are copied out of the buffer, which is then freed.
                return self.live + copies
            case MoveKind.FREE:
                self.live -= copies
                return self.live
            case MoveKind.REDUCE:
                return self._reduce(unit)

    def _reduce(self, unit: Unit) -> int:
        """Count the reduction of one unit, and return its peak."""
        memory = self.memory
        shapes = unit.shapes
        padded = unit.padded_elements
        is_sharded = unit.shards > 1

        # First the gradients are copied into a flat buffer, which replaces the previous one.
        self.live -= self.flat_buffer
        self.flat_buffer = padded * memory.master_itemsize
        self.live += self.flat_buffer
        while_copying = self.live
        if is_sharded and memory.on_cpu:
            # The CPU fills it from padded copies of the gradients whose rows do not divide.
            uneven = [shape for shape in shapes if shape[0] % unit.shards]
            while_copying += count_elements(uneven, unit.shards) * memory.master_itemsize

        # Then the whole gradients are freed, and the collective writes this rank's shard.
        shard = padded * memory.master_itemsize // unit.shards
        self.live += shard - unit.elements * memory.master_itemsize
        # With --grad-reduce-in-bf16, the collective works on a narrower copy of the flat buffer.
        is_narrowed = memory.reduce_itemsize < memory.master_itemsize
        narrowed = padded * memory.reduce_itemsize if is_narrowed else 0
        while_reducing = self.live + narrowed
        if is_sharded:
            # While it scatters, FSDP2 still holds the last of the whole gradients.
            last_gradient = prod(shapes[-1]) * memory.master_itemsize
            while_reducing += last_gradient + narrowed // unit.shards

        if self.has_gradient_shards:
            # The new shard is added to the old one, and freed.
            self.live -= shard
        return max(while_copying, while_reducing)
