"""Choosing the plan and the layer split that a run's flags ask for."""

import copy
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import chain
from math import ceil

import numpy as np
from numpy.typing import NDArray

from megasel.config.run import Config
from megasel.config.sizes import format_size, size_argument
from megasel.errors import UserError
from megasel.model.rules import rule_plan
from megasel.parallel.schedule import even_split, layer_ranges
from megasel.planning.builder import StageBuilder
from megasel.planning.estimate import StageEstimate
from megasel.planning.split import balance
from megasel.planning.stage import Menu, Stage
from megasel.recompute.plan import LayerPlan, Plan, block_layers, uniform_layers
from megasel.recompute.plan_file import read_plan
from megasel.recompute.simulator import distinct_plans, simulate
from megasel.recompute.solver import Choice, fastest, leanest, readings, undominated

# A predicted peak must fit the budget with this share to spare, for what no trace shows:
# scratch space inside kernels, and buffers that a communication thread frees late.
HEADROOM = 0.02
# (how far over budget at best, seconds per microbatch, each layer's plan)
Outcome = tuple[float, float, list[LayerPlan]]


class MemoryBudgetError(UserError):
    """No plan meets the memory budget."""


def plan_shape(config: Config) -> dict[str, object]:
    """What a plan file is made for. The parallel layout may differ."""
    model = config.model
    return {
        "num-layers": model.num_layers,
        "hidden-size": model.hidden_size,
        "ffn-hidden-size": model.ffn_size,
        "num-attention-heads": model.num_attention_heads,
        "num-query-groups": model.query_groups,
        "kv-channels": model.head_size,
        "swiglu": model.swiglu,
        "attention-backend": "fused" if model.fused_attention else "unfused",
        "seq-length": model.seq_length,
        "micro-batch-size": config.run.micro_batch_size,
    }


class Planner:
    def __init__(self, config: Config, builder: StageBuilder, memory_budget: int | None) -> None:
        """`memory_budget` is `--memory-budget` in bytes, with `auto` resolved."""
        self.config, self.builder, self.memory_budget = config, builder, memory_budget
        self.graph = builder.graphs.layer

    def plan(self) -> Plan:
        """Raises UserError, with the smallest budget that fits, if no plan meets the budgets."""
        if self.config.recompute.mode == "file":
            return self._from_file()
        solve = cache(self._solve)
        split = self._split(lambda stage, layers: solve(stage, layers)[:2])
        outcomes = [solve(stage, split[stage]) for stage in range(self.builder.stages)]
        if any(excess for excess, _, _ in outcomes):
            self.check_budgets()
            raise UserError(
                "--activation-budget and --memory-budget can each be met, but not together; "
                "raise or drop one of them"
            )
        return _assemble([layers for _, _, layers in outcomes], split)

    def refit(self, split: tuple[int, ...], missed: Sequence[float]) -> Plan:
        """The fastest plan that leaves each stage room for `missed` bytes, or else its leanest."""
        assert self.memory_budget is not None
        by_stage = []
        for index, extra in enumerate(missed):
            room = self.memory_budget - extra * (1 + HEADROOM)
            layers = self.within(int(room))._solve(index, split[index])[2] if room >= 1 else []
            by_stage.append(layers or self._leanest(index, split[index]))
        return _assemble(by_stage, split)

    def within(self, memory_budget: int) -> "Planner":
        """A planner for another memory budget, which shares this one's work so far."""
        other = copy.copy(self)
        other.memory_budget = memory_budget
        return other

    def check_budgets(self) -> None:
        """Needs no timings, so a hopeless run is refused before anything is allocated."""
        recompute = self.config.recompute
        if recompute.mode != "planner":
            return
        if (fraction := recompute.activation_fraction) is not None:
            kept = self._candidates.kept
            if kept.min() > fraction * kept.max():
                raise self._activation_budget_error(fraction, kept.min() / kept.max())
        if self.memory_budget is not None:
            # Where recomputing whole layers fits, there is no need to search.
            peak = max(stage.peak_bytes for stage in self._in_groups_of(1))
            if peak * (1 + HEADROOM) > self.memory_budget:
                smallest, stage = self.smallest_budget()
                if smallest > self.memory_budget:
                    weights = format_size(stage.memory.static(stage.elements))
                    raise MemoryBudgetError(
                        f"--memory-budget {format_size(self.memory_budget)} cannot be met; the "
                        f"smallest that fits is {size_argument(smallest)}, of which master weights "
                        f"and optimizer state take {weights}"
                    )

    def smallest_budget(self) -> tuple[int, Stage]:
        """The least memory budget that can be met, and the stage that needs it."""

        @cache
        def least_peak(stage: int, layers: int) -> float:
            choices = self._open_stage(stage, layers).memory_choices()
            return readings(choices, _lowest_peak(choices)).max()

        split = self._split(least_peak)
        worst = max(range(self.builder.stages), key=lambda stage: least_peak(stage, split[stage]))
        smallest = ceil(least_peak(worst, split[worst]) * (1 + HEADROOM)) + 1
        return smallest, self._open_stage(worst, split[worst])

    def _in_groups_of(self, layers: int) -> list[StageEstimate]:
        """With whole layers recomputed, and one input kept for this many."""
        split = self._split(None)
        chunks = (uniform_layers(self.graph.op_names, count, layers) for count in split)
        return self.builder.estimate(Plan(tuple(chain.from_iterable(chunks)), split))

    def _activation_budget_error(self, fraction: float, smallest: float) -> UserError:
        pairs = zip(self._in_groups_of(2), self._in_groups_of(1), strict=True)
        share = max(two.activation_bytes / one.activation_bytes for two, one in pairs)
        uniform = f". In its place, --recompute-granularity uniform keeps {share * smallest:.3g}"
        return UserError(
            f"--activation-budget {fraction:g} cannot be met, since each layer must keep its "
            f"input; the smallest that fits is {ceil(smallest * 1e4 + 1e-6) / 1e4:g}"
            + (uniform if share < 1 else "")
        )

    def _split(self, cost: Callable[[int, int], object] | None) -> tuple[int, ...]:
        given = self.config.parallel.pipeline_layer_split
        if isinstance(given, tuple):
            return given
        chunks = self.builder.stages * self.config.chunks_per_stage
        even = even_split(self.config.model.num_layers, chunks)
        return balance(even, cost) if given == "auto" and cost else even

    def _solve(self, index: int, layers: int) -> Outcome:
        """The best for stage `index` with `layers` in each of its chunks."""
        if self.config.recompute.mode == "planner":
            stage = self._open_stage(index, layers)
            choices, limits = self._gauges(stage)
            picks = fastest(choices, limits)
            if picks is None:
                return (readings(choices, leanest(choices, limits)) / limits).max(), 0.0, []
            tidy = stage.leanest_first(picks)
            picks = tidy if (readings(choices, tidy) <= limits).all() else picks
        else:
            menus = self.builder.fixed_menus(self._fixed_layers(layers))
            stage = self.builder.stage(index, [menus] * self.config.chunks_per_stage)
            picks = [0] * len(stage.menus)
        seconds = sum(
            menu.graph.forward_seconds + menu.graph.backward_seconds + menu.seconds[pick]
            for menu, pick in zip(stage.menus, picks, strict=True)
        )
        return 0.0, seconds, stage.layer_plans(picks)

    def _leanest(self, index: int, layers: int) -> list[LayerPlan]:
        """The lowest peak that also meets an activation budget."""
        stage = self._open_stage(index, layers)
        picks = _lowest_peak(stage.memory_choices())
        choices, limits = self._gauges(stage)
        if (readings(choices, picks) > limits).any():
            picks = leanest(choices, limits)
        return stage.layer_plans(picks)

    def _fixed_layers(self, layers: int) -> Sequence[LayerPlan]:
        recompute, ops = self.config.recompute, self.graph.op_names
        if recompute.mode == "uniform":
            return uniform_layers(ops, layers, recompute.layers_per_group)
        if recompute.mode == "block":
            return block_layers(ops, layers, recompute.layers_per_group)
        return [rule_plan(recompute, ops)] * layers

    def _open_stage(self, index: int, layers: int) -> Stage:
        return self.builder.stage(
            index, [[self._candidates] * layers] * self.config.chunks_per_stage
        )

    def _gauges(self, stage: Stage) -> tuple[list[Choice], NDArray]:
        kinds: list[tuple[list[Choice], float]] = []
        if (fraction := self.config.recompute.activation_fraction) is not None:
            choices = stage.activation_choices()
            everything = readings(choices, [int(menu.kept.argmax()) for menu in stage.menus])
            kinds.append((choices, fraction * everything.max()))
        if self.memory_budget is not None:
            kinds.append((stage.memory_choices(), self.memory_budget / (1 + HEADROOM)))
        limits = [np.full(choices[0].hold.shape[1], limit) for choices, limit in kinds]
        parts = zip(*(choices for choices, _ in kinds), strict=True)
        return [Choice.joined(part) for part in parts], np.concatenate(limits)

    @cached_property
    def _candidates(self) -> Menu:
        """The one-layer plans that no other beats in everything that the budgets look at."""
        plans, kept, seconds = zip(*distinct_plans(self.graph), strict=True)
        # Before profiling every op takes no time; the count keeps `none` the quickest.
        costs = np.column_stack([kept, seconds, [len(plan.recompute) > 0 for plan in plans]])
        if self.memory_budget is not None:
            peaks = [simulate(self.graph, [plan])[0].backward_peak for plan in plans]
            costs = np.column_stack([costs, peaks])
        best = [plans[index] for index in undominated(costs)]
        return Menu("layer", self.graph, best, [simulate(self.graph, [plan])[0] for plan in best])

    def _from_file(self) -> Plan:
        config, ops = self.config, self.graph.op_names
        path = config.recompute.recompute_plan
        assert path is not None
        plan = read_plan(path, config.model.num_layers, ops, plan_shape(config))
        split = self._split(None)
        split_is_free = (
            config.parallel.pipeline_layer_split is None and config.chunks_per_stage == 1
        )
        if split_is_free and len(plan.split) == len(split):
            split = plan.split
        for layers in layer_ranges(split):
            if ops[-1] in plan.layers[layers[-1]].recompute:
                raise UserError(
                    f"plan file {path}: layer {layers[-1]} ends a pipeline chunk, so its output "
                    f"cannot be recomputed; take {ops[-1]} off its list"
                )
        return Plan(plan.layers, split)


def _lowest_peak(choices: Sequence[Choice]) -> list[int]:
    return leanest(choices, np.ones(choices[0].hold.shape[1]))


def _assemble(by_stage: Sequence[Sequence[LayerPlan]], split: tuple[int, ...]) -> Plan:
    """Chunk c is on stage c % stages."""
    stages, layers = len(by_stage), list[LayerPlan]()
    for chunk, count in enumerate(split):
        start = chunk // stages * count
        layers += by_stage[chunk % stages][start : start + count]
    return Plan(tuple(layers), split)
