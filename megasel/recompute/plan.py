"""A plan: for each layer, the ops that run again in backward."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class LayerPlan:
    # With the last op among these, the next layer does not keep its input but rebuilds it.
    recompute: frozenset[str] = frozenset()
    # Recomputed ops that nevertheless keep what they save from inside themselves.
    keep_internals: frozenset[str] = frozenset()

    @classmethod
    def of(cls, recompute: Iterable[str], keep_internals: Iterable[str] = ()) -> "LayerPlan":
        return cls(frozenset(recompute), frozenset(keep_internals))


@dataclass(frozen=True)
class Plan:
    layers: tuple[LayerPlan, ...]
    # Layers per pipeline chunk, in the model's order.
    split: tuple[int, ...]


def uniform_layers(ops: Sequence[str], layers: int, group: int) -> list[LayerPlan]:
    """Keep the input of every `group`-th of a chunk's layers. The last group may be shorter."""
    ends = {*range(group - 1, layers, group), layers - 1}
    return [LayerPlan.of(ops[:-1] if layer in ends else ops) for layer in range(layers)]


def block_layers(ops: Sequence[str], layers: int, count: int) -> list[LayerPlan]:
    """The first `count` of a chunk's layers keep only their input, the others everything."""
    return [LayerPlan.of(ops[:-1] if layer < count else ()) for layer in range(layers)]


def equal_runs(layers: Sequence[LayerPlan], first: int = 0) -> list[tuple[range, LayerPlan]]:
    """Neighbouring layers with the same plan, numbered from `first`."""
    runs: list[tuple[range, LayerPlan]] = []
    for index, layer in enumerate(layers, first):
        start = runs.pop()[0].start if runs and runs[-1][1] == layer else index
        runs.append((range(start, index + 1), layer))
    return runs


def range_text(layers: range) -> str:
    return str(layers.start) if len(layers) == 1 else f"{layers.start}-{layers[-1]}"
