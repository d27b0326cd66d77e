"""A mixture of experts has the same bits under every plan, and is the same run in any layout."""

import random
from functools import cache

import pytest
import torch

from megasel.config.reading import parse_config
from megasel.planning.job import trace_model
from megasel.recompute.plan import LayerPlan
from tests.experts.models import (
    EP2,
    EP4,
    ETP1,
    EVERYTHING,
    MIXTRAL,
    collapse,
    gpu_style_kernels,
    small_rounds,
)
from tests.parallel.test_layouts import assert_same_run
from tests.ranks import words
from tests.steps import (
    CP2,
    INTERLEAVED,
    PP2,
    SELECTIVE,
    SHARDED,
    SP,
    TINY,
    TP2,
    ZERO2,
    ZERO3,
    ZERO_BUBBLE,
    Case,
    V,
    identical,
    take_steps,
)

BASE = TINY + "--seq-length 24 --init-method-std 0.1 "
LAYOUTS = {
    1: ["--micro-batch-size 1"],
    2: [
        "",
        SHARDED,
        EP2,
        EP2 + ZERO3,
        EP2 + CP2,
        TP2 + SP,
        TP2 + SP + ETP1,
        TP2 + SP + ETP1 + ZERO3,
        TP2 + SP + ETP1 + EP2,
    ],
    4: [
        EP4,
        EP2 + SHARDED,
        EP2 + ZERO2,
        EP2 + ZERO3,
        EP2 + TP2 + SP,
        EP2 + TP2 + SP + ETP1 + SHARDED,
        EP4 + TP2 + SP + ETP1 + CP2,
        # The first stage has only the dense layer.
        EP2 + PP2 + "--pipeline-layer-split 1,3",
        EP2 + INTERLEAVED + SHARDED,
        EP2 + PP2 + ZERO_BUBBLE,
        EP2 + PP2 + V + SHARDED,
    ],
}


@cache
def alone(model, prepare):
    return take_steps(1, [Case(BASE + model + " --fp64", prepare=prepare)])[0]


def assert_same_routing(steps, expected):
    for routing, other in zip(steps.routings, expected.routings, strict=True):
        assert routing.loads.tolist() == other.loads.tolist()
        for name, losses in other.losses.items():
            assert routing.losses[name] == pytest.approx(losses, rel=1e-9)


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_every_layout_gives_the_same_run(ranks):
    flags = BASE + EVERYTHING + " --fp64 "
    cases = [Case(flags + layout, kernels=small_rounds) for layout in LAYOUTS[ranks]]
    for layout, steps in zip(LAYOUTS[ranks], take_steps(ranks, cases), strict=True):
        assert_same_run(steps, alone(EVERYTHING, None), layout)
        assert_same_routing(steps, alone(EVERYTHING, None))


@pytest.mark.quick
def test_gated_experts_are_sliced_and_divided():
    layouts = [EP2, TP2 + SP]
    cases = [Case(BASE + MIXTRAL + " --fp64 " + layout) for layout in layouts]
    for layout, steps in zip(layouts, take_steps(2, cases), strict=True):
        assert_same_run(steps, alone(MIXTRAL, None), layout)


def test_ranks_without_any_tokens_are_an_ordinary_case():
    model = EVERYTHING + "--moe-router-topk 2"
    layouts = [EP4, EP2 + TP2 + SP + SHARDED]
    cases = [
        Case(BASE + model + " --fp64" + layout, prepare=collapse, kernels=small_rounds)
        for layout in layouts
    ]
    for layout, steps in zip(layouts, take_steps(4, cases), strict=True):
        assert not steps.routings[0].loads[:, 2:].any()
        assert_same_run(steps, alone(model, collapse), layout)


def test_aux_loss_depends_on_the_microbatch_and_global_aux_loss_does_not_on_the_ranks():
    flags = BASE + MIXTRAL + " --fp64 --moe-router-load-balancing-type "
    own = [flags + "aux_loss --micro-batch-size 8", flags + "global_aux_loss --micro-batch-size 8"]
    on_one = take_steps(1, own)
    on_two = take_steps(2, [each + " --micro-batch-size 4" + EP2 for each in own])
    assert on_two[0].grad_norms != pytest.approx(on_one[0].grad_norms, rel=1e-6)
    assert_same_run(on_two[1], on_one[1], "global_aux_loss")


def random_plans(flags, ranks, count):
    graphs = trace_model(parse_config(words(flags), ranks), 101, "cpu")
    choices = random.Random(0)
    for _ in range(count):
        names = [layer.recomputable_op_names[:-1] for layer in graphs.layers]
        yield [LayerPlan.of(op for op in ops if choices.random() < 0.6) for ops in names]


@pytest.mark.parametrize(
    ("ranks", "layout", "prepare"),
    [(1, "--bf16", None), (2, EP2 + ZERO3, None), (2, EP2 + "--bf16", collapse)],
)
def test_every_plan_gives_the_same_bits(ranks, layout, prepare):
    flags = BASE + EVERYTHING + layout + " --recompute-verify "
    rules = [
        "",
        SELECTIVE + "--recompute-modules moe_act",
        SELECTIVE + "--recompute-modules moe",
        "--recompute-granularity uniform",
        "--activation-budget 0.3",
    ]
    cases = [Case(flags + rule) for rule in rules]
    cases += [Case(flags, layers) for layers in random_plans(flags, ranks, 3)]
    cases.append(Case(flags + "--moe-z-loss-coeff 0.011"))
    for case in cases:
        case.prepare = prepare
        case.kernels = small_rounds
    plain, *planned, control = take_steps(ranks, cases)
    for steps in planned:
        assert identical(steps, plain)
        assert_same_routing(steps, plain)
    kept = [steps.activation_bytes for steps in (plain, *planned[:3])]
    assert kept == sorted(set(kept), reverse=True)
    assert not identical(control, plain)


def collapse_with_nan_in_new_buffers(trainer):
    collapse(trainer)
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = True
    assert torch.empty(1).isnan()


@pytest.mark.parametrize("kernels", [small_rounds, gpu_style_kernels])
def test_the_unused_rows_of_a_buffer_reach_no_result(kernels):
    flags = BASE + EVERYTHING + EP2 + "--bf16 --moe-layer-recompute --recompute-verify"
    preparations = [collapse, collapse_with_nan_in_new_buffers]
    cases = [Case(flags, prepare=prepare, kernels=kernels) for prepare in preparations]
    assert identical(*take_steps(2, cases))
