"""What the solver knows about a part of a model: its ops, their results, and its backward pass.

A part is a layer, the embedding, or the head with the loss. `tape.tracer` finds a part's graph with
all of its sizes. The seconds are filled in later, from timings or from a model of the hardware.
"""

from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum
from functools import cached_property
from math import prod
from typing import NamedTuple

from megasel.recompute.plan import ALL_CHOICES, Choice
from megasel.recompute.work import Work

# The `Value.producer` of a part's input.
NO_PRODUCER = -1
# The `Value.position` of an op's internals.
INTERNALS = -1


class PartKind(Enum):
    """The place of a part in the model."""

    EMBEDDING = "embedding"
    # A pipeline divides these among its stages. A layer's output has the shape of its input.
    LAYER = "layer"
    HEAD = "head"


class ReplicaGroup(IntEnum):
    """Which ranks compute with copies of a weight. FSDP2 moves the groups in this order."""

    # The data and context ranks.
    DATA = 0
    # The ranks that hold the same experts.
    EXPERT = 1


class LocalWeight(NamedTuple):
    """A weight as one rank computes with it."""

    shape: tuple[int, ...]
    replicas: ReplicaGroup = ReplicaGroup.DATA


@dataclass(frozen=True)
class Value:
    """Memory that is kept or dropped as a whole: a part's input, an op's output, or its internals.

    An op's internals are all the tensors that it saves for backward from inside itself, such as a
    norm's statistics. A value is identified by where it comes from, so two traces of one part find
    equal values.
    """

    # The index of the op that makes it, or NO_PRODUCER.
    producer: int
    # Its place among that op's outputs, or INTERNALS.
    position: int
    bytes: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Op:
    """One call of `tape.op`, which is the unit that a plan keeps or recomputes."""

    name: str
    # The activations that it reads. Weights are not values.
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    # This has no bytes if the op saves only its inputs, its outputs or weights.
    internals: Value
    allowed_choices: frozenset[Choice] = ALL_CHOICES
    # The most that the op has allocated at once while it runs, its results included.
    running_bytes: int = 0
    work: Work = field(default_factory=Work)
    seconds: float = 0.0

    @property
    def results(self) -> tuple[Value, ...]:
        """All the values that the op makes. Running it again rebuilds them together."""
        return (self.internals, *self.outputs)

    @property
    def output_bytes(self) -> int:
        return sum(output.bytes for output in self.outputs)

    @property
    def internal_bytes(self) -> int:
        return self.internals.bytes


class BytesByPass(NamedTuple):
    """A size that differs between an iteration's first backward pass and its later ones."""

    # These passes add to the weights' gradients.
    later: int = 0
    # This pass allocates them.
    first: int = 0


@dataclass(frozen=True)
class BackwardStep:
    """A stretch of the backward pass, which reads saved values, computes, and then releases some.

    Its sizes are those of gradients and scratch space, which no plan changes.
    """

    reads: tuple[Value, ...]
    # What is live when the step starts, which is when the values that it reads are rebuilt.
    start_bytes: BytesByPass
    peak_bytes: BytesByPass
    releases: tuple[Value, ...]


class Deferral(NamedTuple):
    """A layer's backward pass under a schedule that computes the weights' gradients later."""

    # The steps that compute the gradient of the layer's input.
    backward: tuple[BackwardStep, ...] = ()
    # The operands of the deferred matmuls, which stay in memory whatever the plan.
    held_bytes: int = 0
    # The most that is live while the deferred matmuls run.
    peak_bytes: int = 0
    # The work of both halves of the pass.
    work: Work = Work()
    # How much longer both halves take than an ordinary backward pass, in which the weights'
    # gradients overlap with collectives.
    added_seconds: float = 0.0
    # The FLOPs of the deferred matmuls.
    flops: int = 0


@dataclass(frozen=True, eq=False)
class Graph:
    """One microbatch's forward and backward pass through a part.

    Graphs are compared by identity. Layers that are alike share one, so it is analysed only once.
    """

    input: Value
    # In the order of the forward pass.
    ops: tuple[Op, ...]
    # The values that autograd saves for backward.
    saved: frozenset[Value]
    backward: tuple[BackwardStep, ...]
    kind: PartKind = PartKind.LAYER
    weights: tuple[LocalWeight, ...] = ()
    backward_work: Work = field(default_factory=Work)
    backward_seconds: float = 0.0
    # This is traced only for the schedules that need it.
    deferral: Deferral | None = None

    @property
    def is_layer(self) -> bool:
        return self.kind is PartKind.LAYER

    @property
    def output(self) -> Value:
        """The value that the part returns, which is the next part's input."""
        return self.ops[-1].outputs[0]

    @cached_property
    def values(self) -> tuple[Value, ...]:
        """The input, and then the results of each op."""
        return (self.input, *(value for op in self.ops for value in op.results))

    @property
    def input_bytes(self) -> int:
        return self.input.bytes

    @cached_property
    def value_bytes(self) -> tuple[int, ...]:
        return tuple(value.bytes for value in self.values)

    @cached_property
    def weight_elements(self) -> tuple[int, ...]:
        return tuple(prod(weight.shape) for weight in self.weights)

    @property
    def op_names(self) -> list[str]:
        return [op.name for op in self.ops]

    @property
    def recomputable_op_names(self) -> list[str]:
        """The ops that a plan may list."""
        return [op.name for op in self.ops if Choice.RECOMPUTE in op.allowed_choices]

    @cached_property
    def forward_seconds(self) -> float:
        return sum(op.seconds for op in self.ops)

    @cached_property
    def deferring(self) -> "Graph":
        """The graph of this part in a chunk that defers its weights' gradients."""
        if self.deferral is None:
            assert not self.is_layer, "the layer was traced for a schedule that defers nothing"
            return self
        return replace(
            self,
            backward=self.deferral.backward,
            backward_work=self.deferral.work,
            backward_seconds=self.backward_seconds + self.deferral.added_seconds,
        )

    @cached_property
    def deferred_seconds(self) -> float:
        """The part of `backward_seconds` that the deferred matmuls take.

        They are not timed alone, so they are assumed to run at the forward pass's best rate.
        """
        if self.deferral is None:
            return 0.0
        rates = [op.seconds / op.work.flops for op in self.ops if op.work.flops]
        seconds_per_flop = min(rates, default=0.0)
        matmul_seconds = min(self.backward_work.flops * seconds_per_flop, self.backward_seconds)
        deferred_share = self.deferral.flops / (self.backward_work.flops or 1)
        return deferred_share * matmul_seconds
