"""A chosen plan with everything that reports say about it."""

from dataclasses import dataclass

from megasel.config.run import Config
from megasel.planning.estimate import StageEstimate, finish_times
from megasel.planning.parts import ModelGraphs
from megasel.planning.planner import Planner, plan_shape
from megasel.recompute.plan import LayerPlan, Plan
from megasel.recompute.plan_file import write_plan


@dataclass(frozen=True)
class Outlook:
    plan: Plan
    graphs: ModelGraphs
    memory_budget: int | None
    stages: list[StageEstimate]
    # The same split with nothing recomputed.
    baseline: list[StageEstimate]
    # How much longer the forward and backward passes take than the baseline's.
    slowdown: float


def make_outlook(planner: Planner, plan: Plan) -> Outlook:
    builder = planner.builder
    stages = builder.estimate(plan)
    baseline = builder.estimate(Plan((LayerPlan(),) * len(plan.layers), plan.split))
    planned, plain = (max(finish_times(each, builder.orders)) for each in (stages, baseline))
    return Outlook(
        plan, builder.graphs, planner.memory_budget, stages, baseline, planned / plain - 1
    )


def save_plan(config: Config, outlook: Outlook) -> None:
    """Write the plan, if the flags ask for that."""
    if path := config.recompute.save_recompute_plan:
        write_plan(path, outlook.plan, outlook.graphs.layer.op_names, plan_shape(config))
