"""Advice is followed as a user would type it, and its figure is checked by the whole planner."""

import math
import re

import pytest

from megasel.config.reading import parse_config
from megasel.errors import UserError
from megasel.planning.job import make_planner, trace_model
from megasel.search import advice
from megasel.search.advice import Advisor
from megasel.sizes import parse_size
from tests.checkpoint.runs import refusal

VOCAB = 128
COMMON = f"--mock-data --vocab-size {VOCAB} --memory-budget 1 --distributed-backend gloo "
WEIGHTS = COMMON + "--hidden-size 512 --seq-length 8 --micro-batch-size 1 --global-batch-size 2"
ACTIVATIONS = COMMON + "--hidden-size 32 --num-layers 8 --seq-length 64 --micro-batch-size 16 "
PP2 = "--pipeline-model-parallel-size 2 "
MODES = ("uniform", "none")


@pytest.fixture(autouse=True)
def _try_every_remedy(monkeypatch):
    monkeypatch.setattr(advice, "MAX_SECONDS", math.inf)


def planner_for(flags, ranks, budget=None):
    config = parse_config(flags.split(), ranks)
    return make_planner(config, trace_model(config, VOCAB, "cpu"), "cpu", budget)


def smallest_budget(flags, ranks=1):
    return planner_for(flags, ranks, budget=1).smallest_budget().bytes


@pytest.mark.quick
def test_bf16_is_not_advised_where_it_would_raise_the_minimum():
    message = refusal(WEIGHTS)
    smallest = parse_size(re.search(r"smallest that fits is (\S+),", message)[1])
    assert smallest_budget(f"{WEIGHTS} --bf16") > smallest
    assert "--bf16" not in message
    size = re.search(r"--tensor-model-parallel-size 2 on 2 ranks \((\S+)\)", message)[1]
    halved = smallest_budget(f"{WEIGHTS} --tensor-model-parallel-size 2", 2)
    assert halved <= parse_size(size) <= 1.01 * halved < 0.6 * smallest


def test_each_remedy_gains_what_it_says_and_keeps_the_batch():
    flags = f"{ACTIVATIONS} {PP2} --global-batch-size 640"
    advisor = Advisor(parse_config(flags.split(), 4), VOCAB, "cpu")
    assert {"--bf16", "--micro-batch-size 1", "--tensor-model-parallel-size 2"} <= {
        *advisor.remedies
    }
    for remedy, size in advisor.remedies.items():
        assert size == smallest_budget(f"{flags} {remedy}", 4) < advisor.smallest_budget, remedy
    changes = dict(advice.valid_remedies(parse_config(ACTIVATIONS.split())))
    assert "--micro-batch-size 1 with --global-batch-size 16" in changes
    assert {changed.global_batch_size for changed in changes.values()} == {16}


@pytest.mark.parametrize("layers", [1, 4])
def test_uniform_is_advised_only_where_it_keeps_less(layers):
    flags = f"--mock-data --vocab-size {VOCAB} --seq-length 16 --num-layers {layers} "
    with pytest.raises(UserError, match="cannot be met") as error:
        planner_for(flags + "--activation-budget 0.001", 1).plan()
    advised = re.search(r"uniform keeps (\S+)", str(error.value))
    assert bool(advised) == (layers > 1)
    if advised:
        planners = [planner_for(f"{flags} --recompute-granularity {mode}", 1) for mode in MODES]
        less, whole = (p.predict().activation_bytes[0] for p in planners)
        assert float(advised[1]) == pytest.approx(less / whole, rel=0.01)
