"""One pipeline stage as the solver sees it: parts with options, and gauges for memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from megasel.planning.moments import Moment, Phase
from megasel.planning.weight_memory import ChunkWeights, WeightMemory
from megasel.recompute.graph import VARIANTS, Graph, Variant
from megasel.recompute.plan import LayerPlan
from megasel.recompute.simulator import Footprint
from megasel.recompute.solver import Choice, undominated


@dataclass(frozen=True, eq=False)
class Menu:
    """A part of the model, and the plans that it may take."""

    kind: str
    graph: Graph
    plans: Sequence[LayerPlan]
    footprints: Sequence[Footprint]

    @cached_property
    def seconds(self) -> NDArray:
        return np.array([footprint.replay_seconds for footprint in self.footprints])

    @cached_property
    def kept(self) -> NDArray:
        return np.array([[footprint.kept_bytes] for footprint in self.footprints], dtype=float)

    @cached_property
    def peaks(self) -> NDArray:
        """[option, each of VARIANTS and then forward]"""
        return np.array([(*f.backward_peak, f.forward_peak) for f in self.footprints], dtype=float)


@dataclass(frozen=True)
class Stage:
    chunks: Sequence[Sequence[Menu]]
    moments: Sequence[Moment]
    memory: WeightMemory
    # Whether the embedding and the head share the word table.
    is_tied: bool
    hidden_bytes: int
    # What the device holds besides weights and activations.
    overhead_bytes: int

    @cached_property
    def menus(self) -> list[Menu]:
        return [menu for chunk in self.chunks for menu in chunk]

    @cached_property
    def weights(self) -> list[ChunkWeights]:
        weights = []
        for chunk in self.chunks:
            ends = chunk[0].kind == "embedding", chunk[-1].kind == "head"
            parts = [menu.graph.weight_shapes for menu in chunk]
            weights.append(ChunkWeights(parts, *ends, shares_table=self.is_tied and all(ends)))
        return weights

    @property
    def elements(self) -> int:
        return sum(chunk.elements for chunk in self.weights)

    def layer_plans(self, picks: Sequence[int]) -> list[LayerPlan]:
        picked = zip(self.menus, picks, strict=True)
        return [menu.plans[pick] for menu, pick in picked if menu.kind == "layer"]

    def leanest_first(self, picks: Sequence[int]) -> list[int]:
        """The same picks, sorted among neighbours with one menu: as fast, and easier to read."""
        ordered: list[int] = []
        for menu, run in groupby(zip(self.menus, picks, strict=True), key=lambda pair: pair[0]):
            ordered += [pick for _, pick in sorted((menu.kept[pick, 0], pick) for _, pick in run)]
        return ordered

    def activation_choices(self) -> list[Choice]:
        """Gauges of what the layers hold after a forward pass; the highest is activation_bytes."""
        in_flight = np.array([m.waiting for m in self.moments])
        in_flight[np.arange(len(in_flight)), [m.chunk for m in self.moments]] += 1
        in_flight = in_flight[undominated(-in_flight)]
        choices = []
        for index, chunk in enumerate(self.chunks):
            for menu in chunk:
                hold = menu.kept * in_flight[:, index] * (menu.kind == "layer")
                choices.append(Choice(menu.seconds, hold, 0 * hold, 0 * hold))
        return choices

    def memory_choices(self) -> list[Choice]:
        """A gauge for each moment of the schedule; the highest is the stage's peak."""
        moments = self._telling_moments()
        terms = [self._terms(moment) for moment in moments]
        choices = []
        for index, chunk in enumerate(self.chunks):
            waiting = np.array([moment.waiting[index] for moment in moments])
            running = np.array([moment.chunk == index for moment in moments])
            for place, menu in enumerate(chunk):
                spike = np.full((len(menu.kept), len(moments)), -np.inf)
                for gauge in np.flatnonzero(running):
                    level, column, at_exit = terms[gauge][place]
                    spike[:, gauge] = np.maximum(level + menu.peaks[:, column], at_exit)
                choices.append(
                    Choice(menu.seconds, menu.kept * waiting, menu.kept * running, spike)
                )
        return choices

    def _around(self, moment: Moment) -> int:
        """Bytes that stay as they are during the pass, other than waiting activations."""
        resting = sum(
            self.memory.resting(chunk.elements, phase)
            for index, (chunk, phase) in enumerate(zip(self.weights, moment.phases, strict=True))
            if index != moment.chunk
        )
        fixed = self.memory.static(self.elements) + self.overhead_bytes
        return fixed + resting + moment.buffers * self.hidden_bytes

    def _telling_moments(self) -> list[Moment]:
        """Of moments that run the same pass, those that may be the fullest."""
        alike: dict[tuple, list[Moment]] = {}
        for m in self.moments:
            key = m.is_backward, m.chunk, m.is_last_microbatch, m.phases[m.chunk]
            alike.setdefault(key, []).append(m)
        return [
            moments[index]
            for moments in alike.values()
            for index in undominated(-np.array([(self._around(m), *m.waiting) for m in moments]))
        ]

    def _terms(self, moment: Moment) -> list[tuple[int, int, int]]:
        """By part of the running chunk: (bytes beside its own, its column of peaks, exit peak)."""
        chunk, phase = self.weights[moment.chunk], moment.phases[moment.chunk]
        around = self._around(moment)
        if not moment.is_backward:
            is_first = phase == Phase.STARTED and not moment.waiting[moment.chunk]
            sizes = self.memory.forward_levels(chunk, phase, is_first)
            return [(around + size, len(VARIANTS), 0) for size in sizes]
        received = 0 if chunk.has_head else self.hidden_bytes
        terms = []
        levels = self.memory.backward_levels(chunk, phase, moment.is_last_microbatch)
        for place, level in enumerate(levels):
            # The received gradient is the last part's incoming one, and extra for the others.
            pinned = bool(received) and place == len(levels) - 1
            column = VARIANTS.index(Variant(level.fresh_gradients, pinned))
            # On exit there is the input's gradient, and a received input is still held.
            leaving = 1 if place else 0 if chunk.has_embedding else 2
            at_exit = around + received + level.at_exit + leaving * self.hidden_bytes
            terms.append((around + level.at_start + (0 if pinned else received), column, at_exit))
        return terms
