"""A run that is stopped and resumed is, bit for bit, the run that was never stopped."""

import random
from itertools import pairwise
from unittest.mock import patch

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megasel.checkpoint.blocks import blocks_of
from megasel.checkpoint.manifest import read_manifest
from tests.checkpoint.runs import (
    MOCK,
    SMALL,
    assert_same_run,
    checkpoint,
    copy_run,
    edit_manifest,
    history,
    into,
    same_tensors,
    saved,
    succeeded,
    train,
    train_each,
)
from tests.ranks import warnings_in
from tests.steps import CP2, PP2, SELECTIVE, SP, TP2, ZERO3

# The scale doubles after iteration 3, and then overflows twice and halves.
FP16 = " --fp16 --initial-loss-scale 262144 --loss-scale-window 3 "


@pytest.fixture(scope="module")
def epochs(tmp_path_factory):
    """Flags for data that lasts 14 samples, which is three and a half iterations."""
    path, draw = tmp_path_factory.mktemp("data") / "ids.txt", random.Random(0)
    held_out = path.with_name("held-out.txt")
    for file in (path, held_out):
        documents = (" ".join(map(str, draw.sample(range(100), 5))) for _ in range(20))
        file.write_text("\n\n".join(documents))
    return (
        f"{SMALL} --tokenizer-type NullTokenizer --vocab-size 100 --train-data-path {path} "
        f"--valid-data-path {held_out} --eval-interval 3 --eval-iters 1 "
        "--text-documents paragraph "
    )


@pytest.fixture(scope="module")
def unbroken_epochs(epochs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("epochs")
    train(epochs + into(folder) + "--save-interval 2")
    return folder


@pytest.fixture(scope="module")
def unbroken_fp16(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp16")
    train(MOCK + FP16 + into(folder) + "--save-interval 1")
    return folder


def curves(folder):
    """As TensorBoard reads them, but without its own dropping of steps that come twice."""
    events = EventAccumulator(str(folder / "tensorboard"), purge_orphaned_data=False).Reload()
    exact = ("lm loss", "grad-norm", "learning-rate", "loss-scale", "batch-size")
    return {
        tag: [(point.step, point.value) for point in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
        if tag.startswith(exact)
    }


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("", ""),
        ("--recompute-granularity full", SELECTIVE + "--activation-budget 0.5"),
        ("--async-save --save-interval 1", "--async-save --save-interval 3"),
    ],
    ids=["plain", "other-recompute-mode", "async"],
)
def test_stopped_past_an_epochs_end_and_resumed(first, second, epochs, unbroken_epochs, tmp_path):
    flags = epochs + into(tmp_path) + "--exit-interval 4 "
    stopped = train(flags + first)
    assert "exiting at iteration 4: --exit-interval 4" in stopped.output
    assert (len(stopped.metrics), saved(tmp_path)[-1]) == (4, 4)
    resumed = train(flags + second)
    assert f"resumed from {checkpoint(tmp_path, 4)} at iteration 4" in resumed.output
    assert not warnings_in(resumed.output)
    assert len(resumed.column("valid_loss")) == 3
    assert_same_run(tmp_path, unbroken_epochs)
    assert curves(tmp_path) == curves(unbroken_epochs)


@pytest.mark.parametrize("lost", ["consumed_samples", "optimizer_steps", "trained_samples"])
def test_control_each_counter_is_needed(lost, epochs, unbroken_epochs, tmp_path):
    run = copy_run(unbroken_epochs, tmp_path / "run", through=4)
    path = checkpoint(run, 4)
    progress = read_manifest(path).progress
    # Another value that a run could have had, since an impossible one is refused.
    wrong = progress[lost] * 2 if lost == "consumed_samples" else progress[lost] // 2
    edit_manifest(path, progress=progress | {lost: wrong})
    train(epochs + into(run))
    assert history(run)[-1]["loss"] != history(unbroken_epochs)[-1]["loss"]
    assert not same_tensors(checkpoint(run, 8), checkpoint(unbroken_epochs, 8))


def test_control_the_moments_and_the_masks_are_needed(epochs, unbroken_epochs, tmp_path):
    def without_moments():
        return patch("megasel.training.checkpoints.blocks_of", lambda w, _: blocks_of(w, None))

    runs = [copy_run(unbroken_epochs, tmp_path / name, through=4) for name in "ab"]
    train(epochs + into(runs[0]), without_moments)
    changed = train(epochs + into(runs[1]) + "--attention-dropout 0")
    assert "--attention-dropout was 0.1 and is now 0" in changed.output
    for run in runs:
        with pytest.raises(AssertionError):
            assert_same_run(run, unbroken_epochs)


def test_fp16_stopped_after_every_iteration(unbroken_fp16, tmp_path):
    scales = [row["loss_scale"] for row in history(unbroken_fp16)]
    assert {b / a for a, b in pairwise(scales)} == {0.5, 1, 2}, scales
    for _ in range(8):
        train(MOCK + FP16 + into(tmp_path) + "--exit-interval 1")
    assert_same_run(tmp_path, unbroken_fp16)
    assert curves(tmp_path) == curves(unbroken_fp16)


@pytest.mark.parametrize(
    ("iteration", "lost"),
    [(2, {"clean_iterations": 0}), (3, {"loss_scale": 262144.0}), (4, {"overflows_left": 2})],
)
def test_control_each_part_of_the_loss_scale_is_needed(iteration, lost, unbroken_fp16, tmp_path):
    run = copy_run(unbroken_fp16, tmp_path / "run", through=iteration)
    path = checkpoint(run, iteration)
    edit_manifest(path, progress=read_manifest(path).progress | lost)
    scales = train(MOCK + FP16 + into(run)).column("loss_scale")
    assert scales != [row["loss_scale"] for row in history(unbroken_fp16)]


def test_on_several_ranks(tmp_path):
    layouts = {
        "tensor": TP2 + SP,
        "pipeline": PP2 + "--num-layers 2 --async-save --save-interval 1",
        "sharded": ZERO3 + CP2 + "--bf16 --async-save --save-interval 3",
    }
    jobs = []
    for name, layout in layouts.items():
        flags = f"{MOCK} {layout} --train-iters 4"
        jobs.append(flags + into(tmp_path / f"{name}-unbroken"))
        jobs += [flags + into(tmp_path / name) + "--exit-interval 2"] * 2
    runs = [succeeded(run) for run in train_each(2, jobs)]
    assert ["resumed from" in run.output for run in runs] == [False, False, True] * 3
    for name in layouts:
        assert_same_run(tmp_path / name, tmp_path / f"{name}-unbroken")


def test_logs_that_ran_ahead_of_the_checkpoint_are_taken_back(unbroken, tmp_path):
    run = copy_run(unbroken, tmp_path / "run", through=4)
    for log in (run / "metrics.jsonl", *run.glob("tensorboard/*")):
        log.write_bytes(log.read_bytes()[:-9])
    train(MOCK + into(run) + "--exit-interval 7")
    # And again, to before the start of the newest event file.
    train(MOCK + into(run) + f"--load {checkpoint(run, 2)}")
    assert_same_run(run, unbroken)
    assert curves(run) == curves(unbroken)
    assert [step for step, _ in curves(run)["lm loss"]] == list(range(1, 9))
    assert [step for step, _ in curves(run)["lm loss vs samples"]] == list(range(4, 33, 4))


def test_control_steps_are_doubled_unless_taken_back(unbroken, tmp_path):
    run = copy_run(unbroken, tmp_path / "run", through=6)
    train(MOCK + into(run), lambda: patch("megasel.reporting.event_files._supersede_events_after"))
    assert sorted(step for step, _ in curves(run)["lm loss"])[-4:] == [7, 7, 8, 8]


def test_a_complete_run_is_left_as_it_is(unbroken, tmp_path):
    run = copy_run(unbroken, tmp_path / "run", through=8)
    assert "the run is already complete" in train(MOCK + into(run)).output
    assert_same_run(run, unbroken)
    assert curves(run) == curves(unbroken)


@pytest.mark.parametrize(
    ("change", "warning", "reorders"),
    [
        ("--train-iters 9", "--train-iters was 8 and is now 9", False),
        ("--train-iters 30", "--train-iters was 8 and is now 30", False),
        ("--seed 5", "--seed was 1234 and is now 5", True),
    ],
)
def test_a_changed_data_order_is_announced(
    change, warning, reorders, epochs, unbroken_epochs, tmp_path
):
    """The first loss after the checkpoint shows whether the order did change."""
    run = train(f"{epochs} --load {checkpoint(unbroken_epochs, 4)} --exit-interval 5 {change}")
    assert warning in run.output
    assert ("the data order has changed" in run.output) == reorders
    assert (run.column("loss") != [history(unbroken_epochs)[4]["loss"]]) == reorders


def test_another_batch_size_goes_on_at_the_next_sample(unbroken):
    run = train(f"{MOCK} --load {checkpoint(unbroken, 6)} --global-batch-size 6")
    assert "the global batch size was 4 and is now 6" in run.output
    assert run.column("consumed_samples") == [30, 36]
