"""`megasel sample` writes what the exported model writes in transformers."""

import sys
import tempfile
from unittest.mock import patch

import pytest
import torch
import transformers
from sentencepiece import SentencePieceProcessor

from megasel.cli.main import main
from tests.checkpoint.runs import MOCK, SMALL, contents, train
from tests.data.helpers import write_book
from tests.huggingface.models import edit_json, export, load_model, save_byte_level_tokenizer
from tests.huggingface.models import save_random_model as save_model
from tests.ranks import words

SHORT = "--seq-length 24 --train-iters 1 --lr-warmup-iters 0 --init-method-std 0.5 "
PROMPT = "the café keeps"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("sampled")
    book = f"--data-path {write_book(root / 'book.txt')} --vocab-size 300 "
    train(SMALL + SHORT + book + f"--save {root}/pieces")
    train(MOCK + SHORT + f"--save {root}/ids")
    train(MOCK + SHORT + f"--save {root}/unknown --normalization RMSNorm")
    return root


@pytest.fixture
def sample(capsys, tmp_path):
    """It also checks that the temporary export is gone."""
    (scratch := tmp_path / "scratch").mkdir()

    def run(folder, prompt, flags="", status=0):
        capsys.readouterr()
        with patch.object(tempfile, "tempdir", str(scratch)):
            argv = ["sample", "--load", str(folder), "--prompt", prompt, *words(flags)]
            assert main(argv) == status
        assert not list(scratch.glob("megasel*"))
        return capsys.readouterr()

    return run


@torch.no_grad()
def likeliest(model, tokens, count):
    """Without `generate`, and without its cache."""
    for _ in range(count):
        tokens = [*tokens, model(torch.tensor([tokens])).logits[0, -1].argmax().item()]
    return tokens


def test_the_text_is_that_of_the_export_and_the_run_stays_as_it_was(runs, sample, tmp_path):
    run, before = runs / "pieces", contents(runs / "pieces")
    assert export(run, tmp_path / "model") == 0
    model = load_model(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    prompt = tokenizer(PROMPT, return_tensors="pt")
    # The two libraries show stray bytes differently.
    decode = SentencePieceProcessor(str(tmp_path / "model/tokenizer.model")).decode

    def text(flags):
        return sample(run, PROMPT, f"--max-new-tokens 8 {flags}").out.removesuffix("\n")

    greedy = decode(likeliest(model, prompt.input_ids[0].tolist(), 8))
    assert text("--temperature 0") == text("--top-k 1") == text("--top-p 0.001") == greedy
    torch.manual_seed(5)
    drawn = model.generate(**prompt, max_new_tokens=8, do_sample=True, temperature=3.0, top_k=0)
    assert text("--seed 5 --temperature 3") == decode(drawn[0].tolist())
    others = greedy, text("--seed 6 --temperature 3"), text("--seed 5")
    assert decode(drawn[0].tolist()) not in others
    assert contents(run) == before


def test_it_stops_at_the_end_of_the_context_and_takes_bare_ids(runs, sample):
    done = sample(runs / "ids", "3 1 4", "--temperature 0")
    assert done.out.startswith("3 1 4 ")
    assert len(done.out.split()) == 24
    assert "stopped after 21 tokens" in done.err


def test_an_imported_model_keeps_its_end_tokens_but_not_its_penalty(sample, tmp_path):
    source = save_model("gpt2", tmp_path / "source")
    tokenizer = save_byte_level_tokenizer(tmp_path / "tokenizer")
    prompt = tokenizer.encode(PROMPT).ids
    new = likeliest(load_model(source), prompt, 30)[len(prompt) :]
    end = next(at for at in range(1, 30) if new[at] not in new[:at] and len(set(new[:at])) < at)
    edit_json(source / "generation_config.json", eos_token_id=[0, new[end]], repetition_penalty=9.0)
    flags = "--mock-data --micro-batch-size 1 --train-iters 1 --eval-iters 0 --lr 0"
    train(f"{flags} --init-from-hf {source} --save {tmp_path}/run --distributed-backend gloo")
    flags = f"--temperature 0 --tokenizer-model {tmp_path}/tokenizer"
    done = sample(tmp_path / "run", PROMPT, flags)
    assert done.out == tokenizer.decode(prompt + new[:end], skip_special_tokens=False) + "\n"
    assert f"ended the document after {end} tokens" in done.err


@pytest.mark.parametrize(
    ("run", "prompt", "flags", "message"),
    [
        ("ids", "1 " * 24, "", "--prompt has 24 tokens, and the model's context holds 24"),
        ("ids", "Hello", "", "give the --tokenizer-model that wrote"),
        ("ids", " ", "", "finds no token"),
        ("pieces", "\udcff", "", "not valid in this locale"),
        ("pieces", "a", "--temperature 0 --top-p 0.5", "draws nothing"),
        ("unknown", "1", "", "knows no transformers architecture"),
        ("absent", "1", "", "holds no checkpoint"),
    ],
)
def test_bad_input_gets_one_message(runs, sample, run, prompt, flags, message):
    done = sample(runs / run, prompt, flags, status=2)
    assert message in done.err
    assert not done.out


def test_a_missing_extra_and_a_full_disk_are_named(runs, sample):
    with patch.dict(sys.modules, transformers=None):
        assert "install megasel's hf extra" in sample(runs / "ids", "1", status=2).err
    with patch(
        "megasel.huggingface.weight_files._header", side_effect=OSError(28, "No space left")
    ):
        assert "No space left; set TMPDIR" in sample(runs / "ids", "1", status=2).err


@pytest.mark.parametrize("prompt", ["-h", "--- title"])
def test_a_prompt_may_look_like_a_flag(runs, sample, prompt):
    assert sample(runs / "pieces", prompt, "--max-new-tokens 1").out.startswith(prompt)
