"""Launch scripts in the styles of Megatron-LM's releases, as they are."""

import json

import pytest

from megasel.checkpoint.manifest import MANIFEST
from megasel.cli.main import main
from megasel.config.model import ModelConfig
from megasel.config.training import OptimizerConfig
from megasel.errors import UserError
from megasel.runspec.command_line import parse_run
from tests.checkpoint.runs import assert_same_run, checkpoint, copy_run, into, refusal, train
from tests.ranks import warnings_in, words

SHAPE = (
    "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 32 "
    "--max-position-embeddings 32 --micro-batch-size 1 --train-iters 1_000 --data-path {away}/text "
    "--save {away}/run --load {away}/run --distributed-backend nccl "
)
SCRIPT_OF_2021 = SHAPE + (
    "--local_rank=0 --DDP-impl local --data-impl mmap --checkpoint-activations --fp16 "
    "--layernorm-epsilon 1e-6 --no-query-key-layer-scaling --override-lr-scheduler "
    "--no-scatter-gather-tensors-in-pipeline --vocab-file {away}/v.json --merge-file {away}/m.txt "
)
SCRIPT_OF_2025 = SHAPE + (
    "--use-rotary-position-embeddings --no-position-embedding --swiglu --bf16 --split '99,1,0' "
    "--main-grads-dtype fp32 --no-initialization --use-checkpoint-args --tiktoken-pattern v2 "
    "--exit-on-missing-checkpoint --no-check-for-nan-in-loss-and-grad --context-parallel-size 1 "
    "--tokenizer-type Llama2Tokenizer --tokenizer-model {away}/tokenizer.model "
)
MODEL = (
    "--num-layers 2 --hidden-size 16 --num-attention-heads 2 --seq-length 8 --swiglu "
    "--ffn-hidden-size 24 --normalization RMSNorm --norm-epsilon 1e-3 --hidden-dropout 0.3 "
    "--vocab-size 101 "
)
JOB = (
    "--mock-data --micro-batch-size 2 --train-iters 4 --save-interval 2 --eval-iters 0 "
    "--distributed-backend gloo "
)


def plan(capsys, flags):
    status = main(["plan", "--json", *words(flags)])
    printed = capsys.readouterr()
    return json.loads(printed.out) if status == 0 else None, printed.err


def figures(answer):
    """Without where the settings came from."""
    return answer | {"assumptions": None, "missing_here": None}


@pytest.mark.parametrize(("script", "guess"), [(SCRIPT_OF_2021, 50257), (SCRIPT_OF_2025, 32000)])
def test_a_script_is_planned_without_its_files(capsys, tmp_path, script, guess):
    flags = script.format(away=tmp_path / "away") + "--hardware H100 "
    guessed, warnings = plan(capsys, flags)
    assert f"a vocabulary of {guess:,}, which is a guess; give --vocab-size" in warnings
    assert str(tmp_path / "away") in warnings
    same, warnings = plan(capsys, flags + f"--vocab-size {guess}")
    assert figures(same) == figures(guessed)
    assert "guess" not in warnings
    assert figures(plan(capsys, flags + "--vocab-size 1000")[0]) != figures(guessed)
    assert not list(tmp_path.iterdir())


def test_a_tokenizer_that_is_there_but_broken_stops_the_plan(capsys, tmp_path):
    (tmp_path / "tokenizer.model").write_text("not a model")
    answer, error = plan(capsys, SCRIPT_OF_2025.format(away=tmp_path) + "--hardware H100")
    assert answer is None
    assert "is not a whole SentencePiece model" in error


def test_a_script_for_gpus_is_planned_for_the_machine_at_hand(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    answer, warnings = plan(capsys, SHAPE.format(away=tmp_path) + "--vocab-size 100")
    assert answer["step_seconds"] > 0
    assert "this plan is for the CPU; give --hardware" in warnings


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(MODEL + JOB + into(folder))
    return folder


def test_a_run_resumes_exactly_with_the_model_from_its_checkpoint(unbroken, tmp_path):
    run = copy_run(unbroken, tmp_path / "run", through=2)
    assert "--num-layers was 2 and is now 1" in refusal(JOB + into(run) + "--num-layers 1")
    output = train(JOB + into(run)).output
    assert "notice: from the checkpoint: --num-layers 2 --hidden-size 16 " in output
    assert not warnings_in(output)
    assert_same_run(run, unbroken)


def test_the_plan_has_the_checkpoints_model(capsys, unbroken, tmp_path):
    loading = f"--hardware H100 --load {unbroken} "
    saved, _ = plan(capsys, loading)
    assert figures(saved) != figures(plan(capsys, "--hardware H100 --vocab-size 101")[0])
    assert "--swiglu was on and is now off" in plan(capsys, loading + "--swiglu false")[1]
    assert "a vocabulary of 101 tokens" in plan(capsys, loading + "--vocab-size 102")[1]
    run = "--micro-batch-size 2 --train-iters 4"
    by_flags, said = plan(capsys, f"--hardware H100 {MODEL} {run} --load {tmp_path}/iter_0000001")
    assert figures(saved) == figures(by_flags)
    assert saved["assumptions"]["seq_length"]["source"] == "checkpoint"
    assert "warning: training would stop" in said
    assert "so the flags decide" in said


@pytest.mark.parametrize("more", ["", "--use-checkpoint-args", "--finetune"])
def test_what_the_checkpoint_decides_and_what_the_flags_do(more, unbroken, tmp_path):
    def parse(folder, flags=""):
        return parse_run(words(f"{JOB} --load {folder} {more} {flags}"), 1)

    model = parse(unbroken, "--seq-length 4 --attention-backend unfused --hidden-dropout 0").model
    assert (model.seq_length, model.max_positions, model.fused_attention) == (4, 8, False)
    assert (model.hidden_dropout, model.norm_epsilon) == (0, 1e-3)
    assert parse(unbroken, "--tokenizer-type NullTokenizer").tokenizer.vocab_size == 100
    assert parse(unbroken).optimizer == OptimizerConfig()

    assert parse(tmp_path, MODEL).model == parse(unbroken).model
    assert parse(tmp_path, "--vocab-size 101").model == ModelConfig()

    run = copy_run(unbroken, tmp_path / "run", through=4)
    (checkpoint(run, 4) / MANIFEST).write_text("{")
    assert parse(run).model == parse(unbroken).model
    with pytest.raises(UserError, match="garbled"):
        parse(run, "--ckpt-step 4")
