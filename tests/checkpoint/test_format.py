"""Checkpoints that earlier versions wrote. Add one for each new format, and never replace one."""

import shutil
from pathlib import Path

import pytest
import torch

from megasel.checkpoint.manifest import FORMAT_VERSION, read_manifest
from megasel.checkpoint.reader import open_checkpoint
from tests.checkpoint.runs import (
    checkpoint,
    edit_manifest,
    succeeded,
    tensors_in,
    train,
    train_each,
)
from tests.ranks import read_metrics, warnings_in

FORMATS = Path(__file__).parent / "formats"
# Each folder is iteration 2 of these flags, saved at TP2, with the metrics of the whole run.
FLAGS = (
    "--num-layers 1 --hidden-size 4 --num-attention-heads 2 --ffn-hidden-size 8 --seq-length 8 "
    "--disable-bias-linear --normalization RMSNorm --micro-batch-size 4 --mock-data "
    "--vocab-size 270 --train-iters 5 --lr 0.05 --eval-iters 0 --distributed-backend gloo "
)
VERSIONS = range(1, FORMAT_VERSION + 1)


@pytest.mark.parametrize("version", VERSIONS)
def test_the_folder_alone_gives_model_tokenizer_and_weights(version):
    opened = open_checkpoint(FORMATS / f"v{version}", pytest.fail)
    assert (opened.iteration, opened.model.hidden_size, opened.vocab_size) == (2, 4, 270)
    tokenizer = opened.tokenizer()
    assert tokenizer.decode(tokenizer.encode("a naïve run")) == "a naïve run"
    stored = tensors_in(opened.path)
    assert len(stored) == 3 * len(opened.weight_names) == 27
    for name in opened.weight_names:
        assert torch.equal(opened.read_weight(name), stored[f"model.{name}"])


@pytest.mark.parametrize("version", VERSIONS)
def test_it_resumes_as_the_run_that_wrote_it_went_on(version, tmp_path):
    run = shutil.copytree(FORMATS / f"v{version}", tmp_path / "run")
    expected = [row["loss"] for row in read_metrics(run / "metrics.jsonl")[2:]]
    resumed = train(f"{FLAGS} --load {run} --save {run}")
    assert not warnings_in(resumed.output)
    assert resumed.column("loss") == pytest.approx(expected, abs=1e-4, rel=0)
    assert checkpoint(run, 5).exists()
    control = train(f"{FLAGS} --load {checkpoint(run, 2)} --no-load-optim")
    assert control.column("loss") != pytest.approx(expected, abs=1e-4, rel=0)


def test_a_format_2_run_with_a_ramp_keeps_its_learning_rates(tmp_path):
    """Its lengths in iterations counted batches of the last size."""
    run = shutil.copytree(FORMATS / "v2-ramp", tmp_path / "run")
    expected = [row["lr"] for row in read_metrics(run / "metrics.jsonl")[4:]]
    flags = (
        "--mock-data --global-batch-size 6 --rampup-batch-size 2 2 24 --train-iters 12 --lr 0.01 "
        "--lr-warmup-fraction 0.25 --lr-decay-style WSD --lr-wsd-decay-iters 8 "
    )
    job = f"--distributed-backend gloo --load {run} --save {run} --exit-interval 3 "
    jobs = [train(job + each) for each in (flags, "--mock-data", flags)]
    assert [rate for each in jobs for rate in each.column("lr")] == expected
    assert not any("warning" in each.output for each in jobs)

    path = checkpoint(run, 6)
    progress = read_manifest(path).progress
    edit_manifest(path, progress=progress | {"schedule": progress["schedule"] | {"counts_from": 0}})
    control = train(f"--distributed-backend gloo --mock-data --load {path}")
    assert control.column("lr") != pytest.approx(expected[2:])


def test_a_format_2_run_in_fp16_keeps_the_scale_of_its_gradients(tmp_path):
    """It had two data-parallel ranks, whose gradients had twice the scale of one rank's."""
    run = shutil.copytree(FORMATS / "v2-fp16", tmp_path / "run")
    rows = read_metrics(run / "metrics.jsonl")[4:]
    control = shutil.copytree(checkpoint(run, 4), tmp_path / "control")
    edit_manifest(control, progress=read_manifest(control).progress | {"loss_scale_factor": 1})
    flags = "--mock-data --distributed-backend gloo --load "
    (first,) = train_each(2, [f"{flags} {run} --save {run} --exit-interval 8"])
    resumed = succeeded(first).metrics + train(f"{flags} {run}").metrics
    for key in ("skipped", "loss_scale", "lr"):
        assert [row[key] for row in resumed] == [row[key] for row in rows]
    assert train(f"{flags} {control}").column("skipped") != [row["skipped"] for row in rows]


def test_a_format_1_run_that_changed_its_batch_size_keeps_its_learning_rates(tmp_path):
    """Four iterations of 2 samples and one of 8, with the metrics of the whole run."""
    run = shutil.copytree(FORMATS / "v1-batch-change", tmp_path / "run")
    flags = (
        "--num-layers 1 --hidden-size 4 --num-attention-heads 2 --ffn-hidden-size 8 --seq-length 8 "
        "--micro-batch-size 2 --global-batch-size 8 --mock-data --vocab-size 16 --train-iters 8 "
        f"--eval-iters 0 --distributed-backend gloo --load {run} --save {run} "
    )
    rates = train(flags + "--exit-interval 1").column("lr") + train(flags).column("lr")
    assert rates == [row["lr"] for row in read_metrics(run / "metrics.jsonl")[5:]]
