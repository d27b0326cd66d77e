"""Every schedule gives the same run to rounding, and under one schedule no plan changes a bit."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

from megasel.config.reading import parse_config
from megasel.device.memory import MemoryMeter
from megasel.planning.job import make_planner, trace_model
from megasel.planning.simulator import Simulator
from megasel.recompute.backward import WeightGradients
from megasel.recompute.plan import IdleRecompute
from megasel.recompute.store import FunctionRecipe
from tests.checkpoint.runs import (
    MOCK,
    Job,
    assert_same_run,
    checkpoint,
    copy_run,
    into,
    same_tensors,
    succeeded,
    train_each,
)
from tests.steps import (
    CP2,
    INTERLEAVED,
    LLAMA,
    PIECES,
    PP2,
    SHARDED,
    SP,
    TINY,
    TP2,
    ZERO_BUBBLE,
    Case,
    V,
    identical,
    reader_for,
    take_steps,
    with_trainers,
)

SMALL = f"{TINY} --seq-length 8 --micro-batch-size 1 --global-batch-size 4 --fp64 {PP2}"
FULL = " --recompute-granularity full "


def is_close(one, other):
    pairs = [(one.gradients, other.gradients), (one.weights, other.weights)]
    return one.losses == pytest.approx(other.losses, rel=1e-12) and all(
        torch.allclose(a[name], b[name], rtol=1e-8, atol=1e-12) for a, b in pairs for name in a
    )


def lose_a_weight_gradient(trainer):
    def finish(pending, original=trainer._stage._weight_gradients.finish):
        pending.pop()
        original(pending)

    trainer._stage._weight_gradients.finish = finish


def rebuild_the_first_chunk_early(trainer):
    plan, count = trainer.recompute.plan, trainer.config.microbatches
    early = IdleRecompute(
        count, tuple((0, microbatch, plan.split[0]) for microbatch in range(count))
    )
    trainer.recompute.follow(replace(plan, idle_recompute=early))


def test_two_stages():
    five = f"{SMALL} --num-layers 5"
    llama = f"{five} {LLAMA} --mlp-chunks-for-training 2"
    plain, zero_bubble, v, v_full, uneven, lossy, *llamas = take_steps(
        2,
        [
            five,
            Case(five + ZERO_BUBBLE + FULL, prepare=rebuild_the_first_chunk_early),
            five + V,
            Case(five + V + FULL, prepare=rebuild_the_first_chunk_early),
            f"{five} {V} --pipeline-layer-split 1,4",
            Case(five + V, prepare=lose_a_weight_gradient),
            llama,
            llama + V,
        ],
    )
    assert identical(plain, zero_bubble)
    assert identical(v, v_full)
    assert is_close(plain, v)
    assert is_close(plain, uneven)
    assert is_close(*llamas)
    assert not is_close(plain, lossy)


def test_with_data_tensor_and_context_parallelism():
    early = Case(SMALL + TP2 + SP + V + FULL, prepare=rebuild_the_first_chunk_early)
    cases = [SMALL + SHARDED, SMALL + SHARDED + ZERO_BUBBLE, SMALL + CP2 + SHARDED + V, early]
    plain, zero_bubble, *others = take_steps(4, cases)
    assert identical(plain, zero_bubble)
    assert all(is_close(plain, each) for each in others)


def replays_and_peak(trainer, _case):
    """The replays in each kind of pass, and the measured peak over the predicted one."""
    spans, replays = trainer.spans, Counter()

    def run(recipe, original=FunctionRecipe.run):
        replays[len(spans.recorded)] += 1  # The place of the span that is running.
        return original(recipe)

    with closing(MemoryMeter(trainer.mesh.device)) as meter, reader_for(trainer) as reader:
        watching = patch.object(FunctionRecipe, "run", run)
        with meter.record() as memory, spans.recording(meter.sample), watching:
            trainer.step(reader.read(0))
    planner = make_planner(trainer.config, trace_model(trainer.config, 101, "cpu"), "cpu")
    predicted = planner.predict(trainer.recompute.plan).peak_bytes[trainer.mesh.pp.rank]
    measured = memory.peak_bytes + sum(3 * weight.local.nbytes for weight in trainer.weights)
    kinds = Counter(spans.recorded[place].kind for place in replays.elements())
    return kinds, measured / predicted


def test_each_op_runs_again_only_once_and_the_peak_is_as_predicted():
    flags = f"{TINY} {PP2} {FULL} --untie-embeddings-and-output-weights --num-layers 8"
    early = rebuild_the_first_chunk_early
    cases = [flags, Case(flags + ZERO_BUBBLE, prepare=early), Case(flags + V, prepare=early)]
    *results, pieces = with_trainers(2, replays_and_peak, [*cases, flags + V + PIECES])
    assert [ratio for _, ratio in pieces] == pytest.approx([1, 1], abs=0.01)
    # 4 layers, 4 microbatches, and all of a layer's 12 ops but mlp.fc2 and the last.
    count = 4 * 4 * 10
    assert [[kinds for kinds, _ in stages] for stages in results] == [
        [{"B": count}, {"B": count}],
        [{"R": count}, {"B": count}],
        [{"R": count // 2, "B": count // 2}, {"B": count}],
    ]
    assert [ratio for stages in results for _, ratio in stages] == pytest.approx([1] * 6, abs=0.01)


def preferring(schedule, chunks):
    """Real timings would make the choice a matter of chance."""

    def step_seconds(_simulator, plan):
        return 1 if (plan.schedule, len(plan.split)) == (schedule, chunks) else 2

    return patch.object(Simulator, "step_seconds", step_seconds)


prefers_v, prefers_1f1b = partial(preferring, "v", 4), partial(preferring, "1f1b", 2)
prefers_interleaving = partial(preferring, "1f1b", 4)


def test_a_resume_keeps_what_auto_chose_and_may_take_another_schedule(tmp_path):
    flags = f"{MOCK} {PP2} --num-layers 4 --train-iters 4 --eval-iters 1 --eval-interval 2 "
    auto, unbroken = f"{flags} --pipeline-schedule auto ", tmp_path / "unbroken"
    (whole,) = train_each(2, [Job(auto + into(unbroken) + "--save-interval 2", prefers_v)])
    assert "auto chose v, with the layers split 1,1,1,1" in succeeded(whole).output
    resumed, load = copy_run(unbroken, tmp_path / "resumed", 2), f"--load {checkpoint(unbroken, 2)}"
    jobs = [
        Job(auto + into(resumed), prefers_1f1b),
        Job(f"{auto} {load} --micro-batch-size 1", prefers_1f1b),
        f"{flags} {load} {ZERO_BUBBLE}",
    ]
    kept, other_layout, other_schedule = map(succeeded, train_each(2, jobs))
    assert "v, with the layers split 1,1,1,1, as auto chose before" in kept.output
    assert_same_run(resumed, unbroken)
    assert "auto chose 1f1b" in other_layout.output
    for key, done in (("loss", 2), ("valid_loss", 1)):
        assert other_schedule.column(key) == pytest.approx(whole.column(key)[done:], abs=1e-5)


def test_auto_trains_interleaved_under_a_budget_a_ramp_a_resume_and_a_plan_file(tmp_path):
    flags = f"{TINY} {PP2} --train-iters 6 --step-batch-size-schedule 0:2 576:6 1008:8 "
    auto, file = f"{flags} --pipeline-schedule auto ", tmp_path / "plan.json"
    config = parse_config(f"{flags} {INTERLEAVED}".split(), 2)
    planner = make_planner(config, trace_model(config, 101, "cpu"), "cpu")
    budget = (planner.smallest_budget()[0] + max(planner.predict().peak_bytes)) // 2
    within = f"{auto} --memory-budget {budget} "
    unbroken, resumed, named, filed, plain = (tmp_path / name for name in "abcde")
    # Five microbatches do not divide into the rounds of an interleaved pipeline.
    odd = f"--load {checkpoint(resumed, 6)} --train-iters 7 --global-batch-size 10 "
    odd += "--step-batch-size-schedule 0:10"
    jobs = [
        Job(within + into(unbroken) + f"--save-recompute-plan {file}", prefers_interleaving),
        Job(within + into(resumed) + "--exit-interval 3", prefers_interleaving),
        Job(within + into(resumed), prefers_1f1b),
        Job(auto + into(filed) + f"--recompute-plan {file}", prefers_1f1b),
        flags + INTERLEAVED + into(named),
        flags + into(plain),
        Job(auto + odd, prefers_interleaving),
    ]
    whole, _, kept, from_file, *_, other_batch = map(succeeded, train_each(2, jobs))
    assert "auto chose 1f1b x2, with the layers split 1,1,1,1" in whole.output
    assert "moving half the way to the budget" in whole.output
    assert max(map(max, whole.column("peak_bytes") + kept.column("peak_bytes"))) <= budget
    assert "1f1b, with the layers split 1,1,1,1, as auto chose before" in kept.output
    assert "since the plan file was made for 1f1b x2" in from_file.output
    assert_same_run(resumed, unbroken)
    assert_same_run(filed, unbroken)
    assert same_tensors(checkpoint(named, 6), checkpoint(unbroken, 6))
    assert not same_tensors(checkpoint(plain, 6), checkpoint(unbroken, 6))
    assert "so auto chooses again" in other_batch.output
    assert "1f1b x2" not in other_batch.output


def test_writing_to_a_held_gradient_is_an_error():
    gradients = WeightGradients(lambda weight, grad, inputs: weight.grad.addmm_(grad.t(), inputs))
    weight, grad = torch.nn.Parameter(torch.ones(2, 2)), torch.ones(3, 2)
    with gradients.deferring() as pending:
        gradients(weight, grad, torch.ones(3, 2))
    grad.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        gradients.finish(pending)
