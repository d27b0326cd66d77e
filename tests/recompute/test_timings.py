"""Timing ops. A stall while they are timed must not choose the plan."""

import random
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from megasel.config.reading import parse_config
from megasel.model.norms import Norm
from megasel.planning.job import make_planner, trace_model
from megasel.recompute.stopwatch import Stopwatch
from megasel.recompute.tape import Part
from megasel.recompute.tape.timing import time_ops, with_times, without_stalls
from tests.ranks import pretrain, words
from tests.steps import SELECTIVE, TINY

FLAGS = TINY + SELECTIVE + "--hidden-size 512 --seq-length 512 --activation-budget 0.65"
# Microseconds, from an idle machine.
QUIET = {
    "attn.norm": 273,
    "attn.qkv": 19621,
    "attn.core": 14930,
    "attn.proj": 7490,
    "attn.mask": 491,
    "attn.residual": 522,
    "mlp.norm": 241,
    "mlp.fc1": 27314,
    "mlp.act": 1372,
    "mlp.fc2": 26904,
    "mlp.mask": 499,
    "mlp.residual": 499,
}
POINTWISE = ["attn.norm", "mlp.norm", "mlp.act", "attn.mask", "mlp.mask", "attn.residual"]


@pytest.fixture(scope="module")
def graphs():
    return trace_model(parse_config(words(FLAGS)), 101, "cpu")


def recomputed_flops(graphs, seconds):
    config = parse_config(words(FLAGS))
    timed = graphs.map(lambda name, graph: with_times(graph, seconds) if name == 0 else graph)
    plan = make_planner(config, timed, "cpu").plan()
    ops = graphs.layers[0].ops
    return sum(op.work.flops for layer in plan.layers for op in ops if op.name in layer.recompute)


def test_quiet_times_stay_but_twins_share_the_better(graphs):
    seconds, stalls = without_stalls(graphs.layers[0], QUIET)
    assert not stalls
    assert seconds == QUIET | {"attn.norm": 241, "mlp.mask": 491, "attn.residual": 499}


def test_a_slow_tanh_is_no_stall(graphs):
    seconds, stalls = without_stalls(graphs.layers[0], QUIET | {"mlp.act": 7400})
    assert (seconds["mlp.act"], stalls) == (7400, [])


def test_a_stalled_twin_is_named(graphs):
    seconds, stalls = without_stalls(graphs.layers[0], QUIET | {"attn.norm": 12_000})
    assert seconds["attn.norm"] == 241
    assert stalls == [("attn.norm", 12_000, 241)]


def test_no_stalls_make_the_plan_recompute_a_matmul_that_it_need_not(graphs):
    assert recomputed_flops(graphs, QUIET) == 0
    misled = 0
    for seed in range(20):
        draw = random.Random(seed)
        stalled = draw.sample(POINTWISE, draw.randint(1, 5))
        noisy = QUIET | {name: QUIET[name] + draw.uniform(10_000, 80_000) for name in stalled}
        misled += recomputed_flops(graphs, noisy) > 0
        seconds, stalls = without_stalls(graphs.layers[0], noisy)
        assert recomputed_flops(graphs, seconds) == 0, stalled
        assert {stall.op for stall in stalls} == set(stalled)
    assert misled > 10


def stall_every_norm():
    def forward(norm, x, original=Norm.forward):
        time.sleep(0.03 * (not x.is_meta))
        return original(norm, x)

    Norm.forward = forward


def test_a_run_warns_of_a_stall():
    flags = TINY + SELECTIVE + "--num-layers 1 --global-batch-size 2 --train-iters 1"
    output = pretrain(flags, prepare=stall_every_norm).output
    assert "warning: attn.norm was timed at" in output
    assert "Is the machine busy?" in output


@pytest.mark.quick
def test_backward_is_timed_through_every_output_that_has_a_gradient():
    module = nn.ParameterDict({"first": torch.ones(4), "second": torch.ones(4)})
    reached = []
    for name, weight in module.items():
        weight.register_hook(lambda _, name=name: reached.append(name))

    def three_outputs(x):
        return x * module["first"], x > 0, x * module["second"]

    def run(tape, x):
        first, is_positive, second = tape.op("split", three_outputs, x)
        return tape.op("join", torch.where, is_positive, first, second)

    stopwatch = Stopwatch(torch.device("cpu"))
    time_ops(Part(module, run, lambda: torch.ones(4)), stopwatch)
    laps = {name: len(seconds) for name, seconds in stopwatch.laps().items()}
    assert laps == {"split": 2, "join": 2, "split backward": 1, "join backward": 1}
    assert sorted(reached) == ["first", "second"]


def test_an_op_is_timed_on_the_indices_that_it_really_gets():
    def run(tape, x):
        index = tape.op("index", lambda x: torch.zeros_like(x, dtype=torch.int64), x)
        return tape.op("gather", lambda x, index: x.gather(1, index), x, index)

    part = SimpleNamespace(module=torch.nn.Module(), run=run, new_input=lambda: torch.ones(4, 1))
    stopwatch = Stopwatch(torch.device("cpu"))
    time_ops(part, stopwatch)
    assert set(stopwatch.laps()) == {"index", "gather", "gather backward"}
