"""The search, against planning every layout."""

from dataclasses import replace
from functools import cache
from statistics import median

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megasel.config.reading import parse_config, read_config
from megasel.costs.hardware import KNOWN
from megasel.planning.target import Target
from megasel.search.estimates import Detail, Estimator
from megasel.search.layouts import ParallelLayout
from megasel.search.ranking import Ranked, Search

MODEL = (
    "--mock-data --bf16 --num-layers 4 --hidden-size 4096 --num-attention-heads 2 "
    "--seq-length 4096 --vocab-size 8192 --global-batch-size 4 "
)
# With room to spare; with recomputation in the best layouts; and with few layouts that fit.
BUDGETS = "70GiB", "6500MiB", "4700MiB"


def start_of(flags, ranks):
    return ParallelLayout.of(replace(read_config(flags.split())[0], world_size=ranks))


def complete(start):
    return [each for g in start.grids() for s in g.shardings() for each in s.pipelines()]


@pytest.fixture(scope="module")
def target():
    """Two nodes, so that the ranks' places matter."""
    return Target.of(start_of(MODEL, 4).config, 8192, KNOWN["A100"], gpus_per_node=2)


@cache
def start_within(budget):
    return start_of(f"{MODEL} --memory-budget {budget}", 4)


def fastest_by_planning_all(start, target):
    """The seconds of each grid's best layout, in order. On the way it checks every bound."""
    search, estimator, by_grid = Search(start, target), Estimator(target), {}
    for layout, prediction in filter(None, map(search.plan, complete(start))):
        seconds = prediction.step_seconds
        by_grid[layout.grid] = min(by_grid.get(layout.grid, seconds), seconds)
        bounds = [estimator.of(layout.config, layout.config).lower_bound(Detail.OWN_TRACE)]
        for traced in (layout.larger_stand_in(), layout.smaller_stand_in()):
            bounds.append(estimator.of(layout.config, traced.config).lower_bound(Detail.SIMULATED))
        assert max(bounds) <= seconds * (1 + 1e-9), layout.flags
    return sorted(by_grid.values())


@pytest.mark.parametrize("budget", BUDGETS)
def test_the_ranking_is_that_of_planning_every_layout(target, budget):
    start = start_within(budget)
    best, search = fastest_by_planning_all(start, target)[:3], Search(start, target)
    assert [each.prediction.step_seconds for each in search.best(start.grids(), 3)] == best
    assert search.progress.planned < len(complete(start)) * 0.8
    # A large search goes by its estimates.
    (first,) = Search(start, target, patience=0).best(start.grids(), 1)
    assert first.prediction.step_seconds <= best[0] * 1.02


@pytest.mark.quick
def test_the_ranking_holds_for_a_tiny_model_whose_kernels_wait_for_the_host():
    start = start_of(f"{MODEL} --hidden-size 64 --seq-length 128 --vocab-size 512", 4)
    target = Target.of(start.config, 512, KNOWN["H100"], gpus_per_node=8)
    search = Search(start, target)
    found = [each.prediction.step_seconds for each in search.best(start.grids(), 5)]
    assert found == fastest_by_planning_all(start, target)[:5]
    assert search.progress.planned < len(complete(start)) / 3


def test_only_the_layouts_in_front_have_their_ops_timed(monkeypatch):
    """These timings are twice what the rates say, and 30 us more for each op."""
    start = start_of(f"{MODEL} --global-batch-size 8", 4)
    target = replace(Target.of(start.config, 8192, KNOWN["A100"], gpus_per_node=8), times_ops=True)
    timed = {}

    def op_seconds(work):
        return 2 * target.machine.compute_seconds(work) + 30e-6

    def timed_part(_name, graph):
        ops = tuple(replace(op, seconds=op_seconds(op.work)) for op in graph.ops)
        return replace(graph, ops=ops, backward_seconds=op_seconds(graph.backward_work))

    def time_graphs(self, config):
        traced = self.traced(config)
        return timed.setdefault(traced.head, traced.map(timed_part))

    monkeypatch.setattr(Target, "timed", time_graphs)
    found = [each.prediction.step_seconds for each in Search(start, target).best(start.grids(), 3)]
    count = len(timed)
    planned = filter(None, map(Search(start, target).plan, complete(start)))
    by_grid = {each.layout.grid: each for each in sorted(planned, key=Ranked.key, reverse=True)}
    assert found == sorted(each.prediction.step_seconds for each in by_grid.values())[:3]
    assert count < len(timed)


GIVEN = [
    "--tensor-model-parallel-size 2",
    "--pipeline-model-parallel-size 2",
    "--context-parallel-size 1",
    "--micro-batch-size 2",
    "--sequence-parallel",
    "--use-distributed-optimizer",
    "--data-parallel-sharding-strategy optim_grads_params",
    "--pipeline-schedule v",
    "--num-layers-per-virtual-pipeline-stage 1",
    "--pipeline-layer-split auto",
    "--recompute-granularity full",
    "--mlp-chunks-for-training 16",
    "--rampup-batch-size 12 12 480",
    "--group-query-attention --num-query-groups 1",
]


@settings(max_examples=30)
@given(
    st.lists(st.sampled_from(GIVEN), max_size=3, unique=True),
    st.sampled_from([1, 2, 3, 4, 6, 8]),
    st.integers(1, 8),
    st.sampled_from([1, 4, 6]),
    st.randoms(use_true_random=False),
)
def test_the_trainer_accepts_a_layouts_flags_and_the_users_stay(fixed, ranks, layers, heads, rng):
    flags = f"--num-layers {layers} --num-attention-heads {heads} --hidden-size 48 --seq-length 36"
    flags += f" --global-batch-size 24 --mock-data --vocab-size 99 {' '.join(fixed)}"
    typed, layouts = read_config(flags.split())[1].values, complete(start_of(flags, ranks))
    for layout in rng.sample(layouts, min(8, len(layouts))):
        argv = [*flags.split(), *layout.flags]
        as_typed = {"given": layout.config.given, "in_command": layout.config.in_command}
        assert replace(parse_config(argv, ranks), **as_typed) == layout.config
        assert typed.items() <= read_config(argv)[1].values.items()


@pytest.mark.quick
def test_every_kind_of_layout_is_tried():
    configs = [layout.config for layout in complete(start_of(MODEL, 4))]
    sizes = {(c.parallel.tp, c.parallel.cp, c.parallel.pp, c.dp) for c in configs}
    assert sizes == {
        *[(1, 1, 1, 4), (1, 1, 2, 2), (1, 1, 4, 1), (1, 2, 1, 2), (1, 2, 2, 1)],
        *[(2, 1, 1, 2), (2, 1, 2, 1)],
    }
    assert {c.run.micro_batch_size for c in configs} == {1, 2, 4}
    assert {c.zero_stage for c in configs} == {0, 1, 2, 3}
    schedules = {(c.parallel.schedule, c.chunks_per_stage) for c in configs}
    assert schedules >= {("1f1b", 1), ("1f1b", 2), ("zero-bubble", 1), ("v", 2)}


def test_the_closest_estimate_is_near_the_planned_step(target):
    """A search drops layouts by their estimates, so those must follow the planner."""
    start = start_within("6500MiB")
    search = Search(start, target)
    estimator = Estimator(target)
    errors = []
    for layout, prediction in filter(None, map(search.plan, complete(start)[::3])):
        estimate = estimator.of(layout.config, layout.config).seconds(Detail.OWN_TRACE)
        errors.append(abs(estimate / prediction.step_seconds - 1))
    assert len(errors) > 10
    assert median(errors) < 0.02
