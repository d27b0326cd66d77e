"""Megatron-LM's flags that megasel respells, ignores or refuses."""

import contextlib
import dataclasses
import re
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megasel.config.commands import PlanConfig
from megasel.config.flag import flags_of
from megasel.config.megatron import ADVICE, IGNORED, REFUSED, SPELLINGS, after_equals, find_refusal
from megasel.config.notices import flag_notices
from megasel.config.reading import parse_config, read_config
from megasel.config.run import config_groups
from megasel.errors import UserError
from tests.ranks import ROOT

OWN = {flag.name for group in [*config_groups().values(), PlanConfig] for flag in flags_of(group)}
IGNORED_FLAGS = after_equals(" ".join(group.flags for group in IGNORED))
REFUSED_FLAGS = after_equals(" ".join(group.flags for group in REFUSED))
OLD_FLAGS = after_equals(" ".join(SPELLINGS))
HARMLESS = """
--transformer-impl local --no-masked-softmax-fusion --no-bias-dropout-fusion --no-rope-fusion
--no-gradient-accumulation-fusion --no-persist-layer-norm --cross-entropy-loss-fusion
--overlap-grad-reduce --overlap-param-gather --tp-comm-overlap --use-mcore-models --manual-gc
--empty-unused-memory-level 1 --num-workers 2 --no-mmap-bin-files --timing-log-level 2
--no-create-attention-mask-in-dataloader --DDP-impl local --data-impl mmap
--distribute-saved-activations --log-timers-to-tensorboard --log-validation-ppl-to-tensorboard
--cp-comm-type p2p --optimizer adam --ckpt-format torch_dist --dataloader-type single
--use-pytorch-profiler --nvtx-ranges --tensor-parallel-num-weight-shards 1.0
--ckpt-fully-parallel-load --dist-ckpt-strictness log_all --wandb-resume a --squared-relu false
--no-query-key-layer-scaling --no-scatter-gather-tensors-in-pipeline --local_rank 3 --fim-rate 0
--muon-momentum 0.9 --main-grads-dtype fp32 --rl-default-top-k -1 --exit-signal SIGUSR1
--no-initialization --moe-grouped-gemm --fp8-margin 0 --cp-comm-type p2p a2a --lazy-mpu-init True
"""
UNSUPPORTED = [
    "--fp8-format hybrid",
    "--fp8-hybrid",
    "--hybrid-context-parallel",
    "--moe-use-upcycling",
    "--multi-latent-attention",
    "--optimizer muon",
    "--pretrained-checkpoint old",
    "--mtp-num-layers 1",
    "--ckpt-convert-format torch",
    "--expert-data-parallel-size 1",
    "--fim-data",
    "--main-grads-dtype bf16",
    "--apply-wd-to-qk-layernorm",
    "--tensor-parallel-num-weight-shards 2",
    "--softmax-type learnable",
    "--exit-signal SIGINT",
    "--fim-rate 0.5",
    "--result-rejected-tracker-filename rejected.txt",
    "--megatron-fsdp-main-params-dtype bf16",
    "--megatron-fsdp-main-grads-dtype bf16",
    "--megatron-fsdp-grad-comm-dtype bf16",
    "--batch-invariant-mode",
    "--no-tokenizer-sentencepiece-ignore-extra-whitespaces",
    "--original-max-position-embeddings 8192",
    "--save-retain-interval 1000",
    "--non-persistent-save-interval 10",
    "--save-wgrads-interval 10",
    "--check-for-spiky-loss",
    "--adlr-autoresume",
    "--q-lora-rank 16",
    "--freeze-embeddings",
    "--use-alibi-position-embeddings",
    "--load_in_4bit",
    "--deepspeed_config ds.json",
]


def parse(flags):
    return parse_config(flags.split())


def test_each_name_is_decided_once_and_none_is_megasels():
    groups = [*SPELLINGS, *ADVICE, *(group.flags for group in IGNORED + REFUSED)]
    counts = Counter(word.partition("=")[0] for flags in groups for word in flags.split())
    assert [name for name, count in counts.items() if count > 1] == []
    assert [name for name in OWN if name in counts or find_refusal(name)] == []
    assert after_equals(" ".join(SPELLINGS.values())).keys() <= OWN
    assert [name for name in [*ADVICE, *OLD_FLAGS] if find_refusal(name)] == []


def test_only_refusals_have_patterns():
    harmless = [name for name, value in REFUSED_FLAGS.items() if value]
    assert all(re.fullmatch(r"--[\w-]+", name) for name in [*IGNORED_FLAGS, *OLD_FLAGS, *harmless])
    assert set(IGNORED_FLAGS.values()) == {None, ""}


def test_reasons_and_remedies_name_real_flags_and_never_say_to_drop_one():
    texts = [group.reason for group in IGNORED] + [group.remedy for group in REFUSED]
    texts += ADVICE.values()
    assert set(re.findall(r"--[\w-]+", " ".join(texts))) <= {*OWN, *REFUSED_FLAGS, "--config"}
    assert not any(re.search(r"\bdrop\b", text) for text in texts)


@pytest.mark.quick
def test_harmless_flags_are_ignored_in_one_notice():
    config = parse(HARMLESS)
    (notice,) = flag_notices(config)
    assert all(word in notice for word in HARMLESS.split() if word.startswith("--"))
    assert "--sequence-parallel" in notice
    (timers,) = [line for line in notice.splitlines() if "--log-timers-to-tensorboard" in line]
    assert "no timings are written but" in timers
    assert dataclasses.replace(config, ignored_flags=()) == parse("")


def test_every_ignored_flag_leaves_the_run_as_it_was():
    flags = " ".join(name + (" 7" if value == "" else "") for name, value in IGNORED_FLAGS.items())
    rope = " --position-embedding-type rope --num-layers 7 --seq-length 7"
    config = parse(flags + rope)
    assert config == dataclasses.replace(parse(rope), ignored_flags=tuple(IGNORED_FLAGS))


@pytest.mark.parametrize("flag", UNSUPPORTED)
def test_flags_that_would_change_the_result_are_refused_by_name(flag):
    with pytest.raises(UserError, match=f"^{flag}: megasel does not support"):
        parse(flag)


def test_a_refused_flag_passes_only_at_its_harmless_values():
    for name, harmless in REFUSED_FLAGS.items():
        model = "--num-experts 8" if find_refusal(name).only_with_experts else ""
        with pytest.raises(UserError, match="does not support"):
            parse(f"{model} {name} 7")
        for value in (harmless or "false").split("|"):
            assert parse(f"{model} {name} {value}").ignored_flags == (name,)


@pytest.mark.filterwarnings("ignore")
def test_harmless_values_are_megatrons_defaults():
    from megatron.core.datasets.gpt_dataset import GPTDatasetConfig
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.transformer import TransformerConfig

    groups = GPTDatasetConfig, DistributedDataParallelConfig, OptimizerConfig, TransformerConfig
    defaults = {
        "--" + field.name.replace("_", "-"): str(field.default).replace("torch.float", "fp")
        for group in groups
        for field in dataclasses.fields(group)
        if field.default is not None
    }
    shared = [name for name in defaults if REFUSED_FLAGS.get(name)]
    own = ["--context-parallel-size", "--expert-model-parallel-size"]
    assert len(shared + own) >= 10
    assert parse(" ".join(f"{name} {defaults[name]}" for name in shared)).given == set()
    for name in own:
        assert parse(f"{name} {defaults[name]}").parallel == parse("").parallel


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("--layernorm-epsilon 1e-6", "--norm-epsilon 1e-6"),
        ("--layernorm-epsilon 1e-6 --norm-epsilon 0.000001", "--norm-epsilon 1e-6"),
        ("--layernorm-epsilon 1 --layernorm-epsilon 2", "--norm-epsilon 2"),
        ("--batch-size 2 --warmup .01", "--micro-batch-size 2 --lr-warmup-fraction 0.01"),
        ("--encoder-num-layers 3 --encoder-seq-length 9", "--num-layers 3 --seq-length 9"),
        ("--checkpoint-activations", "--recompute-granularity full"),
        ("--checkpoint-activations false", ""),
        (
            "--checkpoint-activations --activations-checkpoint-method block "
            "--activations-checkpoint-num-layers 2",
            "--recompute-granularity full --recompute-method block --recompute-num-layers 2",
        ),
        ("--apply-query-key-layer-scaling", "--attention-softmax-in-fp32"),
        ("--use-rotary-position-embeddings", "--position-embedding-type rope"),
        (
            "--no-position-embedding --use-rotary-position-embeddings",
            "--position-embedding-type rope --no-position-embedding",
        ),
        ("--split '99,1,0' --save-interval 2_000", "--split 99,1,0 --save-interval 2000"),
        ('--split "99, 1, 0"', "--split 99,1,0"),
    ],
)
@pytest.mark.quick
def test_another_spelling_gives_the_same_run(old, new):
    assert parse(old) == parse(new)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--layernorm-epsilon 1e-6 --norm-epsilon 1e-5",
            "--layernorm-epsilon 1e-6 and --norm-epsilon 1e-5 disagree about --norm-epsilon",
        ),
        ("--recompute-granularity selective --checkpoint-activations", "disagree about"),
        ("--use-rotary-position-embeddings --position-embedding-type yarn", "disagree about"),
        ("--bias-gelu-fusion --no-bias-gelu-fusion", "disagree about"),
        ("--no-position-embedding", "needs --position-embedding-type rope"),
        ("--decoder-num-layers 24", "a GPT takes --num-layers"),
        ("--layernorm-epsilon tiny", "^--layernorm-epsilon tiny: must be a number"),
        ("--checkpoint-activations 2", "^--checkpoint-activations 2: is a switch"),
        ("--layernorm-epsilom 1", "did you mean --layernorm-epsilon"),
    ],
)
def test_a_mistake_is_named_as_it_was_spelled(flags, message):
    with pytest.raises(UserError, match=message):
        parse(flags)


def test_the_command_line_wins_over_a_file_in_any_spelling(tmp_path):
    path = tmp_path / "run.toml"
    path.write_text(
        "layernorm_epsilon = 1\nmemory-budget = 9\nuse-rotary-position-embeddings = true"
    )
    assert parse(f"--config {path}").model.norm_epsilon == 1
    flags = "--norm-epsilon 2 --checkpoint-activations --use-rotary-position-embeddings false"
    assert parse(f"--config {path} {flags}") == parse("--norm-epsilon 2 --checkpoint-activations")


def test_a_flag_that_asks_for_an_output_is_never_passed_over_in_silence():
    asking = [name for name in IGNORED_FLAGS if re.match("--(no-)?log-|--check-|--record-", name)]
    assert len(asking) > 15
    for name in asking:
        (notice,) = flag_notices(parse(name))
        assert "would change no result" not in notice


def test_quotes_stay_in_a_path():
    assert parse("--save 'run'").checkpoint.save == "'run'"


@given(
    st.lists(
        st.sampled_from([*OLD_FLAGS, *after_equals(" ".join(SPELLINGS.values()))])
        | st.sampled_from([*IGNORED_FLAGS, *REFUSED_FLAGS])
        | st.sampled_from(["0", "1", "-1", "nan", "false", "full", "rope", "''", ""]),
        max_size=8,
    )
)
def test_no_flag_of_megatrons_is_unknown(argv):
    problems = read_config(argv)[1].problems
    assert not any("unknown" in problem for problem in problems)
    with contextlib.suppress(UserError):
        parse_config(argv)
        assert not problems


def test_a_refusal_does_not_wait_for_torch():
    command = [sys.executable, "-X", "importtime", "-m", "megasel", "plan", "--fim-data"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 2
    assert "does not support fill-in-the-middle" in done.stderr
    assert " torch\n" not in done.stderr
