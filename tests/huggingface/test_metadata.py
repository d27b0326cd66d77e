"""An export has the run's precision, end token, context and tokenizer, and names no code."""

import shutil
import stat
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers

from megasel.checkpoint.reader import open_checkpoint
from megasel.cli.main import main
from megasel.data.tokenizers.huggingface import HuggingFaceTokenizer
from megasel.errors import UserError
from megasel.huggingface.hub import read_object
from megasel.huggingface.metadata import stop_tokens
from tests.checkpoint.runs import MOCK, checkpoint, edit_manifest, refusal, train
from tests.huggingface.models import (
    QUIET,
    VOCAB,
    edit_json,
    edit_tensors,
    export,
    load_model,
    same_bits,
    save_byte_level_tokenizer,
    save_random_model,
    tensors_in,
)

STEP = f"--mock-data --seq-length 16 --micro-batch-size 2 --train-iters 1 {QUIET}"
# Of the two special tokens, <|endoftext|> is 0 and this one is 1.
END = "<|end|>"


def tiny(folder, dtype=torch.float32, **settings):
    save_random_model("llama", folder, dtype, {"num_hidden_layers": 1})
    save_byte_level_tokenizer(folder, 90, eos_token=END, **settings)
    return folder


def tuned(source, flags=""):
    run = source.parent / "run"
    train(f"--init-from-hf {source} {STEP} --save {run} {flags}")
    return run


def exported(run, flags="", name="exported"):
    assert export(run, run.parent / name, flags) == 0
    return run.parent / name


@pytest.mark.parametrize(
    ("stored", "flags", "dtype"),
    [
        (torch.bfloat16, "", torch.float32),
        (torch.float16, "--bf16", torch.bfloat16),
        (torch.float32, "--fp16 --loss-scale 8", torch.float16),
        (torch.bfloat16, "--fp64", torch.float64),
        # In 16 bits, 1 + gain is not the gain that the run had.
        (torch.bfloat16, "--bf16 --apply-layernorm-1p", torch.float32),
    ],
)
def test_the_weights_are_those_that_the_run_computed_with(tmp_path, stored, flags, dtype):
    run = tuned(tiny(tmp_path / "source", stored), flags)
    model = load_model(exported(run), "auto")
    master = open_checkpoint(run, pytest.fail).read_weight("layers.0.fc2.weight")
    assert model.dtype == dtype
    assert torch.equal(model.model.layers[0].mlp.down_proj.weight, master.to(dtype))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tuned(tiny(tmp_path_factory.mktemp("described") / "source"))


@pytest.fixture
def reimported(run, tmp_path):
    """That run's checkpoint, as if the imported model had had other files."""

    def with_files(config, generation):
        copy = tmp_path / "run"
        shutil.copytree(run, copy)
        origin = open_checkpoint(copy, pytest.fail).origin
        origin |= {"config": origin["config"] | config, "generation_config": generation}
        edit_manifest(checkpoint(copy, 1), origin=origin)
        return copy

    return with_files


@pytest.mark.parametrize(
    ("in_config", "generation", "ends"),
    [
        (0, {"eos_token_id": 0}, [1, 0]),
        (0, None, [1, 0]),
        (0, {"temperature": 1.0}, [1, 0]),
        (None, {"eos_token_id": [0, 1]}, [0, 1]),
        (1, {}, [1]),
        # transformers' default, which in this tokenizer is a piece of text.
        (2, {"eos_token_id": 2}, [1]),
    ],
)
def test_it_stops_at_the_end_token_of_its_documents(reimported, in_config, generation, ends):
    run = reimported({"eos_token_id": in_config}, generation)
    for name, flags in (("whole", ""), ("bare", "--no-tokenizer")):
        model = load_model(exported(run, flags, name))
        assert torch.tensor(model.generation_config.eos_token_id).view(-1).tolist() == ends
        assert 1 in torch.tensor(model.config.eos_token_id)
    opened = open_checkpoint(run, pytest.fail)
    assert stop_tokens(opened, opened.tokenizer()) == ends


@pytest.mark.parametrize(
    ("flags", "end"), [("--tokenizer-type NullTokenizer", 101), ("--null-tokenizer-eod-id 7", 7)]
)
def test_the_end_token_that_flags_name_among_bare_ids(tmp_path, flags, end):
    train(MOCK + f"{flags} --train-iters 3 --save {tmp_path / 'run'}")
    assert load_model(exported(tmp_path / "run")).generation_config.eos_token_id == end


def test_an_imported_model_stops_at_the_id_that_a_flag_names(tmp_path):
    run = tuned(save_random_model("llama", tmp_path / "source"), "--null-tokenizer-eod-id 7")
    assert load_model(exported(run)).generation_config.eos_token_id == [7, 2]


def test_another_tokenizers_end_token_does_not_replace_the_learned_one(run, tmp_path):
    save_byte_level_tokenizer(tmp_path, 90, eos_token="<|endoftext|>")
    output = exported(run, f"--tokenizer-model {tmp_path}", "retokenized")
    assert load_model(output).generation_config.eos_token_id == [1, 0]


@pytest.mark.parametrize(("named", "end"), [(1, 1), ([1, 0], 1), (2, None), (None, None)])
def test_only_the_models_config_may_name_the_end_token(tmp_path, named, end):
    """Token 2 is a piece of text."""
    save_random_model("llama", tmp_path, changes={"eos_token_id": named})
    save_byte_level_tokenizer(tmp_path, 90)
    file = tmp_path / "tokenizer.json"
    file.write_text(file.read_text().replace("<|endoftext|>", "<|start|>"))
    tokenizer = HuggingFaceTokenizer.from_name(str(tmp_path))
    assert (tokenizer.eod, tokenizer.settings.get("eos_token")) == (end, end and END)


def test_gpt2s_tokenizer_comes_with_the_files_of_its_slow_class(tmp_path):
    source = tiny(tmp_path / "source", tokenizer_class="GPT2Tokenizer")
    output, text = exported(tuned(source)), "the rank keeps its layers"
    from_files = HuggingFaceTokenizer.from_gpt2_files(output / "vocab.json", output / "merges.txt")
    assert from_files.encode(text) == transformers.AutoTokenizer.from_pretrained(source).encode(
        text
    )
    # The slow class skips the first line.
    assert (output / "merges.txt").read_text().startswith("#version")


def test_an_adapter_beside_the_weights_is_not_passed_over(tmp_path):
    (tiny(tmp_path) / "adapter_config.json").write_text("{}")
    assert "holds an adapter" in refusal(f"--init-from-hf {tmp_path} {STEP}")


def test_rotary_tables_and_a_tied_copy_of_another_type_are_no_obstacle(tmp_path):
    source = save_random_model("llama-biased", tmp_path / "source")
    before = {name: tensor.clone() for name, tensor in tensors_in(source).items()}
    extras = {
        "model.layers.0.self_attn.rotary_emb.cos_cached": torch.ones(2),
        "lm_head.weight": before["model.embed_tokens.weight"].double(),
    }
    edit_tensors(source, lambda tensors: tensors | extras)
    assert same_bits(tensors_in(exported(tuned(source, "--lr 0"))), before)


def test_every_limit_follows_an_extended_context(tmp_path):
    source = tiny(tmp_path / "source", model_max_length=48)
    edit_json(source / "generation_config.json", max_length=48)
    output = exported(tuned(source, "--max-position-embeddings 96"))
    model, tokenizer = load_model(output), transformers.AutoTokenizer.from_pretrained(output)
    assert model.config.max_position_embeddings == model.generation_config.max_length == 96
    assert tokenizer.model_max_length == 96


def test_the_settings_are_also_spelled_for_transformers_4(tmp_path):
    named = {"additional_special_tokens": ["<|endoftext|>"], "image_token": END}
    source = tiny(tmp_path / "source", tokenizer_class="GemmaTokenizer", **named)
    output = exported(tuned(source))
    assert "rope_theta" not in read_object(source / "config.json")
    assert read_object(output / "config.json")["rope_theta"] == 500
    assert read_object(output / "tokenizer_config.json")["extra_special_tokens"] == {
        "image_token": END
    }
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, (output, source))
    assert ours.padding_side == theirs.padding_side == "left"
    assert sorted(ours.all_special_tokens) == sorted(theirs.all_special_tokens)
    assert ours.image_token == END


def test_a_stray_window_does_not_reach_the_cache(reimported):
    model = load_model(exported(reimported({"sliding_window": 2}, None)))
    assert not any(transformers.DynamicCache(config=model.config).is_sliding)


def test_no_key_that_names_code_is_followed_or_passed_on(reimported, capsys):
    code = {
        "attn_implementation": "someone/code",
        "_attn_implementation": "someone/code",
        "auto_map": {"AutoModelForCausalLM": "someone/code--a.B"},
        "custom_pipelines": {"own": {"impl": "someone/code--a.B"}},
        "_name_or_path": "someone/code",
        "transformers_weights": "someone.safetensors",
    }
    run = reimported(code, {"custom_generate": "someone/code"})
    assert all("someone" not in path.read_text() for path in exported(run).glob("*config.json"))
    with patch("transformers.integrations.hub_kernels.get_kernel", side_effect=AssertionError):
        assert main(["sample", "--load", str(run), "--prompt", "the"]) == 0, capsys.readouterr()


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
@pytest.mark.parametrize("name", ["AutoModel", "LlamaForCausalLM", "AutoConfigFast"])
def test_a_tokenizer_class_must_be_a_tokenizer(tmp_path, file, name):
    edit_json(tiny(tmp_path) / file, tokenizer_class=name)
    with pytest.raises(UserError, match=f"tokenizer_class {name} is no tokenizer"):
        HuggingFaceTokenizer.from_name(str(tmp_path))


def test_an_end_token_of_the_wrong_type_is_refused(tmp_path):
    edit_json(tiny(tmp_path) / "generation_config.json", eos_token_id=[0, "1"])
    assert "eos_token_id [0, '1'], which must" in refusal(f"--init-from-hf {tmp_path} {STEP}")


def test_a_pad_row_must_exist():
    assert "outside the vocabulary" in refusal(MOCK + "--embedding-padding-idx 101")


def test_config_json_moves_last_so_that_a_partial_export_is_no_model(tmp_path):
    run = tuned(tiny(tmp_path / "source"))
    with patch.object(Path, "rename", autospec=True, side_effect=Path.rename) as rename:
        output = exported(run)
    moved = [call.args[0].name for call in rename.call_args_list]
    assert sorted(moved) == sorted(path.name for path in output.iterdir())
    assert moved[-1] == "config.json"


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_an_export_is_no_more_readable_than_its_checkpoint(reimported, tmp_path, mode):
    run, mounted = reimported({}, None), tmp_path / "mounted"
    for path in (run, *run.rglob("*")):
        path.chmod(0o755 if path.is_dir() else mode)
    mounted.mkdir()
    new = exported(run)
    for path in (new, *new.iterdir(), *exported(run, name="mounted").iterdir()):
        is_open = path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH)
        assert is_open == mounted.stat().st_mode & mode & 0o044, path


def test_added_tokens_need_no_embedding_until_a_text_holds_one(tmp_path, capsys):
    source = tiny(tmp_path / "source")
    larger = transformers.AutoTokenizer.from_pretrained(source)
    larger.add_tokens([f"<unused{number}>" for number in range(VOCAB - len(larger))])
    larger.add_special_tokens({"pad_token": "<pad>", "mask_token": "<mask>"})
    larger.save_pretrained(source)
    run = tuned(source)
    output = exported(run)
    assert tensors_in(output)["lm_head.weight"].shape[0] == VOCAB
    assert len(transformers.AutoTokenizer.from_pretrained(output)) == VOCAB + 2
    assert main(["sample", "--load", str(run), "--prompt", "a<pad>"]) == 2
    assert "'<pad>', a token for which the model has no embedding" in capsys.readouterr().err

    (tmp_path / "book.txt").write_text("the rank " * 50 + "<mask>")
    flags = f"--seq-length 8 --init-from-hf {source} --data-path {tmp_path}/book.txt"
    assert "book.txt holds '<mask>'" in refusal(flags)
