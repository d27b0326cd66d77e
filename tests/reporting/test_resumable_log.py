"""The metrics file and the event files follow a resumed run by the same rule, and lose nothing."""

import os
from contextlib import closing
from unittest.mock import patch

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from megasel.reporting.metrics_file import MetricsFile
from megasel.reporting.tensorboard import TensorBoard
from tests.ranks import read_metrics
from tests.reporting.records import make_record

pytestmark = pytest.mark.quick


class Metrics:
    """Opens and reads a metrics file."""

    def __init__(self, folder):
        self.folder = folder

    def open(self, resumed_at, goes_back):
        return MetricsFile(str(self.folder / "metrics"), resumed_at, goes_back)

    def visible_files(self):
        return [self.folder / "metrics"]

    def losses_in(self, file):
        return [(row["iteration"], row["loss"]) for row in read_metrics(file)]


class Events:
    """Opens and reads TensorBoard's event files."""

    def __init__(self, folder):
        self.folder = folder

    def open(self, resumed_at, goes_back):
        return TensorBoard(self.folder, 1, resumed_at, goes_back)

    def visible_files(self):
        return sorted(self.folder.glob("*tfevents*"))

    def losses_in(self, file):
        return [
            (event.step, value.simple_value)
            for event in LegacyEventFileLoader(str(file)).Load()
            for value in event.summary.value
            if value.tag == "lm loss"
        ]


def write(log, iterations, loss):
    for iteration in iterations:
        log.write(make_record(iteration, loss=loss))


def visible_losses(kind):
    """Return the (iteration, loss) pairs that a reader of the log sees."""
    return [point for file in kind.visible_files() for point in kind.losses_in(file)]


def hidden_losses(kind):
    """Return the (iteration, loss) pairs that are kept beside the log."""
    files = {path for path in kind.folder.rglob("*") if path.is_file()}
    hidden = sorted(files - set(kind.visible_files()))
    return [point for file in hidden for point in kind.losses_in(file)]


@pytest.fixture(params=[Metrics, Events])
def kind(request, tmp_path):
    """A log of either kind, to which a job has written iterations 1 to 4 with a loss of 1."""
    kind = request.param(tmp_path)
    with closing(kind.open(resumed_at=0, goes_back=False)) as log:
        write(log, [1, 2, 3, 4], loss=1)
    return kind


def test_a_resume_replaces_the_later_records_at_its_first_own(kind):
    with closing(kind.open(resumed_at=2, goes_back=False)) as log:
        log.sync()
        assert visible_losses(kind) == [(1, 1), (2, 1), (3, 1), (4, 1)]
        write(log, [3], loss=2)
        assert visible_losses(kind) == [(1, 1), (2, 1), (3, 2)]
    assert hidden_losses(kind) == [(3, 1), (4, 1)]


def test_going_back_replaces_them_only_at_the_take_over(kind):
    with closing(kind.open(resumed_at=2, goes_back=True)) as log:
        write(log, [3], loss=2)
        log.sync()
        assert visible_losses(kind) == [(1, 1), (2, 1), (3, 1), (4, 1)]
        assert hidden_losses(kind) == [(3, 2)]
        log.take_over()
        write(log, [4], loss=2)
        log.take_over()  # A second call changes nothing.
    assert visible_losses(kind) == [(1, 1), (2, 1), (3, 2), (4, 2)]
    assert hidden_losses(kind) == [(3, 1), (4, 1)]


def test_a_log_with_no_earlier_record_does_not_wait(kind):
    with closing(kind.open(resumed_at=0, goes_back=True)) as log:
        write(log, [1], loss=2)
    assert visible_losses(kind) == [(1, 2)]
    assert hidden_losses(kind) == [(1, 1), (2, 1), (3, 1), (4, 1)]


def test_a_record_that_was_cut_short_is_moved_away(kind):
    (file,) = kind.visible_files()
    cut_short = file.read_bytes()[:-1]
    file.write_bytes(cut_short)
    with closing(kind.open(resumed_at=4, goes_back=False)) as log:
        write(log, [5], loss=2)
    assert visible_losses(kind)[-1] == (5, 2)
    (tail,) = set(kind.folder.iterdir()) - set(kind.visible_files())
    assert cut_short.endswith(tail.read_bytes())


def test_sync_puts_the_records_on_the_disk(kind):
    with closing(kind.open(resumed_at=4, goes_back=False)) as log:
        write(log, [5], loss=2)
        with patch.object(os, "fsync") as fsync:
            log.sync()
        (descriptor,) = fsync.call_args.args
        assert os.path.samestat(os.fstat(descriptor), kind.visible_files()[-1].stat())
