"""Planning on the ranks of a running job.

The ranks time the model's ops on their devices. The leader then solves for a plan and broadcasts
it, so that all ranks follow the same one.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from megasel.config.launch import Launch
from megasel.config.run import Config
from megasel.costs.machine import UNTIMED, Machine, Rates
from megasel.costs.parts import ModelGraphs, time_parts
from megasel.device.memory import usable_bytes
from megasel.errors import UserError
from megasel.model.context import ModelContext
from megasel.parallel.mesh import Mesh
from megasel.pipeline.transfers import transfer_seconds
from megasel.planning.job import make_planner, trace_model
from megasel.planning.prediction import Prediction
from megasel.recompute.stopwatch import ROUNDS
from megasel.reporting.reporter import Reporter
from megasel.runspec.saved_schedule import with_saved_pipeline_schedule
from megasel.runspec.spec import RunSpec
from megasel.search.advice import Advisor

# Where op times are only printed, one round to warm up and one to time them are enough.
REPORTING_ROUNDS = 2


class RunPlanner:
    """The plan of a run, which can be solved again while the run goes on.

    Make it before the model, since timing the ops takes memory. Every rank must make the same
    calls, and gets the same predictions.

    One plan serves all batch sizes. `prediction` has that plan with its largest figures at any of
    them, and `current` has its figures at the size that was last given to `resize`.
    """

    def __init__(
        self,
        config: Config,
        context: ModelContext,
        mesh: Mesh,
        launch: Launch,
        auto_config: Config | None = None,
    ) -> None:
        """Trace and time the model, and solve for a plan.

        A resumed run may have its checkpoint's pipeline schedule in `config`, where the command had
        `auto`. `auto_config` then holds the command's flags, whose limit on memory still applies.
        """
        self.config = config
        self._mesh = mesh
        self._has_several_batch_sizes = len(config.microbatch_counts) > 1
        self._microbatches: int | None = None
        device_type = mesh.device.type

        budget = _memory_budget(config, mesh, launch)
        graphs = self._mesh.on_leader(
            lambda: _trace_and_check_budgets(config, context.vocab_size, device_type, budget)
        )
        graphs = _with_op_times(graphs, config, context, mesh)
        rates = UNTIMED
        if (auto_config or config).parallel.pipeline_schedule == "auto":
            rates = _with_transfer_time(mesh, context)

        planner = make_planner(config, graphs, device_type, budget, rates)

        def predict() -> Prediction:
            if auto_config is None:
                return planner.predict()
            auto_planner = make_planner(auto_config, graphs, device_type, budget, rates)
            return planner.predict(auto_planner.plan_with_saved_schedule(planner))

        self.prediction: Prediction = self._mesh.on_leader(predict)
        self.current = self.prediction
        self._planner = planner.planner_of(self.prediction.plan)
        self._make_planner = partial(make_planner, config, graphs, device_type, rates=rates)

    def resize(self, microbatches: int) -> bool:
        """Predict for the next iteration's microbatches, and return whether `current` changed."""
        if not self._has_several_batch_sizes or microbatches == self._microbatches:
            return False
        self._microbatches = microbatches
        self._predict_current()
        return True

    def refit(self, budget: int, reserved_bytes: Sequence[float]) -> None:
        """Solve again, so that each stage leaves its `reserved_bytes` of the budget free."""
        planner = self._planner.within(budget)
        split = self.prediction.plan.split
        self.prediction = self._mesh.on_leader(
            lambda: planner.predict(planner.refit(split, reserved_bytes))
        )
        self._predict_current()

    def _predict_current(self) -> None:
        if not self._microbatches:
            self.current = self.prediction
            return
        planner = self._make_planner(self.prediction.memory_budget, microbatches=self._microbatches)
        self.current = self._mesh.on_leader(lambda: planner.predict(self.prediction.plan))


def plan_run(
    spec: RunSpec, context: ModelContext, mesh: Mesh, launch: Launch, reporter: Reporter
) -> RunPlanner:
    """Plan the run. If it can, a resumed run keeps the pipeline schedule that `auto` chose."""
    saved_config = with_saved_pipeline_schedule(spec)
    if saved_config and not (any(saved_config.problems()) or saved_config.batch_size_problems()):
        # The saved schedule may be refused, as under a lower budget that another one can meet.
        with suppress(UserError):
            planner = RunPlanner(saved_config, context, mesh, launch, auto_config=spec.config)
            chosen = planner.prediction.plan.pipeline_text
            reporter.say(f"pipeline: {chosen}, as auto chose before the checkpoint")
            return planner

    planner = RunPlanner(spec.config, context, mesh, launch)
    if saved_config:
        reporter.warn(
            "the checkpoint's pipeline schedule and split do not go with these flags or this "
            "budget, so auto chooses again; from here on the run may round differently"
        )
    if planner.prediction.schedule_explanation:
        reporter.say(f"pipeline: {planner.prediction.schedule_explanation}")
    return planner


def _memory_budget(config: Config, mesh: Mesh, launch: Launch) -> int | None:
    """Return --memory-budget in bytes. `auto` is what the rank with the least memory can use."""
    budget = config.recompute.memory_budget
    if budget == "auto":
        return min(mesh.gather(usable_bytes(mesh.device, launch.local_world_size)))
    return budget


def _trace_and_check_budgets(
    config: Config, vocab_size: int, device_type: str, budget: int | None
) -> ModelGraphs:
    """Trace the model on meta tensors, and refuse a hopeless budget before allocating."""
    graphs = trace_model(config, vocab_size, device_type)
    with Advisor(config, vocab_size, device_type, graphs).on_refusal():
        make_planner(config, graphs, device_type, budget).check_budgets()
    return graphs


def _with_op_times(
    graphs: ModelGraphs, config: Config, context: ModelContext, mesh: Mesh
) -> ModelGraphs:
    """Return the graphs with measured times, on the ranks that take part in the timing.

    The leader needs its tensor and context ranks for that, and with experts its whole stage. On
    GPUs all other ranks take part too, so that they compile their kernels now, and not one stage
    after another.
    """
    data_rank = mesh.replicas.rank // mesh.cp.size
    works_with_leader = mesh.pp.rank == 0 and (data_rank == 0 or config.model.num_experts > 0)
    if not (works_with_leader or mesh.device.type == "cuda"):
        return graphs
    times_decide_plan = config.recompute.mode == "planner" or mesh.pp.size > 1
    rounds = ROUNDS if times_decide_plan else REPORTING_ROUNDS
    return graphs.timed(time_parts(graphs.distinct, context, mesh.device, rounds=rounds))


def _with_transfer_time(mesh: Mesh, context: ModelContext) -> Rates:
    """Return rates with the measured time of a transfer between stages.

    If transfers were free, `auto` would always choose the schedule with the most chunks.
    """
    seconds = transfer_seconds(mesh, context.hidden_shape, context.dtype)
    # On the CPU, a transfer also keeps the rank from computing.
    work_seconds = seconds if mesh.device.type == "cpu" else 0.0
    return Rates(Machine(latency=seconds, transfer_work_seconds=work_seconds))
