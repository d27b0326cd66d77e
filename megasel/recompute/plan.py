"""A recomputation plan, which says for each layer which ops run again in the backward pass."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import groupby
from typing import NamedTuple

# If a split has more equal chunks than this, a message counts them instead of listing them.
MAX_CHUNKS_LISTED = 8


class Choice(Enum):
    """What becomes of an op's results between the forward pass and the backward pass."""

    # Whatever backward needs of them stays in memory.
    KEEP = "keep"
    # They are dropped, and the op runs again when backward needs one of them.
    RECOMPUTE = "recompute"
    # Only the outputs are dropped. The op's internals, such as a norm's statistics, are kept.
    RECOMPUTE_OUTPUT = "recompute output"


ALL_CHOICES = frozenset(Choice)
ONLY_KEEP = frozenset({Choice.KEEP})


class LayerPlan:
    """The choice for each op of one layer. It is hashable, and must not be changed.

    If a layer's last op is recomputed, the next layer does not keep its input but rebuilds it.
    """

    def __init__(self, choices: Mapping[str, Choice] | None = None) -> None:
        """Take the choices by op name. Other ops are kept."""
        choices = choices or {}
        # Kept ops are left out, so that two plans with the same effect are equal.
        self.choices: Mapping[str, Choice] = {
            name: choice for name, choice in choices.items() if choice is not Choice.KEEP
        }
        # The ops whose outputs are dropped.
        self.recompute = frozenset(self.choices)

    @classmethod
    def of(cls, recompute: Iterable[str], keep_internals: Iterable[str] = ()) -> "LayerPlan":
        """Return the plan that a plan file describes with these two lists of op names."""
        choices = dict.fromkeys(recompute, Choice.RECOMPUTE)
        for name in keep_internals:
            if name in choices:
                choices[name] = Choice.RECOMPUTE_OUTPUT
        return cls(choices)

    def choice(self, op_name: str) -> Choice:
        return self.choices.get(op_name, Choice.KEEP)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LayerPlan) and self.choices == other.choices

    def __hash__(self) -> int:
        return hash(self.recompute)

    def __repr__(self) -> str:
        return f"LayerPlan({self.choices})"


class PreparedPass(NamedTuple):
    """A backward pass for which some layers are rebuilt ahead of time."""

    chunk: int
    microbatch: int
    # How many of the chunk's last layers are rebuilt before the pass.
    layers: int


class IdleRecompute(NamedTuple):
    """The recomputation that pipeline stages do ahead of time, while they wait for a gradient."""

    # The microbatch count of the shortened schedule that `passes` refers to. A schedule with any
    # other count recomputes nothing ahead of time.
    microbatches: int = 0
    passes: tuple[PreparedPass, ...] = ()


NO_IDLE_RECOMPUTE = IdleRecompute()


@dataclass(frozen=True)
class Plan:
    """The plans of all layers, and the pipeline that they were chosen for."""

    layers: tuple[LayerPlan, ...]
    # The number of layers in each pipeline chunk, in the model's order.
    split: tuple[int, ...]
    # The name of the pipeline schedule.
    schedule: str = "1f1b"
    idle_recompute: IdleRecompute = NO_IDLE_RECOMPUTE

    @property
    def pipeline_text(self) -> str:
        """The schedule and the split, worded for a message."""
        return f"{self.schedule}, with {self.split_text}"

    @property
    def split_text(self) -> str:
        """The split, worded for a message."""
        if len(self.split) > MAX_CHUNKS_LISTED and len(set(self.split)) == 1:
            return f"the layers in {len(self.split)} chunks of {self.split[0]}"
        return f"the layers split {','.join(map(str, self.split))}"


def uniform_layers(layers: Sequence[Sequence[str]], group: int) -> list[LayerPlan]:
    """Return Megatron's `uniform` plan for a chunk: only every `group`-th layer keeps its input.

    Each layer is given as the names of its ops.
    """
    plans = []
    for number, op_names in enumerate(layers, start=1):
        # The output of a group is the input of the next one, so it is kept.
        ends_group = number % group == 0 or number == len(layers)
        plans.append(LayerPlan.of(op_names[:-1] if ends_group else op_names))
    return plans


def block_layers(layers: Sequence[Sequence[str]], count: int) -> list[LayerPlan]:
    """Return Megatron's `block` plan for a chunk: the first `count` layers keep only their input.

    Each layer is given as the names of its ops.
    """
    recomputed = [LayerPlan.of(op_names[:-1]) for op_names in layers[:count]]
    return recomputed + [LayerPlan() for _ in layers[count:]]


def equal_runs(layers: Sequence[LayerPlan]) -> list[tuple[range, LayerPlan]]:
    """Return each range of neighbouring layers that have the same plan, with that plan."""
    runs = []
    start = 0
    for plan, equal_plans in groupby(layers):
        stop = start + len(list(equal_plans))
        runs.append((range(start, stop), plan))
        start = stop
    return runs


def range_text(layers: range) -> str:
    """Return a range of layers as plan files and tables write it, such as "3" or "0-7"."""
    return str(layers.start) if len(layers) == 1 else f"{layers.start}-{layers[-1]}"
