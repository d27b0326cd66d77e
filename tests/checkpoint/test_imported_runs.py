"""--init-from-hf with no data, or with a checkpoint that did not come from that model."""

import shutil

import pytest

from megasel.runspec.command_line import parse_run
from tests.checkpoint.runs import into, refusal, train
from tests.ranks import words

pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file

from tests.huggingface.models import save_byte_level_tokenizer, save_random_model

JOB = "--seq-length 8 --micro-batch-size 2 --eval-iters 0 --distributed-backend gloo "


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "base"
    save_random_model("llama", folder)
    save_byte_level_tokenizer(folder)
    return folder


def test_a_published_model_is_not_trained_on_the_demo_corpus(model, tmp_path):
    assert "give --data-path" in refusal(f"{JOB} --init-from-hf {model} {into(tmp_path)}")


def test_a_finetune_keeps_the_runs_context_and_rate_rather_than_the_imports(model, tmp_path):
    flags = f"--mock-data --init-from-hf {model} "
    train(f"{JOB} {flags} --train-iters 1 --lr 1e-6 --rotary-base 1e7 --save {tmp_path}")
    config = parse_run(words(f"{flags} --load {tmp_path} --finetune"), 1)
    assert (config.model.seq_length, config.model.rotary_base) == (8, 1e7)
    assert config.optimizer.lr == 1e-6


def test_another_model_is_not_passed_over_for_the_checkpoint(model, tmp_path):
    flags = f"{JOB} --mock-data {into(tmp_path / 'run')} --exit-interval 1 --init-from-hf "
    train(f"{flags} {model} --lr 3e-4 --lr-decay-style constant")
    other = shutil.copytree(model, tmp_path / "instruct")
    assert "would not be used" in refusal(f"{flags} {other}")
    moved = shutil.copytree(model, tmp_path / "moved" / "base")
    assert train(f"{flags} {moved}").column("lr") == [3e-4, 3e-4]


def test_a_run_remembers_its_model_through_a_command_that_does_not_name_it(model, tmp_path):
    flags = f"{JOB} --mock-data {into(tmp_path / 'run')} --exit-interval 1 "
    train(f"{flags} --init-from-hf {model}")
    train(flags)
    other = shutil.copytree(model, tmp_path / "instruct")
    assert "would not be used" in refusal(f"{flags} --init-from-hf {other}")
    assert train(f"{flags} --init-from-hf {model}").column("iteration") == [1, 2, 3]


def test_other_weights_in_a_folder_of_the_same_name_are_another_model(model, tmp_path):
    flags = f"{JOB} --mock-data {into(tmp_path / 'run')} --exit-interval 1 --init-from-hf "
    train(f"{flags} {model}")
    other = shutil.copytree(model, tmp_path / "tuned" / model.name)
    weights = load_file(other / "model.safetensors")
    tuned = {name: tensor * 1.01 for name, tensor in weights.items()}
    save_file(tuned, other / "model.safetensors", metadata={"format": "pt"})
    assert "would not be used" in refusal(f"{flags} {other}")
