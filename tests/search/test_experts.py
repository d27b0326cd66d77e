"""What `megasel plan` says of a mixture of experts, and the search for its layout."""

import json
import math
import re

import pytest

from megasel.cli.main import main
from megasel.config.reading import parse_config
from megasel.costs.hardware import KNOWN
from megasel.planning.target import Target
from megasel.search import advice
from megasel.search.estimates import least_seconds
from megasel.search.ranking import Search
from tests.search.test_ranking import fastest_by_planning_all, start_of

DENSE = (
    "--mock-data --bf16 --num-layers 2 --hidden-size 2048 --num-attention-heads 2 "
    "--seq-length 4096 --vocab-size 8192 --global-batch-size 4 --micro-batch-size 1 "
    "--disable-bias-linear "
)
EXPERTS = DENSE + "--num-experts 8 --moe-ffn-hidden-size 4096 --moe-layer-freq [0,1] "
EP = " --expert-model-parallel-size "
ONE_EXPERT = 2 * 2048 * 4096


@pytest.fixture(scope="module")
def target():
    """Two nodes, so that the ranks' places matter."""
    return Target.of(start_of(EXPERTS, 4).config, 8192, KNOWN["A100"], gpus_per_node=2)


@pytest.fixture
def plan(capsys):
    def answer(flags, status=0):
        assert main(["plan", "--hardware", "A100", *flags.split()]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in flags else out + err

    return answer


def test_the_ranking_is_that_of_planning_every_layout(target):
    start = start_of(EXPERTS + "--context-parallel-size 1 --use-distributed-optimizer", 4)
    best = fastest_by_planning_all(start, target)[:3]
    search = Search(start, target)
    assert [each.prediction.step_seconds for each in search.best(start.grids(), 3)] == best
    for grid in start.grids():
        if not grid.problems:
            seconds = search.plan(grid).prediction.step_seconds
            assert least_seconds(grid.config, target) <= seconds, grid.flags


def test_the_expert_sizes_are_searched_unless_they_are_given():
    def sizes(flags):
        start = start_of(flags + " --tensor-model-parallel-size 2", 4)
        configs = [grid.config for grid in start.grids() if not grid.problems]
        return {(config.parallel.ep, config.parallel.etp) for config in configs}

    assert sizes(EXPERTS) == {(1, 1), (2, 1), (4, 1), (1, 2), (2, 2)}
    assert sizes(f"{EXPERTS} {EP} 2") == {(2, 1), (2, 2)}
    assert sizes(f"{EXPERTS} --expert-tensor-parallel-size 2") == {(1, 2), (2, 2)}
    assert sizes(DENSE) == {(1, 2)}


def test_expert_parallelism_trades_the_traffic_of_weights_for_that_of_tokens(target):
    def seconds_by_kind(ep):
        return (
            target.planner(parse_config(f"{EXPERTS}{EP}{ep}".split(), 4)).predict().seconds_by_kind
        )

    copied, halved, divided = map(seconds_by_kind, (1, 2, 4))
    assert 0 == copied["expert"] < halved["expert"] < divided["expert"]
    assert copied["data"] > divided["data"]
    # Each rank updates 8, 4 and 2 experts.
    four_experts = 4 * ONE_EXPERT * 4 / target.machine.update_bandwidth
    assert copied["optimizer"] - halved["optimizer"] == pytest.approx(four_experts)
    assert halved["optimizer"] - divided["optimizer"] == pytest.approx(four_experts / 2)


def test_the_answer_describes_the_experts(plan):
    answer = plan(f"{EXPERTS} {EP} 2 --json")
    assert answer["parameters"] - answer["active_parameters"] == 6 * ONE_EXPERT
    assert answer["assumptions"]["world_size"]["value"] == 2

    fixed = "--world-size 2 --search --tensor-model-parallel-size 1 --context-parallel-size 1"
    text = plan(f"{EXPERTS} {fixed}")
    assert re.search(r"DP +EP +ETP +micro", text)
    assert re.search(r"moe\.route .* save under every plan", text)
    assert not re.search(r"\bEP\b|expert", plan(f"{DENSE} {fixed}"))


def test_a_larger_expert_parallel_size_is_advised(target, monkeypatch):
    monkeypatch.setattr(advice, "_layer_remedies", lambda _: ())
    monkeypatch.setattr(advice, "MAX_SECONDS", math.inf)

    def advisor(ep):
        config = parse_config(f"{EXPERTS}{EP}{ep}".split(), 2)
        return advice.Advisor(config, 8192, "cuda", target.traced(config))

    halved = advisor(2)
    assert advisor(1).remedies["--expert-model-parallel-size 2"] == halved.smallest_budget
    assert "--expert-model-parallel-size 4 on 4 ranks" in halved.remedies_text()


def test_a_plan_file_is_for_one_shape_of_experts(plan, tmp_path):
    path = tmp_path / "plan.json"
    plan(f"{EXPERTS} --save-recompute-plan {path}")
    reading = f" --recompute-plan {path}"
    assert "This run fits" in plan(f"{EXPERTS} {EP} 2 --moe-layer-freq [0]+[1] {reading}")
    assert "--moe-router-topk 2 (now 3)" in plan(f"{EXPERTS} --moe-router-topk 3 {reading}", 2)
    assert "made for a model with experts" in plan(DENSE + reading, 2)
