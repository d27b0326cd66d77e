"""`--pipeline-schedule auto`: planning under each schedule, and taking the fastest that fits."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import inf
from typing import NamedTuple

from megasel.errors import UserError
from megasel.planning.plan_file import interleaved_stages
from megasel.planning.planner import Planner, SmallestBudget, budget_for
from megasel.planning.prediction import Prediction
from megasel.recompute.plan import Plan
from megasel.tables import format_seconds

# Step times that differ by less than this share differ by rounding, and the simpler schedule wins.
TIE = 1e-9
DEFAULT_SCHEDULE = "1f1b"


class _ChosenPlan(NamedTuple):
    """The chosen plan, and the sentence that tells the user why it was chosen."""

    plan: Plan
    explanation: str


@dataclass(frozen=True)
class AutoPlanner(Planner):
    """A planner that also chooses the schedule.

    Its own simulator and split are those of 1f1b, with the chunks that the flags ask for.
    """

    # The schedules by names such as "1f1b x3", simplest first. Each has a planner, or else a text
    # that says why it cannot run. This planner's budgets and solver replace those planners' own.
    schedules: Mapping[str, Planner | str] = field(default_factory=dict)

    def planner_of(self, plan: Plan) -> Planner:
        return next(planner for planner in self._planners.values() if planner.can_run(plan))

    def predict(self, plan: Plan | None = None) -> Prediction:
        if plan:
            return self.planner_of(plan).predict(plan)
        choice = self._choose()
        return replace(self.predict(choice.plan), schedule_explanation=choice.explanation)

    def plan(self) -> Plan:
        return self._choose().plan

    def plan_with_saved_schedule(self, saved: Planner) -> Plan:
        """Return the plan for a resumed run, whose schedule and split are those of `saved`.

        Without --memory-budget, the run's first job was limited to the peak of 1f1b. The same
        limit then holds again.
        """
        is_1f1b = saved.simulator.schedule == self.simulator.schedule
        if not is_1f1b and self._is_limited_by_1f1b and self.recompute.mode == "planner":
            with suppress(UserError):
                default = self._planners[DEFAULT_SCHEDULE]
                limit = _budget_needed(default, default.plan())
                # Other timings may give 1f1b another peak, which must not undo the choice.
                limit = max(limit, saved.smallest_budget().bytes)
                return saved.within(limit).plan()
        return saved.plan()

    def check_budgets(self) -> None:
        """Refuse a budget only if no schedule can meet it."""
        for planner in self._planners.values():
            with suppress(UserError):
                planner.check_budgets()
                return
        super().check_budgets()

    def smallest_budget(self) -> SmallestBudget:
        budgets = [planner.smallest_budget() for planner in self._planners.values()]
        return min(budgets, key=lambda budget: budget.bytes)

    @property
    def _planners(self) -> dict[str, Planner]:
        """The planners of the schedules that can run, with this planner's budgets and solver."""
        return {
            name: replace(
                planner,
                recompute=self.recompute,
                memory_budget=self.memory_budget,
                solver=self.solver,
            )
            for name, planner in self.schedules.items()
            if isinstance(planner, Planner)
        }

    @property
    def _is_limited_by_1f1b(self) -> bool:
        """Whether the peak of 1f1b stands in for a memory budget.

        A user who recomputes is short of memory, so a faster schedule must not take more of it.
        """
        return self.memory_budget is None and self.recompute.mode != "none"

    def _choose(self) -> _ChosenPlan:
        name = self._schedule_of_plan_file()
        if name is None:
            return self._choose_fastest()
        plan = self._planners[name].plan()
        return _ChosenPlan(
            plan, f"{_announcement(name, plan)}, since the plan file was made for {name}"
        )

    def _schedule_of_plan_file(self) -> str | None:
        """Return the schedule that the plan file was made for, if it runs here and is not 1f1b.

        Under any other schedule, the same plan would take another amount of memory.
        """
        path = self.recompute.recompute_plan
        if not path:
            return None
        saved = self.read_plan_file(path)
        for name, planner in self._planners.items():
            schedule = planner.simulator.schedule
            if name == DEFAULT_SCHEDULE or schedule.name != saved.schedule:
                continue
            if saved.schedule == DEFAULT_SCHEDULE:
                # Only the number of stages tells interleaving from a deeper pipeline.
                if interleaved_stages(path) == schedule.stages and saved.split == planner.split:
                    return name
            elif not saved.split or planner.can_run(saved):
                return name
        return None

    def _choose_fastest(self) -> _ChosenPlan:
        """Plan under each schedule that could win, and return the fastest plan that fits."""
        # What the user is told about each schedule: its step time, or why it has none.
        notes = {name: why if isinstance(why, str) else "" for name, why in self.schedules.items()}
        errors = []
        best_name = ""
        best_plan: Plan | None = None
        best_seconds = inf
        # Where the peak of 1f1b stands in for a budget, this is set once 1f1b has been planned.
        limit: int | None = None

        for name, planner in self._planners.items():
            limited = planner.within(limit) if limit else planner
            # With many chunks, a plan takes seconds to find, so a bound is tried first.
            bound = limited.least_seconds() if best_plan else 0.0
            if bound > best_seconds:
                notes[name] = f"at least {format_seconds(bound)}"
                continue
            try:
                plan = limited.plan()
            except UserError as error:
                errors.append(error)
                notes[name] = "takes more memory than 1f1b" if limit else "does not fit the budget"
                continue
            if self._is_limited_by_1f1b:
                needed = _budget_needed(planner, plan)
                limit = limit or needed
                if needed > limit:
                    notes[name] = "takes more memory than 1f1b"
                    continue
            seconds = planner.simulator.step_seconds(plan)
            notes[name] = format_seconds(seconds)
            if seconds < best_seconds * (1 - TIE):
                best_name = name
                best_plan = plan
                best_seconds = seconds

        if best_plan is None:
            self.check_budgets()
            raise errors[0]
        times = "; ".join(f"{name} {note}" for name, note in notes.items())
        estimates = f"Estimated step, each with its own split and plan: {times}"
        return _ChosenPlan(best_plan, f"{_announcement(best_name, best_plan)}. {estimates}")


def _announcement(name: str, plan: Plan) -> str:
    """Return the words with which every explanation begins."""
    return f"--pipeline-schedule auto chose {name}, with {plan.split_text}"


def _budget_needed(planner: Planner, plan: Plan) -> int:
    """Return the smallest memory budget that `plan` meets."""
    return budget_for(max(planner.simulator.peak_bytes(plan)))
