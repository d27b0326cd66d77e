"""An exported model gives, in transformers, the loss that it gave in megasel."""

import json
import math
from dataclasses import make_dataclass, replace
from unittest.mock import patch

import pytest
import torch

from megasel.config.model import ModelConfig
from megasel.config.reading import parse_config
from megasel.data.sampling.samples import MockSamples
from megasel.errors import UserError
from megasel.huggingface import export as exporting
from megasel.huggingface import families, metadata
from megasel.huggingface.architectures import choose_architecture
from tests.huggingface.models import (
    BATCH,
    VOCAB,
    export,
    first_samples,
    load_model,
    loss_of,
    same_bits,
    save_byte_level_tokenizer,
    save_random_model,
    tensors_in,
    train_pieces,
)
from tests.huggingface.on_ranks import first_losses, growth_while_writing, train_and_save
from tests.ranks import on_ranks, words
from tests.steps import INTERLEAVED, SHARDED, SP, TP2

TOLERANCE = 2e-6
# One large step moves every bias and gain away from where it started.
BASE = (
    f"--num-layers 2 --hidden-size 24 --num-attention-heads 4 --ffn-hidden-size 20 {BATCH} "
    f"--vocab-size {VOCAB} --init-method-std 0.3 --lr 0.2 --norm-epsilon 0.01 --eval-iters 1 "
)
RMS, SWIGLU, TANH = " --normalization RMSNorm ", " --swiglu ", " --openai-gelu "
ROPE = " --position-embedding-type rope --rotary-base 300 "
PARTIAL = ROPE + " --rotary-percent 0.7 "
NO_BIAS, QKV_BIAS = " --disable-bias-linear ", " --disable-bias-linear --add-qkv-bias "
GROUPS = " --group-query-attention --num-query-groups 2 "
UNTIED, CENTRED = " --untie-embeddings-and-output-weights ", " --apply-layernorm-1p "
WIDE_HEADS, ODD_WIDTH = " --kv-channels 12 ", " --kv-channels 6 --hidden-size 26 "
GEGLU, QK_NORM, LLAMA = " --geglu ", " --qk-layernorm ", RMS + SWIGLU + ROPE + NO_BIAS
GEMMA = RMS + GEGLU + ROPE + NO_BIAS + QK_NORM
GEMMA += f" --norm-placement sandwich --embedding-multiplier {24**0.5} "
WINDOW = " --window-size 4,0 "
SOME_WINDOWS = WINDOW + " --window-attn-skip-freq 2 "
LINEAR = " --rotary-seq-len-interpolation-factor 2.5 "
LLAMA3 = " --use-rope-scaling --rope-scaling-factor 3 --rope-original-max-position-embeddings 200 "
YARN = " --position-embedding-type yarn --rotary-scaling-factor 4 "
YARN += " --yarn-original-max-position-embeddings 40 "
YARN_OPTIONS = " --no-yarn-correction-range-round-to-int --yarn-beta-fast 4 --yarn-beta-slow 0.2 "
YARN_OPTIONS += " --mscale 2 --mscale-all-dim 0.7 "
MOE = LLAMA + " --num-experts 4 --moe-ffn-hidden-size 8 "
SHARED, PRE_SOFTMAX = " --moe-shared-expert-intermediate-size 12 ", " --moe-router-pre-softmax "
SIGMOID = " --moe-router-score-function sigmoid "
# These leave the router's function as it is.
SAME_ROUTER = " --moe-router-dtype fp64 --moe-router-topk-scaling-factor 1 "
SAME_ROUTER += " --moe-router-num-groups 2 --moe-router-group-topk 2 "
EXPORTABLE = {
    "gpt2": "",
    "gpt2-adapted": TANH + QKV_BIAS + GROUPS + UNTIED + CENTRED + "--max-position-embeddings 30",
    "llama": RMS + SWIGLU + ROPE + NO_BIAS + GROUPS + UNTIED + "--fp64",
    "llama-biased": RMS + SWIGLU + ROPE + WIDE_HEADS + CENTRED,
    "qwen2": RMS + SWIGLU + ROPE + QKV_BIAS + GROUPS + WIDE_HEADS,
    "mistral": RMS + SWIGLU + ROPE + NO_BIAS + ODD_WIDTH,
    "phi3": RMS + SWIGLU + PARTIAL + NO_BIAS + GROUPS + WIDE_HEADS,
    "arcee": RMS + TANH + ROPE + QKV_BIAS + GROUPS + WIDE_HEADS,
    "stablelm": SWIGLU + PARTIAL + QKV_BIAS + GROUPS + UNTIED,
    "starcoder2": ROPE + GROUPS + ODD_WIDTH + "--no-bias-gelu-fusion",
    "nemotron": PARTIAL + GROUPS + ODD_WIDTH + LLAMA3,
    "llama-geglu": RMS + GEGLU + ROPE + LLAMA3,
    "mistral-window": LLAMA + WINDOW + LINEAR,
    "ministral": LLAMA + SOME_WINDOWS,
    "qwen3": LLAMA + QK_NORM + SOME_WINDOWS + WIDE_HEADS + CENTRED + YARN,
    "olmo2": LLAMA + GROUPS + QK_NORM + "--qk-layernorm-scope projection --norm-placement post",
    "gemma3_text": GEMMA + TANH + SOME_WINDOWS + "--window-rotary-base 20" + YARN,
    "gemma3_text-one-rope": GEMMA + WINDOW + LINEAR + CENTRED + "--softmax-scale 0.25",
    "gemma3_text-no-window": GEMMA,
    "smollm3": RMS + SWIGLU + ROPE + QKV_BIAS + ODD_WIDTH + SOME_WINDOWS + "--no-rope-freq [1,0]",
    "qwen3-biased": LLAMA + QK_NORM + "--add-qkv-bias --add-proj-bias",
    "llama-proj-bias": LLAMA + "--add-proj-bias",
    "phi3-window": RMS + GEGLU + PARTIAL + NO_BIAS + WINDOW,
    "stablelm-yarn": SWIGLU + PARTIAL + NO_BIAS + YARN + YARN_OPTIONS,
    "starcoder2-window": ROPE + WINDOW + YARN + "--mscale 0.5",
    "mixtral": MOE + GROUPS + WINDOW + SAME_ROUTER,
    "qwen2_moe": MOE + SHARED + "--moe-shared-expert-gate --moe-layer-freq 2" + SOME_WINDOWS + YARN,
    "qwen2_moe-no-window": MOE + SHARED + PRE_SOFTMAX + "--moe-shared-expert-gate --add-qkv-bias",
    "qwen3_moe": MOE + QK_NORM + WIDE_HEADS + WINDOW + PRE_SOFTMAX + "--moe-router-topk 1",
    "olmoe": MOE + GROUPS + QK_NORM + "--qk-layernorm-scope projection --add-qkv-bias",
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """By name, a checkpoint and the validation loss of its weights."""
    root = tmp_path_factory.mktemp("trained")
    metrics = train_and_save(1, {root / name: BASE + flags for name, flags in EXPORTABLE.items()})
    return {folder.name: (folder, row["valid_loss"]) for folder, row in metrics.items()}


def validation_loss(folder):
    return loss_of(load_model(folder), first_samples(MockSamples(4, 24, VOCAB, 1234, 1), 4))


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("name", EXPORTABLE)
def test_loss_is_that_of_megasel(trained, tmp_path, name):
    checkpoint, loss = trained[name]
    assert export(checkpoint, tmp_path) == 0
    assert config_of(tmp_path)["model_type"] == name.partition("-")[0]
    assert validation_loss(tmp_path) == pytest.approx(loss, abs=TOLERANCE)
    dtypes = {tensor.dtype for tensor in tensors_in(tmp_path).values()}
    assert dtypes == {torch.float64 if "--fp64" in EXPORTABLE[name] else torch.float32}


@pytest.mark.parametrize(
    ("name", "settings", "stored"),
    [
        ("gpt2", {"activation_function": "gelu"}, {}),
        ("gpt2-adapted", {}, {"apply_layernorm_1p": True}),
        ("starcoder2", {"rope_parameters": {"rope_theta": 400.0}}, {}),
        ("olmoe", {"norm_topk_prob": False}, {}),
    ],
)
def test_the_comparison_notices_mistakes(trained, tmp_path, monkeypatch, name, settings, stored):
    def mistaken(*args):
        right = choose_architecture(*args)
        model = replace(right.model, **stored)
        return replace(right, settings=right.settings | settings, model=model)

    monkeypatch.setattr(metadata, "choose_architecture", mistaken)
    checkpoint, loss = trained[name]
    assert export(checkpoint, tmp_path) == 0
    assert validation_loss(tmp_path) != pytest.approx(loss, abs=TOLERANCE)


def test_a_qkv_bias_with_another_tokenizer_is_a_llama_that_imports_again(trained, tmp_path):
    checkpoint, loss = trained["qwen2"]
    save_byte_level_tokenizer(tmp_path / "tokenizer")
    output = tmp_path / "model"
    assert export(checkpoint, output, f"--tokenizer-model {tmp_path / 'tokenizer'}") == 0
    assert config_of(output)["model_type"] == "llama"
    assert validation_loss(output) == pytest.approx(loss, abs=TOLERANCE)
    expected = loss_of(load_model(output), first_samples(MockSamples(4, 24, VOCAB, 0, 0), 4))
    losses = first_losses(1, [f"--init-from-hf {output} {BATCH}"])
    assert losses == pytest.approx([expected], abs=TOLERANCE)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (RMS, "gpt2, has --normalization LayerNorm in place of --normalization RMSNorm"),
        (RMS + SWIGLU, "rope in place of --position-embedding-type learned_absolute"),
        (WIDE_HEADS, "gpt2, has --kv-channels 6 in place of --kv-channels 12"),
        (ODD_WIDTH, "in place of --position-embedding-type learned_absolute|4 heads divide"),
        (WINDOW, "gpt2, has no --window-size in place of --window-size 4"),
        (RMS + SWIGLU + PARTIAL + QKV_BIAS, "in place of --rotary-percent 0.7"),
        (RMS + PARTIAL, "in place of --rotary-percent 0.7"),
        (SWIGLU + ROPE, "in place of --normalization LayerNorm"),
        (SWIGLU + ROPE + NO_BIAS + WIDE_HEADS, "in place of --normalization LayerNorm"),
        (LLAMA + PARTIAL + LINEAR, "in place of --rotary-percent 0.7"),
        (LLAMA + "--softmax-scale 0.3", "llama, has no --softmax-scale in place of"),
        (LLAMA + QK_NORM + "--no-rope-freq 2", "qwen3, has no --no-rope-freq in place of"),
        (LLAMA + WINDOW + "--window-rotary-base 20", "in place of --window-"),
        (GEMMA + "--embedding-multiplier 4.9", "has --embedding-multiplier 4.898979"),
        (GEMMA + "--softmax-scale 0.3", "in place of --softmax-scale 0.3"),
        (GEMMA + YARN + YARN_OPTIONS, "in place of --no-yarn-correction-range-round-to-int"),
        (MOE + SIGMOID + PRE_SOFTMAX, "mixtral, has [^,]* softmax in place of [^,]* sigmoid;"),
        (MOE + SIGMOID + "--moe-router-enable-expert-bias", "no --moe-router-enable-expert-bias"),
        (MOE + "--moe-router-num-groups 2 --moe-router-group-topk 1", "no --moe-router-group-topk"),
        (MOE + "--moe-router-topk-scaling-factor 2", "no --moe-router-topk-scaling-factor"),
        (MOE.replace(NO_BIAS, " "), "mixtral, has --disable-bias-linear in place of no [^,]*;"),
        (MOE + SHARED + "--add-qkv-bias", "qwen2_moe, has --moe-shared-expert-gate in place of no"),
        (MOE + PRE_SOFTMAX, "mixtral, has no --moe-router-pre-softmax"),
        (
            MOE + QK_NORM + WIDE_HEADS + "--qk-layernorm-scope projection",
            "no --qk-layernorm in place",
        ),
    ],
)
@pytest.mark.quick
def test_what_no_architecture_reproduces_is_named(flags, named):
    with pytest.raises(UserError, match=named):
        choose_architecture(parse_config(words(BASE + flags)).model, True)


def test_a_field_that_no_family_knows_is_refused():
    newer = make_dataclass(
        "Newer", [("parallel_mlp", bool, False)], bases=(ModelConfig,), frozen=True
    )
    with patch.object(families, "ModelConfig", newer):
        assert choose_architecture(newer(), True).family.model_type == "gpt2"
        with pytest.raises(UserError, match="no --parallel-mlp in place of --parallel-mlp"):
            choose_architecture(newer(parallel_mlp=True), True)


def test_import_then_export_returns_the_same_bits(saved, tmp_path):
    sources = {
        saved("gpt2"): (TP2 + SP + SHARDED, ""),
        saved("qwen2"): (TP2 + INTERLEAVED, "--max-shard-size 30KB"),
        save_random_model("mistral", tmp_path / "mistral", torch.bfloat16): (
            INTERLEAVED + SHARDED + "--bf16",
            "",
        ),
    }
    runs = {
        tmp_path / f"{source.name}-run": f"--init-from-hf {source} {BATCH} --lr 0 {layout}"
        for source, (layout, _) in sources.items()
    }
    train_and_save(4, runs)
    for checkpoint, (source, (_, flags)) in zip(runs, sources.items(), strict=True):
        output = tmp_path / f"{source.name}-exported"
        assert export(checkpoint, output, flags) == 0
        original, exported = tensors_in(source), tensors_in(output)
        assert same_bits(original, exported), source.name
        assert validation_loss(output) == validation_loss(source)
        # The control: one bit of one number.
        next(iter(exported.values())).view(torch.uint8).view(-1)[0] ^= 1
        assert not same_bits(original, exported)


def test_shards_keep_to_their_size(trained, tmp_path):
    checkpoint, loss = trained["gpt2"]
    assert export(checkpoint, tmp_path, "--max-shard-size 8000") == 0
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    sizes = {}
    for name, tensor in tensors_in(tmp_path).items():
        sizes.setdefault(index["weight_map"][name], []).append(tensor.nbytes)
    assert all(sum(shard) <= 8000 or len(shard) == 1 for shard in sizes.values())
    assert sum(map(sum, sizes.values())) == index["metadata"]["total_size"]
    assert len(sizes) <= 2 * math.ceil(index["metadata"]["total_size"] / 8000)
    assert validation_loss(tmp_path) == pytest.approx(loss, abs=TOLERANCE)


def test_a_shard_is_never_whole_in_memory():
    ((writing, holding),) = on_ranks(1, growth_while_writing)
    assert writing < 64 << 20 < holding


def test_float16_that_overflows_is_refused(trained, tmp_path, monkeypatch, capsys):
    read = exporting.Checkpoint.read_weight
    monkeypatch.setattr(exporting.Checkpoint, "read_weight", lambda *args: read(*args) * 1e6)
    assert export(trained["gpt2"][0], tmp_path / "model", "--dtype float16") == 2
    assert "words.weight reaches" in capsys.readouterr().err
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_an_interrupted_export_leaves_nothing(trained, tmp_path, monkeypatch, error):
    output, read, seen = tmp_path / "model", exporting.Checkpoint.read_weight, []

    def interrupted(checkpoint, name):
        if name == "final_norm.bias":
            # What a SIGKILL would leave.
            seen.extend(path.name for path in output.iterdir())
            seen.extend(output.rglob("config.json"))
            raise error
        return read(checkpoint, name)

    monkeypatch.setattr(exporting.Checkpoint, "read_weight", interrupted)
    status = export(trained["gpt2"][0], output, "--max-shard-size 8000")
    assert status == (2 if isinstance(error, OSError) else 130)
    assert seen == ["export.partial"]
    assert not output.exists()


@pytest.mark.parametrize(
    ("present", "message"), [("notes.txt", "not empty"), ("export.partial", "was killed")]
)
def test_nothing_is_overwritten(trained, tmp_path, capsys, present, message):
    (tmp_path / present).write_text("mine")
    assert export(trained["gpt2"][0], tmp_path) == 2
    assert message in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(present, "mine")]


def test_bad_arguments_are_named(trained, tmp_path, capsys):
    checkpoint, output = trained["gpt2"][0], tmp_path / "model"
    train_pieces(model_type="bpe").save(tmp_path)
    (tmp_path / "file").touch()
    cases = [
        (tmp_path / "nothing", output, "", "holds no checkpoint"),
        (checkpoint, tmp_path / "file", "", "cannot write"),
        (checkpoint, output, "--dtyp x", "did you mean --dtype?"),
        (checkpoint, output, "--no-tokenizer --tokenizer-model x", "exclude each other"),
        (checkpoint, output, f"--tokenizer-model {tmp_path / 'typo'}", "there is no tokenizer"),
        (checkpoint, output, f"--tokenizer-model {tmp_path / 'file'}", "not a whole SentencePiece"),
        (checkpoint, output, f"--tokenizer-model {tmp_path}", "600 tokens, but the model has 101"),
    ]
    for *arguments, message in cases:
        assert export(*arguments) == 2
        assert message in capsys.readouterr().err
    assert not output.exists()


def test_a_run_on_bare_ids_says_that_it_has_no_tokenizer(trained, tmp_path, capsys):
    for name, flags in (("asked", "--no-tokenizer"), ("plain", "")):
        assert export(trained["gpt2"][0], tmp_path / name, flags) == 0
        printed = capsys.readouterr()
        assert "without a tokenizer" in printed.out
        assert ("give --tokenizer-model" in printed.err) == (name == "plain")
        assert config_of(tmp_path / name)["eos_token_id"] is None
