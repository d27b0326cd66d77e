"""The memory budget holds by measurement, against memory that the planner cannot know."""

import json
import re
from functools import cache, partial

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megasel.parallel.vocabulary import VocabParallelTable
from megasel.planning.prediction import MissedMemory
from megasel.training.checkpoints import Checkpoints
from megasel.training.optimizer import Optimizer
from megasel.training.trainer import Trainer
from tests.ranks import pretrain, warnings_in
from tests.steps import PP2, SELECTIVE, TINY

MEBIBYTE = 1 << 20
# It peaks at 8.3 MiB without recomputation, and at 3.4 MiB on the leanest plan.
FLAGS = TINY + "--num-layers 8 --seq-length 64 --micro-batch-size 6 --global-batch-size 12 "
FLAGS += "--train-iters 8 --log-memory-interval 1000 "
BUDGET = 7 * MEBIBYTE
BUDGETED = f"{FLAGS} {SELECTIVE} --memory-budget {BUDGET} "
held = []


def hold(owner, method, size, calls, rank=0, keep=True):
    """Allocate `size` bytes at the end of those `calls` of a method, counted from 1."""
    seen, original = [], getattr(owner, method)

    def holding(*args, **options):
        result = original(*args, **options)
        seen.append(None)
        if len(seen) in calls and torch.distributed.get_rank() == rank:
            held.append(torch.empty(size, dtype=torch.uint8))
            if not keep:
                held.pop()
        return result

    setattr(owner, method, holding)


@cache
def plain_losses(layout="", ranks=1):
    return pretrain(FLAGS + layout, ranks).column("loss")


def peaks(run, stage=0):
    return [row["peak_bytes"][stage] for row in run.metrics]


@pytest.mark.quick
def test_a_tensor_held_from_the_first_optimizer_step_on(tmp_path):
    flags = f"{BUDGETED} --save-recompute-plan {tmp_path}/plan.json --tensorboard-dir {tmp_path}"
    run = pretrain(flags, prepare=partial(hold, Optimizer, "step", 2 * MEBIBYTE, [1]))
    assert max(peaks(run)) <= BUDGET
    assert min(peaks(run)[3:]) >= 0.9 * BUDGET
    assert run.column("loss") == plain_losses()
    assert "memory above the prediction, by stage: 2.0 MiB" in run.output
    assert not warnings_in(run.output)

    last = run.metrics[-1]
    assert last["activation_bytes"] > run.metrics[0]["activation_bytes"]
    assert last["predicted_peak_bytes"][0] == pytest.approx(peaks(run)[-1] - 2 * MEBIBYTE, rel=0.01)
    saved = pretrain(f"{FLAGS} --train-iters 1 --recompute-plan {tmp_path}/plan.json")
    assert saved.metrics[0]["activation_bytes"] == last["activation_bytes"]
    events = EventAccumulator(str(tmp_path), {"images": 0}).Reload()
    assert [text.step for text in events.Tensors("recompute/plan/text_summary")] == [0, 2, 3]
    assert [image.step for image in events.Images("memory/timeline")] == [2, 3, 4]
    assert {point.value for point in events.Scalars("memory/budget-bytes")} == {BUDGET}


def hold_and_trust_the_prediction():
    hold(Optimizer, "step", 2 * MEBIBYTE, [1])
    MissedMemory.bytes = 0


def test_if_missed_memory_is_ignored_that_tensor_breaks_the_budget_and_is_reported():
    run = pretrain(BUDGETED, prepare=hold_and_trust_the_prediction)
    assert peaks(run)[3] > 1.2 * BUDGET
    warnings = re.findall(r"warning: iteration 4 took .* over --memory-budget 7.0 MiB", run.output)
    assert len(warnings) == 2, "once when it happens, and once in the summary"


def with_a_workspace_in_the_loss():
    def cross_entropy(table, logits, *rest, original=VocabParallelTable.cross_entropy):
        _workspace = torch.empty(0 if logits.is_meta else 3 * MEBIBYTE // 2, dtype=torch.uint8)
        return original(table, logits, *rest)

    VocabParallelTable.cross_entropy = cross_entropy


def test_a_workspace_that_the_leanest_plans_peak_hides():
    run = pretrain(BUDGETED, prepare=with_a_workspace_in_the_loss)
    missed = [row["peak_bytes"][0] - row["predicted_peak_bytes"][0] for row in run.metrics]
    assert missed[1] < missed[3] - 0.04 * BUDGET, "the leanest plan alone would mislead"
    assert 0.9 * BUDGET <= peaks(run)[3] <= max(peaks(run)) <= BUDGET


def test_a_job_that_exits_reports_the_plan_that_it_ran():
    output = pretrain(BUDGETED + "--exit-interval 2").output
    assert "moving" not in output
    assert "recomputation adds" in output


def test_each_stage_makes_room_only_for_its_own_missed_memory():
    flags = f"{FLAGS} {PP2} {SELECTIVE} --memory-budget {4 * MEBIBYTE}"
    prepare = partial(hold, Optimizer, "step", MEBIBYTE, [1], rank=1)
    run = pretrain(flags, 2, prepare=prepare)
    assert re.search(r"by stage: \d+ B, 1.0 MiB", run.output)
    for stage in (0, 1):
        assert 0.9 * 4 * MEBIBYTE <= peaks(run, stage)[-1] <= max(peaks(run, stage)) <= 4 * MEBIBYTE
    assert run.column("loss") == plain_losses(PP2, 2)


@pytest.mark.parametrize(
    ("flags", "holding", "after"),
    [
        ("", (Optimizer, "step", MEBIBYTE, [5]), "iteration 5"),
        ("", (Optimizer, "step", 300_000, range(1, 9)), "iteration 4"),
        ("--eval-iters 1 --eval-interval 4", (Trainer, "evaluate", MEBIBYTE, [1]), "evaluation"),
        ("--save run --save-interval 4", (Checkpoints, "save", MEBIBYTE, [1]), "saving"),
    ],
    ids=["a jump", "a leak", "evaluation", "saving"],
)
def test_the_plan_tightens_before_later_growth_reaches_the_budget(flags, holding, after):
    run = pretrain(BUDGETED + flags, prepare=partial(hold, *holding))
    assert f"after {after} memory is tight, so moving to a leaner plan" in run.output
    assert 0.9 * BUDGET <= peaks(run)[-1] <= max(peaks(run)) <= BUDGET
    assert run.metrics[-1]["activation_bytes"] < run.metrics[3]["activation_bytes"]
    assert run.column("loss") == plain_losses()


def test_an_evaluation_over_the_budget_is_reported_and_tightens_the_plan_once():
    prepare = partial(hold, Trainer, "evaluate", BUDGET, range(1, 9), keep=False)
    run = pretrain(BUDGETED + "--eval-iters 1 --eval-interval 4 --train-iters 13", prepare=prepare)
    assert "warning: evaluation took" in run.output
    assert run.output.count("memory is tight") == 1


@pytest.mark.parametrize(
    ("holding", "phase"),
    [((Trainer, "initialize"), "start-up"), ((Optimizer, "step"), "iteration 1")],
)
def test_what_no_plan_can_make_room_for_is_reported_and_the_run_goes_on(holding, phase):
    run = pretrain(BUDGETED, prepare=partial(hold, *holding, BUDGET, [1]))
    assert f"warning: {phase} took" in run.output
    assert re.search(r"would help.* --micro-batch-size 1 [^;]*\([\d.]+MiB\)", run.output)
    assert run.metrics[-1]["activation_bytes"] == run.metrics[0]["activation_bytes"]
    assert "moving" not in run.output
    assert run.column("loss") == plain_losses()


def test_an_activation_budget_holds_from_the_first_iteration(tmp_path):
    run = pretrain(f"{BUDGETED} --activation-budget 0.3 --save-recompute-plan {tmp_path}/plan")
    everything = pretrain(FLAGS + "--train-iters 1").metrics[0]["activation_bytes"][0]
    assert 0.25 < max(run.column("activation_bytes"))[0] / everything <= 0.3
    assert json.loads((tmp_path / "plan").read_text())["layers"]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (
            2,
            "--num-layers 2 --hidden-size 64 --seq-length 32 --vocab-size 20000 --bf16 "
            "--micro-batch-size 1 --global-batch-size 4 --use-distributed-optimizer "
            "--untie-embeddings-and-output-weights",
        ),
        (1, "--num-layers 1 --seq-length 512 --global-batch-size 2 --attention-backend unfused"),
    ],
    ids=["untied and sharded", "profiling unfused attention"],
)
def test_the_smallest_budget_that_is_offered_holds(ranks, flags):
    flags = f"{TINY} {flags} {SELECTIVE} --train-iters 3 --memory-budget "
    refusal = pretrain(flags + "1KiB", ranks, check=False).output
    run = pretrain(flags + re.search(r"smallest that fits is (\S+),", refusal)[1], ranks)
    assert "over --memory-budget" not in run.output
    assert max(peaks(run)) <= run.metrics[0]["memory_budget_bytes"]
