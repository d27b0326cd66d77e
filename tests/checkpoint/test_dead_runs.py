"""A run that can learn no more stops with the cause, and keeps its good checkpoints."""

import math
from unittest.mock import patch

import pytest

from megasel.training.progress import MAX_SKIPPED_IN_A_ROW
from megasel.training.trainer import Trainer
from tests.checkpoint.runs import (
    MOCK,
    Job,
    checkpoint,
    history,
    into,
    message_of,
    refusal,
    saved,
    train,
    train_each,
)
from tests.steps import SHARDED

FIXED = MOCK + "--fp16 --loss-scale 128 "


def overflowing(iterations, loss=1.0):
    def update(trainer, *numbers, original=Trainer.update):
        is_hit = trainer.progress.iteration + 1 in iterations
        return original(trainer, *((loss, math.inf) if is_hit else numbers))

    return lambda: patch.object(Trainer, "update", update)


def test_a_fixed_loss_scale_does_not_skip_for_ever_even_across_jobs(tmp_path):
    flags = FIXED + into(tmp_path) + "--lr 1e5 --train-iters 99 --keep-last-checkpoints 2 "
    train(flags + "--save-interval 1 --exit-interval 5")
    message = refusal(flags)
    rows = history(tmp_path)
    assert [row["skipped"] for row in rows] == [False] * 2 + [True] * (MAX_SKIPPED_IN_A_ROW - 1)
    assert f"iteration {len(rows) + 1} is not finite (loss nan" in message
    # The first step has a rate of 0, so iteration 1 is the only good checkpoint.
    assert saved(tmp_path) == [1, 2, 3, 4, 5]


def test_a_run_that_ends_in_overflow_fails_but_one_that_recovers_does_not(tmp_path):
    assert "lower --loss-scale 128" in refusal(FIXED, overflowing(range(2, 9)))
    dynamic = MOCK + "--fp16 --train-iters 2 "
    assert "the last loss is nan" in refusal(dynamic, overflowing([1, 2], math.nan))
    assert "the weights are unchanged" in train(dynamic).output
    flags = FIXED + into(tmp_path) + "--save-interval 1 --keep-last-checkpoints 1"
    train(flags, overflowing([2, 3, 4, 8], loss=1.0))
    assert saved(tmp_path) == [7, 8]


@pytest.mark.parametrize(("split", "name"), [("1,1,0", "validation"), ("1,0,1", "test")])
def test_a_last_step_that_ruins_the_weights_is_no_success(split, name):
    flags = f"{MOCK} --lr 1e30 --lr-warmup-iters 0 --train-iters 1 --eval-iters 1 --split {split}"
    assert f"ended with a {name} loss of nan" in refusal(flags)


def spoiling(kind, value):
    def step(trainer, batch, original=Trainer.step):
        result = original(trainer, batch)
        if (trainer.mesh.world.rank, trainer.progress.iteration) == (1, 2):
            weight = trainer.owned[-1]
            tensors = trainer.optimizer.moments[weight.name] | {"model": weight.local}
            tensors[kind].view(-1)[0] = value
        return result

    return patch.object(Trainer, "step", step)


def spoiling_a_weight():
    return spoiling("model", -math.inf)


def spoiling_a_moment():
    return spoiling("exp_avg_sq", math.inf)


def test_no_checkpoint_holds_a_value_that_is_not_finite(tmp_path):
    flags = MOCK + SHARDED + "--save-interval 1 --keep-last-checkpoints 1 "
    jobs = [
        Job(flags + into(tmp_path / "model"), spoiling_a_weight),
        Job(flags + into(tmp_path / "optimizer") + "--async-save", spoiling_a_moment),
    ]
    for name, run in zip(("model", "optimizer"), train_each(2, jobs), strict=True):
        assert f"iteration 2 was not saved, since {name}." in message_of(run)
        assert [path.name for path in (tmp_path / name).glob("*iter_*")] == ["iter_0000001"]


@pytest.mark.parametrize("length", ["", "--lr-decay-iters 8"])
@pytest.mark.parametrize("batch", [2, 6])
def test_with_another_batch_size_the_decay_still_ends_with_the_run(batch, length, unbroken):
    run = train(f"{MOCK} --load {checkpoint(unbroken, 4)} --global-batch-size {batch} {length}")
    # From the warm-up's end to the last sample, in a straight line.
    end, samples = 16 + 4 * batch, range(16, 16 + 4 * batch, batch)
    assert run.column("lr") == pytest.approx(
        [0.01 * (end - n) / (end - 2 * batch) for n in samples]
    )


def test_a_rate_that_has_run_out_is_refused_unless_it_was_planned(unbroken, tmp_path):
    longer = f"{MOCK} --load {unbroken} --train-iters 10 --lr-decay-iters 8 "
    assert "the learning rate is 0 from iteration 9 to 10" in refusal(longer)
    assert train(longer + "--min-lr 1e-4").column("lr") == [1e-4] * 2
    frozen = train(longer + "--lr 0")
    assert (frozen.column("lr"), "rate is 0" in frozen.output) == ([0, 0], False)
    planned = MOCK + into(tmp_path) + "--lr-decay-iters 3 --exit-interval 4"
    assert "warning: the learning rate is 0 from iteration 4 to 8" in train(planned).output
    assert train(planned).column("lr")[2:] == [0.01] + [0] * 5
