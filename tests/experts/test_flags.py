"""What becomes of Megatron's flags for experts, with experts and without."""

import dataclasses
import re

import pytest

from megasel.config.experts import FIELDS_THAT_NEED_EXPERTS
from megasel.config.megatron import REFUSED, after_equals
from megasel.config.notices import flag_notices
from megasel.config.reading import parse_config
from megasel.config.run import Config
from megasel.errors import UserError

pytestmark = pytest.mark.quick

EXPERTS = "--num-experts 8 --moe-aux-loss-coeff 0.01 "
SIGMOID = "--moe-router-score-function sigmoid "
BIAS = SIGMOID + "--moe-router-enable-expert-bias "
SHARED = "--moe-shared-expert-intermediate-size 32 "
SELECTIVE = "--recompute-granularity selective --recompute-modules "
TP2 = "--tensor-model-parallel-size 2 --sequence-parallel "


def parse(flags, world_size=1):
    return parse_config(flags.split(), world_size)


def notices(flags):
    return list(flag_notices(parse(flags)))


@pytest.mark.parametrize(
    "flag",
    [
        "--moe-expert-capacity-factor 1.25",
        "--moe-token-dropping",
        "--moe-pad-expert-input-to-capacity",
        "--moe-input-jitter-eps 0.01",
        "--moe-latent-size 64",
        "--moe-apply-probs-on-input",
        "--moe-router-force-load-balancing",
        "--moe-router-topk-limited-devices 2",
        "--moe-num-hash-layers 1",
        "--moe-shortcut-connection",
        "--moe-dispatch-fwd-dtype mxfp8",
    ],
)
def test_a_flag_that_would_change_the_experts_is_refused_only_with_them(flag):
    with pytest.raises(UserError, match=f"^{flag}: megasel does not support"):
        parse(EXPERTS + flag)
    assert notices(flag) == [f"ignoring {flag.split()[0]}: they would change no result"]


@pytest.mark.parametrize(
    "flag",
    [
        "--moe-grouped-gemm",
        "--moe-token-dispatcher-type flex",
        "--moe-permute-fusion",
        "--moe-shared-expert-overlap",
        "--moe-token-drop-policy probs",
        "--moe-input-jitter-eps 0.0",
        "--moe-num-hash-layers 0",
        "--moe-apply-probs-on-input false",
    ],
)
def test_a_flag_for_speed_or_with_a_neutral_value_is_ignored(flag):
    assert dataclasses.replace(parse(EXPERTS + flag), ignored_flags=()) == parse(EXPERTS)
    assert notices(EXPERTS + flag) == [f"ignoring {flag.split()[0]}: they would change no result"]


def test_a_dense_model_does_not_swallow_a_mistyped_flag_with_one_for_experts():
    for group in REFUSED:
        for name in after_equals(group.flags) if group.only_with_experts else ():
            with pytest.raises(UserError, match="belong to no flag"):
                parse(f"{name} -lr 1")


@pytest.mark.parametrize("model", ["", EXPERTS])
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--moe-use-upcycling", "does not support turning a dense checkpoint"),
        ("--multi-latent-attention", "does not support multi-latent attention"),
        ("--moe-newest-trick 1", "unknown flag"),
        ("--expert-choice-routing", "unknown flag"),
        ("--moe-router-topkk 2", "did you mean --moe-router-topk"),
    ],
)
def test_some_flags_are_refused_for_any_model(model, flag, message):
    with pytest.raises(UserError, match=message):
        parse(model + flag)


def test_layer_recompute_is_the_rule_for_moe():
    def recompute(flags):
        return dataclasses.replace(parse(EXPERTS + flags).recompute, moe_layer_recompute=False)

    assert recompute("--moe-layer-recompute") == recompute(SELECTIVE + "moe") != recompute("")
    both = recompute("--moe-layer-recompute --recompute-modules layernorm")
    assert both == recompute(SELECTIVE + "layernorm moe")


@pytest.mark.parametrize("other", ["--recompute-granularity full", "--memory-budget 1GiB"])
def test_layer_recompute_clashes_with_another_mode_only_with_experts(other):
    with pytest.raises(UserError, match=r"^--moe-layer-recompute (needs|is a fixed rule)"):
        parse(f"{EXPERTS} --moe-layer-recompute {other}")
    assert parse(f"--moe-layer-recompute {other}").recompute == parse(other).recompute


def test_a_dense_model_has_one_notice_for_each_flag_for_experts_and_stays_as_it_is():
    flags = (
        f"{BIAS} {SHARED} --moe-router-topk 8 --moe-ffn-hidden-size 8 --moe-layer-freq [1] "
        "--moe-shared-expert-gate --moe-router-pre-softmax --moe-router-num-groups 3 "
        "--moe-router-group-topk 5 --moe-router-topk-scaling-factor 2 --moe-router-dtype fp32 "
        "--moe-router-load-balancing-type sinkhorn --moe-aux-loss-coeff 1 2 --moe-z-loss-coeff 1 "
        "--moe-router-bias-update-rate 1 --moe-per-layer-logging --moe-layer-recompute "
        "--expert-tensor-parallel-size 4 --expert-model-parallel-size 1"
    )
    names = re.findall(r"--[\w-]+", flags)
    assert sorted(notices(flags)) == sorted(
        f"{name} has no effect without --num-experts" for name in names
    )
    assert parse(flags).flag_values() == parse("").flag_values()
    fields = {field for field in Config().flag_values() if field.startswith("moe_")}
    assert fields <= set(FIELDS_THAT_NEED_EXPERTS) <= parse(flags).given


@pytest.mark.parametrize(
    ("flags", "notice", "remedy"),
    [
        ("--num-experts 8", "aux_loss does not balance", "--moe-aux-loss-coeff 0.01"),
        ("--num-experts 8", "aux_loss does not balance", BIAS),
        ("--num-experts 8", "aux_loss does not balance", "--moe-router-load-balancing-type none"),
        (
            f"--num-experts 8 {BIAS} --moe-router-load-balancing-type seq_aux_loss",
            "seq_aux_loss does not balance",
            "--moe-aux-loss-coeff 0.01",
        ),
        (EXPERTS + "--moe-router-load-balancing-type none", "--moe-aux-loss-coeff has no", None),
        (
            f"--num-experts 8 {BIAS} --moe-per-layer-logging",
            "--moe-per-layer-logging has no",
            "--moe-z-loss-coeff 0.1",
        ),
        (
            EXPERTS + SIGMOID + "--moe-router-pre-softmax",
            "--moe-router-pre-softmax has no",
            "--moe-router-score-function softmax",
        ),
        (EXPERTS + "--moe-router-bias-update-rate 1", "--moe-router-bias-update-rate has", BIAS),
        (
            EXPERTS + "--moe-router-num-groups 3",
            "--moe-router-num-groups has no",
            "--moe-router-num-groups 4 --moe-router-group-topk 2",
        ),
        (SELECTIVE + "moe", "--recompute-modules moe saves nothing", EXPERTS),
        (SELECTIVE + "moe_act", "--recompute-modules moe_act saves nothing", EXPERTS),
        (EXPERTS + SELECTIVE + "shared_experts", "--recompute-modules shared_experts", SHARED),
        (EXPERTS + SELECTIVE + "mlp", "--recompute-modules mlp saves", "--moe-layer-freq 2"),
        (EXPERTS + "--mlp-chunks-for-training 2", "--mlp-chunks-for-training has no", SHARED),
    ],
)
def test_a_flag_without_effect_has_a_notice_until_it_gets_one(flags, notice, remedy):
    (printed,) = notices(flags)
    assert printed.startswith(notice)
    if remedy:
        assert notices(f"{flags} {remedy}") == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-experts 0 --expert-model-parallel-size 2", "needs --num-experts"),
        ("--moe-layer-freq [0]*4", "gives no layer experts"),
        ("--moe-layer-freq [0,1]", "--moe-layer-freq"),
        ("--moe-shared-expert-gate", "needs --moe-shared-expert-intermediate-size"),
        ("--moe-router-topk 9", "is more than --num-experts 8"),
        ("--moe-router-topk 1", "add --moe-router-pre-softmax"),
        ("--moe-router-enable-expert-bias", "needs --moe-router-score-function sigmoid"),
        ("--moe-router-group-topk 1", "needs --moe-router-num-groups"),
        ("--moe-router-num-groups 3 --moe-router-group-topk 1", "must divide --num-experts 8"),
        ("--moe-router-num-groups 4 --moe-router-group-topk 3", "must not be more than"),
        ("--moe-router-num-groups 8 --moe-router-group-topk 1", "leaves fewer experts"),
        ("--moe-router-load-balancing-type sinkhorn", "does not support it"),
        ("--moe-router-load-balancing-type aux_loss aux_loss", "names a loss twice"),
        ("--moe-router-load-balancing-type aux_loss seq_aux_loss", "one number for each"),
        ("--num-experts 6 --expert-model-parallel-size 4", "must divide --num-experts 6"),
        ("--tensor-model-parallel-size 2", "need --sequence-parallel"),
        ("--expert-tensor-parallel-size 2", "must be 1, or equal to"),
        (TP2 + "--moe-ffn-hidden-size 5", "is not a multiple of --expert-tensor-parallel-size 2"),
        (TP2 + "--expert-model-parallel-size 4", "must divide the ranks of a pipeline stage"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        parse(EXPERTS + flags, world_size=4)
