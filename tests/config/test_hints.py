"""What a mistyped flag is told, and flags that would otherwise vanish."""

import re

import pytest

from megasel.config.commands import parse_preprocess
from megasel.config.megatron import find_refusal
from megasel.config.reading import parse_config, read_config
from megasel.errors import UserError
from tests.config.test_megatron import IGNORED_FLAGS, OLD_FLAGS, OWN, REFUSED_FLAGS

LORA = "--lora-rank --lora_r --lora-alpha --lora --use-lora --use_peft --qlora --adapter-dim"


def problem(*argv):
    (only,) = read_config(argv)[1].problems
    return only


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--seq-len", "--seq-length"),
        ("--sead", "--seed"),
        ("--numlayers", "--num-layers"),
        ("--Train_Iters", "--train-iters"),
        ("--micro-bacth-size", "--micro-batch-size"),
        ("--lr-warmup-iter", "--lr-warmup-iters"),
        ("--adam-bta2", "--adam-beta2"),
    ],
)
def test_a_slip_gets_a_hint(typed, meant):
    assert problem(typed, "1").endswith(f"did you mean {meant}?")


@pytest.mark.parametrize(
    "typed",
    [
        "--no-swiglu",
        "--no-bf16",
        "--tie-embeddings-and-output-weights",
        "--enable-bias-linear",
        "--adam-beta3",
        "--tf32",
        "--data-parallel-size",
        "--eval-steps",
        "--ckpt-steps",
        "--max-lr",
        "--gelu",
        "--max-loss-scale",
    ],
)
def test_a_look_alike_with_another_meaning_gets_none(typed):
    assert "did you mean" not in problem(typed, "1")


def test_no_hint_leads_to_a_flag_that_is_ignored_or_refused():
    slips = [name + "x" for name in [*IGNORED_FLAGS, *REFUSED_FLAGS] if "*" not in name]
    hints = {hint for name in slips for hint in re.findall(r"mean (.*)\?", problem(name))}
    assert hints <= {*OWN, *OLD_FLAGS}
    assert not any(map(find_refusal, hints))


@pytest.mark.parametrize("name", LORA.split())
def test_adapters_get_a_true_answer(name):
    assert "does not support LoRA" in problem(name, "16")


def test_another_trainers_name_gets_megasels():
    assert "--global-batch-size" in problem("--gradient_accumulation_steps", "4")


@pytest.mark.parametrize(
    "argv",
    [
        ["--num-workers", "2", "\N{EN DASH}lr", "1e-5"],
        ["--num-workers", "2", " --lr", "1e-5"],
        ["--num-workers=2 --lr=1e-5"],
        ["--wandb-project", "name", "-lr", "1e-5"],
    ],
)
def test_a_value_does_not_swallow_a_mistyped_flag(argv):
    assert "flags start with --" in problem(*argv)


def test_two_keys_for_one_flag_must_agree(tmp_path):
    path = tmp_path / "run.toml"
    path.write_text("hidden-size = 64\nhidden_size = 32")
    assert "hidden-size and hidden_size" in problem("--config", str(path))
    path.write_text("hidden-size = 64\nhidden_size = 64")
    assert parse_config(["--config", str(path)]).model.hidden_size == 64


def test_a_second_input_does_not_replace_the_first():
    with pytest.raises(UserError, match="--input a and --input b repeat a flag"):
        parse_preprocess(["--input", "a", "--input", "b", "--output-prefix", "out"])
