"""A command costs an existing run nothing until it has stored work of its own."""

import shutil
from unittest.mock import patch

import pytest

from megasel.checkpoint.folder import TRACKER
from megasel.checkpoint.manifest import read_manifest
from megasel.errors import UserError
from megasel.training.trainer import Trainer
from tests.checkpoint.runs import (
    MOCK,
    SMALL,
    checkpoint,
    contents,
    history,
    into,
    refusal,
    same_tensors,
    saved,
    succeeded,
    train,
    train_each,
)
from tests.checkpoint.test_resume import curves
from tests.ranks import read_metrics


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def failing_in(iteration):
    def step(trainer, batch, original=Trainer.step):
        if trainer.progress.iteration + 1 == iteration:
            raise UserError("a fault")
        return original(trainer, batch)

    return lambda: patch.object(Trainer, "step", step)


def test_a_command_that_trains_nothing_changes_nothing(run):
    before, back = contents(run), MOCK + into(run) + "--ckpt-step 2 --keep-last-checkpoints 1 "
    assert "already complete" in train(back + "--train-iters 2").output
    refusal(back, failing_in(3))
    new_run = f"{MOCK} --metrics-file {run}/metrics.jsonl --tensorboard-dir {run}/tensorboard"
    refusal(new_run, failing_in(1))
    assert contents(run) == before


def test_a_command_that_stores_nothing_only_adds_files(run):
    before, back = contents(run), MOCK + into(run) + "--ckpt-step 2 --keep-last-checkpoints 1 "
    refusal(back, failing_in(5))
    full_disk = patch("megasel.checkpoint.saver.write_manifest", side_effect=OSError(28, "full"))
    assert "cannot save" in refusal(back + "--save-interval 4", lambda: full_disk)
    logs = f"--metrics-file {run}/metrics.jsonl --tensorboard-dir {run}/tensorboard"
    train(f"{MOCK} --load {checkpoint(run, 2)} {logs} --exit-interval 4")
    assert before.items() <= contents(run).items()
    for number in (1, 2, 3):
        rows = read_metrics(run / f"metrics.jsonl.unsaved.{number}")
        assert [row["iteration"] for row in rows] == [3, 4]


def test_going_back_keeps_every_checkpoint_row_and_event(run, unbroken):
    rows = (run / "metrics.jsonl").read_text().splitlines()
    (events,) = (path.read_bytes() for path in run.glob("tensorboard/*"))
    flags = MOCK + into(run) + "--lr 0.02 --async-save --save-interval 1 "
    assert "drop the flag" in train(flags + "--ckpt-step 4 --exit-interval 6").output
    assert saved(run) == [2, 4, 5, 6]
    assert same_tensors(run / "set_aside_iter_0000006.1", checkpoint(unbroken, 6))
    assert not same_tensors(checkpoint(run, 6), checkpoint(unbroken, 6))
    assert (run / "metrics.jsonl.1").read_text().splitlines() == rows[4:]
    assert [row["iteration"] for row in history(run)] == [1, 2, 3, 4, 5, 6]
    assert [step for step, _ in curves(run)["lm loss"]] == [1, 2, 3, 4, 5, 6]
    assert not list(run.rglob("*unsaved*"))

    # The first event file, which has been cut once, now moves as a whole.
    train(f"{MOCK} --exit-interval 1 --tensorboard-dir {run}/tensorboard")
    tail, head = sorted(run.glob("tensorboard/superseded*after-0*"))
    assert head.read_bytes() + tail.read_bytes() == events


def test_ckpt_step_names_the_iteration_to_load(run, unbroken):
    (run / TRACKER).write_text("2")
    flags = f"{MOCK} --load {run} --exit-interval 1 --ckpt-step "
    assert train(flags + "6").column("loss") == [history(unbroken)[6]["loss"]]
    assert train(flags + "0").column("iteration") == [3]
    assert "such as 2, 4, 6, 8" in refusal(flags + "5")
    assert "there is no" in refusal(flags + f"4 --load {run}/missing")
    assert "there is no" in refusal(flags + f"4 --load {checkpoint(run, 2)}")
    (checkpoint(run, 6) / ".metadata").unlink()
    assert "no whole checkpoint" in refusal(flags + "6")


def test_a_complete_run_is_saved_to_another_folder(unbroken, tmp_path):
    copy, shorter = tmp_path / "copy", tmp_path / "shorter"
    flags = f"{MOCK} --load {unbroken} --tensor-model-parallel-size 2 --save "
    for each in train_each(2, [f"{flags} {copy}", f"{flags} {shorter} --train-iters 3"]):
        succeeded(each)
    old = read_manifest(checkpoint(unbroken, 8))
    for folder in (copy, shorter):
        assert same_tensors(checkpoint(folder, 8), checkpoint(unbroken, 8))
        new = read_manifest(checkpoint(folder, 8))
        assert (new.progress, new.data_order) == (old.progress, old.data_order)


def test_the_demo_corpus_serves_only_runs_that_began_on_it(run, tmp_path):
    assert "trained with --mock-data, but" in refusal(f"{SMALL} --vocab-size 101 {into(run)}")
    (tmp_path / "my.txt").write_text("A text of one's own, and long enough. " * 20)
    flags = f"{SMALL} --vocab-size 300 --exit-interval 1 {into(tmp_path / 'demo')}"
    train(flags)
    assert train(flags).column("iteration") == [1, 2]
    train(f"{flags} --train-data-path {tmp_path}/my.txt")
    before = contents(tmp_path / "demo")
    assert f"trained with --train-data-path {tmp_path}/my.txt, but" in refusal(flags)
    assert contents(tmp_path / "demo") == before
