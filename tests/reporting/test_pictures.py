"""The timeline and the plan's picture, from a real run on two stages."""

import dataclasses
import pickle
from functools import partial

import numpy as np
import pytest
from matplotlib.colors import to_hex, to_rgb

from megasel.config.reading import parse_config
from megasel.costs.hardware import KNOWN
from megasel.pipeline.spans import Span
from megasel.planning.target import Target
from megasel.reporting import tensorboard
from megasel.reporting.plan_plot import COLOURS, plan_figure
from megasel.reporting.schedule_plot import RECOMPUTATION, STYLES, boxes_of
from megasel.reporting.tables import Decision
from megasel.reporting.timeline_plot import predicted_figure, timeline_figure
from megasel.reporting.timelines import POINTS, Timeline, on_one_clock, predicted_timelines
from megasel.search.dry_run import DryRun
from tests.ranks import pretrain, words
from tests.steps import PP2, TINY

# Ten microbatches, two of which repeat a round.
FLAGS = TINY + PP2 + "--global-batch-size 20 --train-iters 2 --recompute-granularity selective "
FLAGS += "--recompute-modules mlp "


def keep_instead_of_drawing(file):
    def keep(*arguments):
        file.write_bytes(pickle.dumps(arguments))
        return np.zeros((1, 1, 3))

    tensorboard.timeline_image = keep


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    """(timelines, measured peaks, iteration)"""
    file = tmp_path_factory.mktemp("pictures") / "arguments"
    pretrain(FLAGS, 2, prepare=partial(keep_instead_of_drawing, file))
    return pickle.loads(file.read_bytes())


@pytest.mark.parametrize("stage", [0, 1])
def test_every_pass_is_measured_where_it_is_predicted(drawn, stage):
    measured, predicted = drawn[0].measured[stage], drawn[0].prediction.timelines[stage]
    kinds, starts, ends = map(np.array, zip(*measured.spans, strict=True))
    assert list(kinds) == [each.kind for each in predicted.passes] + ["optimizer"]
    assert (predicted.repeated_microbatches, len(predicted.passes)) == (2, 16)
    assert measured.cut_seconds > 0
    times = predicted.interval_starts(starts[:-1], ends[:-1])

    def by_span(seconds, sizes):
        spans = zip(starts[:-1], ends[:-1], strict=True)
        return [sizes[(start <= seconds) & (seconds < end)].max() for start, end in spans]

    real = by_span(measured.seconds, measured.live_bytes)
    expected = by_span(times, predicted.total_bytes())
    assert real == pytest.approx(expected, rel=0.02)
    assert real[1:] != pytest.approx(expected[:-1], rel=0.1)


def drawn_boxes(figure, stage):
    """(colour, start, end) in the stage's row of the schedule."""
    row = figure.axes[-1].collections[stage]
    times = (path.vertices[:, 0] for path in row.get_paths())
    return [(to_hex(c), t.min(), t.max()) for c, t in zip(row.get_facecolors(), times, strict=True)]


def test_the_schedule_has_a_row_for_each_stage_above_the_memory(drawn):
    figure = timeline_figure(*drawn)
    *panels, schedule = figure.axes
    assert all(schedule.get_position().y0 > each.get_position().y1 for each in panels)
    assert all(schedule.get_xlim() == each.get_xlim() for each in panels)
    for stage, timeline in enumerate(drawn[0].measured):
        boxes = drawn_boxes(figure, stage)
        # A backward pass starts with its recomputation.
        starts = [(colour, start) for colour, start, _ in boxes if colour != STYLES["B"].colour]
        styles = STYLES | {"B": STYLES[RECOMPUTATION]}
        assert starts == [(styles[span.kind].colour, span.start) for span in timeline.spans]
        numbered = boxes_of(stage, timeline, drawn[0].prediction)
        assert [box.microbatch for box in numbered if box.kind == "F"] == [0, 1, 2, 3, 6, 7, 8, 9]


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_a_predicted_schedule_shows_all_of_the_steps_time(schedule):
    flags = f"{TINY} {PP2} --bf16 --activation-budget 0.3 --pipeline-schedule {schedule}"

    def predict(batch):
        config = parse_config(words(f"{flags} --global-batch-size {batch}"), 2)
        return DryRun(config, Target.of(config, 101, KNOWN["H100"], 8)).chosen

    long = predict(40)
    shown = predicted_timelines(long)[0]
    assert shown.seconds[-1] + shown.cut_seconds == pytest.approx(long.step_seconds)
    assert shown.live_bytes.max() == long.peak_bytes[0]

    short = predict(8)
    boxes = list(boxes_of(0, predicted_timelines(short)[0], short))
    again = sum(box.end - box.start for box in boxes if box.kind in (RECOMPUTATION, "R"))
    assert again == pytest.approx(4 * sum(layer.seconds for layer in short.layers[:2]))
    legend = texts(predicted_figure(short, 0))
    assert {"recomputation", "early recomputation", "predicted total"} <= set(legend)
    assert ("weight gradients" in legend) == (schedule == "zero-bubble")


def texts(figure):
    return [text.get_text().replace("\n", " ") for each in figure.legends for text in each.texts]


def test_the_drawn_stack_reaches_the_predicted_peak_under_the_measured_line(drawn):
    (measured, prediction), peaks, _ = drawn
    figure = timeline_figure(*drawn)
    for stage, axes in enumerate(figure.axes[:-1]):
        stack = axes.collections[:5]
        assert stack[-1].get_paths()[0].vertices[:, 1].max() == prediction.peak_bytes[stage]
        plain, total = (line.get_ydata().max() for line in axes.lines[:2])
        assert plain == prediction.baseline.peak_bytes[stage]
        assert total == measured[stage].live_bytes.max() == pytest.approx(peaks[stage], rel=0.02)
    assert {"measured total", "temporaries", "optimizer step"} <= set(texts(figure))


@pytest.mark.parametrize(("budget", "is_drawn"), [(4 << 20, True), (1 << 30, False)])
def test_a_budget_is_drawn_or_said_to_be_above_the_chart(drawn, budget, is_drawn):
    prediction = dataclasses.replace(drawn[0].prediction, memory_budget=budget)
    figure = timeline_figure(drawn[0]._replace(prediction=prediction), *drawn[1:])
    (label,) = (text for text in texts(figure) if text.startswith("budget"))
    assert ("above the chart" not in label) == is_drawn
    assert (figure.axes[0].lines[-1].get_ydata()[0] == budget) == is_drawn
    assert (figure.axes[0].get_ylim()[1] > budget) == is_drawn


@pytest.mark.quick
def test_a_long_curve_is_cut_and_keeps_its_outline():
    sizes = np.full(100_000, 5)
    sizes[[7, 50_000, 90_001]] = 8, 99, 1
    spans = [("F", 1000 + start, 1001 + start) for start in (0, 40_000, 60_000)]
    points = list(enumerate(sizes, 1000))
    timeline = Timeline.from_measurement(points, [Span(*span) for span in spans], range(1, 2))
    timeline = timeline.relative_to(1000)
    assert len(timeline.seconds) <= POINTS + 2
    assert dict(zip(*timeline[:2], strict=True)).items() >= {7: 8, 70_001: 1, 79_999: 5}.items()
    assert 99 not in timeline.live_bytes
    assert timeline[2:] == ([("F", 0, 1), ("F", 40_000, 40_001)], 40_000, 20_000)


@pytest.mark.quick
@pytest.mark.parametrize("steps", [True, False])
def test_stages_line_up_whatever_their_clocks_and_starts(steps):
    def stage(clock, begin, forward):
        spans = [Span("F", clock + forward, clock + forward + 1)]
        spans += [Span("optimizer", clock + 8, clock + 9)] * steps
        return Timeline.from_measurement([(clock + begin, 1), (clock + 9, 1)], spans, range(0))

    first, second = on_one_clock([stage(100, 3, 4), stage(7000, 0, 5)])
    assert (first.spans[0], second.spans[0]) == (("F", 1, 2), ("F", 2, 3))
    assert (list(first.seconds), list(second.seconds)) == ([0, 6], [-3, 6])


def test_the_plan_has_a_cell_for_each_layer_and_op(drawn):
    prediction = drawn[0].prediction
    (axes,) = plan_figure(prediction).axes
    names = [label.get_text().partition(",")[0] for label in axes.get_yticklabels()]
    cells = dict(zip(names, axes.collections[0].get_array(), strict=True))
    for op, decision in {
        "attn.qkv": Decision.KEPT,
        "attn.proj": Decision.NOT_NEEDED,
        "mlp.norm": Decision.KEPT,
        "mlp.fc1": Decision.RECOMPUTED,
        "mlp.act": Decision.RECOMPUTED,
    }.items():
        assert cells[op].tolist() == [list(to_rgb(COLOURS[decision]))] * 4, op
