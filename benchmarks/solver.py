"""The solver's speed on large random layers, and its distance from a bound on the optimum.

python -m benchmarks.solver     about a minute
"""

import random
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import LinearConstraint, milp, minimize_scalar
from torch import Tensor, nn

from benchmarks.harness import markdown
from megasel.recompute.allocations import Allocations
from megasel.recompute.costs import Peak, evaluate
from megasel.recompute.graph import Graph
from megasel.recompute.plan import LayerPlan
from megasel.recompute.solver import Constraint, Solver, live_bytes
from megasel.recompute.tape import Part, Tape
from megasel.recompute.timings import with_times
from megasel.recompute.tracer import trace

TOKENS, WIDTH = 256, 32
# They save, in turn: their input, their output, their input and statistics, and nothing.
POINTWISE = (torch.sin, torch.tanh, lambda x: F.layer_norm(x, x.shape[1:]), torch.neg)


class RandomLayer(nn.Module):
    """Matmuls of several widths, pointwise ops, and sums or products with any earlier result."""

    def __init__(self, ops: int, seed: int) -> None:
        super().__init__()
        draw, widths = random.Random(seed), [WIDTH]
        self.weights, self.ops = nn.ParameterList(), []
        for index in range(ops):
            width, kind = widths[-1], draw.random()
            alike = [value for value in range(max(0, index - 12), index) if widths[value] == width]
            if kind < 0.3 or index == ops - 1:
                width = WIDTH if index == ops - 1 else WIDTH * draw.choice([1, 1, 2, 3, 4])
                self.weights.append(torch.empty(width, widths[-1], device="meta"))
                self.ops.append((partial(F.linear, weight=self.weights[-1]), [index]))
            elif kind < 0.55 and alike:
                self.ops.append((draw.choice([torch.add, torch.mul]), [index, draw.choice(alike)]))
            else:
                self.ops.append((draw.choice(POINTWISE), [index]))
            widths.append(width)

    def run(self, tape: Tape, x: Tensor) -> Tensor:
        values = {0: x}
        for index, (function, inputs) in enumerate(self.ops):
            values[index + 1] = tape.op(f"op{index}", function, *(values[v] for v in inputs))
            needed = {index + 1, *(v for _, later in self.ops[index + 1 :] for v in later)}
            values = {value: values[value] for value in values.keys() & needed}
        return values[len(self.ops)]

    def part(self) -> Part:
        return Part(self, self.run, lambda: torch.empty(TOKENS, WIDTH, device="meta"))


def random_graph(ops: int, seed: int) -> Graph:
    graph, draw = trace(RandomLayer(ops, seed).part(), Allocations([])), random.Random(seed)
    work = {op.name: op.work.flops / 1e9 + op.output_bytes / 1e9 for op in graph.ops}
    return with_times(graph, {name: time * draw.uniform(0.7, 1.4) for name, time in work.items()})


def budget(graphs: Sequence[Graph], peak: Peak, share: float) -> list[Constraint]:
    """`share` of what the layers need without recomputation."""
    plain = evaluate(graphs, [LayerPlan()] * len(graphs))
    unlimited = Constraint.alone(peak, len(graphs), np.inf)
    return [unlimited._replace(limit=share * live_bytes([unlimited], plain).max())]


def least_cost(graph: Graph, price: float = 0.0, limit: float = np.inf) -> float:
    """The least seconds + price x kept bytes of one layer, by a mixed-integer program over its ops.

    The variables say whether each op is recomputed, and then whether each value is kept.
    """
    ops, sizes = len(graph.ops), np.array(graph.value_bytes[:-1], float)
    readers = [(value, None) for value in graph.saved]
    readers += [(value, index) for index, op in enumerate(graph.ops) for value in op.inputs]
    rows = np.zeros((len(readers), ops + len(sizes)))
    for row, (value, reader) in zip(rows, readers, strict=True):
        row[ops + value], row[(value - 1) // 2] = 1, value > 0
        if reader is not None:
            row[reader] = -1
    found = milp(
        1e6 * np.array([*(op.seconds for op in graph.ops), *price * sizes]),
        integrality=1,
        bounds=(0, [1] * (ops - 1) + [0] + [1] * len(sizes)),
        constraints=[
            LinearConstraint(rows, lb=[reader is None for _, reader in readers]),
            LinearConstraint([0] * ops + [*sizes], ub=limit),
        ],
        options={"mip_rel_gap": 0},
    )
    return found.fun / 1e6


def lower_bound(graphs: Sequence[Graph], kept_bytes: float) -> float:
    """On the seconds of any plan: exact for one layer, and else the best Lagrangian bound."""
    if len(graphs) == 1:
        return least_cost(graphs[0], limit=kept_bytes)

    def negated(log_price: float) -> float:
        price = 10**log_price
        costs = (count * least_cost(graph, price) for graph, count in Counter(graphs).items())
        return price * kept_bytes - sum(costs)

    return -minimize_scalar(negated, bounds=(-10.5, -6), options={"xatol": 1e-3}).fun


def main() -> None:
    rows = [["Layers", "Budget on", "Slowest solve (s)", "Most above the bound"]]
    models = {"One of 60 ops": (1, [60]), "128, of 20, 40 and 60 ops": (128, [20, 40, 60])}
    for name, (layers, sizes) in models.items():
        for peak in (Peak.KEPT, Peak.BACKWARD):
            times, gaps = [], []
            for seed in range(5):
                kinds = [random_graph(ops, seed) for ops in sizes]
                graphs = [kinds[layer % len(kinds)] for layer in range(layers)]
                for share in (0.45, 0.6, 0.8):
                    constraints, start = budget(graphs, peak, share), time.perf_counter()
                    chosen = Solver().fastest(graphs, constraints)
                    times.append(time.perf_counter() - start)
                    if peak == Peak.KEPT:
                        bound = lower_bound(graphs, constraints[0].limit)
                        gaps.append(sum(layer.seconds for layer in chosen) / bound - 1)
            on = "kept bytes" if peak == Peak.KEPT else "the peak"
            rows.append([name, on, f"{max(times):.2f}", f"{max(gaps):.2%}" if gaps else ""])
    print(markdown(rows))


if __name__ == "__main__":
    main()
