"""Ranking a job's layouts, of which there can be 100,000, by planning only a few.

Layouts wait in a heap, each with an estimate of its step time and a lower bound. The search takes
the one with the best estimate, and looks at it in more `Detail`. At first that also completes the
layout in every possible way. Only a layout that is still in front at the last level is planned.

A layout is dropped once its bound is slower than the layouts that have been planned. In a search
that grows long, it is already dropped once its estimate is.
"""

import heapq
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, groupby
from math import inf, log2
from typing import NamedTuple

from megasel.config.run import Config
from megasel.errors import UserError
from megasel.planning.job import weight_memory_of
from megasel.planning.memory import least_weight_bytes
from megasel.planning.prediction import Prediction
from megasel.planning.target import Target
from megasel.recompute.solver import Solver
from megasel.search.estimates import Detail, Estimate, Estimator, least_seconds
from megasel.search.layouts import MICRO_BATCH, Grid, ParallelLayout
from megasel.search.parameters import Parameters, count_parameters

# An estimate may be too high, so a search also refines some layouts whose estimates are too slow.
# It does that this many times, divided by the model's layers. A count, unlike a time limit, always
# gives the same answer.
PATIENCE = 10_000
# A trace takes as long as hundreds of refinements. Those layouts together get only
# PATIENCE // PATIENCE_PER_TRACE traces.
PATIENCE_PER_TRACE = 2_500
# A layout is not traced if its estimate is this many times the step to beat. An estimate is too
# high mainly by the recomputation that idle time hides, which is a third of a step at most.
HOPELESS_RATIO = 1.4
# A layer has at least this many kernels. If they take less time than the host needs to queue them,
# then a smaller microbatch is no quicker.
KERNELS_PER_LAYER = 30
# An estimate counts as too slow only beyond this share.
ESTIMATE_ERROR = 0.01
# A bound may be too high by this share, through rounding.
BOUND_ERROR = 1e-9

# `nearest_fit` tries nothing further after this much processor time, or beyond this many ranks.
NEAREST_MAX_SECONDS = 20.0
NEAREST_MAX_RANKS = 1 << 17
# It plans at most this many layouts for each number of ranks. If none of them fits, any layout that
# does would be a close call, and more ranks are the better advice.
NEAREST_MAX_PLANS = 8


class Ranked(NamedTuple):
    """A layout that has been planned, and that fits."""

    layout: ParallelLayout
    prediction: Prediction

    def key(self) -> tuple[float, int]:
        """Return the sort key. Of layouts that are as fast, the one with the fewest flags wins."""
        return self.prediction.step_seconds, len(self.layout.changes)


@dataclass
class Progress:
    """How far a search has come."""

    estimates: int = 0
    planned: int = 0
    best_seconds: float | None = None


class _Entry(NamedTuple):
    """A layout in the heap."""

    # The estimated step time, which orders the heap.
    seconds: float
    # Of entries with equal seconds, the older comes first.
    number: int
    bound: float
    detail: Detail
    layout: ParallelLayout
    # This is None before Detail.ANY_SCHEDULE.
    estimate: Estimate | None = None


class _Leaders:
    """The fastest planned layout of each grid, and the fastest few among those."""

    def __init__(self, places: int) -> None:
        self.ranked: list[Ranked] = []
        self._places = places
        self._by_grid: dict[Grid, Ranked] = {}

    def add(self, found: Ranked) -> None:
        grid = found.layout.grid
        self._by_grid[grid] = min(self._by_grid.get(grid, found), found, key=Ranked.key)
        self.ranked = sorted(self._by_grid.values(), key=Ranked.key)[: self._places]

    def seconds_to_beat(self, grid: Grid) -> float:
        """Return the step time that a layout with this grid must beat to enter the ranking."""
        seconds = inf
        if len(self.ranked) == self._places:
            seconds = self.ranked[-1].prediction.step_seconds
        if grid in self._by_grid:
            seconds = min(seconds, self._by_grid[grid].prediction.step_seconds)
        return seconds


class Search:
    """Finds the fastest layouts of the model in `start`, on any number of ranks."""

    def __init__(
        self,
        start: ParallelLayout,
        target: Target,
        report: Callable[[Progress], None] = lambda _: None,
        patience: int = PATIENCE,
    ) -> None:
        self.target = target
        self.progress = Progress()
        self._start = start
        self._report = report
        self._estimator = Estimator(target)
        self._solver = Solver()
        self._entry_numbers = count()
        self._spare_refinements = patience // start.base.model.num_layers
        self._spare_traces = patience // PATIENCE_PER_TRACE
        # The configs that have been traced, by `_microbatch_division` and then by microbatch size.
        self._traced: dict[tuple, dict[int, Config]] = defaultdict(dict)

    def best(
        self, grids: Iterable[ParallelLayout], places: int, max_planned: float = inf
    ) -> list[Ranked]:
        """Return the `places` fastest layouts that fit, with at most one for each grid.

        The search gives up once it has planned `max_planned` layouts, in all calls together.
        """
        leaders = _Leaders(places)
        heap = [self._entry(grid, Detail.NONE, bound=0.0) for grid in grids]
        while heap and self.progress.planned < max_planned:
            self._report(self.progress)
            entry = heapq.heappop(heap)
            if not self._is_worth_a_look(entry, leaders.seconds_to_beat(entry.layout.grid)):
                continue
            if entry.detail < Detail.OWN_TRACE:
                for refined in self._refine(entry):
                    self.progress.estimates += 1
                    if refined.bound < inf:
                        heapq.heappush(heap, refined)
                continue
            found = self.plan(entry.layout)
            if found:
                leaders.add(found)
                self.progress.best_seconds = leaders.ranked[0].prediction.step_seconds
        return leaders.ranked

    def plan(self, layout: ParallelLayout) -> Ranked | None:
        """Plan one layout in full. Return None if it does not fit."""
        self.progress.planned += 1
        try:
            prediction = replace(self.target.planner(layout.config), solver=self._solver).predict()
        except UserError:
            return None
        if not self.target.fits(layout.config, max(prediction.peak_bytes)):
            return None
        return Ranked(layout, prediction)

    def leanest(self, grids: Iterable[ParallelLayout]) -> ParallelLayout:
        """Return the layout that is likely to need the least memory. There must be a valid one."""
        layouts = [layout for grid in grids for layout in grid.shardings()]
        return min(layouts, key=lambda each: self._least_bytes(each, in_flight=each.grid.pp))

    def _is_worth_a_look(self, entry: _Entry, seconds_to_beat: float) -> bool:
        """Return whether to go on with a layout. One with a slow estimate uses up some patience."""
        if entry.bound * (1 - BOUND_ERROR) > seconds_to_beat:
            return False
        if entry.seconds * (1 - ESTIMATE_ERROR) <= seconds_to_beat:
            return True
        needs_trace = self._needs_trace(entry)
        if needs_trace and entry.seconds > seconds_to_beat * HOPELESS_RATIO and entry.seconds < inf:
            return False
        self._spare_refinements -= 1
        if needs_trace:
            self._spare_traces -= 1
            if self._spare_traces < 0:
                return False
        return self._spare_refinements >= 0

    def _refine(self, entry: _Entry) -> Iterator[_Entry]:
        """Yield the entries that take the place of `entry`, at the next level of detail."""
        layout = entry.layout
        detail = Detail(entry.detail + 1)
        if detail == Detail.FLAGS:
            bound = self._certain_bound(least_seconds(layout.config, self.target), detail)
            for sharded in layout.shardings():
                if self.target.fits(sharded.config, self._least_bytes(sharded)):
                    yield self._entry(sharded, detail, bound)
        elif entry.estimate is None:
            estimate = self._estimate(layout, self._stand_in(layout).config)
            yield self._estimated(layout, estimate, detail, entry.bound)
        elif detail == Detail.MEAN_STAGE:
            for pipeline in layout.pipelines():
                estimate = entry.estimate.for_pipeline(pipeline.config)
                yield self._estimated(pipeline, estimate, detail, entry.bound)
        elif detail < Detail.OWN_TRACE:
            yield self._estimated(layout, entry.estimate, detail, entry.bound)
        else:
            yield self._with_own_trace(entry)

    def _with_own_trace(self, entry: _Entry) -> _Entry:
        """Trace the layout, unless the traces so far show that it is slower than was thought.

        It then goes back into the heap, and may be dropped before it is ever traced.
        """
        layout = entry.layout
        if self._needs_trace(entry):
            seconds = self._seconds_by_nearest_traces(layout)
            if seconds > entry.seconds:
                return entry._replace(seconds=seconds, number=next(self._entry_numbers))
        estimate = self._estimate(layout, layout.config)
        return self._estimated(layout, estimate, Detail.OWN_TRACE, entry.bound)

    def _estimated(
        self, layout: ParallelLayout, estimate: Estimate, detail: Detail, earlier_bound: float
    ) -> _Entry:
        bound = max(earlier_bound, self._certain_bound(estimate.lower_bound(detail), detail))
        seconds = max(bound, estimate.seconds(detail))
        return _Entry(seconds, next(self._entry_numbers), bound, detail, layout, estimate)

    def _entry(self, layout: ParallelLayout, detail: Detail, bound: float) -> _Entry:
        """Return an entry that has no estimate yet, so that its bound orders it."""
        return _Entry(bound, next(self._entry_numbers), bound, detail, layout)

    def _certain_bound(self, bound: float, detail: Detail) -> float:
        """Return as much of a bound as is certain.

        Where ops are timed, a bound that is not from the layout's own timings can only show that
        the layout does not fit.
        """
        if self.target.times_ops and detail < Detail.OWN_TRACE and bound < inf:
            return 0.0
        return bound

    def _stand_in(self, layout: ParallelLayout) -> ParallelLayout:
        """Return the layout whose trace serves this one, and many others, until it gets its own."""
        config = layout.config
        layer_passes = config.microbatches * config.model.num_layers / config.parallel.pp
        host_seconds = layer_passes * KERNELS_PER_LAYER * self.target.machine.host_seconds
        # Where the host sets the pace, scaling a larger trace down would give far too little.
        if least_seconds(config, self.target) < host_seconds:
            return layout.smaller_stand_in()
        return layout.larger_stand_in()

    def _estimate(self, layout: ParallelLayout, traced: Config) -> Estimate:
        # Where ops are timed, timing is the slow part of a trace, and a stand-in is not timed.
        if traced is layout.config or not self.target.times_ops:
            self._traced[_microbatch_division(traced)][traced.run.micro_batch_size] = traced
        return self._estimator.of(layout.config, traced)

    def _needs_trace(self, entry: _Entry) -> bool:
        """Return whether refining this entry takes a trace that has not been made yet."""
        if entry.detail != Detail.SIMULATED:
            return False
        config = entry.layout.config
        return config.run.micro_batch_size not in self._traced[_microbatch_division(config)]

    def _seconds_by_nearest_traces(self, layout: ParallelLayout) -> float:
        """Return the higher of the estimates from the next smaller and the next larger trace."""
        traced = self._traced[_microbatch_division(layout.config)]
        size = layout.config.run.micro_batch_size
        next_smaller = max((each for each in traced if each < size), default=None)
        next_larger = min((each for each in traced if each > size), default=None)
        seconds = 0.0
        for nearest in (next_smaller, next_larger):
            if nearest is not None:
                estimate = self._estimator.of(layout.config, traced[nearest])
                seconds = max(seconds, estimate.seconds(Detail.SIMULATED))
        return seconds

    def _least_bytes(self, layout: ParallelLayout, in_flight: int = 1) -> float:
        """Return the mean stage's weights and layer inputs, from the flags alone."""
        config = layout.config
        model = config.model
        parallel = config.parallel
        memory = weight_memory_of(config, self.target.device_type)
        parameters = self._parameters
        elements = (
            (parameters.total - parameters.in_experts) // (parallel.tp * parallel.pp),
            parameters.in_experts // (config.expert_ranks * parallel.pp),
        )
        weight_bytes = least_weight_bytes(memory, elements, config.microbatches)
        if config.recompute.mode == "file":
            # A plan file may drop nearly all of the layers' inputs.
            return weight_bytes
        sequence_shards = parallel.cp * (parallel.tp if parallel.shards_sequence else 1)
        tokens = config.run.micro_batch_size * model.seq_length / sequence_shards
        inputs = model.num_layers / parallel.pp / config.recompute.layers_per_group
        input_elements = in_flight * inputs * tokens * model.hidden_size
        return weight_bytes + input_elements * memory.compute_itemsize

    @cached_property
    def _parameters(self) -> Parameters:
        return count_parameters(self._start.config, self.target.vocab_size)


def _microbatch_division(config: Config) -> tuple:
    """Return how a microbatch is divided among ranks. With its size, that decides the trace."""
    parallel = config.parallel
    return parallel.tp, parallel.shards_sequence, parallel.cp, parallel.ep, config.expert_ranks


def nearest_fit(
    config: Config, target: Target, report: Callable[[Progress], None] = lambda _: None
) -> Ranked | None:
    """For a job that does not fit, return the most similar layout that does.

    The most similar one needs the fewest doublings and halvings of the job's sizes. If none fits,
    the number of ranks doubles until one does.
    """
    start = ParallelLayout.of(config, keeps_flags=False, device_bytes=target.device_bytes)
    search = Search(start, replace(target, times_ops=False), report, patience=0)
    deadline = time.thread_time() + NEAREST_MAX_SECONDS

    max_ranks = config.world_size
    # CPU ranks share their host's memory, so only a budget says what more of them would have.
    if target.device_type == "cuda" or isinstance(config.recompute.memory_budget, int):
        max_ranks = max(max_ranks, NEAREST_MAX_RANKS)
    origin = start.grid
    if MICRO_BATCH not in config.given:
        # Nobody chose the default microbatch, and the smallest is the most likely to fit.
        origin = origin._replace(micro_batch_size=1)

    def distance(layout: ParallelLayout) -> int:
        pairs = zip(layout.grid, origin, strict=True)
        return round(sum(abs(log2(size / original)) for size, original in pairs))

    ranks = config.world_size
    while ranks <= max_ranks:
        max_planned = search.progress.planned + NEAREST_MAX_PLANS
        nearest_first = sorted(start.on_ranks(ranks).grids(), key=distance)
        for _, grids in groupby(nearest_first, key=distance):
            if time.thread_time() > deadline:
                return None
            found = search.best(grids, 1, max_planned)
            if found:
                return found[0]
        ranks *= 2
    return None
