"""The parts that the timeline stacks, against the predicted peak and the model's own sizes."""

import numpy as np
import pytest

from megasel.pipeline.schedule import Schedule, VSchedule, ZeroBubble
from megasel.planning.memory import StageState
from tests.pipeline.simulation import simulate
from tests.planning.test_planner import planner_for
from tests.steps import INTERLEAVED, PP2, SHARDED

LAYOUTS = {
    "plain": (1, ""),
    "sharded": (4, PP2 + SHARDED + "--bf16 --global-batch-size 64 --vocab-size 4000"),
    "interleaved": (2, INTERLEAVED + "--bf16 --recompute-granularity uniform"),
    "v": (4, PP2 + SHARDED + "--pipeline-schedule v --global-batch-size 64"),
}


@pytest.fixture(scope="module")
def predictions():
    return {name: planner_for(flags, ranks).predict() for name, (ranks, flags) in LAYOUTS.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_top_of_the_stack_is_the_predicted_peak(predictions, layout):
    chosen = predictions[layout]
    assert chosen.peak_bytes != chosen.baseline.peak_bytes
    for prediction in (chosen, chosen.baseline):
        for timeline, peak in zip(prediction.timelines, prediction.peak_bytes, strict=True):
            sizes = timeline.bytes_by_kind()
            assert sizes.min() >= 0
            assert sizes.sum(1).max() == peak
            assert np.array_equal(sizes.sum(1), timeline.total_bytes())


def test_each_part_has_its_own_bytes(predictions):
    # 4 layers of width 32, the final norm, 112 padded words and 72 positions.
    elements = 4 * (12 * 32 * 32 + 13 * 32) + 2 * 32 + (112 + 72) * 32
    plain = predictions["plain"]
    weights, moments, gradients, kept, _ = plain.timelines[0].bytes_by_kind().T
    assert set(weights) == {4 * elements}
    assert set(moments) == {8 * elements}
    assert (gradients[0], gradients.max(), gradients[-1]) == (0, 4 * elements, 4 * elements)
    assert kept[0] == kept[-1] == 0
    # The steps: a wait, the embedding, four layers and the loss.
    assert kept[5] - kept[1] == plain.activation_bytes[0]

    # Two ranks share the masters, and each gathers a bf16 copy for the passes.
    timeline = predictions["sharded"].timelines[0]
    weights, moments, gradients, *_ = timeline.bytes_by_kind().T / sum(timeline.stage.elements)
    assert (weights[0], np.median(weights), weights[-1], moments[0]) == (2, 4, 2, 4)
    assert (gradients[0], np.median(gradients), gradients[-1]) == (0, 4, 2)


@pytest.mark.parametrize(
    "schedule",
    [
        Schedule(1, 1, 9),
        Schedule(3, 1, 20),
        Schedule(3, 2, 21),
        ZeroBubble(3, 1, 20),
        VSchedule(3, 2, 20),
        VSchedule(4, 2, 29),
    ],
)
def test_without_its_repeated_passes_a_schedule_is_the_shortened_one(schedule):
    def states(each, stage):
        orders = [each.actions(at) for at in range(each.stages)]
        passes = simulate(orders, lambda _: 0)[stage]
        return [StageState.of(running, each.microbatches) for running in passes]

    for stage in range(schedule.stages):
        whole, cut = states(schedule, stage), schedule.repeated_passes(stage)
        assert cut
        assert whole[: cut.start] + whole[cut.stop :] == states(schedule.shortened(), stage)
        assert set(whole[cut.start : cut.stop]) <= set(whole[cut.stop :])
