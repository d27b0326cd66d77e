"""Timing a part's ops on the real device, and correcting the times that a busy machine spoiled.

Ops are timed one at a time, so that timing needs little memory. A stall of the machine only ever
adds time. So another op's time, scaled by the ratio of their work, is an upper bound on what an op
should take. A time far above that bound is replaced.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from megasel.recompute.backward import graph_input
from megasel.recompute.graph import Graph, Op
from megasel.recompute.stopwatch import Stopwatch
from megasel.recompute.store import Outputs, as_tuple
from megasel.recompute.tape import OutputsT, Part, Tape
from megasel.rng.tracker import RNGTracker

# Kernels differ by up to about four times in what they take for the same FLOPs and bytes. An op
# that takes more than this multiple of its bound has therefore stalled.
STALL_FACTOR = 6
# Bytes that pass through exponentials count this many more times. On a CPU, GELU's tanh form takes
# about ten times as long as a residual sum does for the same bytes.
EXPONENTIAL_WEIGHT = 3


def backward_lap(op_name: str) -> str:
    """Return the name under which an op's backward pass is timed."""
    return f"{op_name} backward"


def time_ops(part: Part, stopwatch: Stopwatch) -> None:
    """Add one round of laps for the ops of a part whose weights are on the stopwatch's device.

    A round times each op's forward pass twice and its backward pass once.
    """
    tape = _TimingTape(stopwatch)
    part.run(tape, part.new_input())
    for call in tape.calls:
        part.module.zero_grad()
        _time_alone(call, stopwatch)


class _Call(NamedTuple):
    """How to call an op again."""

    name: str
    function: Callable[..., Outputs]
    # Its integer inputs, since made-up indices could be out of range. The other inputs are meta
    # tensors, which have only a shape and a type.
    inputs: list[Tensor]


class _TimingTape(Tape):
    """Times the forward pass. It detaches each op's outputs, so nothing is kept for backward."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        super().__init__(RNGTracker(0), 0)
        self._stopwatch = stopwatch
        self.calls: list[_Call] = []

    def op(self, name: str, function: Callable[..., OutputsT], *inputs: Tensor) -> OutputsT:
        self.calls.append(_Call(name, function, [_without_bulk(tensor) for tensor in inputs]))
        leaves = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
        result = self._stopwatch.time(name, partial(function, *leaves))
        detached = tuple(output.detach() for output in as_tuple(result))
        return cast(OutputsT, detached if isinstance(result, tuple) else detached[0])


def _time_alone(call: _Call, stopwatch: Stopwatch) -> None:
    """Time an op's forward and backward pass on made-up inputs.

    During backward only what the op saved is live, so this needs no more memory than training does.
    """
    device = stopwatch.device
    inputs = [graph_input(partial(_made_up, noted, device), device) for noted in call.inputs]
    outputs = as_tuple(stopwatch.time(call.name, partial(call.function, *inputs)))
    edges = [get_gradient_edge(output) for output in outputs if output.requires_grad]
    metas = [output.detach().to("meta") for output in outputs if output.requires_grad]
    del inputs, outputs
    if edges:
        gradients = [torch.ones_like(meta, device=device) for meta in metas]
        stopwatch.time(backward_lap(call.name), partial(torch.autograd.backward, edges, gradients))


def _without_bulk(tensor: Tensor) -> Tensor:
    """Return indices as they are, and a meta tensor in place of any other tensor."""
    return tensor if tensor.dtype in (torch.int32, torch.int64) else tensor.to("meta")


def _made_up(noted: Tensor, device: torch.device) -> Tensor:
    """Return an input for one that a `_Call` has noted, with values that take an ordinary time."""
    if not noted.is_meta:
        return noted
    tensor = torch.empty_like(noted, device=device)
    return tensor.uniform_(-1, 1) if noted.is_floating_point() else tensor.fill_(1)


def with_times(graph: Graph, seconds: Mapping[str, float]) -> Graph:
    """Return `graph` with these times, which are named as the laps of `time_ops` are."""
    return replace(
        graph,
        ops=tuple(replace(op, seconds=seconds[op.name]) for op in graph.ops),
        backward_seconds=sum(seconds.get(backward_lap(op.name), 0.0) for op in graph.ops),
    )


class Stall(NamedTuple):
    """An op that was timed at far more seconds than its work can take."""

    op: str
    timed: float
    expected: float


class _Workload(NamedTuple):
    """The amounts of work that an op's time grows with."""

    flops: int
    moved_bytes: int
    launches: int
    sent_bytes: int
    collectives: int

    @classmethod
    def of(cls, op: Op) -> "_Workload":
        work = op.work
        # A trace sees no kernel of some ops, such as masks. They still write their outputs.
        return cls(
            flops=work.flops,
            moved_bytes=max(work.moved + EXPONENTIAL_WEIGHT * work.exponentiated, op.output_bytes),
            launches=max(len(work.launches), 1),
            sent_bytes=sum(collective.sent for collective in work.collectives),
            collectives=len(work.collectives),
        )

    def multiple_of(self, other: "_Workload") -> float | None:
        """Return the factor by which `other` must grow to do this much work, if any factor does."""
        multiple = 1.0
        for own_amount, other_amount in zip(self, other, strict=True):
            if not own_amount:
                continue
            if not other_amount:
                return None
            multiple = max(multiple, own_amount / other_amount)
        return multiple


def without_stalls(
    graph: Graph, seconds: Mapping[str, float]
) -> tuple[dict[str, float], list[Stall]]:
    """Return corrected times, and the ops that stalled.

    Ops that do the same work all get the best of their times. If that is still a stall, an op gets
    the time that the other ops suggest for its work. An op that no plan recomputes keeps its time,
    since it may sort or wait, which its work does not show.
    """
    recomputable = graph.recomputable_op_names
    workloads = {op.name: _Workload.of(op) for op in graph.ops if op.name in recomputable}
    corrected = dict(seconds)
    stalls = []
    for name, workload in workloads.items():
        twins = [other for other in workloads if workloads[other] == workload]
        corrected[name] = min(seconds[twin] for twin in twins)
        if backward_lap(name) in seconds:
            laps = [lap for lap in map(backward_lap, twins) if lap in seconds]
            corrected[backward_lap(name)] = min(seconds[lap] for lap in laps)

        expected = _expected_seconds(workload, workloads, seconds)
        if seconds[name] > STALL_FACTOR * expected:
            stalls.append(Stall(name, seconds[name], expected))
        if corrected[name] > STALL_FACTOR * expected:
            corrected[name] = expected
    return corrected, stalls


def _expected_seconds(
    workload: _Workload, workloads: Mapping[str, _Workload], seconds: Mapping[str, float]
) -> float:
    """Return the least of the ops' times, each scaled up to at least the work of `workload`."""
    bounds = []
    for name, other in workloads.items():
        multiple = workload.multiple_of(other)
        if multiple is not None:
            bounds.append(seconds[name] * multiple)
    return min(bounds)
