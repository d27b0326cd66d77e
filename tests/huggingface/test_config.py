"""From config.json and the user's flags to a run's configuration."""

import json
import random

import pytest
import transformers

from megasel.cli.main import main
from megasel.config.reading import parse_config
from megasel.data.corpus import open_corpus, vocab_size_of
from megasel.errors import UserError
from megasel.huggingface.hub import read_object
from megasel.huggingface.pretrained import MODEL_TYPES, read_pretrained, with_pretrained_shape
from megasel.runspec.command_line import parse_run
from tests.data.helpers import random_documents, write_book, write_documents
from tests.huggingface.models import (
    FAMILIES,
    LINEAR,
    MODELS,
    VOCAB,
    YARN,
    config_values,
    save_byte_level_tokenizer,
    train_pieces,
)
from tests.ranks import words

LONGROPE = {"rope_type": "longrope", "short_factor": [1] * 6, "long_factor": [2] * 6, "factor": 2}
GEMMA_ROPES = {"full_attention": {"rope_type": "default"}, "sliding_attention": YARN}


@pytest.fixture
def configured(tmp_path):
    """The run's configuration, for a folder that holds a config.json and no weights."""

    def parse(name, flags="--mock-data", **changes):
        (tmp_path / "config.json").write_text(json.dumps(config_values(name, **changes)))
        return parse_run(["--init-from-hf", str(tmp_path), *words(flags)], 1)

    return parse


def test_nothing_changes_without_the_flag():
    config = parse_config([])
    assert with_pretrained_shape(config) is config


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_absent_keys_mean_what_they_mean_to_transformers(model_type):
    full = transformers.AutoConfig.for_model(model_type).to_dict()
    assert read_pretrained({"model_type": model_type}, "") == read_pretrained(full, "")


@pytest.mark.parametrize(
    ("name", "changes", "flags", "expected"),
    [
        ("llama", {}, "", (0, 0, 2e-5)),
        ("qwen2", {"attention_dropout": 0.2}, "", (0, 0.2, 2e-5)),
        ("gpt2", {"resid_pdrop": 0.3, "attn_pdrop": 0.0}, "--min-lr 1e-4", (0.3, 0, 1e-4)),
        ("llama", {}, "--hidden-dropout 0.1 --attention-dropout 0.2 --lr 1e-3", (0.1, 0.2, 1e-3)),
    ],
)
def test_dropout_is_the_models_and_the_rate_gentle(configured, name, changes, flags, expected):
    config = configured(name, f"--mock-data {flags}", **changes)
    model = config.model
    assert (model.hidden_dropout, model.attention_dropout, config.optimizer.lr) == expected


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 700, "rope_scaling": None},
        {"rope_theta": 700.0, "rope_scaling": {"type": "default"}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 700}},
    ],
)
def test_both_spellings_of_the_rotary_base(configured, spelling):
    assert configured("llama", **spelling).model.rotary_base == 700


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama", {"model_type": "gemma"}, "model_type gemma; give a model of type gpt2, llama"),
        ("llama", {"model_type": None}, "no model_type"),
        ("qwen3", {"rope_scaling": LONGROPE}, "rope scaling of type longrope"),
        ("olmo2", {"rope_scaling": {"rope_type": "proportional"}}, "of type proportional"),
        ("llama", {"rope_scaling": LINEAR | {"factor": None}}, "factor None, which must be a"),
        ("llama", {"rope_scaling": YARN | {"factor": 1, "attention_factor": 2.0}}, "attention_fa"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping 30"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention True"),
        ("gemma3", {"rope_parameters": GEMMA_ROPES}, "scaling of its own for sliding_attention"),
        ("gemma3", {"query_pre_attn_scalar": -1}, "implies --softmax-scale"),
        ("gemma3", {"hidden_activation": "relu"}, "hidden_activation 'relu'"),
        ("smollm3", {"use_sliding_window": False}, "but sliding_window turned off"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "lists 2 layers"),
        ("mistral", {"sliding_window": 0}, "sliding_window is 0"),
        ("qwen3", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ("qwen2", {"rope_parameters": {"full_attention": {}}}, "differ by layer"),
        ("qwen2", {"layer_types": ["linear_attention"] * 4}, "linear_attention in layer_types"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv 8.0"),
        ("mixtral", {"router_jitter_noise": 0.01}, "router_jitter_noise 0.01"),
        ("mixtral", {"num_experts_per_tok": 1}, "its router cannot learn"),
        ("olmoe", {"num_experts_per_tok": 5}, "num_experts_per_tok 5, but only 4 experts"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step is 0"),
        ("llama", {"hidden_act": "relu2"}, "hidden_act 'relu2'"),
        ("llama", {"mlp_bias": True}, "mlp_bias without attention_bias"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"model_type": "own", "auto_map": {"AutoConfig": "a.B"}}, "model_type own"),
        ("llama", {"is_causal": False}, "is_causal False"),
        ("gpt2", {"activation_function": "relu"}, "activation_function 'relu'"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights False"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx True"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention True"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("gpt2", {"n_head": 5}, "5 heads, which do not suit its hidden size of 32"),
        ("gpt2", {"n_head": 0}, "--num-attention-heads 0, which must be at least 1"),
        ("gpt2", {"n_layer": "4"}, "not valid .*'n_layer' expected int"),
        ("gpt2", {"n_layer": True}, "not valid .*'n_layer' expected int"),
        ("llama", {"num_key_value_heads": 3}, "do not suit .* 3 key-value heads"),
        ("llama", {"rms_norm_eps": float("nan")}, "--norm-epsilon nan, which must be a finite"),
        ("llama", {"tie_word_embeddings": "false"}, "'tie_word_embeddings' expected bool"),
        ("llama", {"rope_scaling": 2}, "is not valid"),
        ("qwen2", {"num_hidden_layers": 10**12}, "--num-layers 10+, which must be at most 4,096"),
        ("llama", {"num_hidden_layers": -1}, "--num-layers -1, which must be at least 1"),
    ],
)
def test_what_megasel_cannot_reproduce_is_named(configured, name, changes, named):
    with pytest.raises(UserError, match=named):
        configured(name, **changes)


@pytest.mark.parametrize(
    ("name", "changes", "window"),
    [
        ("mistral", {}, 24),
        ("mistral", {"sliding_window": None}, None),
        ("qwen2", {"sliding_window": 24, "max_window_layers": 0}, None),
        ("qwen2", {"sliding_window": 24, "use_sliding_window": True}, None),
        ("qwen2", {"sliding_window": 24, "use_sliding_window": True, "max_window_layers": 3}, 24),
    ],
)
def test_a_window_is_kept_even_if_no_sequence_reaches_it(configured, name, changes, window):
    """A later job may raise the length, with only the checkpoint to go by."""
    for length in (16, 25):
        model = configured(name, f"--mock-data --seq-length {length}", **changes).model
        assert (model.window_size, model.max_positions) == (window and window - 1, 48)
        assert model.window == (model.window_size if length == 25 else None)


def test_a_mistral_with_layer_types_has_a_window_on_those_layers_only(configured):
    kinds = ["full_attention", "sliding_attention"] * 2
    model = configured("mistral", "--mock-data --seq-length 25", layer_types=kinds).model
    assert model.windowed_layers == (False, True, False, True)


@pytest.mark.parametrize(
    ("name", "flags", "named"),
    [
        ("llama", "--rotary-base 499", "--rotary-base 499.0 contradicts .* --rotary-base 500"),
        ("llama", "--qk-layernorm", "which has no --qk-layernorm"),
        ("llama", "--window-size 5,0", "which has no --window-size"),
        ("llama", "--softmax-scale 1", "which has no --softmax-scale"),
        ("llama", "--embedding-multiplier 2", "which has --embedding-multiplier 1"),
        ("llama-biased", "--group-query-attention --num-query-groups 2", "groups 2 contradicts"),
        ("llama3.1", "--use-rope-scaling false", "which has --use-rope-scaling"),
        ("qwen2.5", "--position-embedding-type rope", "which has --position-embedding-type yarn"),
        ("gpt2", "--position-embedding-type yarn", "which has --position-embedding-type learned"),
        ("mixtral", "--ffn-hidden-size 8", "which has --ffn-hidden-size 40"),
        ("mixtral", "--moe-router-pre-softmax", "which has no --moe-router-pre-softmax"),
        ("qwen2_moe", "--moe-layer-freq 4", r"which has --moe-layer-freq \[0,0,0,1\]"),
        ("qwen3_moe", "--num-experts 8", "which has --num-experts 6"),
        ("llama", "--num-experts 8", "which has --num-experts 0"),
        ("olmo2", "--norm-placement pre", "which has --norm-placement post"),
        ("gemma3", "--window-attn-skip-freq 2", r"has --window-attn-skip-freq \[1,1,0,1\]"),
        ("gemma3", "--window-rotary-base 10", "which has --window-rotary-base 20"),
        ("smollm3", "--no-rope-freq 4", r"which has --no-rope-freq \[0,0,1,0\]"),
    ],
)
@pytest.mark.quick
def test_a_flag_that_would_make_another_model_is_named(configured, name, flags, named):
    with pytest.raises(UserError, match=named) as raised:
        configured(name, f"--mock-data {flags}")
    assert "problems" not in str(raised.value)


def test_any_damaged_configuration_gives_a_model_or_a_message():
    rng, outcomes = random.Random(0), set()
    junk = [None, True, 0, -1, 3, 0.5, 1e308, 10**30, float("nan"), "8", "x", [], [1], {}, {"a": 1}]
    for _ in range(400):
        values = config_values(rng.choice([*MODELS, *FAMILIES]))
        part = rng.choice([values, values.get("rope_scaling", values)])
        part[rng.choice([*part, "layer_types", "attention_factor"])] = rng.choice(junk)
        try:
            pretrained = read_pretrained(values, "")
            outcomes.add(bool(pretrained.family.write(pretrained.model)))
        except UserError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_only_rotary_positions_can_be_extended(configured):
    flags = "--mock-data --seq-length 64 --max-position-embeddings 64"
    assert configured("llama", flags).model.max_positions == 64
    with pytest.raises(UserError, match="--seq-length 64 is above the 48 positions"):
        configured("gpt2", flags)


def test_flags_that_agree_or_are_the_users_own_stay(configured):
    flags = (
        "--mock-data --num-layers 4 --swiglu --kv-channels 8 --rotary-base 500 --vocab-size 101 "
        "--seq-length 16 --hidden-dropout 0.3 --attention-backend unfused"
    )
    model = configured("llama", flags).model
    assert (model.seq_length, model.hidden_dropout, model.fused_attention) == (16, 0.3, False)


def test_all_contradictions_and_typos_come_at_once(configured):
    with pytest.raises(UserError) as raised:
        configured("gpt2", "--mock-data --num-layers 5 --swiglu --vocab-size 128 --seq-lenght 8")
    for part in (
        "--num-layers 5 contradicts",
        "which has --num-layers 4",
        "which has no --swiglu",
        "which has --vocab-size 101",
        "did you mean --seq-length?",
    ):
        assert part in str(raised.value)


def corpus_of(config):
    corpus = open_corpus(config.data, config.tokenizer, lambda _: None)
    assert corpus.vocab_size == vocab_size_of(config.data, config.tokenizer)
    return corpus.tokenizer.kind, corpus.tokenizer.vocab_size, corpus.vocab_size


def test_the_models_tokenizer_reads_the_text_unless_the_user_names_one(configured, tmp_path):
    text = f"--data-path {write_book(tmp_path / 'book.txt')}"
    save_byte_level_tokenizer(tmp_path, 90).model.save(str(tmp_path))
    save_byte_level_tokenizer(tmp_path / "other", 80)
    assert corpus_of(configured("gpt2", text)) == ("huggingface", 90, VOCAB)
    for flags, size in (
        (f"--tokenizer-model {tmp_path / 'other'}", 80),
        ("--tokenizer-type GPT2BPETokenizer", 90),
    ):
        assert corpus_of(configured("gpt2", f"{text} {flags}")) == ("huggingface", size, VOCAB)
    with pytest.raises(UserError, match=r"85 is less than the 90 tokens .* resize_token_emb"):
        corpus_of(configured("gpt2", text, vocab_size=85))


def test_a_folder_with_only_a_sentencepiece_model(configured, tmp_path):
    train_pieces(model_type="bpe").save(tmp_path)
    assert corpus_of(configured("llama", vocab_size=640)) == ("huggingface", 600, 640)
    flags = "--mock-data --tokenizer-type Llama2Tokenizer"
    assert corpus_of(configured("llama", flags, vocab_size=640)) == ("sentencepiece", 600, 640)


def test_a_folder_without_a_tokenizer_takes_ids_but_no_text(configured, tmp_path):
    tokens = write_documents(tmp_path / "tokens", random_documents(20, vocab_size=VOCAB))
    for flags in (
        "--mock-data",
        f"--data-path {tokens}",
        "--mock-data --tokenizer-type NullTokenizer",
    ):
        assert corpus_of(configured("llama", flags)) == ("null", VOCAB, VOCAB)
    for flags in ("", f"--data-path {write_book(tmp_path / 'book.txt')}"):
        with pytest.raises(UserError, match="has no tokenizer to read text with"):
            configured("llama", flags)


def test_a_plan_needs_nothing_but_the_config(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(config_values("llama", num_hidden_layers=1)))
    assert main(["plan", "--init-from-hf", str(tmp_path)]) == 0, capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "pad", "row"),
    [("llama", 7, 7), ("llama", -1, 100), ("llama", None, None), ("gpt2", 7, None)],
)
def test_the_pad_row_is_that_of_transformers(configured, name, pad, row):
    config = transformers.AutoConfig.for_model(**config_values(name, pad_token_id=pad))
    model = transformers.AutoModelForCausalLM.from_config(config)
    assert model.get_input_embeddings().padding_idx == row
    assert configured(name, pad_token_id=pad).model.embedding_padding_idx == row
    with pytest.raises(UserError, match="--embedding-padding-idx 3 contradicts"):
        configured(name, "--mock-data --embedding-padding-idx 3", pad_token_id=pad)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_as_windows_saves_it(configured, tmp_path, encoding):
    configured("llama")
    path = tmp_path / "config.json"
    expected = read_object(path)
    path.write_bytes(path.read_text().replace(", ", ",\r\n").encode(encoding))
    assert read_object(path) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "not valid JSON"), ("[]", "not a JSON object"), ("[" * 200_000, "nests too deeply")],
    ids=["empty", "list", "deep"],
)
def test_a_config_that_is_no_json_object(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(UserError, match=message):
        read_object(tmp_path / "config.json")


def test_a_path_that_is_no_models_folder(tmp_path):
    (tmp_path / "file").touch()
    for name, message in (
        ("", "has no config.json"),
        ("file", "is a file"),
        ("x", "no such folder"),
    ):
        with pytest.raises(UserError, match=message):
            parse_run(["--init-from-hf", str(tmp_path / name)], 1)
