"""The solver's speed on large random layers, and its distance from a bound on the optimum.

python -m benchmarks.solver     about a minute
"""

import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import LinearConstraint, milp, minimize_scalar
from torch import Tensor, nn

from benchmarks.harness import markdown
from megasel.recompute.allocations import Allocations
from megasel.recompute.costs import Peak, evaluate
from megasel.recompute.graph import NO_PRODUCER, Graph, Value
from megasel.recompute.plan import LayerPlan
from megasel.recompute.solver import Constraint, Solver, live_bytes
from megasel.recompute.store import Outputs, as_tuple
from megasel.recompute.tape import Part, Tape
from megasel.recompute.tape.timing import with_times
from megasel.recompute.tape.tracer import trace

TOKENS = 256
WIDTH = 32
# For backward these save, in turn: their input, their output, input and statistics, and nothing.
POINTWISE = (torch.sin, torch.tanh, lambda x: F.layer_norm(x, x.shape[1:]), torch.neg)
# An op with two inputs takes the second from at most this many tensors back.
REACH = 12
# The integer programs count in microseconds, since HiGHS's tolerances are absolute.
MICROSECONDS = 1e6


def tanh_and_sin_sin(x: Tensor) -> tuple[Tensor, Tensor]:
    """An op with two outputs. It saves its input, its first output and an internal tensor."""
    return x.tanh(), x.sin().sin()


class RandomOp(NamedTuple):
    """An op whose tensors are numbered in the order in which they are made. 0 is the input."""

    function: Callable[..., Outputs]
    inputs: list[int]
    outputs: range


class RandomLayer(nn.Module):
    """Matmuls of several widths, pointwise ops, and sums or products with an earlier result."""

    def __init__(self, op_count: int, seed: int, two_outputs: bool = False) -> None:
        """With `two_outputs`, some of the pointwise ops have two outputs."""
        super().__init__()
        draw = random.Random(seed)
        self.weights = nn.ParameterList()
        self.ops: list[RandomOp] = []
        # The width of each tensor so far.
        self._widths = [WIDTH]
        # The first of an op's two outputs, until a later op has multiplied it back in.
        waiting: int | None = None
        for index in range(op_count):
            latest = len(self._widths) - 1
            width = self._widths[latest]
            within_reach = range(max(0, latest - REACH), latest)
            as_wide = [number for number in within_reach if self._widths[number] == width]
            chance = draw.random()
            if index == op_count - 1:
                self._add_matmul(WIDTH)
            elif waiting is not None and (chance < 0.5 or index == op_count - 2):
                self._add(torch.mul, [latest, waiting], [width])
                waiting = None
            elif waiting is not None:
                self._add(draw.choice(POINTWISE), [latest], [width])
            elif chance < 0.3:
                self._add_matmul(WIDTH * draw.choice([1, 1, 2, 3, 4]))
            elif chance < 0.55 and as_wide:
                function = draw.choice([torch.add, torch.mul])
                self._add(function, [latest, draw.choice(as_wide)], [width])
            elif chance > 0.7 and two_outputs and index < op_count - 2:
                self._add(tanh_and_sin_sin, [latest], [width, width])
                waiting = latest + 1
            else:
                self._add(draw.choice(POINTWISE), [latest], [width])

    def _add_matmul(self, width: int) -> None:
        self.weights.append(torch.empty(width, self._widths[-1], device="meta"))
        self._add(partial(F.linear, weight=self.weights[-1]), [len(self._widths) - 1], [width])

    def _add(self, function: Callable[..., Outputs], inputs: list[int], widths: list[int]) -> None:
        first = len(self._widths)
        self._widths += widths
        self.ops.append(RandomOp(function, inputs, range(first, len(self._widths))))

    def run(self, tape: Tape, x: Tensor) -> Tensor:
        """Run the ops, and let go of each tensor after its last reader, as the planner assumes."""
        last_reader = {number: op for op in self.ops for number in op.inputs}
        tensors = {0: x}
        for index, op in enumerate(self.ops):
            outputs = tape.op(f"op{index}", op.function, *(tensors[each] for each in op.inputs))
            tensors.update(zip(op.outputs, as_tuple(outputs), strict=True))
            del outputs
            for number in op.inputs:
                if last_reader[number] is op:
                    del tensors[number]
        return tensors[len(self._widths) - 1]

    def part(self) -> Part:
        return Part(self, self.run, lambda: torch.empty(TOKENS, WIDTH, device="meta"))


def random_graph(op_count: int, seed: int, two_outputs: bool = False) -> Graph:
    """Return the graph of a random layer, with times that follow its work only roughly."""
    graph = trace(RandomLayer(op_count, seed, two_outputs).part(), Allocations([]))
    draw = random.Random(seed)
    seconds = {}
    for op in graph.ops:
        seconds[op.name] = (op.work.flops / 1e9 + op.output_bytes / 1e9) * draw.uniform(0.7, 1.4)
    return with_times(graph, seconds)


def budget(graphs: Sequence[Graph], peak: Peak, share: float) -> list[Constraint]:
    """Return a limit of `share` of what the layers need without recomputation."""
    plain = evaluate(graphs, [LayerPlan()] * len(graphs))
    unlimited = Constraint.alone(peak, len(graphs), np.inf)
    return [unlimited._replace(limit=share * live_bytes([unlimited], plain).max())]


def least_cost(graph: Graph, price: float = 0.0, limit: float = np.inf) -> float:
    """Return the least `seconds + price * kept bytes` of one layer that keeps at most `limit`.

    This shares no code with the solver. It is an integer program whose variables say whether each
    op is recomputed, and then whether each value is kept.
    """
    op_count = len(graph.ops)
    # The output is kept by the next layer, so it costs nothing here.
    sizes = np.array([0 if value == graph.output else value.bytes for value in graph.values], float)
    column_of = {value: op_count + index for index, value in enumerate(graph.values)}

    def is_available(value: Value) -> np.ndarray:
        """Return the row whose sum is at least 1 if the value is kept or its op is recomputed."""
        row = np.zeros(op_count + len(sizes))
        row[column_of[value]] = 1
        if value.producer != NO_PRODUCER:
            row[value.producer] = 1
        return row

    saved_rows = [is_available(value) for value in graph.saved]
    # An op can be recomputed only if its inputs are available.
    input_rows = []
    for index, op in enumerate(graph.ops):
        for value in op.inputs:
            row = is_available(value)
            row[index] = -1
            input_rows.append(row)
    solution = milp(
        MICROSECONDS * np.array([*(op.seconds for op in graph.ops), *(price * sizes)]),
        integrality=1,
        # The last op is never recomputed.
        bounds=(0, [1] * (op_count - 1) + [0] + [1] * len(sizes)),
        constraints=[
            LinearConstraint(np.array(saved_rows), lb=1),
            LinearConstraint(np.array(input_rows), lb=0),
            LinearConstraint([0] * op_count + [*sizes], ub=limit),
        ],
        options={"mip_rel_gap": 0},
    )
    return solution.fun / MICROSECONDS


def lower_bound(graphs: Sequence[Graph], kept_bytes: float) -> float:
    """Return a bound on the seconds of any plan that keeps at most `kept_bytes`.

    For one layer it is exact. For several, it is the best Lagrangian bound over all prices.
    """
    if len(graphs) == 1:
        return least_cost(graphs[0], limit=kept_bytes)

    def negated_bound(log_price: float) -> float:
        price = 10**log_price
        costs = (count * least_cost(graph, price) for graph, count in Counter(graphs).items())
        return price * kept_bytes - sum(costs)

    return -minimize_scalar(negated_bound, bounds=(-10.5, -6), options={"xatol": 1e-3}).fun


def measure(layer_count: int, op_counts: list[int], peak: Peak) -> tuple[str, str]:
    """Return the slowest solve and the widest gap to the bound, over several seeds and budgets."""
    times = []
    gaps = []
    for seed in range(5):
        kinds = [random_graph(op_count, seed) for op_count in op_counts]
        graphs = [kinds[layer % len(kinds)] for layer in range(layer_count)]
        for share in (0.45, 0.6, 0.8):
            constraints = budget(graphs, peak, share)
            start = time.perf_counter()
            chosen = Solver().fastest(graphs, constraints)
            times.append(time.perf_counter() - start)
            # There is a bound only for kept bytes.
            if peak == Peak.KEPT:
                bound = lower_bound(graphs, constraints[0].limit)
                gaps.append(sum(layer.seconds for layer in chosen) / bound - 1)
    return f"{max(times):.2f}", f"{max(gaps):.2%}" if gaps else ""


def main() -> None:
    rows = [["Layers", "Budget on", "Slowest solve (s)", "Most above the bound"]]
    models = {"One of 60 ops": (1, [60]), "128, of 20, 40 and 60 ops": (128, [20, 40, 60])}
    for name, (layer_count, op_counts) in models.items():
        for peak, limited in ((Peak.KEPT, "kept bytes"), (Peak.BACKWARD, "the peak")):
            rows.append([name, limited, *measure(layer_count, op_counts, peak)])
    print(markdown(rows))


if __name__ == "__main__":
    main()
