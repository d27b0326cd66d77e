"""Where a run starts, and what it refuses to start over."""

import os
import shutil
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from megasel.checkpoint import claim
from megasel.checkpoint.folder import TRACKER
from megasel.checkpoint.manifest import read_manifest
from megasel.checkpoint.reader import open_checkpoint
from megasel.data.default_corpus import default_documents
from megasel.training.trainer import Trainer
from tests.checkpoint.runs import (
    MOCK,
    SMALL,
    Job,
    assert_same_run,
    checkpoint,
    contents,
    copy_run,
    history,
    into,
    message_of,
    refusal,
    saved,
    tensors_in,
    train,
    train_each,
)
from tests.ranks import pretrain, warnings_in


@pytest.fixture
def run(unbroken, tmp_path):
    return copy_run(unbroken, tmp_path / "run", through=4)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("--num-layers 2", "--num-layers was 1 and is now 2"),
        ("--hidden-size 32", "--hidden-size was 16 and is now 32"),
        # These two leave every tensor its shape.
        ("--num-attention-heads 2", "--num-attention-heads was 4 and is now 2"),
        ("--apply-layernorm-1p", "--apply-layernorm-1p was off and is now on"),
        ("--position-embedding-type rope", "was learned_absolute and is now rope"),
        ("--seq-length 16", "--max-position-embeddings was 8 and is now 16"),
        ("--vocab-size 102", "a vocabulary of 101 tokens, and this run one of 102"),
    ],
)
def test_another_shape_is_refused_by_name(change, named, run):
    before = contents(run)
    assert named in refusal(MOCK + into(run) + change)
    assert contents(run) == before


def test_another_spelling_of_the_shape_is_accepted(run, unbroken):
    train(MOCK + into(run) + "--ffn-hidden-size 64 --kv-channels 4 --max-position-embeddings 8")
    assert_same_run(run, unbroken)


def test_another_runs_checkpoints_are_not_overwritten(run, unbroken, tmp_path):
    before = contents(run)
    starts = ["", f"--load {tmp_path}/none", f"--load {unbroken}", f"--load {run} --finetune"]
    jobs = [f"{MOCK} --save {run} --metrics-file {run}/metrics.jsonl {start}" for start in starts]
    for each in train_each(2, jobs):
        assert f"--save {run} holds another run's checkpoints" in message_of(each)
    assert contents(run) == before


def wait_briefly_for_the_lock():
    claim.LOCK_WAIT_SECONDS = 0


def test_two_running_jobs_cannot_share_a_folder(tmp_path):
    flags, others = f"{MOCK} --save {tmp_path} --load {tmp_path} --exit-interval 1", []

    def step(trainer, batch, original=Trainer.step):
        others.append(pretrain(flags, check=False, prepare=wait_briefly_for_the_lock))
        return original(trainer, batch)

    train(flags, lambda: patch.object(Trainer, "step", step))
    assert f"another running job saves to {tmp_path}" in message_of(*others)
    assert saved(tmp_path) == [1]


def test_a_job_that_waited_for_the_folder_takes_its_last_checkpoint(run, unbroken):
    def lock_once_the_old_job_has_saved(*arguments, original=claim._lock):
        shutil.copytree(checkpoint(unbroken, 6), checkpoint(run, 6))
        (run / TRACKER).write_text("6")
        original(*arguments)

    waiting = partial(patch.object, claim, "_lock", lock_once_the_old_job_has_saved)
    assert f"resumed from {checkpoint(run, 6)}" in train(MOCK + into(run), waiting).output
    assert saved(run) == [2, 4, 6, 8]


@contextmanager
def in_a_folder_of_each_ranks_own():
    Path(os.environ["RANK"]).mkdir()
    os.chdir(os.environ["RANK"])
    yield


def test_an_unusable_save_folder_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    jobs = [
        f"{MOCK} --save {tmp_path}/file",
        Job(f"{MOCK} --save x", in_a_folder_of_each_ranks_own),
    ]
    file, unshared = train_each(2, jobs)
    assert f"--save {tmp_path}/file" in message_of(file)
    assert "not the same folder on every node" in message_of(unshared)
    assert file.metrics == unshared.metrics == []


def test_a_missing_checkpoint_is_a_fresh_start_unless_one_is_needed(tmp_path):
    flags = f"{MOCK} --exit-interval 1 --load {tmp_path}"
    assert "holds no checkpoint, so this is a new run" in train(flags).output
    assert "drop --exit-on-missing-checkpoint" in refusal(f"{flags} --exit-on-missing-checkpoint")
    assert "--finetune has no weights" in refusal(f"{flags} --finetune")
    assert "iter_0000003/checkpoint.json is missing" in refusal(f"{flags}/iter_0000003")


def test_a_mistyped_load_is_no_fresh_start(run, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    assert "leads nowhere" in refusal(f"{MOCK} --load {tmp_path}/link")
    assert "seven digits" in refusal(f"{MOCK} --load {run}/iter_4")


def test_a_renamed_checkpoint_is_not_set_aside(run):
    checkpoint(run, 4).rename(checkpoint(run, 100))
    (run / TRACKER).write_text("100")
    assert "rename it to iter_0000004" in refusal(MOCK + into(run))


@pytest.mark.parametrize("length", ["--train-iters 2", "--train-iters 4"])
def test_a_run_that_is_shorter_than_its_checkpoint_is_complete(length, unbroken):
    done = train(f"{MOCK} --load {unbroken} {length} --global-batch-size 16")
    assert "already complete" in done.output


def test_finetune_warns_of_flags_that_change_what_the_weights_compute(unbroken):
    run = train(f"{MOCK} --load {unbroken} --finetune --no-bias-gelu-fusion --exit-interval 1")
    assert "warning: changed since the checkpoint: GELU had the tanh form" in run.output


def test_weights_trained_on_bare_ids_get_no_new_tokenizer(tmp_path):
    (tmp_path / "book.txt").write_text("\n\n".join(default_documents())[:20_000])
    flags = f"{SMALL} --vocab-size 300 --exit-interval 1 {into(tmp_path / 'run')}"
    train(f"{flags} --mock-data")
    assert "holds no tokenizer for this text" in refusal(f"{flags} --data-path {tmp_path}/book.txt")


def test_a_model_that_cannot_be_exported_is_told_so_at_the_start(tmp_path):
    run = train(f"{MOCK} --normalization RMSNorm --exit-interval 1 --save {tmp_path}")
    assert "notice: `megasel export` will refuse" in run.output


def test_a_metrics_file_destroys_nothing(tmp_path):
    file = tmp_path / "rows.jsonl"
    flags = f"{MOCK} --exit-interval 1 --metrics-file {file}"
    file.write_text('{"text": "a corpus"}\n')
    assert "something other than metrics" in message_of(*train_each(1, [flags]))
    file.write_text(earlier := '{"iteration": 1, "loss": 9.0}\n')
    assert train(flags).column("loss") != [9.0]
    assert (tmp_path / "rows.jsonl.1").read_text() == earlier


def assert_same_weights_and_new_moments(new, old):
    """After one step at the warm-up's first learning rate, which is 0."""
    new, old = tensors_in(new), tensors_in(old)
    for key in (key for key in old if key.startswith("model.")):
        assert torch.equal(new[key], old[key])
        mean, square = (new[key.replace("model", f"optimizer.exp_avg{s}", 1)] for s in ("", "_sq"))
        # Only moments that began at zero hold one and the same gradient.
        torch.testing.assert_close((mean / 0.1) ** 2, square / 0.001, rtol=1e-3, atol=1e-20)


def test_finetune_takes_the_weights_alone(unbroken, tmp_path):
    run = train(f"{MOCK} --load {unbroken} --finetune --save {tmp_path} --exit-interval 1")
    assert [(row["iteration"], row["consumed_samples"]) for row in run.metrics] == [(1, 4)]
    assert_same_weights_and_new_moments(checkpoint(tmp_path, 1), checkpoint(unbroken, 8))


def test_no_load_optim_keeps_the_place_in_the_data(unbroken, tmp_path):
    start = checkpoint(unbroken, 4)
    run = train(f"{MOCK} --load {start} --no-load-optim --save {tmp_path} --exit-interval 5")
    assert run.column("iteration") == [5]
    assert run.column("loss") == [history(unbroken)[4]["loss"]]
    assert_same_weights_and_new_moments(checkpoint(tmp_path, 5), start)


@pytest.mark.parametrize("variable", ["TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"])
def test_a_restarted_finetune_goes_on_with_its_own_work(variable, unbroken, tmp_path):
    launched = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    flags = f"{MOCK} {into(tmp_path)} --load {unbroken} --finetune --exit-interval 1"
    train(flags)
    with patch.dict(os.environ, launched | {variable: "1"}):
        for change in ("--lr 0.5", "--hidden-dropout 0.5"):
            assert "another run's checkpoints" in refusal(f"{flags} {change}")
        assert train(flags).column("iteration") == [1, 2]
    assert read_manifest(checkpoint(tmp_path, 2)).progress["optimizer_steps"] == 2


def test_the_tokenizer_travels_with_the_checkpoint(tmp_path):
    text, run = "\n\n".join(default_documents()), tmp_path / "run"
    (tmp_path / "first.txt").write_text(text[:20_000])
    (tmp_path / "second.txt").write_text(text[-20_000:])
    flags = f"{SMALL} --vocab-size 300 --exit-interval 1 --keep-last-checkpoints 1 "
    first, second = (f"{flags} --data-path {tmp_path}/{n}.txt " for n in ("first", "second"))
    train(first + into(run) + f"--data-cache-path {tmp_path}/cache")
    shutil.rmtree(tmp_path / "cache")
    tokenizer = open_checkpoint(run, pytest.fail).tokenizer()
    assert not warnings_in(train(first + into(run)).output)
    # Other text would train another tokenizer, with the same number of ids.
    assert f"new in the mix: {tmp_path}/second.txt" in train(second + into(run)).output
    assert open_checkpoint(run, pytest.fail).tokenizer().files == tokenizer.files

    train(second + into(tmp_path / "other"))
    (other,) = (checkpoint(tmp_path / "other", 1) / "tokenizer").iterdir()
    assert "another tokenizer" in refusal(first + into(run) + f"--tokenizer-model {other}")
    (own,) = (checkpoint(run, 3) / "tokenizer").iterdir()
    own.write_bytes(other.read_bytes())
    assert str(own) in refusal(first + into(run))
