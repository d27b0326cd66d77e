"""Exiting early on all ranks together, and what happens when one of them dies."""

import os
import signal
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

from megasel.training import early_exit
from megasel.training.trainer import Trainer
from tests.checkpoint.runs import (
    MOCK,
    Job,
    assert_same_run,
    checkpoint,
    into,
    saved,
    succeeded,
    train,
    train_each,
)
from tests.ranks import torchrun, words
from tests.steps import PP2, SHARDED

DYING_ONCE = """\
import os, signal, sys
from megasel.pretrain import main
from megasel.training.trainer import Trainer

def step(trainer, batch, original=Trainer.step):
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    if (attempt, trainer.mesh.world.rank, trainer.progress.iteration) == ("0", 1, 5):
        os.kill(os.getpid(), signal.SIGKILL)
    return original(trainer, batch)

Trainer.step = step
sys.exit(main())
"""


def during(iteration, rank, action):
    def step(trainer, batch, original=Trainer.step):
        if (trainer.progress.iteration + 1, trainer.mesh.world.rank) == (iteration, rank):
            action()
        return original(trainer, batch)

    return patch.object(Trainer, "step", step)


def signalled(iteration, rank, number):
    return during(iteration, rank, partial(signal.raise_signal, number))


def an_hour_passes():
    early_exit.time = type("Later", (), {"monotonic": lambda: time.monotonic() + 3600})


@contextmanager
def signalled_again_at_the_end(iteration, rank, number):
    """As when both SLURM and torchrun pass the signal on."""
    with signalled(iteration, rank, number):
        yield
    signal.raise_signal(number)


def test_one_ranks_reason_makes_all_save_at_the_same_step(tmp_path):
    run, whole, stop = tmp_path / "run", tmp_path / "unbroken", tmp_path / "stop"
    flags = MOCK + PP2 + "--num-layers 2 "
    handled, late = "--exit-signal-handler", "--exit-duration-in-mins 30"
    reasons = {
        "SIGTERM on rank 1": (handled, partial(signalled_again_at_the_end, 2, 1, signal.SIGTERM)),
        "SIGUSR1 on rank 0": (
            f"{handled} --async-save --save-interval 3",
            partial(signalled, 4, 0, signal.SIGUSR1),
        ),
        f"{stop} exists": (f"--exit-on-file {stop}", partial(during, 5, 0, stop.touch)),
        late: (late, partial(during, 6, 1, an_hour_passes)),
    }
    jobs = [
        Job(f"{flags} {into(run)} {extra} --requeue-file {tmp_path}/requeue-{index}", fault)
        for index, (extra, fault) in enumerate(reasons.values())
    ]
    last = f"{flags} {into(run)} {handled} --requeue-file {tmp_path}/requeue-last"
    # A signal in the last iteration leaves nothing to come back for.
    jobs += [Job(last, partial(signalled, 8, 1, signal.SIGTERM)), flags + into(whole)]
    runs = [succeeded(each) for each in train_each(2, jobs)]
    for index, (iteration, reason) in enumerate(zip((2, 4, 5, 6), reasons, strict=True)):
        assert f"exiting at iteration {iteration}: {reason}" in runs[index].output
        assert Path(f"{tmp_path}/requeue-{index}").read_text() == f"{reason}\n"
    assert not (tmp_path / "requeue-last").exists()
    assert saved(run) == [2, 3, 4, 5, 6, 8]
    assert_same_run(run, whole)


def test_an_exit_interval_asks_for_no_requeue(tmp_path):
    train(MOCK + into(tmp_path) + f"--exit-interval 1 --requeue-file {tmp_path}/requeue")
    assert saved(tmp_path) == [1]
    assert not (tmp_path / "requeue").exists()


def test_without_the_handler_a_signal_kills_and_the_other_rank_stops(tmp_path):
    job = Job(MOCK + into(tmp_path), partial(signalled, 2, 1, signal.SIGTERM))
    (run,) = train_each(2, [job], isolated=True)
    assert run.statuses == [2, -signal.SIGTERM]
    assert "rank 0 lost contact with another rank" in run.output
    assert saved(tmp_path) == []


@contextmanager
def hanging_until_the_leader_is_done(path):
    def hang():
        while not path.exists():
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)

    try:
        with during(1, 1, hang):
            yield
    finally:
        path.touch()


def test_a_rank_that_hangs_stops_the_other_at_the_timeout(tmp_path):
    fault = partial(hanging_until_the_leader_is_done, tmp_path / "done")
    (run,) = train_each(2, [Job(MOCK + "--distributed-timeout-minutes 0.15", fault)], isolated=True)
    assert (
        "timed out waiting for rank 1, busy in megasel.training.measurement.step" in run.output
    ), run.output
    assert run.statuses == [2, -signal.SIGKILL], run.outputs
    assert "raise --distributed-timeout-minutes" in run.output


def test_torchrun_restarts_after_a_rank_dies(tmp_path):
    run, whole = tmp_path / "run", tmp_path / "unbroken"
    (tmp_path / "dying.py").write_text(DYING_ONCE)
    flags = MOCK + SHARDED + "--save-interval 2 "
    done = torchrun(2, "--max-restarts=1", "dying.py", *words(flags + into(run)), cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    assert f"resumed from {checkpoint(run, 4)}" in done.stdout
    succeeded(*train_each(2, [flags + into(whole)]))
    assert_same_run(run, whole)
