"""--no-save-optim: checkpoints that hold the weights alone."""

import os
from unittest.mock import patch

import pytest
import torch

from megasel.cli.main import main
from tests.checkpoint.runs import (
    MOCK,
    checkpoint,
    contents,
    copy_run,
    history,
    into,
    refusal,
    saved,
    tensors_in,
    train,
)


@pytest.fixture(scope="module")
def weights_only(unbroken, tmp_path_factory):
    """A run that has saved everything at iteration 2, and goes on to 6 with the flag."""
    folder = copy_run(unbroken, tmp_path_factory.mktemp("weights") / "run", through=2)
    flags = "--no-save-optim --save-interval 2 --keep-last-checkpoints 1 --exit-interval 6"
    return folder, train(f"{MOCK} {into(folder)} {flags} --async-save").output


def test_the_weights_are_those_of_a_whole_checkpoint(weights_only, unbroken, tmp_path):
    own, whole = (tensors_in(checkpoint(each, 6)) for each in (weights_only[0], unbroken))
    assert own.keys() == {key for key in whole if key.startswith("model.")} != whole.keys()
    assert all(torch.equal(own[key], whole[key]) for key in own)
    for name, folder in (("own", weights_only[0]), ("whole", checkpoint(unbroken, 6))):
        assert main(["export", "--load", str(folder), "--output", str(tmp_path / name)]) == 0
    exports = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("own", "whole")]
    assert exports[0] == exports[1]


def test_the_last_resumable_checkpoint_is_not_pruned(weights_only):
    folder, output = weights_only
    assert saved(folder) == [2, 6]
    assert f"also keeping {checkpoint(folder, 2)}" in output
    assert "can go on only with a new optimizer" in output


def test_going_on_takes_a_flag(weights_only, unbroken, tmp_path):
    run = copy_run(weights_only[0], tmp_path / "run", through=6)
    before = contents(run)
    message = refusal(MOCK + into(run))
    assert all(word in message for word in ("--no-load-optim", "--finetune", "--ckpt-step 2"))
    assert contents(run) == before
    assert "starting at iteration 0" in train(f"{MOCK} --load {run} --finetune").output
    anew = train(f"{MOCK} {into(run)} --no-load-optim --keep-last-checkpoints 1")
    assert anew.column("loss")[6] == history(unbroken)[6]["loss"]
    assert saved(run) == [8]


def test_a_restarted_job_takes_a_new_optimizer_only_if_it_was_told_to(tmp_path):
    restarted = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    flags = f"{MOCK} --no-save-optim --exit-interval 1"
    jobs = flags + into(tmp_path / "a"), flags + into(tmp_path / "b") + "--no-load-optim"
    for job in jobs:
        train(job)
    with patch.dict(os.environ, restarted | {"SLURM_RESTART_COUNT": "1"}):
        assert "no optimizer state" in refusal(jobs[0])
        assert "with a new optimizer and" in train(jobs[1]).output
