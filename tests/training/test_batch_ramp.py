"""Runs whose batch grows: what they compute, how they resume, and what they hold."""

import pytest

from megasel.config.reading import parse_config
from megasel.planning.job import make_planner, trace_model
from megasel.recompute.solver import HEADROOM
from tests.checkpoint.runs import (
    MOCK,
    assert_same_run,
    history,
    into,
    message_of,
    succeeded,
    train,
    train_each,
)
from tests.ranks import warnings_in
from tests.steps import INTERLEAVED, SHARDED, TINY

SHAPE = MOCK + "--num-layers 4 --micro-batch-size 1 --fp64 --train-iters 5 --lr-decay-samples 40 "
SHAPE += "--lr-warmup-iters 0 --eval-iters 1 --eval-interval 2 "
RAMP = SHAPE + "--global-batch-size 6 --rampup-batch-size 2 2 8 "
SIZES = [2, 2, 4, 6, 6]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ramp")
    return train(RAMP + into(folder) + "--log-interval 3 --log-throughput")


@pytest.mark.quick
def test_a_ramp_is_a_run_resumed_at_each_of_its_sizes(unbroken, tmp_path):
    for size, last in [(2, 2), (4, 3), (6, 5)]:
        train(f"{SHAPE} {into(tmp_path)} --global-batch-size {size} --exit-interval {last}")
    for key in ("consumed_samples", "loss", "grad_norm", "lr"):
        assert unbroken.column(key) == [row[key] for row in history(tmp_path)]
    # Evaluation has the final batch size throughout.
    valid = [row["valid_loss"] for row in history(tmp_path) if row["valid_loss"]]
    assert unbroken.column("valid_loss")[1:] == valid[1:]
    assert unbroken.column("valid_loss")[0] != valid[0]


@pytest.mark.quick
def test_the_logs_follow_the_size(unbroken):
    assert unbroken.column("batch_size") == SIZES
    rows = unbroken.metrics
    tokens = [row["tokens_per_second"] * row["step_seconds"] for row in rows]
    assert tokens == pytest.approx([8 * size for size in SIZES])
    flops = [row["tflops"] * row["step_seconds"] / row["batch_size"] for row in rows]
    assert flops == pytest.approx([flops[0]] * 5)
    assert "global batch size:     4" in unbroken.output
    assert "microbatches per rank: 2 to 6" in unbroken.output


def test_a_ramp_resumes_exactly_under_any_layout(unbroken, tmp_path):
    jobs = []
    for name, layout in {"pipeline": INTERLEAVED, "data": SHARDED}.items():
        jobs.append(RAMP + layout + into(tmp_path / f"{name}-unbroken"))
        jobs += [RAMP + layout + into(tmp_path / name) + "--exit-interval 3"] * 2
    # Two ranks cannot share a batch of 3, which only a run that is past it may name.
    odd = f"{SHAPE} --global-batch-size 6 --step-batch-size-schedule 0:3 64:6 --load {tmp_path}"
    jobs += [f"{odd}/data --ckpt-step 3", f"{odd}/new --save {tmp_path}/new"]
    *runs, past, refused = train_each(2, jobs)
    for run in map(succeeded, runs):
        assert not warnings_in(run.output)
    for name, run in (("pipeline", runs[0]), ("data", runs[3])):
        assert_same_run(tmp_path / name, tmp_path / f"{name}-unbroken")
        for key in ("loss", "grad_norm", "valid_loss"):
            assert run.column(key) == pytest.approx(unbroken.column(key), rel=1e-9)
    assert succeeded(past).column("loss") == runs[3].column("loss")[3:]
    assert "--rampup-batch-size was 2 2 8 and is now unset" in past.output
    assert "size 3 must be a multiple" in message_of(refused)


def test_the_budget_and_the_prediction_hold_at_every_size():
    """Three microbatches make one long round, which holds more than two rounds of two."""
    flags = f"{TINY} {INTERLEAVED} --train-iters 6 --log-memory-interval 1000"
    ramp = " --step-batch-size-schedule 0:2 576:6 1008:8"
    config = parse_config(flags.split(), 2)
    last_alone = make_planner(config, trace_model(config, 101, "cpu"), "cpu").predict()
    budget = int(max(last_alone.peak_bytes) * (1 + 2 * HEADROOM))
    jobs = [f"{flags} {ramp} --memory-budget {n}" for n in (budget, 10 * budget)]
    held, free = map(succeeded, train_each(2, jobs, isolated=True))
    assert held.column("batch_size") == [2, 2, 2, 2, 6, 8]
    assert max(map(max, held.column("peak_bytes"))) <= budget < max(free.column("peak_bytes")[4])
    assert held.column("loss") == free.column("loss")
    for row in held.metrics[1:] + free.metrics[1:]:
        assert row["peak_bytes"] == pytest.approx(row["predicted_peak_bytes"], rel=0.01)
    assert free.column("activation_bytes")[5] == last_alone.activation_bytes
