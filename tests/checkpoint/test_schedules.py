"""A resumed run's learning rate: its flags', its checkpoint's, or a new one."""

import math
import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from megasel.checkpoint.manifest import SavedCheckpoint, read_manifest
from megasel.config.reading import parse_config
from megasel.errors import UserError
from megasel.runspec.command_line import parse_run
from megasel.runspec.learning_rate import LearningRate
from megasel.runspec.spec import resolve
from megasel.runspec.start import StartState
from tests.checkpoint.runs import (
    MOCK,
    assert_same_run,
    checkpoint,
    copy_run,
    edit_manifest,
    history,
    into,
    refusal,
    tensors_in,
    train,
)
from tests.checkpoint.test_inheritance import RESTARTED
from tests.ranks import read_metrics, warnings_in, words

# MOCK warms up to 0.01 in 2 iterations and decays to 0 in 6 more. This is its fifth rate.
FIFTH = 0.01 * 4 / 6
LONGER = MOCK + "--train-iters 10 --min-lr 1e-3 --lr-decay-style cosine --save-interval 2 "
NEW = {
    "rewarm": [0, 0.005, *(1e-3 + 9e-3 * (1 + math.cos(math.pi * n / 4)) / 2 for n in range(4))],
    "anneal": [1e-3 + (FIFTH - 1e-3) * (1 + math.cos(math.pi * n / 6)) / 2 for n in range(6)],
}
DECOUPLED = "--decoupled-lr 0.1 "
KEEP = "--use-checkpoint-opt_param-scheduler "


def rates_after(run, iteration, flags):
    """Those that a job would train with, without running it."""
    path = checkpoint(run, iteration)
    saved = read_manifest(path)
    start = StartState(SavedCheckpoint(path, saved), resumes=True, loads_optimizer=True)
    spec = resolve(parse_run(words(f"{flags} --load {path}"), 1), start)
    rate = LearningRate(spec.lr_schedule)
    size = spec.config.global_batch_size
    return [rate.at(saved.trained_samples + n * size) for n in range(spec.iterations_left)]


@pytest.fixture(scope="module", params=NEW)
def changed(request, unbroken, tmp_path_factory):
    """The kind, folder and output of a run that got a new schedule after iteration 4."""
    run = copy_run(unbroken, tmp_path_factory.mktemp("changed") / "run", through=4)
    return (
        request.param,
        run,
        train(f"{LONGER} {into(run)} --new-lr-schedule {request.param}").output,
    )


def test_a_new_schedule_begins_at_the_loaded_iteration(changed, unbroken):
    kind, run, output = changed
    assert [row["lr"] for row in history(run)[4:]] == pytest.approx(NEW[kind], rel=1e-12)
    assert history(run)[4]["loss"] == history(unbroken)[4]["loss"]
    assert f"iteration 5 would have been {FIFTH:.3e} and is now {NEW[kind][0]:.3e}" in output
    assert f"ends at {NEW[kind][-1]:.3e} in iteration 10" in output
    assert ("does not use --lr, --lr-warmup-iters" in output) == (kind == "anneal")


def test_it_keeps_adams_moments(unbroken, tmp_path):
    """A step's moments do not depend on its own rate, so they are the unbroken run's."""
    flags = f"{MOCK} --load {checkpoint(unbroken, 4)} --exit-interval 5 --save {tmp_path}/"
    ways = {"same": "", "rewarmed": "--new-lr-schedule rewarm", "control": "--no-load-optim"}
    outputs = [train(f"{flags}{name} {way}").output for name, way in ways.items()]
    same, rewarmed, control = (tensors_in(checkpoint(tmp_path / name, 5)) for name in ways)
    moments = [key for key in same if key.startswith("optimizer.")]
    assert all(torch.equal(same[key], rewarmed[key]) for key in moments)
    assert not all(torch.equal(same[key], control[key]) for key in moments)
    assert read_manifest(checkpoint(tmp_path / "rewarmed", 5)).progress["optimizer_steps"] == 5
    assert ["would have been" in output for output in outputs] == [False, True, True]


def test_the_same_command_and_a_later_resume_go_on_with_it(changed, tmp_path):
    kind, whole, _ = changed
    run = copy_run(whole, tmp_path / "run", through=6)
    flags, new = LONGER + into(run), f"--new-lr-schedule {kind} "
    later = KEEP if kind == "anneal" else ""
    for more in (new + "--exit-interval 7", later + "--exit-interval 9", ""):
        output = train(flags + more).output
        assert f"going on with the {kind} that began after iteration 4" in output
        assert not warnings_in(output)
    assert_same_run(run, whole)
    assert rates_after(run, 10, f"{LONGER} {new}") == []

    # The control: a checkpoint that does not know where the schedule began.
    progress = read_manifest(checkpoint(run, 6)).progress
    edit_manifest(checkpoint(run, 6), progress=progress | {"schedule": None})
    assert rates_after(run, 6, f"{LONGER} {new}") != pytest.approx(NEW[kind][2:])


def test_a_requeued_branch_goes_on_in_its_own_folder(unbroken, tmp_path):
    flags = f"{LONGER} {into(tmp_path)} --load {unbroken} --ckpt-step 4 --new-lr-schedule anneal "
    train(flags + "--exit-interval 1")
    with patch.dict(os.environ, RESTARTED):
        rates = train(flags + "--exit-interval 1").column("lr")
    assert rates == pytest.approx(NEW["anneal"][:2], rel=1e-12)


def test_other_flags_start_another_schedule_but_another_batch_size_does_not(changed):
    kind, run, _ = changed
    flags = f"{LONGER} --new-lr-schedule {kind} --lr-decay-style "
    longer = rates_after(run, 8, flags + "linear --train-iters 12")
    steps = [1e-3 + (NEW[kind][4] - 1e-3) * left / 4 for left in (4, 3, 2, 1)]
    assert longer == pytest.approx(steps if kind == "anneal" else [0, 0.005, 0.01, 0.0055])
    # It had 16 samples, and 4 more are to come. The warm-up is now 4 of them.
    peak, shares = (FIFTH, (16 / 20, 18 / 20)) if kind == "anneal" else (0.01, (12 / 16, 14 / 16))
    expected = [1e-3 + (peak - 1e-3) * (1 + math.cos(math.pi * share)) / 2 for share in shares]
    assert rates_after(run, 8, flags + "cosine --global-batch-size 2") == pytest.approx(expected)


def test_a_longer_run_says_how_its_rate_jumps_and_promises_no_warm_up(unbroken):
    flags = f"{MOCK} --load {checkpoint(unbroken, 6)} --exit-interval 7 "
    run = train(flags + "--train-iters 83 --lr-warmup-iters 3")
    (rate,) = run.column("lr")
    assert rate == pytest.approx(0.01 * 77 / 80)
    assert f"iteration 7 would have been {0.01 / 3:.3e} and is now {rate:.3e}" in run.output
    assert "--lr-warmup-iters was 2 and is now 3, but there will be no warm-up" in run.output
    assert "checkpoint: --train-iters was 8 and is now 83; the new values apply" in run.output
    early = train(flags + "--lr-warmup-iters 7").output
    assert "--lr-warmup-iters was 2 and is now 7; the new values apply" in early
    assert "it warms up to 1.000e-02" in early


def test_the_checkpoints_schedule_overrules_the_flags_only_when_asked(unbroken, tmp_path):
    run = copy_run(unbroken, tmp_path / "run", through=4)
    other = "--lr 0.5 --lr-decay-style constant --weight-decay 0.5 "
    output = train(MOCK + into(run) + other + KEEP).output
    assert "schedule overrules --lr, --lr-decay-style, --weight-decay" in output
    assert not warnings_in(output)
    assert_same_run(run, unbroken)
    assert "--new-lr-schedule instead" in refusal(MOCK + into(run) + KEEP + "--train-iters 9")
    anew = train(f"{MOCK} --load {run} {other} {KEEP} --finetune --exit-interval 3")
    assert anew.column("lr") == [0, 0.25, 0.5]
    assert "has no effect without the checkpoint's optimizer" in anew.output


def test_a_format_1_checkpoint_has_a_schedule_to_keep_and_to_anneal():
    old = Path(__file__).parent / "formats" / "v1-batch-change"
    rates = [row["lr"] for row in read_metrics(old / "metrics.jsonl")[5:]]
    flags = "--mock-data --train-iters "
    assert rates_after(old, 5, f"{flags} 20 --lr 1 {KEEP}")[:3] == rates
    annealed = rates_after(old, 5, flags + "7 --new-lr-schedule anneal")
    assert annealed == pytest.approx([rates[0], rates[0] / 2])


def test_a_new_schedule_needs_a_run_iterations_and_a_rate(unbroken, tmp_path):
    flags = f"{MOCK} --new-lr-schedule anneal --load "
    assert "has no run to go on with" in refusal(f"{flags} {tmp_path}")
    assert "no iterations to run in" in refusal(f"{flags} {unbroken}")
    assert "nothing to anneal" in refusal(f"{flags} {unbroken} --train-iters 9")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--new-lr-schedule anneal", "needs --load"),
        ("--load a --new-lr-schedule rewarm --finetune", "--finetune drops them"),
        ("--load a --new-lr-schedule rewarm --no-load-optim", "--no-load-optim drops them"),
        ("--load a --new-lr-schedule anneal --use-checkpoint-opt-param-scheduler", "exclude"),
        ("--load a --use-checkpoint-lr-scheduler --override-opt_param-scheduler", "contradicts"),
    ],
)
def test_flags_that_ask_for_two_schedules_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        parse_config(flags.split())


@pytest.mark.parametrize("before", ["", DECOUPLED])
def test_an_anneal_keeps_the_word_tables_rate_and_refuses_another(tmp_path, before):
    train(MOCK + before + f"--exit-interval 4 --save {tmp_path}")
    flags = MOCK + f"--load {tmp_path} --new-lr-schedule anneal "
    without, given = train(flags), train(flags + before)
    assert without.column("loss") == given.column("loss")
    assert bool(without.column("decoupled_lr")) == bool(before)
    assert "drop --decoupled-lr" in refusal(flags + "--decoupled-lr 0.2")


def test_a_new_value_that_would_change_no_rate_is_refused(unbroken):
    flags = f"{MOCK} --load {checkpoint(unbroken, 4)} --exit-interval 5 "
    anneal = flags + "--new-lr-schedule anneal "
    for idle in ("--lr 0.5", "--lr-warmup-iters 3", "--lr-decay-iters 6"):
        assert f"drop {idle.split()[0]}," in refusal(anneal + idle)
    wsd = "--lr-decay-style WSD --lr-wsd-decay-iters "
    assert "drop --lr-wsd-decay-iters" in refusal(anneal + wsd + "2")
    # These only say what the anneal does.
    agreeing = train(anneal + wsd + "4 --lr-decay-iters 8 --lr-warmup-iters 0")
    assert agreeing.column("lr") == pytest.approx([FIFTH])
    for idle in ("--lr-warmup-init 1e-3", "--lr-decay-style constant --lr-warmup-iters 3"):
        assert "past the end of its warm-up" in refusal(flags + idle)
