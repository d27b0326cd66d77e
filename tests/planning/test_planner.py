"""The planner on the real model's graphs, against trying every plan and every split."""

import dataclasses
import itertools
import random
import re

import pytest

from megasel.config.run import parse_config
from megasel.config.sizes import parse_size
from megasel.errors import UserError
from megasel.planning.builder import StageBuilder
from megasel.planning.parts import ModelGraphs, trace_model
from megasel.planning.planner import HEADROOM, Planner
from megasel.recompute.plan import LayerPlan, Plan
from megasel.recompute.simulator import distinct_plans, simulate
from megasel.recompute.timings import with_times
from tests.ranks import words
from tests.steps import INTERLEAVED, PP2, SELECTIVE, SP, TINY, TP2


def planner_for(flags, ranks=1, budget=None, seed=0):
    config, draw = parse_config(words(TINY + SELECTIVE + flags), ranks), random.Random(seed)
    graphs = trace_model(config, config.tokenizer.vocab_size, "cpu")
    timed = (with_times(g, {name: draw.uniform(1, 9) for name in g.op_names}) for g in graphs)
    return Planner(config, StageBuilder(config, ModelGraphs(*timed), "cpu"), budget)


def test_distinct_plans_cover_every_subset_of_the_ops():
    graph = planner_for("--hidden-dropout 0").graph
    names = graph.op_names[:-1]
    subsets = itertools.chain.from_iterable(itertools.combinations(names, n) for n in range(10))
    everything = {simulate(graph, [LayerPlan.of(subset)])[0] for subset in subsets}
    listed = {(plan.recompute, kept) for plan, kept, _ in distinct_plans(graph)}
    assert listed == {(each.replayed, each.kept_bytes) for each in everything}


def peak_and_pace(planner, plan):
    stages = planner.builder.estimate(plan)
    return max(s.peak_bytes for s in stages), max(s.microbatch_seconds for s in stages)


@pytest.mark.parametrize("seed", range(3))
def test_plans_and_split_together_equal_brute_force(monkeypatch, seed):
    flags = f"{PP2} --num-layers 3 --pipeline-layer-split auto --memory-budget 1 --vocab-size 600"
    planner = planner_for(flags, 2, seed=seed)
    offered = random.Random(seed).sample(list(distinct_plans(planner.graph)), 7)
    monkeypatch.setattr("megasel.planning.planner.distinct_plans", lambda _: offered)
    outcomes = [
        peak_and_pace(planner, Plan(layers, split))
        for layers in itertools.product([plan for plan, _, _ in offered], repeat=3)
        for split in [(1, 2), (2, 1)]
    ]
    peaks, paces = sorted({peak for peak, _ in outcomes}), set()
    for limit in peaks[:: max(1, len(peaks) // 12)]:
        peak, pace = peak_and_pace(planner, planner.within(limit * (1 + HEADROOM) + 0.5).plan())
        assert peak <= limit
        assert pace == pytest.approx(min(t for size, t in outcomes if size <= limit), rel=1e-12)
        paces.add(pace)
    assert len(paces) > 1, "the budgets must matter"


def test_stages_get_their_own_plans_and_none_where_all_fits():
    planner = planner_for(PP2 + "--memory-budget 1", 2)
    plain = planner.builder.estimate(Plan((LayerPlan(),) * 4, (2, 2)))
    first, last = (int(stage.peak_bytes * (1 + HEADROOM)) + 1 for stage in plain)
    assert set(planner.within(first).plan().layers) == {LayerPlan()}
    layers = planner.within(last).plan().layers
    assert any(layer.recompute for layer in layers[:2])
    assert not any(layer.recompute for layer in layers[2:])


def test_layers_with_the_same_plan_stand_together():
    layers = planner_for("--num-layers 24 --activation-budget 0.33").plan().layers
    assert len(list(itertools.groupby(layers))) == len(set(layers)) > 1


def test_the_split_moves_layers_away_from_a_slow_head():
    planner = planner_for(PP2 + "--num-layers 8 --pipeline-layer-split auto", 2)
    graphs = planner.builder.graphs
    slow = dataclasses.replace(graphs.head, backward_seconds=4 * graphs.layer.forward_seconds)
    planner.builder.graphs = dataclasses.replace(graphs, head=slow)
    assert planner.plan().split == (6, 2)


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
    assert planner.builder.estimate(planner.plan())[0].activation_bytes == 4 * 2 * 72 * 32 * 4
    with pytest.raises(UserError, match="cannot be met"):
        planner_for(f"--activation-budget {smallest - 2e-4}").plan()
