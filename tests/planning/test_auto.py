"""Choosing the schedule, and recomputing while a stage waits, by the data sheet's times."""

import random
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest.mock import Mock

import pytest

from megasel.config.reading import parse_config
from megasel.costs.hardware import KNOWN
from megasel.costs.machine import Machine, Rates
from megasel.errors import UserError
from megasel.planning.job import make_planner, save_plan
from megasel.planning.target import Target
from megasel.recompute.plan import NO_IDLE_RECOMPUTE, LayerPlan
from megasel.recompute.solver import HEADROOM, Solver
from megasel.reporting.console import Summary
from megasel.reporting.tables import stage_table
from tests.steps import INTERLEAVED, PP2, SHARDED, ZERO2, ZERO3, ZERO_BUBBLE, V

MODEL = (
    f"--mock-data --vocab-size 8192 --bf16 --num-layers 8 --hidden-size 2048 {PP2} "
    "--num-attention-heads 16 --seq-length 2048 --micro-batch-size 8 --global-batch-size 32 "
)
AUTO = " --pipeline-schedule auto "


def config_of(flags, ranks=2):
    return parse_config((MODEL + flags).split(), ranks)


@pytest.fixture(scope="module")
def planner_for():
    target, solver = Target.of(config_of(""), 8192, KNOWN["H100"], gpus_per_node=8), Solver()
    return lambda *flags: replace(target.planner(config_of(*flags)), solver=solver)


def named_schedules(layers, stages):
    """Flags for all that a user could name in the place of auto. Many are invalid."""
    for name, split in product(("1f1b", "zero-bubble", "v"), ("", "--pipeline-layer-split auto")):
        yield f"--pipeline-schedule {name} {split}"
    embedding, loss = (f"--account-for-{end}-in-pipeline-split" for end in ("embedding", "loss"))
    for count, *ends in product(range(2, layers // stages + 3), ("", embedding), ("", loss)):
        yield f"--num-virtual-stages-per-pipeline-rank {count} {' '.join(ends)}"


@pytest.mark.parametrize("seed", range(12))
def test_auto_fits_and_is_never_slower_than_a_named_schedule(planner_for, seed):
    draw = random.Random(seed)
    stages, replicas = draw.choice([2, 2, 3]), draw.choice([1, 2])
    layers, microbatches = draw.randint(stages, 8), draw.choice([1, 2, 3, 4, 5, 6, 12])
    flags = f"--pipeline-model-parallel-size {stages} --num-layers {layers} "
    flags += (
        f"--global-batch-size {8 * replicas * microbatches} {draw.choice(['', SHARDED, ZERO2])}"
    )
    ranks = stages * replicas
    plain = planner_for(flags, ranks)
    smallest, whole = plain.smallest_budget().bytes, max(plain.predict().peak_bytes)
    budget = int(smallest + draw.choice([0.1, 0.6, 1, 3]) * (whole - smallest))
    flags += f" --memory-budget {budget} "
    chosen = planner_for(flags + AUTO, ranks).predict()
    assert max(chosen.peak_bytes) * (1 + HEADROOM) <= budget
    assert f"chose {chosen.plan.schedule}" in chosen.schedule_explanation
    seconds = {}
    for named in named_schedules(layers, stages):
        with suppress(UserError):
            planner = planner_for(flags + named, ranks)
            seconds[named] = planner.predict().step_seconds
            assert planner.least_seconds() <= seconds[named]
    assert chosen.step_seconds <= min(seconds.values()) * (1 + 1e-9), seconds


def test_auto_interleaves_as_far_as_the_flags_and_every_batch_size_allow(planner_for):
    def tried(flags):
        schedules = planner_for(flags + AUTO).schedules
        return [name.removeprefix("1f1b x") for name in schedules if " x" in name]

    assert tried("") == ["2", "4", "5 (counting the embedding and the loss)"]
    assert tried("--pipeline-layer-split auto") == tried("")
    assert tried("--num-layers 7 --account-for-loss-in-pipeline-split") == ["2", "4"]
    assert tried("--num-layers 9 --decoder-last-pipeline-num-layers 3") == ["3"]
    assert not tried("--pipeline-layer-split 4,4")
    assert not tried("--num-virtual-stages-per-pipeline-rank 1")
    assert not tried("--num-layers-per-virtual-pipeline-stage 2")
    assert not tried("--global-batch-size 48 --rampup-batch-size 32 8 400")
    # ZeRO 2 rules the other schedules out, and so leaves the bubble to interleaving.
    assert len(planner_for(AUTO + ZERO2 + "--global-batch-size 64", 4).plan().split) > 2


def test_auto_takes_fewer_chunks_where_transfers_take_the_stages_time(planner_for):
    config, graphs = config_of(AUTO), planner_for(AUTO).simulator.graphs

    def chunks_if_a_transfer_takes(seconds):
        rates = Rates(Machine(transfer_work_seconds=seconds))
        return len(make_planner(config, graphs, "cuda", rates=rates).plan().split)

    assert chunks_if_a_transfer_takes(0) > 2
    assert chunks_if_a_transfer_takes(graphs.layers[0].forward_seconds) == 2


def test_auto_leaves_out_what_cannot_run_and_refuses_only_what_none_can_meet(planner_for):
    chosen = planner_for(AUTO + ZERO2, 4).predict()
    assert "zero-bubble cannot run with these flags; v cannot run" in chosen.schedule_explanation
    planner = planner_for(AUTO + "--memory-budget 1")
    smallest = planner.smallest_budget().bytes
    assert max(planner.within(smallest).predict().peak_bytes) <= smallest
    with pytest.raises(UserError, match="cannot be met"):
        planner.within(int(0.99 * smallest)).plan()


def test_without_a_budget_auto_takes_no_memory_back_from_recomputation(planner_for):
    full = "--recompute-granularity full --pipeline-layer-split 4,4"
    peaks = [max(planner_for(full + s).predict().peak_bytes) for s in (AUTO, "", ZERO_BUBBLE)]
    assert peaks[0] == peaks[1] < peaks[2]


def test_a_resume_stays_within_the_memory_that_auto_allowed(planner_for):
    flags = "--activation-budget 0.8 --pipeline-layer-split 4,4"
    auto, kept = planner_for(flags + AUTO), planner_for(flags + V)
    assert auto.plan_with_saved_schedule(kept) == auto.plan() != kept.plan()


def test_a_plan_file_loads_under_every_schedule_and_auto_takes_its_own(planner_for, tmp_path):
    file = tmp_path / "plan.json"
    for own in (ZERO_BUBBLE, V):
        flags = f"{own} --activation-budget 0.5 --pipeline-layer-split 5,3"
        saved = planner_for(flags).predict()
        save_plan(config_of(f"{flags} --save-recompute-plan {file}"), saved)
        for other in ("", ZERO_BUBBLE, V, AUTO):
            loaded = planner_for(f"{other} --recompute-plan {file}").plan()
            assert loaded.layers == saved.plan.layers
            assert (loaded == saved.plan) == (other in (own, AUTO))


def test_auto_tells_an_interleaved_plan_file_from_that_of_a_deeper_pipeline(planner_for, tmp_path):
    file = tmp_path / "plan.json"

    def choice_for_a_plan_made_with(flags, ranks):
        flags += f" --activation-budget 0.5 --save-recompute-plan {file}"
        saved = planner_for(flags, ranks).predict()
        assert saved.plan.split == (2, 2, 2, 2)
        save_plan(config_of(flags, ranks), saved)
        return planner_for(f"{AUTO} --recompute-plan {file}").predict().schedule_explanation

    interleaved = "--num-virtual-stages-per-pipeline-rank 2"
    assert "the plan file was made for 1f1b x2" in choice_for_a_plan_made_with(interleaved, 2)
    assert "plan file" not in choice_for_a_plan_made_with("--pipeline-model-parallel-size 4", 4)


def test_hidden_recomputation_is_reported_as_such(planner_for):
    def predict(batch):
        flags = f"--activation-budget 0.5 --global-batch-size {batch}"
        planner = planner_for(flags + " --pipeline-layer-split 1,7")
        plan = planner.plan()
        plan = replace(
            plan, layers=(plan.layers[0], *[LayerPlan()] * 7), idle_recompute=NO_IDLE_RECOMPUTE
        )
        return planner.predict(planner.simulator.with_idle_recompute(plan, [1 << 40] * 2))

    # The first stage has so little to do that it waits before each backward pass.
    assert predict(96).idle_recompute_shares == [1, 0]
    assert stage_table(prediction := predict(32)).splitlines()[2].endswith(" 100%")
    summary, sizes = Summary(), {"activation_bytes": [1, 1], "peak_bytes": None}
    summary.write(Mock(**sizes, tokens_per_second=1, step_seconds=1, recompute_seconds=None))
    assert "waits hide all recomputation" in summary.text(prediction, Path())


@pytest.mark.quick
def test_a_wait_hides_recomputation_as_far_as_the_budget_allows(planner_for):
    planner = planner_for("--memory-budget 8GiB")
    plan = planner.plan()
    late = replace(plan, idle_recompute=NO_IDLE_RECOMPUTE)
    unlimited = planner.simulator.with_idle_recompute(late, [1 << 40] * 2)
    never, within, always = map(planner.predict, (late, plan, unlimited))
    assert never.step_seconds > within.step_seconds >= always.step_seconds
    assert max(within.peak_bytes) * (1 + HEADROOM) <= 8 << 30 < max(always.peak_bytes)


def test_no_stage_recomputes_while_idle_under_a_fixed_rule_or_zero_3(planner_for):
    assert planner_for("--activation-budget 0.2" + ZERO2, 4).plan().idle_recompute.passes
    assert not planner_for("--activation-budget 0.2" + ZERO3, 4).plan().idle_recompute.passes
    assert not planner_for("--recompute-granularity full").plan().idle_recompute.passes


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (V + "--num-layers 3", "2 stages need --num-layers 4 or more"),
        (V + "--pipeline-layer-split 7,1", "give each stage 2 layers or more"),
        (V + "--pipeline-layer-split 2,2,4", "each of the 2 stages or 4 chunks"),
        (V + INTERLEAVED, "needs 4 chunks, 2 on each stage, but .* makes 8"),
        (ZERO_BUBBLE + INTERLEAVED, "needs 2 chunks, 1 on each stage"),
        (ZERO_BUBBLE + ZERO2, "take optim, or --pipeline-schedule 1f1b"),
    ],
)
def test_a_refusal_names_what_works(flags, message):
    with pytest.raises(UserError, match=message):
        config_of(flags, 4)
