"""What the user did not change survives import, resumes and export."""

import contextlib
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from megasel.checkpoint.manifest import read_manifest
from megasel.checkpoint.reader import open_checkpoint
from megasel.huggingface.hub import read_object
from megasel.runspec.command_line import parse_run
from megasel.runspec.resume import as_restarted
from tests.checkpoint.runs import checkpoint, edit_manifest, refusal, train
from tests.huggingface.models import (
    edit_json,
    export,
    load_model,
    same_bits,
    save_byte_level_tokenizer,
    save_random_model,
    tensors_in,
)
from tests.ranks import read_metrics, warnings_in

# `run` is iteration 2 of OLD_FLAGS, as the first release saved it, with the whole run's metrics.
# transformers gives the model's tokenizer a start token and one more token; that release did not.
FORMAT_1 = Path(__file__).parent / "format1"
RUN = "--micro-batch-size 4 --eval-iters 0 --distributed-backend gloo --seq-length 16 "
OLD_FLAGS = RUN + "--split 1,0,0 --train-iters 6 "
TEMPLATES = {"default": "{{ messages }}<|end|>", "tool_use": "{{ tools }}<|end|>"}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """A bfloat16 Mistral with two stop tokens, sampling defaults and two templates."""
    folder = save_random_model("mistral", tmp_path_factory.mktemp("chat"), torch.bfloat16)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=save_byte_level_tokenizer(folder, 90),
        eos_token="<|endoftext|>",
        chat_template=TEMPLATES,
        model_max_length=999,
    ).save_pretrained(folder)
    edit_json(folder / "config.json", eos_token_id=[0, 1], attention_dropout=0.25, note="mine")
    generation = transformers.GenerationConfig(eos_token_id=[0, 1], do_sample=True, temperature=0.6)
    generation.save_pretrained(folder)
    return folder


def settings_of(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(folder).to_dict()
    return {
        "config": config | {"_name_or_path": ""},
        "generation": transformers.GenerationConfig.from_pretrained(folder).to_dict(),
        "tokenizer": (tokenizer.chat_template, tokenizer.special_tokens_map),
        "length": tokenizer.model_max_length,
    }


def test_everything_survives_a_resume_without_the_model(chat, tmp_path):
    run, output = tmp_path / "run", tmp_path / "model"
    flags = f"{RUN} --mock-data --train-iters 2 --save {run} --load {run} "
    first = train(flags + f"--init-from-hf {chat} --lr 0 --exit-interval 1")
    shape = (
        "--hidden-size 32 --ffn-hidden-size 40 --group-query-attention --num-query-groups 2 "
        "--swiglu --normalization RMSNorm --norm-epsilon 1e-6 --disable-bias-linear "
        "--untie-embeddings-and-output-weights --position-embedding-type rope "
        "--max-position-embeddings 48 --vocab-size 101"
    )
    assert not warnings_in(first.output + train(flags + shape).output)
    assert export(run, output, "--dtype bfloat16") == 0
    assert settings_of(output) == settings_of(chat)
    assert settings_of(output)["tokenizer"][0] == TEMPLATES
    assert same_bits(tensors_in(output), tensors_in(chat))
    assert len({file.stat().st_mode for file in output.iterdir()}) == 1


def test_what_the_user_changed_is_exported_and_another_tokenizer_is_warned_of(chat, tmp_path):
    other, run, output = tmp_path / "other", tmp_path / "run", tmp_path / "model"
    save_byte_level_tokenizer(other, 80, eos_token="<|end|>")
    flags = f"{RUN} --mock-data --train-iters 1 --init-from-hf {chat} "
    assert not warnings_in(train(flags + f"--tokenizer-model {chat / 'tokenizer.json'}").output)
    changed = train(flags + f"--tokenizer-model {other} --attention-dropout 0 --save {run}")
    assert f"other tokens or another end token than that of {chat}" in changed.output
    assert export(run, output, "--dtype float32") == 0
    model = load_model(output, "auto")
    assert (model.dtype, model.config.attention_dropout) == (torch.float32, 0)
    assert (model.config.eos_token_id, model.generation_config.eos_token_id) == (1, 1)
    assert (model.config.sliding_window, model.generation_config.temperature) == (24, 0.6)


@pytest.fixture
def old(tmp_path):
    """The sample's copy, and its command line."""
    root = shutil.copytree(FORMAT_1, tmp_path / "old")
    paths = f"--init-from-hf {root}/model --data-path {root}/text.jsonl --load {root}/run "
    return root, OLD_FLAGS + paths


def test_an_old_run_keeps_its_ids_dropout_and_rate_also_once_saved_again(old, tmp_path):
    root, flags = old
    expected = read_metrics(root / "run" / "metrics.jsonl")[2:]
    flags += f"--save {root}/run "
    halves = [train(flags + "--exit-interval 4"), train(flags)]
    assert not any(warnings_in(half.output) for half in halves)
    for key in ("loss", "lr"):
        column = halves[0].column(key) + halves[1].column(key)
        assert column == pytest.approx([row[key] for row in expected], rel=1e-5)
    saved = read_manifest(checkpoint(root / "run", 6))
    assert saved.origin["config"] == read_object(root / "model" / "config.json")
    assert export(root / "run", tmp_path / "model") == 0
    assert load_model(tmp_path / "model").config.attention_dropout == 0.1
    # That run never had a start token, so its export adds none.
    ours = open_checkpoint(root / "run", pytest.fail).tokenizer().encode("the rank")
    exported, source = map(
        transformers.AutoTokenizer.from_pretrained, (tmp_path / "model", root / "model")
    )
    assert exported("the rank").input_ids == ours != source("the rank").input_ids


def test_an_old_run_goes_on_training_its_pad_row(old):
    root, flags = old
    edit_json(root / "model" / "config.json", pad_token_id=5)
    flags = flags.split()
    assert parse_run(flags, 1).model.embedding_padding_idx is None
    longer = [*flags, "--seq-length", "12"]
    assert parse_run(longer, 1).model.embedding_padding_idx is None
    assert parse_run(flags[: flags.index("--load")], 1).model.embedding_padding_idx == 5


def test_a_restarted_job_knows_its_old_checkpoint_however_that_named_the_tokenizer(
    old, monkeypatch
):
    monkeypatch.chdir(old[0])
    saved = read_manifest(checkpoint(Path("run"), 2))
    # Format 1 recorded the folder that the model's name led to.
    edit_manifest(checkpoint(Path("run"), 2), flags=saved.flags | {"tokenizer_model": "snapshot"})
    flags = f"{OLD_FLAGS} --init-from-hf model --data-path text.jsonl --save run --save-interval 2 "
    flags += "--metrics-file run/metrics.jsonl --distributed-backend gloo "
    assert as_restarted(parse_run(flags.split(), 1))
    assert not as_restarted(parse_run([*flags.split(), "--tokenizer-model=model"], 1))


def test_a_new_run_gets_new_ids_from_the_cache_that_an_old_run_filled(old):
    root, flags = old
    edit_json(root / "model" / "tokenizer_config.json", without=["added_tokens_decoder"])
    flags += f"--data-cache-path {root}/cache "
    resumed, anew = (train(flags + more).output for more in ("", "--finetune"))
    counts = [int(text.partition(" tokens in ")[0].split()[-1]) for text in (resumed, anew)]
    documents = len((root / "text.jsonl").read_text("utf-8").splitlines())
    assert counts[1] == counts[0] + documents
    assert "another tokenizer" in anew


def test_an_old_run_outlives_its_tokenizers_files_but_refuses_others(old):
    root, flags = old
    save_byte_level_tokenizer(root / "other", 55)
    assert "another tokenizer" in refusal(flags + f"--tokenizer-model {root}/other")
    assert "there is no tokenizer" in refusal(flags + f"--tokenizer-model {root}/typo")
    (root / "model" / "tokenizer.json").write_text("{")
    flags = flags.replace(f"{root}/model", "model")
    assert "goes on with the tokenizer in" in train(flags, lambda: contextlib.chdir(root)).output
