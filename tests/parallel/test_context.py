"""Context parallelism and the MLP in pieces give the run of one rank, with dropout on."""

import pytest

from megasel.config.reading import parse_config
from megasel.errors import UserError
from megasel.planning.job import trace_model
from megasel.recompute.plan import LayerPlan
from tests.parallel.test_layouts import assert_same_run
from tests.ranks import words
from tests.steps import (
    CP2,
    CP4,
    GEMMA,
    LLAMA,
    PACKED,
    PIECES,
    PP2,
    SHARDED,
    SP,
    TINY,
    TP2,
    UNFUSED,
    Case,
    V,
    identical,
    take_steps,
)

SMALL = TINY + "--fp64 --num-layers 2 --global-batch-size 4 "
# Each rank gets six query heads, which belong to two of the three key-value heads.
THREE_GROUPS = LLAMA + "--num-attention-heads 12 --num-query-groups 3 --kv-channels 4 "
CASES = [
    ("", CP4 + PIECES),
    ("", CP2 + TP2 + SP + PIECES),
    (PACKED, CP2 + PP2 + UNFUSED),
    (LLAMA + PACKED + "--calculate-per-token-loss", CP4 + SHARDED),
    (GEMMA, CP2 + TP2 + PIECES + "--micro-batch-size 1"),
    (THREE_GROUPS, CP2 + SHARDED),
]


def test_context_ranks_and_pieces_agree_with_one_rank_in_float64():
    models = list(dict.fromkeys(model for model, _ in CASES))
    alone = dict(zip(models, take_steps(1, [SMALL + model for model in models]), strict=True))
    results = take_steps(4, [f"{SMALL} {model} {layout}" for model, layout in CASES])
    for (model, layout), steps in zip(CASES, results, strict=True):
        assert_same_run(steps, alone[model], layout)


def _shift_masks(trainer):
    """As if both context ranks held the start of each sample."""
    for layer in trainer.chunks[0].layers.values():
        spans = layer.dropout._spans
        layer.dropout._spans = [span._replace(start=0) for span in spans]


def test_no_plan_changes_a_bit_when_it_repeats_exchanges_and_pieces():
    flags = f"{SMALL} {LLAMA} {CP2} {PIECES} --add-qkv-bias --fp64 false --bf16 "
    exchanges = [LayerPlan.of({"attn.to_heads", "attn.to_tokens", "mlp.norm"})] * 2
    pairs = "--recompute-granularity uniform --recompute-num-layers 2 --recompute-verify"
    cases = [flags, Case(flags, exchanges), flags + pairs, Case(flags, prepare=_shift_masks)]
    plain, *planned, control = take_steps(2, cases)
    assert all(identical(steps, plain) for steps in planned)
    assert all(steps.activation_bytes < plain.activation_bytes for steps in planned)
    assert not identical(control, plain)


def test_pieces_leave_no_wide_activation_to_a_weight_gradient_that_is_deferred():
    config = parse_config(words(f"{TINY} {PP2} {V} {PIECES}"), 2)
    deferral, tokens, width = trace_model(config, 101, "cpu").layers[0].deferral, 2 * 72, 32
    # Only attention's two matmuls wait: for QKV 1 + 3 widths, and for the projection 1 + 1.
    assert deferral.held_bytes == 6 * tokens * width * 4
    assert deferral.flops == 2 * tokens * 4 * width**2


@pytest.mark.parametrize(
    ("flags", "ranks", "message"),
    [
        ("--context-parallel-size 3", 3, "heads 4 is not a multiple .* 3; .* takes 1, 2 or 4"),
        (TP2 + CP4, 8, "heads 4, 2 on each tensor rank, .* takes 1 or 2"),
        ("--tensor-model-parallel-size 3", 3, "heads 4 is not a multiple .* takes 1, 2 or 4"),
        (CP4 + "--seq-length 70", 4, "--seq-length 70 .* make it 68 or 72"),
        (CP2 + TP2 + SP + "--seq-length 2", 4, "size 2 x --tensor.* make it 4"),
        (CP2, 3, "--context-parallel-size 2 .* a multiple of 2 ranks, not 3"),
        (CP2 + "--mlp-chunks-for-training 73", 2, "more than a rank's 72 tokens"),
    ],
)
def test_what_does_not_divide_is_refused_with_values_that_do(flags, ranks, message):
    with pytest.raises(UserError, match=message):
        parse_config(words(f"{TINY} {flags}"), ranks)
