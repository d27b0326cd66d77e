"""A kill or a full disk in the middle of a save never costs the last whole checkpoint."""

import errno
import os
import resource
import shutil
import signal
import sys
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest

from megasel.checkpoint import saver
from megasel.checkpoint.checksums import ChecksummedFile
from megasel.checkpoint.finding import find_checkpoint
from megasel.checkpoint.folder import TRACKER, clear_leftovers, rewind
from megasel.training.trainer import Trainer
from tests.checkpoint.runs import (
    MOCK,
    Job,
    assert_same_run,
    checkpoint,
    contents,
    copy_run,
    into,
    message_of,
    refusal,
    same_tensors,
    saved,
    succeeded,
    train,
    train_each,
)
from tests.ranks import warnings_in
from tests.steps import SHARDED

CHANGES = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
# Who dies, just before which operation on which file, and the checkpoint that is then the last.
PHASES = [
    (1, "write", "iter_0000002/__1_0.distcp", 1),
    (0, "open", "iter_0000002/.metadata.tmp", 1),
    (0, "open", "iter_0000002/checkpoint.json", 1),
    (0, "os.rename", "partial_iter_0000002", 1),
    (0, "os.rename", f"{TRACKER}.next", 2),
    (0, "os.remove", "__1_0.distcp", 3),
]


@contextmanager
def killed(rank, operation, name):
    """Audit hooks cannot be removed, so this needs an isolated job."""

    def die_at(event, arguments):
        if event == operation and str(arguments[0]).endswith(name):
            os.kill(os.getpid(), signal.SIGKILL)

    def write(file, data, original=ChecksummedFile.write):
        if file.tell() > 10_000:
            die_at("write", [file._file.name])
        return original(file, data)

    if int(os.environ["RANK"]) == rank:
        sys.addaudithook(die_at)
        ChecksummedFile.write = write
    yield


def test_a_rank_is_killed_at_each_phase_of_a_save(tmp_path):
    run, whole = tmp_path / "run", tmp_path / "unbroken"
    flags = MOCK + SHARDED + "--train-iters 4 --save-interval 1 --keep-last-checkpoints 1 "
    modes = ["", "--async-save"] * 3
    jobs = [
        Job(flags + into(run) + mode, partial(killed, *phase[:3]))
        for phase, mode in zip(PHASES, modes, strict=True)
    ]
    # Each is followed by a look at the folder, in a job that does not train.
    jobs = [each for job in jobs for each in (job, Job(f"{flags} --help", partial(look, run)))]
    *results, last, _ = train_each(
        2, [*jobs, flags + into(run), flags + into(whole)], isolated=True
    )
    for (rank, *_, expected), died, seen in zip(PHASES, results[::2], results[1::2], strict=True):
        assert (died.statuses[rank], died.statuses[1 - rank]) == (-signal.SIGKILL, 2), died.outputs
        assert "lost contact with another rank" in died.outputs[1 - rank]
        assert seen.output.startswith(f"the last is {expected}\n")
    assert not warnings_in(succeeded(last).output)
    assert_same_run(run, whole)
    kept_rows = set(run.glob("metrics.jsonl.*"))
    assert kept_rows
    names = {path.name for path in set(run.iterdir()) - kept_rows}
    assert names == {path.name for path in whole.iterdir()}


@contextmanager
def look(run):
    if os.environ["RANK"] == "0":
        print(f"the last is {find_checkpoint(run, print).manifest.iteration}")
    yield


@contextmanager
def copied_before_every_change(run, copies):
    """Each copy is what a kill at that moment would have left."""
    busy = False

    def copy(event, arguments):
        nonlocal busy
        if busy or event not in CHANGES or not run.exists():
            return
        # rmtree names its files relative to an open folder.
        if event == "open" and not (arguments[2] & os.O_CREAT and str(run) in str(arguments[0])):
            return
        busy = True
        shutil.copytree(run, copies / f"{len(list(copies.iterdir())):03d}")
        busy = False

    copies.mkdir()
    sys.addaudithook(copy)
    yield
    busy = True


@pytest.mark.parametrize("history", ["fresh", "falling-back", "from-another-folder"])
def test_every_moment_of_saving_and_pruning_can_be_resumed(history, unbroken, tmp_path):
    run, copies, start = tmp_path / "run", tmp_path / "copies", 0
    flags = f"{MOCK} --save {run} --save-interval 2 --keep-last-checkpoints 1 --exit-interval 4 "
    if history == "falling-back":
        (checkpoint(copy_run(unbroken, run, through=4), 4) / "__0_0.distcp").write_bytes(b"")
        flags, start = f"{flags} --load {run}", 2
    elif history == "from-another-folder":
        flags += f"--load {checkpoint(unbroken, 2)}"
    job = Job(flags, partial(copied_before_every_change, run, copies))
    succeeded(*train_each(1, [job], isolated=True))

    iterations = []
    for copy in [*sorted(copies.iterdir()), run]:
        warnings = []
        found = find_checkpoint(copy, warnings.append)
        iterations.append(found.manifest.iteration if found else 0)
        assert history == "falling-back" or not warnings
        clear_leftovers(copy)
        rewind(copy, iterations[-1], warnings.append)
        assert not list(copy.glob("partial_*")) + list(copy.glob("*.next"))
        if found:
            assert (copy / TRACKER).read_text() == str(iterations[-1]) == str(saved(copy)[-1])
    assert len(iterations) > 10
    assert iterations == sorted(iterations)
    assert (iterations[0], iterations[-1]) == (start, 4)
    assert saved(run) == [4]
    assert same_tensors(checkpoint(run, 4), checkpoint(unbroken, 4))


@contextmanager
def disk_full_at(name):
    """The file is /dev/full, so the kernel itself reports that there is no room."""

    def opened(path, *arguments, original=Path.open, **options):
        is_full = "w" in str(arguments[:1]) and path.name == name
        return original(Path("/dev/full") if is_full else path, *arguments, **options)

    with patch.object(Path, "open", opened):
        yield


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_stops_every_rank_and_costs_nothing(tmp_path):
    run, whole = tmp_path / "run", tmp_path / "unbroken"
    flags = MOCK + SHARDED + "--train-iters 4 --save-interval 1 --keep-last-checkpoints 1 "
    faults = [
        ("__1_0.distcp", ""),
        ("__1_0.distcp", "--async-save"),
        (".metadata.tmp", ""),
        ("checkpoint.json", "--async-save"),
        (f"{TRACKER}.next", ""),
    ]
    jobs = [Job(flags + into(run) + mode, partial(disk_full_at, name)) for name, mode in faults]
    jobs = [flags + into(run) + "--exit-interval 1", *jobs, flags + into(run), flags + into(whole)]
    _, *failed, last, _ = train_each(2, jobs)
    for each in failed:
        expected = f"cannot save {checkpoint(run, 2)}: {os.strerror(errno.ENOSPC)}"
        assert message_of(each).startswith(expected)
    assert f"resumed from {checkpoint(run, 1)}" in succeeded(last).output
    assert not warnings_in(last.output)
    assert_same_run(run, whole)


@contextmanager
def files_limited_to(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    yield


def test_a_file_that_stops_growing_halfway_is_removed(unbroken, tmp_path):
    run = copy_run(unbroken, tmp_path / "run", through=2)
    before = contents(checkpoint(run, 2))
    half = len(before[checkpoint(run, 2) / "__0_0.distcp"]) // 2
    job = Job(MOCK + into(run) + "--keep-last-checkpoints 1", partial(files_limited_to, half))
    assert os.strerror(errno.EFBIG) in message_of(*train_each(1, [job], isolated=True))
    assert contents(checkpoint(run, 2)) == before
    assert [path.name for path in run.glob("*iter_*")] == ["iter_0000002"]


def test_only_the_last_checkpoints_are_kept(unbroken, tmp_path):
    assert saved(unbroken) == [2, 4, 6, 8]
    (tmp_path / "iter_best").mkdir()
    train(MOCK + into(tmp_path) + "--save-interval 3 --keep-last-checkpoints 2")
    names = sorted(path.name for path in tmp_path.glob("*iter_*"))
    assert names == ["iter_0000006", "iter_0000008", "iter_best"]
    assert (tmp_path / TRACKER).read_text() == "8"


def test_a_damaged_checkpoint_does_not_count_among_the_kept(unbroken, tmp_path):
    run = copy_run(unbroken, tmp_path / "run", through=8)
    for iteration in (6, 8):
        (checkpoint(run, iteration) / ".metadata").unlink()
    train(MOCK + into(run) + "--keep-last-checkpoints 2 --exit-interval 5")
    assert saved(run) == [4, 5]


@contextmanager
def writing_only_after_the_next_step():
    stepped = threading.Event()

    def step(trainer, batch, original=Trainer.step):
        result = original(trainer, batch)
        if trainer.progress.iteration == 5:
            stepped.set()
        return result

    def write_blocks(*arguments, original=saver.write_blocks):
        assert stepped.wait(60), "training waits for the save"
        return original(*arguments)

    with patch.object(Trainer, "step", step), patch.object(saver, "write_blocks", write_blocks):
        yield


@contextmanager
def also_without_a_copy():
    no_copy = patch("megasel.checkpoint.blocks.StagingBuffer.copy", lambda _, blocks: blocks)
    with writing_only_after_the_next_step(), no_copy:
        yield


@pytest.mark.parametrize(
    ("fault", "is_exact"), [(writing_only_after_the_next_step, True), (also_without_a_copy, False)]
)
def test_an_async_save_holds_its_own_iteration_while_training_goes_on(
    fault, is_exact, unbroken, tmp_path
):
    train(MOCK + into(tmp_path) + "--async-save --save-interval 4 --exit-interval 5", fault)
    assert same_tensors(checkpoint(tmp_path, 4), checkpoint(unbroken, 4)) == is_exact


def test_an_async_save_is_finished_when_training_fails(tmp_path):
    def diverging():
        def compute(trainer, batch, original=Trainer.compute_gradients):
            loss, norm = original(trainer, batch)
            return (float("nan") if trainer.progress.iteration == 2 else loss), norm

        return patch.object(Trainer, "compute_gradients", compute)

    flags = MOCK + into(tmp_path) + "--async-save --save-interval 2"
    assert "iteration 3 is not finite" in refusal(flags, diverging)
    assert find_checkpoint(tmp_path, pytest.fail).manifest.iteration == 2
