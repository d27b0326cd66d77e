"""Every parallel layout gives the run that one process gives, with dropout on."""

from functools import cache

import pytest
import torch

from tests.ranks import pretrain
from tests.steps import (
    GEMMA,
    INTERLEAVED,
    LLAMA,
    OLMO,
    PP2,
    PP3,
    SELECTIVE,
    SHARDED,
    SP,
    TINY,
    TP2,
    TP4,
    UNFUSED,
    take_steps,
)

LAYOUTS = {
    1: ["--micro-batch-size 1", "--micro-batch-size 8", UNFUSED],
    2: [
        TP2,
        TP2 + SP,
        TP2 + SP + UNFUSED + "--micro-batch-size 1",
        PP2,
        PP2 + "--micro-batch-size 8",
        PP2 + "--pipeline-layer-split 1,3",
        INTERLEAVED,
        INTERLEAVED + "--micro-batch-size 8",
        "",
        SHARDED,
        SHARDED + "--micro-batch-size 4",
    ],
    3: [PP3, PP3 + "--micro-batch-size 4"],
    4: [TP2 + INTERLEAVED + SP, INTERLEAVED + SHARDED, SHARDED],
    8: [TP2 + PP2 + SP, TP2 + PP2 + SHARDED],
}
# One rank's share of the padded vocabulary is nothing but padding.
FOUR_WAY = [TP4, TP4 + SP, TP4 + SP + "--make-vocab-size-divisible-by 48"]


@cache
def alone(model):
    return take_steps(1, [TINY + model + " --fp64"])[0]


def assert_same_run(steps, expected, layout):
    assert steps.losses == pytest.approx(expected.losses, rel=1e-9), layout
    assert steps.grad_norms == pytest.approx(expected.grad_norms, rel=1e-9), layout
    torch.testing.assert_close(steps.gradients, expected.gradients, rtol=1e-9, atol=1e-12)
    torch.testing.assert_close(steps.weights, expected.weights, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("model", ["", LLAMA], ids=["gpt", "llama"])
@pytest.mark.parametrize("ranks", LAYOUTS)
def test_layouts_agree_in_float64(ranks, model):
    layouts = LAYOUTS[ranks] + (FOUR_WAY if ranks == 4 and not model else [])
    results = take_steps(ranks, [f"{TINY} {model} --fp64 {layout}" for layout in layouts])
    for layout, steps in zip(layouts, results, strict=True):
        assert_same_run(steps, alone(model), layout)


def test_ranks_may_share_key_value_heads_and_their_norms():
    """Gemma's one head has four sharers, and OLMo's two heads have two each."""
    biased = " --group-query-attention --num-query-groups 2 --qk-layernorm --norm-placement post "
    cases = [(GEMMA, TP4 + SP + SELECTIVE), (OLMO, TP4), (OLMO, TP2 + SP + SHARDED), (biased, TP4)]
    results = take_steps(4, [f"{TINY} {model} --fp64 {layout}" for model, layout in cases])
    for (model, layout), steps in zip(cases, results, strict=True):
        assert_same_run(steps, alone(model), layout)


def test_the_comparison_notices_other_masks():
    (steps,) = take_steps(1, [TINY + "--fp64 --hidden-dropout 0.1001"])
    with pytest.raises(AssertionError):
        assert_same_run(steps, alone(""), "")


@pytest.mark.parametrize("stages", [3, 4])
def test_longer_interleaved_pipelines(stages):
    flags = f"{TINY} --fp64 --num-layers {2 * stages} --seq-length 8 --global-batch-size 24"
    layout = f"{INTERLEAVED} --pipeline-model-parallel-size {stages}"
    assert_same_run(take_steps(stages, [flags + layout])[0], take_steps(1, [flags])[0], layout)


def test_optimizer_shards_need_not_divide_the_weights():
    flags = TINY + "--fp64 --global-batch-size 6"
    assert_same_run(take_steps(3, [flags + SHARDED])[0], take_steps(1, [flags])[0], SHARDED)


@pytest.mark.parametrize("precision", ["--bf16", "--fp16 --initial-loss-scale 1024"])
def test_layouts_agree_in_16_bits(precision):
    flags = f"{TINY} {precision} "
    layouts = [TP2 + PP2 + SP, INTERLEAVED + SHARDED]
    for steps in take_steps(1, [flags]) + take_steps(4, [flags + layout for layout in layouts]):
        assert steps.losses == pytest.approx(alone("").losses, rel=2e-3)
        assert steps.grad_norms == pytest.approx(alone("").grad_norms, rel=2e-2)
        assert {t.dtype for t in (*steps.weights.values(), *steps.gradients.values())} == {
            torch.float32
        }


COMMAND = TINY + "--train-iters 10 --eval-iters 2 --eval-interval 5 --lr-warmup-iters 2" + SELECTIVE
COMMAND += "--global-batch-size 4 "


@cache
def command_alone():
    return pretrain(COMMAND)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "--micro-batch-size 4"),
        (2, TP2),
        (2, TP2 + SP),
        (2, PP2),
        (2, INTERLEAVED),
        (2, ""),
        (3, PP3),
        (4, TP4),
        (4, TP4 + SP),
        (8, TP2 + PP2 + SP + SHARDED),
    ],
)
def test_ten_steps_from_the_command_line(ranks, layout):
    run = pretrain(COMMAND + layout, ranks)
    assert len(run.metrics) == 10
    for key in ("loss", "grad_norm", "valid_loss"):
        assert run.column(key) == pytest.approx(command_alone().column(key), rel=1e-4)
