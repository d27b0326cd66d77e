"""What a microbatch costs in each part of the model, in a form that is quick to add up.

The search estimates thousands of layouts from each trace, so it sums the trace up once.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from math import inf
from typing import NamedTuple

import numpy as np

from megasel.config.recompute import RecomputeConfig
from megasel.config.run import Config
from megasel.costs.machine import Machine
from megasel.costs.parts import ModelGraphs, PartName
from megasel.model.rules import rule_plan
from megasel.planning.target import Target
from megasel.planning.weight_memory import ChunkWeights, sum_by_group
from megasel.recompute.candidates import fast_candidates
from megasel.recompute.costs import Peak, evaluate
from megasel.recompute.graph import Graph
from megasel.recompute.plan import LayerPlan

# A calibration times microbatches of these two sizes. Small ones are quick to time.
FEWER_SAMPLES = 1
MORE_SAMPLES = 4


class PartCosts:
    """One trace's seconds and bytes. The parts are the embedding, the layers and the loss."""

    def __init__(self, graphs: ModelGraphs, flags: RecomputeConfig, is_tied: bool) -> None:
        parts = graphs.parts
        layer_kinds = list(dict.fromkeys(graphs.layers))
        largest_layer = max(layer_kinds, key=lambda layer: sum(layer.weight_elements))
        self.weights = ChunkWeights.of(parts, has_embedding=True, has_head=True, is_tied=is_tied)
        self.layer_weights = ChunkWeights.of(
            [largest_layer], has_embedding=False, has_head=False, is_tied=False
        )

        # Entry i of each of these lists is the sum over the first i parts.
        by_part = [ChunkWeights([weights]).group_elements for weights in [(), *self.weights.parts]]
        self.elements = list(accumulate(by_part, lambda total, part: sum_by_group((total, part))))
        self.forward = _running_sums(part.forward_seconds for part in parts)
        self.backward = _running_sums(part.backward_seconds for part in parts)
        # Under a schedule that defers weight gradients, the first list has all of backward, and the
        # second has only what is deferred.
        self.deferring_backward = _running_sums(part.deferring.backward_seconds for part in parts)
        self.deferred = _running_sums(part.deferred_seconds for part in parts)

        self.hidden_bytes = graphs.hidden_bytes
        # The least that a layer holds for its deferred weight gradients.
        self.deferred_bytes = min(
            layer.deferral.held_bytes if layer.deferral else 0 for layer in layer_kinds
        )
        # The most that a layer's backward pass takes beyond what the layer has kept.
        plain_layers = evaluate(layer_kinds, [LayerPlan()] * len(layer_kinds))
        self.backward_bytes = max(
            layer.live_bytes[Peak.BACKWARD] - layer.kept_bytes for layer in plain_layers
        )

        options = [option for layer in layer_kinds for option in _options(layer, flags)]
        self._most_kept_bytes = inf
        if flags.mode == "planner" and flags.activation_fraction:
            # An activation budget is a share of what the stage would keep without recomputation.
            plain_bytes = max(option.kept_bytes for option in options)
            self._most_kept_bytes = flags.activation_fraction * plain_bytes
        hull = _lower_hull(options)
        self._hull_bytes = np.array([option.kept_bytes for option in hull], float)
        self._hull_seconds = np.array([option.seconds for option in hull])

    def recompute_seconds(self, kept_bytes: float) -> float:
        """Return the least recomputation per layer, if layers keep at most this much on average.

        The result is infinite if no plan keeps so little.
        """
        kept_bytes = min(kept_bytes, self._most_kept_bytes)
        return float(np.interp(kept_bytes, self._hull_bytes, self._hull_seconds, left=inf))


def _running_sums(values: Iterable[float]) -> list[float]:
    return [0, *accumulate(values)]


class _Option(NamedTuple):
    """What a layer keeps under some plan, and the seconds of its recomputation."""

    kept_bytes: float
    seconds: float


def _options(layer: Graph, flags: RecomputeConfig) -> list[_Option]:
    """Return options such that, under these flags, no plan does better than a mix of them."""
    if flags.mode == "planner":
        candidates = fast_candidates(layer, lean=[], peaks_matter=False)
        return [_Option(each.kept_bytes, each.seconds) for each in candidates]
    if flags.mode == "file":
        # Nothing is assumed about a plan file.
        return [_Option(0, 0.0)]

    keeps_only_input = LayerPlan.of(layer.recomputable_op_names[:-1])
    layers_per_input = 1
    if flags.mode == "uniform":
        plans = [keeps_only_input]
        layers_per_input = flags.layers_per_group
    elif flags.mode == "block":
        plans = [LayerPlan(), keeps_only_input]
    else:
        plans = [rule_plan(flags, layer.recomputable_op_names)]
    candidates = [evaluate([layer], [plan])[0] for plan in plans]
    return [_Option(each.kept_bytes / layers_per_input, each.seconds) for each in candidates]


def _lower_hull(options: Sequence[_Option]) -> list[_Option]:
    """Return the options that no mix of the others beats, from the leanest to the fastest."""
    hull: list[_Option] = []
    for option in sorted(options):
        if hull and option.seconds >= hull[-1].seconds:
            continue
        while len(hull) > 1 and not _is_below_line(hull[-1], hull[-2], option):
            hull.pop()
        hull.append(option)
    return hull


def _is_below_line(middle: _Option, left: _Option, right: _Option) -> bool:
    """Return whether `middle` is faster than the mix of the two others that keeps as much."""
    to_middle = (middle.seconds - left.seconds) * (right.kept_bytes - left.kept_bytes)
    to_right = (right.seconds - left.seconds) * (middle.kept_bytes - left.kept_bytes)
    return to_middle < to_right


class Calibration(NamedTuple):
    """How ops timed on this machine compare with the analytic time model.

    With this, a search needs to time only its best layouts.
    """

    # The ratio of a microbatch's real time to the time that the rates give.
    slowdown: float = 1.0
    # On top of that, it takes these seconds in each layer.
    layer_overhead: float = 0.0

    def as_if_timed(self, graphs: ModelGraphs, machine: Machine) -> ModelGraphs:
        """Return `graphs` with the seconds that timing them should give, without the overhead."""

        def with_seconds(_name: PartName, graph: Graph) -> Graph:
            ops = tuple(
                replace(op, seconds=self.slowdown * machine.compute_seconds(op.work))
                for op in graph.ops
            )
            backward = self.slowdown * machine.compute_seconds(graph.backward_work)
            return replace(graph, ops=ops, backward_seconds=backward)

        return graphs.map(with_seconds)


class _MicrobatchSeconds(NamedTuple):
    """The seconds of one microbatch in the whole model."""

    timed: float
    modelled: float


def calibrate(target: Target, config: Config) -> Calibration:
    """Fit a straight line to two timings, as far as they can be taken on this machine."""
    fewer = _time_microbatch(target, config, FEWER_SAMPLES)
    if fewer is None:
        return Calibration()
    without_overhead = Calibration(fewer.timed / fewer.modelled)
    more = _time_microbatch(target, config, MORE_SAMPLES)
    if more is None or more.modelled <= fewer.modelled:
        return without_overhead
    # The rates are those of large kernels, which no op beats.
    slowdown = max(1.0, (more.timed - fewer.timed) / (more.modelled - fewer.modelled))
    overhead = fewer.timed - slowdown * fewer.modelled
    if overhead < 0:
        return without_overhead
    return Calibration(slowdown, overhead / config.model.num_layers)


def _time_microbatch(target: Target, config: Config, samples: int) -> _MicrobatchSeconds | None:
    config = replace(config, run=replace(config.run, micro_batch_size=samples))
    timed = target.timed(config)
    if timed is None:
        return None
    modelled = Calibration().as_if_timed(target.traced(config), target.machine)
    return _MicrobatchSeconds(_total_seconds(timed), _total_seconds(modelled))


def _total_seconds(graphs: ModelGraphs) -> float:
    return sum(part.forward_seconds + part.backward_seconds for part in graphs.parts)
