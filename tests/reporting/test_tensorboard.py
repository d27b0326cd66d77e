"""Which iterations get a point on which of TensorBoard's curves."""

from contextlib import closing

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megasel.reporting.records import Evaluation
from megasel.reporting.tensorboard import TensorBoard
from tests.reporting.records import make_record


@pytest.mark.quick
def test_the_interval_thins_training_curves_but_not_evaluations_or_measured_memory(tmp_path):
    validation = Evaluation("valid", 1, consumed_samples=4, loss=2.0, by_set={}, seconds=0.1)
    with closing(TensorBoard(tmp_path, interval=2, resumed_at=0, goes_back=False)) as board:
        board.write(make_record(1, evaluations=(validation,)))
        board.write(make_record(2))
        board.write(make_record(3, peak_bytes=[2], live_bytes=[1], reserved_bytes=[3]))
        board.write(make_record(4, skipped=True))
    events = EventAccumulator(str(tmp_path)).Reload()

    def steps(tag):
        return [event.step for event in events.Scalars(tag)]

    assert steps("learning-rate") == [2, 4]
    assert steps("lm loss") == [2]  # An iteration that was skipped has no loss.
    assert steps("lm loss validation") == [1]
    assert steps("memory/peak-bytes/stage-0") == [3]
