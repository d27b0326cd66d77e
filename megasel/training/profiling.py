"""Planning at the start of a run: the leader solves, with its tensor-parallel group's times."""

from megasel.config.launch import Launch
from megasel.config.run import Config
from megasel.device.memory import usable_bytes
from megasel.model.blueprint import Blueprint
from megasel.parallel.mesh import Mesh
from megasel.planning.builder import StageBuilder
from megasel.planning.outlook import Outlook, make_outlook
from megasel.planning.parts import time_model, trace_model
from megasel.planning.planner import Planner


def plan_run(config: Config, blueprint: Blueprint, mesh: Mesh, launch: Launch) -> Outlook:
    """Every rank calls this, before it allocates its model, and gets the same answer."""
    budget = config.recompute.memory_budget
    device_type = mesh.device.type
    if budget == "auto":
        budget = min(mesh.gather(usable_bytes(mesh.device, launch.local_world_size)))
    with mesh.failing_together():
        if mesh.is_leader:
            graphs = trace_model(config, blueprint.vocab_size, device_type)
            Planner(config, StageBuilder(config, graphs, device_type), budget).check_budgets()
    # On GPUs every rank takes part, to compile its kernels now and not one stage after another.
    if device_type == "cuda" or mesh.pp.rank == mesh.dp.rank == 0:
        timings = time_model(blueprint, mesh.device)
    outlook = None
    with mesh.failing_together():
        if mesh.is_leader:
            builder = StageBuilder(config, graphs.timed(timings), device_type)
            outlook = make_outlook(config, builder, budget)
    outlook = mesh.broadcast(outlook)
    assert outlook is not None
    return outlook
