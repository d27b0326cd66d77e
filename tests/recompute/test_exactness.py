"""No plan changes a bit of the loss, the gradients or the weights, with dropout on."""

import itertools
import random

import pytest

from megasel.config.reading import parse_config
from megasel.planning.job import trace_model
from megasel.recompute.plan import LayerPlan
from megasel.rng.tracker import RNGTracker
from tests.ranks import pretrain, words
from tests.steps import (
    INTERLEAVED,
    LLAMA,
    PP2,
    SELECTIVE,
    SHARDED,
    SP,
    TINY,
    TP2,
    UNFUSED,
    Case,
    identical,
    take_steps,
)

FULL = " --recompute-granularity full "
MODES = [
    FULL,
    FULL + "--recompute-method block --recompute-num-layers 1",
    FULL + "--recompute-method uniform --recompute-num-layers 3",  # Does not divide the layers.
    " --recompute-granularity uniform",
    SELECTIVE + "--recompute-verify",
    SELECTIVE + "--activation-budget 0.15",
    SELECTIVE + "--recompute-modules mlp layernorm",
]
UNFUSED_MODES = [
    SELECTIVE,
    SELECTIVE + "--recompute-modules core_attn",
    SELECTIVE + "--recompute-policy save-attention",
]
SHORT = TINY + "--global-batch-size 4 "


def random_cases(flags, ranks, count):
    config = parse_config(words(flags), ranks)
    ops = trace_model(config, 101, "cpu").op_names
    per_chunk = 4 // (config.parallel.pp * config.chunks_per_stage)
    draw = random.Random(flags)

    def layer(index):
        # Only a chunk's last layer has to keep its output.
        free = ops if (index + 1) % per_chunk else ops[:-1]
        share = draw.random()
        chosen = [op for op in free if draw.random() < share]
        return LayerPlan.of(chosen, [op for op in chosen if draw.random() < 0.2])

    return [Case(flags, [layer(index) for index in range(4)]) for _ in range(count)]


@pytest.mark.parametrize(
    ("ranks", "setting", "modes", "random_plans"),
    [
        (1, "", MODES, 8),
        (1, UNFUSED, UNFUSED_MODES, 8),
        (1, LLAMA + "--apply-layernorm-1p --bf16", [FULL, SELECTIVE], 3),
        (4, TP2 + PP2 + SP, MODES, 3),
        (4, TP2 + PP2 + SP + UNFUSED, UNFUSED_MODES, 2),
        (
            2,
            TP2 + LLAMA + UNFUSED + "--fp16 --loss-scale 256 --attention-softmax-in-fp32",
            [FULL],
            2,
        ),
        (2, SHARDED + "--bf16 --micro-batch-size 1", MODES[2:3], 2),
        (4, INTERLEAVED + SHARDED + LLAMA + "--bf16 --micro-batch-size 1", [SELECTIVE], 2),
    ],
)
def test_every_plan_gives_the_same_bits(ranks, setting, modes, random_plans):
    flags = SHORT + setting
    cases = [flags + mode for mode in modes] + random_cases(flags, ranks, random_plans)
    plain, *planned = take_steps(ranks, [flags, *cases])
    for case, steps in zip(cases, planned, strict=True):
        assert identical(steps, plain), case
    assert all(steps.activation_bytes < plain.activation_bytes for steps in planned[: len(modes)])


@pytest.mark.quick
def test_a_replay_draws_the_same_dropout_masks():
    plain, full = take_steps(1, [Case(SHORT + mode, steps=1) for mode in ("", FULL)])
    assert full.activation_bytes < plain.activation_bytes / 10
    assert identical(full, plain)


def drift_on_second_use(_trainer=None):
    """Like a generator whose state is not restored: a hidden mask's key is wrong on replay."""
    true_key, uses = RNGTracker.key, {}

    def key(tracker, *path):
        is_replay = "mlp.mask" in path and next(uses.setdefault(path, itertools.count()))
        return true_key(tracker, *path) + bool(is_replay)

    RNGTracker.key = key


def test_a_wrong_key_on_replay_breaks_the_equality():
    plain, wrong = take_steps(1, [SHORT, Case(SHORT + FULL, prepare=drift_on_second_use)])
    assert wrong.losses[0] == plain.losses[0]
    assert not identical(wrong, plain)


def test_verify_names_the_layer_and_op_with_a_wrong_key_on_every_rank():
    flags = SHORT + TP2 + PP2 + SP + FULL + "--recompute-verify --train-iters 2"
    run = pretrain(flags, 4, check=False, prepare=drift_on_second_use)
    assert run.statuses == [2] * 4
    assert not run.metrics
    for output in run.outputs:
        assert "layer 3, op mlp.mask gave a different result" in output
        assert "Traceback" not in output
