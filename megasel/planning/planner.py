"""Choosing what each layer recomputes, and how the layers are split, under one schedule.

Stages do not share memory, so each is solved alone. Its constraints come from `memory.py`, and the
solver picks the fastest candidates that meet them. The simulator then compares whole plans.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice
from math import ceil, inf
from typing import Any, Literal, NamedTuple

from megasel.config.recompute import RecomputeConfig
from megasel.errors import UserError
from megasel.model.rules import rule_plan
from megasel.pipeline.schedule import even_split, layer_ranges
from megasel.planning.memory import StageMemory
from megasel.planning.plan_file import read_plan
from megasel.planning.prediction import Prediction
from megasel.planning.simulator import Simulator
from megasel.planning.split import Split, StageSizes, balance, shorten_step, split_of
from megasel.recompute.costs import Candidate, evaluate
from megasel.recompute.graph import Graph
from megasel.recompute.plan import LayerPlan, Plan, block_layers, uniform_layers
from megasel.recompute.solver import HEADROOM, Constraint, Solver, share_of_limit
from megasel.sizes import format_size, size_argument

# A function that rates a stage. Its results can be anything that can be sorted.
StageCost = Callable[[StageMemory], Any]


class MemoryBudgetError(UserError):
    """No plan meets the memory budget."""


class SmallestBudget(NamedTuple):
    """The least memory budget that some plan meets, and the stage that needs it."""

    bytes: int
    stage: StageMemory


class _StagePlan(NamedTuple):
    """The best that one stage can do within its budgets."""

    # The share by which it still exceeds them, which is 0 if it fits.
    excess: float
    # The chosen candidate for each of its parts.
    parts: list[Candidate]


def budget_for(peak_bytes: float) -> int:
    """Return the smallest memory budget that leaves the required headroom above this peak."""
    return ceil(peak_bytes * (1 + HEADROOM)) + 1


@dataclass(frozen=True)
class Planner:
    """Finds the plan that the recompute flags ask for."""

    simulator: Simulator
    recompute: RecomputeConfig
    # `--memory-budget` in bytes, with `auto` resolved.
    memory_budget: int | None
    # The layers of each chunk, as far as the flags say. None means an even split.
    split: Split | Literal["auto"] | None
    # The flags that a plan file must have been made for.
    shape: Mapping[str, object]
    solver: Solver = field(default_factory=Solver)
    # Whether the `auto` split is judged by the simulated step, and not only by its slowest stage.
    simulates_splits: bool = False

    def predict(self, plan: Plan | None = None) -> Prediction:
        """Return the prediction for `plan`, or else for the plan that the flags ask for."""
        prediction = self.simulator.predict(plan or self.plan())
        return replace(prediction, memory_budget=self.memory_budget)

    def within(self, memory_budget: int) -> "Planner":
        """Return a planner for another memory budget, which shares this one's caches."""
        return replace(self, memory_budget=memory_budget)

    def can_run(self, plan: Plan) -> bool:
        """Return whether `plan` is for this planner's schedule, with as many chunks."""
        schedule = self.simulator.schedule
        return plan.schedule == schedule.name and len(plan.split) == schedule.last_chunk + 1

    def planner_of(self, plan: Plan) -> "Planner":
        """Return the planner for the schedule of `plan`. Only an `AutoPlanner` has several."""
        assert self.can_run(plan)
        return self

    def plan_with_saved_schedule(self, saved: "Planner") -> Plan:
        """Return the plan for a resumed run, whose schedule and split are those of `saved`."""
        return saved.plan()

    def plan(self) -> Plan:
        """Return the fastest plan that the flags allow.

        If no plan meets the budgets, raise a UserError that names the smallest budget that fits.
        """
        if self.recompute.recompute_plan:
            return self._plan_from_file(self.recompute.recompute_plan)
        plan_stage = cache(self._plan_stage)

        def excess_and_seconds(stage: StageMemory) -> tuple[float, float]:
            excess, parts = plan_stage(stage)
            return excess, _plain_seconds(stage) + sum(part.seconds for part in parts)

        def least_excess_and_seconds(stage: StageMemory) -> tuple[float, float]:
            return 0, _plain_seconds(stage)

        def plan_if_it_fits(split: Split) -> Plan | None:
            parts_by_stage = []
            for stage in self.simulator.stages(split):
                excess, parts = plan_stage(stage)
                if excess:
                    return None
                parts_by_stage.append(parts)
            return self._assemble(parts_by_stage, split)

        def step_seconds(split: Split) -> float:
            plan = plan_if_it_fits(split)
            return self.simulator.step_seconds(plan) if plan else inf

        splits = [self._balanced_split(excess_and_seconds, least_excess_and_seconds)]
        if self.split == "auto" and self.simulates_splits:
            starts = [self._default_split(), *splits]
            # Idle recomputation may gain more under one of the starts, so they are compared too.
            splits = [shorten_step(starts, self.simulator, step_seconds), *starts]

        plans = [plan for plan in map(plan_if_it_fits, dict.fromkeys(splits)) if plan]
        if not plans:
            self.check_budgets()
            raise UserError(
                "--activation-budget and --memory-budget can each be met, but not together; "
                "raise or drop one of them"
            )
        if self.recompute.mode == "planner":
            budgets = [self.memory_budget or 0] * self.simulator.schedule.stages
            plans = [self._with_idle_recompute(plan, budgets) for plan in plans]
        if len(plans) == 1:
            return plans[0]
        return min(plans, key=self.simulator.step_seconds)

    def refit(self, split: Split, missed: Sequence[float]) -> Plan:
        """Return the fastest plan with this split that leaves each stage room for `missed`.

        `missed` has the bytes that each stage holds beyond the prediction. A stage that cannot
        leave so much room gets its leanest plan.
        """
        assert self.memory_budget is not None
        budgets = [self.memory_budget - size * (1 + HEADROOM) for size in missed]
        stages = zip(self.simulator.stages(split), budgets, strict=True)
        parts_by_stage = [self._fastest_or_leanest(stage, budget) for stage, budget in stages]
        return self._with_idle_recompute(self._assemble(parts_by_stage, split), budgets)

    def least_seconds(self) -> float:
        """Return a quick lower bound on the step time of the plan that the flags ask for.

        The bound is the busiest stage's work, or 0 where that cannot be found quickly.
        """
        if self.split == "auto" or self.recompute.mode != "planner":
            return 0.0

        def least_per_microbatch(stage: StageMemory) -> float:
            constraints = self._constraints(stage)
            if not constraints:
                return _plain_seconds(stage)
            return _plain_seconds(stage) + self.solver.least_seconds(stage.graphs, constraints)

        stages = self.simulator.stages(self._default_split())
        return self.simulator.schedule.microbatches * max(map(least_per_microbatch, stages))

    def check_budgets(self) -> None:
        """Refuse a budget that no plan meets.

        This needs no timings, so a hopeless run is refused before anything is allocated.
        """
        if self.recompute.mode != "planner":
            return
        if self.recompute.activation_fraction:
            self._check_activation_budget(self.recompute.activation_fraction)
        if self.memory_budget is None:
            return
        smallest = self.smallest_budget()
        if smallest.bytes > self.memory_budget:
            raise MemoryBudgetError(
                f"--memory-budget {format_size(self.memory_budget)} cannot be met; the "
                f"smallest that fits is {size_argument(smallest.bytes)}, of which master weights "
                f"and optimizer state take {format_size(smallest.stage.static_bytes)}"
            )

    def smallest_budget(self) -> SmallestBudget:
        """Return the least memory budget that can be met, with the best split that is allowed."""

        @cache
        def least_peak(stage: StageMemory) -> float:
            return stage.peak_bytes(self._leanest(stage, stage.peak_constraints))

        stages = self.simulator.stages(self._balanced_split(least_peak))
        fullest = max(stages, key=least_peak)
        return SmallestBudget(budget_for(least_peak(fullest)), fullest)

    def read_plan_file(self, path: str) -> Plan:
        """Return a plan file's plan as it is written, with the file's own split and schedule."""
        ops_by_layer = [graph.recomputable_op_names for graph in self.simulator.graphs.layers]
        return read_plan(path, ops_by_layer, self.shape)

    def _plan_stage(self, stage: StageMemory) -> _StagePlan:
        """Return the stage's fastest plan within the budgets, or else the closest to them."""
        if self.recompute.mode != "planner":
            plans = [plan for chunk in stage.chunks for plan in self._fixed_plans(chunk)]
            return _StagePlan(0, evaluate(stage.graphs, plans))
        constraints = self._constraints(stage)
        if not constraints:
            return _StagePlan(0, _plain_parts(stage))
        parts = self.solver.fastest(stage.graphs, constraints)
        if not parts:
            parts = self.solver.leanest(stage.graphs, constraints)
        excess = max(0, share_of_limit(constraints, parts).max() - 1)
        return _StagePlan(excess, parts)

    def _fixed_plans(self, chunk: Sequence[Graph]) -> list[LayerPlan]:
        """Return the plan of each of a chunk's parts, where the flags give a rule and no budget."""
        flags = self.recompute
        ops_by_layer = [graph.recomputable_op_names for graph in chunk if graph.is_layer]
        if flags.mode == "uniform":
            plans = uniform_layers(ops_by_layer, flags.layers_per_group)
        elif flags.mode == "block":
            plans = block_layers(ops_by_layer, flags.layers_per_group)
        else:
            plans = [rule_plan(flags, ops) for ops in ops_by_layer]
        layer_plans = iter(plans)
        return [next(layer_plans) if graph.is_layer else LayerPlan() for graph in chunk]

    def _constraints(self, stage: StageMemory) -> list[Constraint]:
        """Return the stage's constraints, with the limits that the budgets set."""
        constraints = []
        fraction = self.recompute.activation_fraction
        if fraction and stage.has_layers:
            limit = fraction * stage.activation_bytes(_plain_parts(stage))
            constraints += _with_limit(stage.activation_constraints, limit)
        if self.memory_budget is not None:
            constraints += _with_limit(stage.peak_constraints, self.memory_budget / (1 + HEADROOM))
        return constraints

    def _leanest(self, stage: StageMemory, constraints: list[Constraint]) -> list[Candidate]:
        """Return the candidates under which the highest of these constraints is the lowest."""
        # The solver minimises a share of the limit. Any limit serves, and this one is of the same
        # magnitude as what the plans keep.
        return self.solver.leanest(stage.graphs, _with_limit(constraints, stage.hidden_bytes))

    def _fastest_or_leanest(self, stage: StageMemory, memory_budget: float) -> list[Candidate]:
        """Return the fastest candidates within `memory_budget`, or else the lowest peak's."""
        if memory_budget >= 1:
            excess, parts = self.within(int(memory_budget))._plan_stage(stage)
            if not excess:
                return parts
        parts = self._leanest(stage, stage.peak_constraints)
        # The lowest peak may break an activation budget.
        constraints = self._constraints(stage)
        if share_of_limit(constraints, parts).max() > 1:
            return self.solver.leanest(stage.graphs, constraints)
        return parts

    def _default_split(self) -> Split:
        """Return the split that the flags give, or else the even one."""
        if isinstance(self.split, tuple):
            return self.split
        schedule = self.simulator.schedule
        return even_split(len(self.simulator.graphs.layers), schedule.stages * schedule.chunks)

    def _balanced_split(self, cost: StageCost, least_cost: StageCost | None = None) -> Split:
        """Under `auto`, return the split whose highest `cost` is the lowest; otherwise the default.

        `least_cost` is a quick lower bound on `cost`.
        """
        if self.split != "auto":
            return self._default_split()
        schedule = self.simulator.schedule

        @cache
        def stages(sizes: StageSizes) -> list[StageMemory]:
            return self.simulator.stages(split_of(sizes, schedule))

        def of_each_stage(stage_cost: StageCost, sizes: StageSizes) -> list[Any]:
            return [stage_cost(stage) for stage in stages(sizes)]

        costs = partial(of_each_stage, cache(cost))
        least_costs = partial(of_each_stage, cache(least_cost)) if least_cost else None
        return balance(self._default_split(), schedule, costs, least_costs)

    def _assemble(self, parts_by_stage: Sequence[Sequence[Candidate]], split: Split) -> Plan:
        """Put the stages' layers into the model's order."""
        schedule = self.simulator.schedule
        remaining = [iter(parts) for parts in parts_by_stage]
        # The first stage's first part is the embedding, which a plan does not list.
        next(remaining[0])
        layers = []
        for chunk, count in enumerate(split):
            layers += [part.plan for part in islice(remaining[schedule.stage_of(chunk)], count)]
        return Plan(tuple(layers), split, schedule.name)

    def _with_idle_recompute(self, plan: Plan, budgets: Sequence[float]) -> Plan:
        """Add idle recomputation within each stage's budget.

        With a budget of 0, a stage gets only what does not raise its peak.
        """
        if self._shards_weights or self.simulator.schedule.stages == 1:
            return plan
        limits = [budget / (1 + HEADROOM) for budget in budgets]
        return self.simulator.with_idle_recompute(plan, limits)

    @property
    def _shards_weights(self) -> bool:
        """Whether this is ZeRO 3, where a layer has its weights only while a pass is in it."""
        return self.simulator.memory.policy.shards_weights

    def _check_activation_budget(self, fraction: float) -> None:
        """Refuse an activation budget that some stage cannot meet."""
        split = self._default_split()
        smallest = 0.0
        for stage in self.simulator.stages(split):
            if stage.has_layers:
                least = stage.activation_bytes(self._leanest(stage, stage.activation_constraints))
                smallest = max(smallest, least / stage.activation_bytes(_plain_parts(stage)))
        if smallest <= fraction:
            return

        # Round up to four decimals, so that the user can give the printed figure.
        rounded_up = ceil(smallest * 1e4 + 1e-6) / 1e4
        message = (
            f"--activation-budget {fraction:g} cannot be met, since each layer must keep its "
            f"input; the smallest that fits is {rounded_up:g}"
        )
        uniform = replace(self, recompute=RecomputeConfig("uniform"), split=split).predict()
        plain = uniform.baseline or uniform
        sizes = zip(uniform.activation_bytes, plain.activation_bytes, strict=True)
        uniform_share = max(kept / whole for kept, whole in sizes if whole)
        if uniform_share < smallest:
            message += f". In its place, --recompute-granularity uniform keeps {uniform_share:.3g}"
        raise UserError(message)

    def _plan_from_file(self, path: str) -> Plan:
        """Return a plan file's plan for this schedule. Refuse one that cannot run under it."""
        schedule = self.simulator.schedule
        saved = self.read_plan_file(path)
        split = self._default_split()
        flags_allow_any_split = self.split is None and (
            schedule.chunks == 1 or schedule.name == "v"
        )
        if flags_allow_any_split and len(saved.split) == len(split):
            split = saved.split

        last_ops = [graph.op_names[-1] for graph in self.simulator.graphs.layers]
        recomputing_output = [
            index for index, op in enumerate(last_ops) if op in saved.layers[index].recompute
        ]
        chunk_ends = {layers[-1] for layers in layer_ranges(split) if layers}
        for index in recomputing_output:
            if index in chunk_ends:
                raise UserError(
                    f"plan file {path}: layer {index} ends a pipeline chunk, so its output "
                    f"cannot be recomputed; take {last_ops[index]} off its list"
                )
        if recomputing_output and self._shards_weights:
            index = recomputing_output[0]
            raise UserError(
                f"plan file {path}: under optim_grads_params the weights of layer {index} "
                f"are not at hand to recompute its output; take {last_ops[index]} off its "
                "list, or give --recompute-granularity uniform in place of the file"
            )

        plan = Plan(saved.layers, split, schedule.name)
        if recomputing_output:
            # A layer that does not keep its input cannot be rebuilt without the layers before it.
            return plan
        return self._with_idle_recompute(plan, [0] * schedule.stages)


def _with_limit(constraints: Sequence[Constraint], limit: float) -> list[Constraint]:
    return [constraint._replace(limit=limit) for constraint in constraints]


def _plain_parts(stage: StageMemory) -> list[Candidate]:
    """Return the costs of the stage's parts without recomputation."""
    return evaluate(stage.graphs, [LayerPlan()] * len(stage.graphs))


def _plain_seconds(stage: StageMemory) -> float:
    """Return the stage's seconds for one microbatch without recomputation."""
    return sum(graph.forward_seconds + graph.backward_seconds for graph in stage.graphs)
