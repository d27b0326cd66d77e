import contextlib
import subprocess
import sys

import pytest
from flag_reference import PAGE, page
from hypothesis import given
from hypothesis import strategies as st

from megasel.config.flag import flags_of
from megasel.config.notices import flag_notices
from megasel.config.reading import parse_config
from megasel.config.run import config_groups
from megasel.errors import UserError
from tests.ranks import ROOT

FLAGS = {flag.name: flag for group in config_groups().values() for flag in flags_of(group)}
# Megatron's flags, with its default where it has one that is not "off".
MEGATRON = """
num-layers hidden-size num-attention-heads seq-length max-position-embeddings kv-channels
ffn-hidden-size hidden-dropout=0.1 attention-dropout=0.1 init-method-std=0.02 norm-epsilon=1e-5
disable-bias-linear add-qkv-bias untie-embeddings-and-output-weights normalization=LayerNorm
apply-layernorm-1p swiglu position-embedding-type=learned_absolute rotary-base=10000
rotary-percent=1 group-query-attention num-query-groups=1 attention-backend=auto use-flash-attn
attention-softmax-in-fp32 micro-batch-size global-batch-size train-iters train-samples seed=1234
deterministic-mode lr min-lr=0 lr-decay-style=linear lr-decay-iters lr-decay-samples
lr-warmup-iters lr-warmup-samples lr-warmup-fraction weight-decay=0.01 clip-grad=1 adam-beta1=0.9
adam-beta2=0.999 adam-eps=1e-8 bf16 fp16 loss-scale initial-loss-scale=4294967296 min-loss-scale=1
loss-scale-window=1000 hysteresis=2 tensor-model-parallel-size=1 pipeline-model-parallel-size=1
sequence-parallel num-layers-per-virtual-pipeline-stage use-distributed-optimizer
distributed-backend distributed-timeout-minutes=10 data-path train-data-path valid-data-path
test-data-path split=969,30,1 data-cache-path mock-data tokenizer-type tokenizer-model vocab-file
merge-file vocab-size make-vocab-size-divisible-by=128 save load save-interval async-save finetune
no-load-optim no-load-rng eval-interval eval-iters=100 log-interval=100 log-throughput
tensorboard-dir exit-interval exit-duration-in-mins exit-signal-handler exit-on-missing-checkpoint
recompute-activations no-bias-gelu-fusion lr-warmup-init=0 lr-wsd-decay-style=exponential
tensorboard-log-interval=1
"""


def parse(flags, ranks=1):
    return parse_config(flags.split(), ranks)


@pytest.mark.quick
def test_megatrons_flags_have_megatrons_defaults():
    for name, _, default in (word.partition("=") for word in MEGATRON.split()):
        flag = FLAGS[f"--{name}"]
        assert not default or flag.default == flag.convert([default]), name
    model = parse("--hidden-size 4096 --num-attention-heads 32 --swiglu").model
    assert (model.ffn_size, model.head_size) == (10880, 128)
    assert parse("--micro-batch-size 3", 4).global_batch_size == 12


@pytest.mark.parametrize(
    ("flags", "is_tanh"),
    [
        ("", True),
        ("--no-bias-gelu-fusion", False),
        ("--disable-bias-linear --add-qkv-bias", False),
        ("--disable-bias-linear --no-bias-gelu-fusion --openai-gelu", True),
    ],
)
def test_gelu_has_the_tanh_form_where_megatron_fuses_it(flags, is_tanh):
    assert parse(flags).model.tanh_gelu == is_tanh


@pytest.mark.parametrize(
    ("flags", "ranks", "message"),
    [
        ("--num-layer 2", 1, "did you mean --num-layers?"),
        ("--hidden_size 2", 1, "did you mean --hidden-size?"),
        ("--num-layers two", 1, "must be a whole number"),
        ("--hidden-dropout 1", 1, "must be below 1"),
        ("--lr nan", 1, "finite"),
        ("--use-mcore-models -lr 1e-5", 1, "belong to no flag"),
        ("--num-workers 2 -lr 1e-5", 1, "belong to no flag"),
        ("--ckpt-fully-parallel-load run", 1, "belong to no flag"),
        ("--ckpt-fromat torch", 1, "unknown flag --ckpt-fromat torch; see --help"),
        ("--no-bias-geglu-fusion", 1, "unknown flag"),
        ("--lr 1e-4 --lr-warmup-init 1e-3", 1, "--lr-warmup-init 0.001 is above --lr"),
        ("--use-checkpoint-args", 1, "needs --load"),
        ("--save ~no-such-user/run", 1, "unknown user"),
        ("--save", 1, "needs a value"),
        ("--save=", 1, "is a shell variable unset"),
        ("--hidden-size 130", 1, "not a multiple of --num-attention-heads 4"),
        ("--tensor-model-parallel-size 3", 3, "--num-attention-heads 4 is not a multiple"),
        ("--tensor-model-parallel-size 2", 3, "multiple of 2 ranks, not 3"),
        ("--pipeline-model-parallel-size 5", 5, "cannot fill 5 stages"),
        ("--pipeline-model-parallel-size 2 --pipeline-layer-split 1,2", 2, "adding up to"),
        ("--global-batch-size 24", 2, "--micro-batch-size 8 x 2 data-parallel ranks"),
        ("--bf16 --fp16", 1, "exclude each other"),
        ("--recompute-granularity none --activation-budget 0.5", 1, "selective, not none"),
        ("--recompute-modules mlp", 1, "needs --recompute-granularity selective"),
        ("--save my run", 1, "quote a value that holds spaces"),
        ("--recompute-activations --memory-budget 8G", 1, "such as 70GiB"),
        ("--recompute-activations --recompute-modules mlp --memory-budget 1GB", 1, "fixed rule"),
        ("--recompute-plan p.json --activation-budget 0.5", 1, "already says"),
        ("--recompute-activations --recompute-policy save-attention", 1, "backend unfused"),
        ("--recompute-granularity full --recompute-method block", 1, "--recompute-num-layers"),
    ],
)
@pytest.mark.quick
def test_mistakes_name_their_cause(flags, ranks, message):
    with pytest.raises(UserError) as error:
        parse(flags, ranks)
    assert message in str(error.value)


def test_all_problems_come_at_once():
    with pytest.raises(UserError, match=r"^4 problems"):
        parse("--sead 1 --lr fast --squared-relu --hidden-size 130")


def test_a_value_that_cannot_be_read_causes_no_further_complaints():
    with pytest.raises(UserError, match=r"^--recompute-granularity Selective: must be one of"):
        parse("--recompute-granularity Selective --memory-budget auto")


def test_an_empty_config_file_does_not_train_the_default_model(tmp_path):
    (tmp_path / "run.toml").touch()
    with pytest.raises(UserError, match="holds no flags"):
        parse_config(["--config", str(tmp_path / "run.toml")])


@pytest.mark.parametrize(
    "flags",
    [
        "--sequence-parallel",
        "--hysteresis 3",
        "--rotary-base 5",
        "--recompute-modules layernorm --recompute-activations --norm-placement post",
    ],
)
def test_a_flag_without_effect_gets_a_notice(flags):
    (notice,) = flag_notices(parse(flags))
    assert notice.startswith(flags.split()[0])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.quick
def test_the_command_line_wins_over_a_config_file(tmp_path, encoding):
    path = tmp_path / "my résumé.toml"
    text = (
        'num-layers = 7\nhidden_size = 64\nswiglu = true\ndata-path = [1, "é b", 2, "c"]\nseed = 1'
    )
    path.write_text(text, encoding, newline="\r\n")
    config = parse_config(["--seed", "2", "--config", str(path), "--seed=3", "--swiglu", "false"])
    assert (config.model.num_layers, config.model.hidden_size) == (7, 64)
    assert (config.run.seed, config.model.swiglu) == (3, False)
    assert config.data.data_path == ("1", "é b", "2", "c")


def test_a_mode_on_the_command_line_replaces_a_recipes_budget():
    recipe = ["--config", str(ROOT / "configs" / "gpt2-124m.toml")]
    assert parse_config(recipe).recompute.memory_budget == "auto"
    assert parse_config([*recipe, "--recompute-granularity", "full"]).recompute.mode == "uniform"


@pytest.mark.parametrize(
    ("file", "flags", "expected"),
    [
        ("", "--memory-budget 1KB", ("planner", None, 1000)),
        ("", "--activation-budget 0.5", ("planner", 0.5, None)),
        ("memory-budget = 9", "", ("planner", None, 9)),
        ("memory-budget = 9", "--activation-budget 0.5", ("planner", 0.5, 9)),
        ("memory-budget = 9", "--recompute-granularity selective", ("planner", None, 9)),
        ("memory-budget = 9", "--recompute-granularity none", ("none", None, None)),
        ("memory-budget = 9", "--recompute-modules mlp", ("rule", None, None)),
        ("recompute-granularity = 'full'", "--memory-budget 9", ("planner", None, 9)),
        ("recompute-plan = 'plan.json'", "--memory-budget 9", ("planner", None, 9)),
    ],
)
@pytest.mark.quick
def test_a_budget_implies_selective(tmp_path, file, flags, expected):
    (tmp_path / "run.toml").write_text(f"seed = 1\n{file}")
    chosen = parse(f"--config {tmp_path}/run.toml {flags}").recompute
    assert (chosen.mode, chosen.activation_budget, chosen.memory_budget) == expected


def test_a_mode_on_the_command_line_keeps_a_files_flags_that_suit_every_mode(tmp_path):
    path = tmp_path / "run.toml"
    path.write_text("memory-budget = 9\nrecompute-verify = true\nsave-recompute-plan = 'p.json'")
    chosen = parse(f"--config {path} --recompute-granularity full").recompute
    assert chosen.memory_budget is None
    assert (chosen.recompute_verify, chosen.save_recompute_plan) == (True, "p.json")


def test_a_list_in_a_config_file_serves_for_commas_and_is_never_told_to_use_quotes(tmp_path):
    path = tmp_path / "run.toml"
    path.write_text("split = [90, 5, 5]\npipeline-layer-split = [3, 1]")
    config = parse(f"--config {path} --pipeline-model-parallel-size 2", 2)
    assert (config.data.split, config.parallel.pipeline_layer_split) == ("90,5,5", (3, 1))
    assert parse("--split 90, 5, 5").data.split == "90,5,5"
    path.write_text("save = ['a', 'b']")
    with pytest.raises(UserError, match=r"takes one value, not 2$"):
        parse(f"--config {path}")


@given(
    st.lists(
        st.sampled_from(list(FLAGS))
        | st.sampled_from(
            ["0", "1", "2", "3", "-1", "0.5", "auto", "1,3", "selective", "", "1e400"]
        ),
        max_size=8,
    ),
    st.integers(1, 4),
)
def test_any_words_give_a_sound_config_or_a_user_error(argv, ranks):
    with contextlib.suppress(UserError):
        config = parse_config(argv, ranks)
        assert config.microbatches * config.run.micro_batch_size * config.dp > 0
        assert config.dp * config.parallel.tp * config.parallel.pp == ranks


@pytest.mark.parametrize("command", ["pretrain", "plan", "preprocess", "export", "sample"])
def test_help_is_grouped_and_does_not_wait_for_torch(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "megasel", command, "--help"],
        capture_output=True,
        text=True,
        check=True,
        cwd=ROOT,
    )
    assert done.stdout.startswith("usage: ")
    assert ":\n  --" in done.stdout
    assert " torch\n" not in done.stderr


@pytest.mark.quick
def test_the_flag_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "run python scripts/flag_reference.py"
