"""Planning for a run: the leader solves, with its tensor-parallel group's times."""

from collections.abc import Callable, Sequence

from megasel.config.launch import Launch
from megasel.config.run import Config
from megasel.device.memory import usable_bytes
from megasel.model.blueprint import Blueprint
from megasel.parallel.mesh import Mesh
from megasel.planning.advice import Advisor
from megasel.planning.builder import StageBuilder
from megasel.planning.outlook import Outlook, make_outlook
from megasel.planning.parts import time_model, trace_model
from megasel.planning.planner import Planner


class RunPlanner:
    """Every rank makes the same calls, and gets the same `outlook`. Make it before the model."""

    def __init__(self, config: Config, blueprint: Blueprint, mesh: Mesh, launch: Launch) -> None:
        self._mesh, device_type = mesh, mesh.device.type
        budget = config.recompute.memory_budget
        if budget == "auto":
            budget = min(mesh.gather(usable_bytes(mesh.device, launch.local_world_size)))
        with mesh.failing_together():
            if mesh.is_leader:
                graphs = trace_model(config, blueprint.vocab_size, device_type)
                builder = StageBuilder(config, graphs, device_type)
                with Advisor(config, blueprint.vocab_size, device_type, graphs).on_refusal():
                    Planner(config, builder, budget).check_budgets()
        # On GPUs every rank takes part, to compile its kernels now and not one stage after another.
        if device_type == "cuda" or mesh.pp.rank == mesh.dp.rank == 0:
            timings = time_model(blueprint, mesh.device)
        if mesh.is_leader:
            builder.graphs = graphs.timed(timings)
            self._planner = Planner(config, builder, budget)
        self.outlook = self._agree(lambda: make_outlook(self._planner, self._planner.plan()))

    def refit(self, budget: int, missed: Sequence[float]) -> None:
        """Plan again, where each stage holds `missed` bytes more than the model says."""

        def solve() -> Outlook:
            planner = self._planner.within(budget)
            return make_outlook(planner, planner.refit(self.outlook.plan.split, missed))

        self.outlook = self._agree(solve)

    def _agree(self, solve: Callable[[], Outlook]) -> Outlook:
        outlook = None
        with self._mesh.failing_together():
            if self._mesh.is_leader:
                outlook = solve()
        outlook = self._mesh.broadcast(outlook)
        assert outlook is not None
        return outlook
