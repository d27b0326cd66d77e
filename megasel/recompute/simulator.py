"""What a layer keeps, peaks at and costs under a plan, by playing the tape's reference counts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from megasel.recompute.graph import (
    VARIANTS,
    Graph,
    internals_of,
    output_of,
    producer_of,
)
from megasel.recompute.plan import LayerPlan


@dataclass(frozen=True)
class Footprint:
    """One microbatch in one layer. Peaks include `kept_bytes`, and exclude earlier layers'."""

    kept_bytes: int
    forward_peak: int
    # For each of VARIANTS.
    backward_peak: tuple[int, ...]
    # The ops that really run again: a plan may list some whose results nobody reads.
    replayed: frozenset[str]
    replay_seconds: float


def simulate(graph: Graph, layers: Sequence[LayerPlan]) -> list[Footprint]:
    """Footprints of consecutive layers, which all have the ops of `graph`."""
    footprints: list[Footprint] = []
    start = 0
    for end, layer in enumerate(layers, 1):
        if graph.ops[-1].name not in layer.recompute or end == len(layers):
            footprints += _Group(graph, layers[start:end]).footprints()
            start = end
    return footprints


class _Group:
    """Layers of which only the first keeps its input. Ops and values are numbered throughout."""

    def __init__(self, graph: Graph, layers: Sequence[LayerPlan]) -> None:
        self.graph, self.layers = graph, layers
        self.stride = 2 * len(graph.ops)
        offsets = range(0, self.stride * len(layers), self.stride)
        self.ops = graph.ops * len(layers)
        self.inputs = [[offset + v for v in op.inputs] for offset in offsets for op in graph.ops]
        self.size = graph.value_bytes[:1] + graph.value_bytes[1:] * len(layers)
        # Holders of each value: autograd, and the recipes of ops that have yet to run again.
        self.holders = [0] * len(self.size)
        for offset in offsets:
            for value in graph.saved:
                self.holders[offset + value] += 1
        self.missing = [False] * len(self.size)
        self.replayed: set[int] = set()
        for index in reversed(range(len(self.ops))):
            name, layer = self.ops[index].name, layers[index // len(graph.ops)]
            if name in layer.recompute:
                self.missing[output_of(index)] = True
                self.missing[internals_of(index)] = name not in layer.keep_internals
                if self._awaited(index):
                    self.replayed.add(index)
                    for value in self.inputs[index]:
                        self.holders[value] += 1
        self.live = 0

    def footprints(self) -> list[Footprint]:
        held = [
            size if holders and not missing else 0
            for size, holders, missing in zip(self.size, self.holders, self.missing, strict=True)
        ]
        self.live = earlier = sum(held)
        footprints = []
        for layer in reversed(range(len(self.layers))):
            offset = layer * self.stride
            own = held[offset : offset + self.stride]
            earlier -= sum(own)
            ops = [self.ops[op] for op in sorted(self.replayed) if 2 * op // self.stride == layer]
            footprints.append(
                Footprint(
                    sum(own),
                    self._forward_peak(own),
                    tuple(peak - earlier for peak in self._backward_peaks(offset)),
                    frozenset(op.name for op in ops),
                    sum(op.seconds for op in ops),
                )
            )
        return footprints[::-1]

    def _forward_peak(self, held: list[int]) -> int:
        graph = self.graph
        peak, live = 0, graph.input_bytes  # The caller holds the input throughout.
        for index, op in enumerate(graph.ops):
            peak = max(peak, live + op.running_bytes)
            live += op.output_bytes + held[internals_of(index)]
            for value in op.inputs:
                if value and graph.last_use[value] == index and not held[value]:
                    live -= graph.value_bytes[value]
        return peak

    def _backward_peaks(self, offset: int) -> list[int]:
        moments = []
        for step in self.graph.backward:
            for value in step.needs:
                if self.missing[offset + value]:
                    moments.append((self._rebuild(producer_of(offset + value)), step.before))
            moments.append((self.live, step.peak))
            for value in step.releases:
                self._release(offset + value)
        return [max(live + extra[v] for live, extra in moments) for v in range(len(VARIANTS))]

    def _awaited(self, op: int) -> list[int]:
        return [v for v in (internals_of(op), output_of(op)) if self.missing[v] and self.holders[v]]

    def _rebuild(self, target: int) -> int:
        """Run an op again, after whatever it needs. Returns the peak on the way."""
        peak, stack = 0, [target]
        while stack:
            op = stack[-1]
            absent = next((value for value in self.inputs[op] if self.missing[value]), None)
            if absent is not None:
                stack.append(producer_of(absent))
                continue
            peak = max(peak, self.live + self.ops[stack.pop()].running_bytes)
            for value in self._awaited(op):
                self.missing[value] = False
                self.live += self.size[value]
            for value in self.inputs[op]:
                self._release(value)
        return peak

    def _release(self, value: int) -> None:
        self.holders[value] -= 1
        if not self.holders[value] and not self.missing[value]:
            self.live -= self.size[value]


def distinct_plans(graph: Graph) -> Iterator[tuple[LayerPlan, int, float]]:
    """Every one-layer plan that lists only ops that run, with its kept bytes and replay time."""
    sizes = graph.value_bytes

    def decide(
        index: int, wanted: frozenset[int], names: tuple[str, ...], kept: int, seconds: float
    ) -> Iterator[tuple[LayerPlan, int, float]]:
        if index < 0:
            yield LayerPlan.of(names), kept + sizes[0] * (0 in wanted), seconds
            return
        op = graph.ops[index]
        at_stake = sum(sizes[v] for v in (internals_of(index), output_of(index)) if v in wanted)
        yield from decide(index - 1, wanted, names, kept + at_stake, seconds)
        if at_stake:
            wanted = wanted.union(op.inputs)
            yield from decide(index - 1, wanted, (*names, op.name), kept, seconds + op.seconds)

    # The last op's output is the next layer's input, and is kept there.
    last = len(graph.ops) - 1
    own = sizes[internals_of(last)] * (internals_of(last) in graph.saved)
    return decide(last - 1, graph.saved, (), own, 0.0)
