"""The planner on the real model's graphs, against trying every plan and every split."""

import dataclasses
import itertools
import random
import re
from collections import Counter

import pytest

from megasel.config.reading import parse_config
from megasel.costs.hardware import KNOWN
from megasel.costs.machine import UNTIMED, Machine, Rates
from megasel.errors import UserError
from megasel.pipeline.action import ActionKind
from megasel.pipeline.schedule import Schedule
from megasel.planning.job import make_planner, trace_model
from megasel.recompute.costs import Peak
from megasel.recompute.plan import IdleRecompute, LayerPlan, Plan
from megasel.recompute.solver import HEADROOM, Constraint
from megasel.recompute.tape.timing import with_times
from megasel.sizes import parse_size
from tests.ranks import words
from tests.recompute.test_solver import every_candidate, worst_excess
from tests.steps import INTERLEAVED, LLAMA, PP2, SELECTIVE, SP, TINY, TP2, UNFUSED, ZERO_BUBBLE, V


def planner_for(flags, ranks=1, budget=None, seed=0, rates=UNTIMED):
    config, draw = parse_config(words(TINY + SELECTIVE + flags), ranks), random.Random(seed)
    graphs = trace_model(config, config.tokenizer.vocab_size, "cpu")
    timed = graphs.map(lambda _, g: with_times(g, {op: draw.uniform(1, 9) for op in g.op_names}))
    return make_planner(config, timed, "cpu", budget, rates)


@pytest.mark.parametrize("model", ["", LLAMA + "--bf16", UNFUSED])
@pytest.mark.parametrize("peak", [Peak.KEPT, Peak.BACKWARD])
def test_a_real_layer_is_within_a_percent_of_brute_force(model, peak):
    layer = planner_for(model).simulator.graphs.layers[0]
    assert worst_excess([layer], [Constraint.alone(peak, 1, 0)]) <= 1.01


def peak_and_pace(planner, plan):
    prediction = planner.predict(plan)
    return max(prediction.peak_bytes), max(prediction.microbatch_seconds)


@pytest.mark.parametrize("seed", range(3))
def test_plans_and_split_together_equal_brute_force(monkeypatch, seed):
    flags = f"{PP2} --num-layers 3 --pipeline-layer-split auto --memory-budget 1 --vocab-size 600"
    planner = planner_for(flags, 2, seed=seed)
    plain, *others = every_candidate(planner.simulator.graphs.layers[0])
    offered = [plain, *random.Random(seed).sample(others, 4)]
    offered.sort(key=lambda each: each.seconds)
    for name in ("lean_candidates", "fast_candidates"):
        monkeypatch.setattr(
            f"megasel.recompute.solver.{name}",
            lambda graph, *_: offered if graph.is_layer else every_candidate(graph)[:1],
        )
    outcomes = [
        peak_and_pace(planner, Plan(layers, split))
        for layers in itertools.product([each.plan for each in offered], repeat=3)
        for split in [(1, 2), (2, 1)]
    ]
    peaks, paces = sorted({peak for peak, _ in outcomes}), set()
    for limit in peaks[:: max(1, len(peaks) // 12)]:
        peak, pace = peak_and_pace(planner, planner.within(limit * (1 + HEADROOM) + 0.5).plan())
        assert peak <= limit
        assert pace == pytest.approx(min(t for size, t in outcomes if size <= limit), rel=1e-12)
        paces.add(pace)
    assert len(paces) > 1, "the budgets must matter"


@pytest.mark.parametrize("layout", [PP2, INTERLEAVED, ZERO_BUBBLE, V])
def test_a_shortened_schedule_predicts_what_the_whole_one_does(monkeypatch, layout):
    flags = f"{layout} --pipeline-model-parallel-size 3 --num-layers 12 --global-batch-size 120"
    rates = Rates(dataclasses.replace(Machine.of(KNOWN["A100"], False, 8), latency=2.0), pp=3)
    short = planner_for(flags, 3, rates=rates)
    assert short.simulator.schedule.repeats == 16
    predicted = short.predict()
    rebuilt_layers = Counter(
        (action.chunk, action.microbatch)
        for stage in range(3)
        for action in short.simulator.schedule.actions(stage, predicted.plan.idle_recompute)
        if action.kind == ActionKind.RECOMPUTE
    )
    passes = tuple((*backward, layers) for backward, layers in rebuilt_layers.items())
    early = IdleRecompute(60, passes)
    monkeypatch.setattr(Schedule, "repeats", 0)
    plan = dataclasses.replace(predicted.plan, idle_recompute=early)
    whole = planner_for(flags, 3, rates=rates).predict(plan)
    assert predicted.peak_bytes == whole.peak_bytes
    assert predicted.activation_bytes == whole.activation_bytes
    assert predicted.step_seconds == pytest.approx(whole.step_seconds, rel=0.005)


@pytest.mark.quick
def test_stages_get_their_own_plans_and_none_where_all_fits():
    planner = planner_for(PP2 + "--memory-budget 1", 2)
    plain = planner.predict(Plan((LayerPlan(),) * 4, (2, 2)))
    first, last = (int(peak * (1 + HEADROOM)) + 1 for peak in plain.peak_bytes)
    assert set(planner.within(first).plan().layers) == {LayerPlan()}
    layers = planner.within(last).plan().layers
    assert any(layer.recompute for layer in layers[:2])
    assert not any(layer.recompute for layer in layers[2:])


def test_layers_with_the_same_plan_stand_together():
    layers = planner_for("--num-layers 24 --activation-budget 0.33").plan().layers
    assert len(list(itertools.groupby(layers))) == len(set(layers)) > 1


@pytest.mark.quick
def test_the_split_moves_layers_away_from_a_slow_head():
    planner = planner_for(PP2 + "--num-layers 8 --pipeline-layer-split auto", 2)
    graphs = planner.simulator.graphs
    slow = dataclasses.replace(graphs.head, backward_seconds=4 * graphs.layers[0].forward_seconds)
    simulator = dataclasses.replace(
        planner.simulator, graphs=dataclasses.replace(graphs, head=slow)
    )
    assert dataclasses.replace(planner, simulator=simulator).plan().split == (6, 2)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(1, ""), (2, INTERLEAVED), (4, TP2 + SP + PP2 + "--pipeline-layer-split auto --bf16")],
)
def test_a_refusal_names_the_smallest_memory_budget(ranks, layout):
    planner = planner_for(f"{layout} --memory-budget 1", ranks, budget=1000)
    with pytest.raises(UserError, match="cannot be met") as error:
        planner.plan()
    smallest = parse_size(re.search(r"smallest that fits is (\S+),", str(error.value))[1])
    assert peak_and_pace(planner, planner.within(smallest).plan())[0] <= smallest
    with pytest.raises(UserError, match="cannot be met"):
        planner.within(int(smallest * 0.98)).plan()


def test_a_refusal_names_the_smallest_activation_budget():
    with pytest.raises(UserError) as error:
        planner_for("--activation-budget 0.01").plan()
    smallest = float(re.search(r"smallest that fits is ([\d.]+\d)", str(error.value))[1])
    planner = planner_for(f"--activation-budget {smallest}")
    assert planner.predict().activation_bytes == [4 * 2 * 72 * 32 * 4]
    with pytest.raises(UserError, match="cannot be met"):
        planner_for(f"--activation-budget {smallest - 2e-4}").plan()
