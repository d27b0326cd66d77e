"""The model and the tokenizer that a command gets from --load without naming them."""

import dataclasses
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

from megasel.checkpoint.manifest import read_manifest
from megasel.checkpoint.stored_flags import flags_as_stored
from megasel.config.reading import read_config
from megasel.errors import UserError
from megasel.runspec.command_line import parse_run
from megasel.runspec.resume import as_restarted
from tests.checkpoint.runs import checkpoint, edit_manifest, into, refusal, train
from tests.ranks import read_metrics, warnings_in, words

FORMATS = Path(__file__).parent / "formats"
JOB = "--micro-batch-size 4 --eval-iters 0 --distributed-backend gloo "
RESTARTED = {
    "RANK": "0",
    "WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
    "SLURM_RESTART_COUNT": "1",
}


def test_a_format_1_run_goes_on_without_its_models_flags():
    old = FORMATS / "v1"
    expected = [row["loss"] for row in read_metrics(old / "metrics.jsonl")[2:]]
    flags = f"{JOB} --mock-data --train-iters 5 --lr 0.05 --load {old} "
    resumed = train(flags + "--tokenizer-type Llama2Tokenizer")
    assert not warnings_in(resumed.output)
    assert resumed.column("loss") == pytest.approx(expected, abs=1e-4, rel=0)
    assert "needs --tokenizer-model" in refusal(flags + "--tokenizer-type HuggingFaceTokenizer")


def test_a_restarted_finetune_outlives_the_checkpoint_that_gave_its_model(unbroken, tmp_path):
    base, run = shutil.copytree(checkpoint(unbroken, 8), tmp_path / "base"), tmp_path / "run"
    flags = f"{JOB} --mock-data {into(run)} --load {base} --finetune --exit-interval 1"
    train(flags)
    assert read_manifest(checkpoint(run, 1)).model.hidden_size == 16
    shutil.rmtree(base)
    with patch.dict(os.environ, RESTARTED):
        assert train(flags).column("iteration") == [1, 2]


def test_what_is_filled_in_does_not_make_a_restarted_job_another_one(edited):
    """Its first start found the folder empty, and so recorded no --vocab-size."""
    padding = f"--make-vocab-size-divisible-by 16 --micro-batch-size 2 --save {edited} "
    first = read_config(words(f"--mock-data --load {edited} {padding}"))[0]
    edit_manifest(edited, flags=flags_as_stored(first))
    assert as_restarted(parse(edited, padding))
    assert not as_restarted(parse(edited, padding + "--hidden-dropout 0"))


@pytest.fixture
def edited(unbroken, tmp_path):
    return shutil.copytree(checkpoint(unbroken, 2), tmp_path / "edited")


def parse(folder, flags=""):
    return parse_run(words(f"--mock-data --load {folder} {flags}"), 1)


def test_a_longer_context_replaces_the_checkpoints_limit_and_scaling(edited):
    rotary = {"position_embedding_type": "yarn", "max_position_embeddings": 8, "rotary_base": 500}
    edit_manifest(edited, model=dataclasses.replace(read_manifest(edited).model, **rotary))
    assert parse(edited).model.rope_scalings == ["yarn"]
    model = parse(edited, "--seq-length 32 --use-rope-scaling").model
    assert (model.max_positions, model.rope_scalings, model.rotary_base) == (32, ["llama3"], 500)
    edit_manifest(edited, origin={"config": {}, "generation_config": None, "tokenizer": None})
    with pytest.raises(UserError, match="above --max-position-embeddings 8"):
        parse(edited, "--seq-length 32")


def test_a_named_null_tokenizer_and_a_padded_vocabulary_are_kept(edited):
    saved = read_manifest(edited)
    edit_manifest(edited, flags=saved.flags | {"tokenizer_type": "NullTokenizer"})
    for flags in ("", "--vocab-size 100"):
        tokenizer = parse(edited, flags).tokenizer
        assert (tokenizer.kind, tokenizer.vocab_size) == ("null", 100)
    assert parse(edited, "--tokenizer-model own.json").tokenizer.vocab_size is None
    edit_manifest(edited, vocab_size=128)
    assert parse(edited, "--tokenizer-model own.json").tokenizer.vocab_size == 128
