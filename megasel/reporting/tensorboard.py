"""What goes to TensorBoard: Megatron's curves, memory curves for each stage, and the pictures."""

import textwrap
from collections.abc import Callable
from pathlib import Path

from numpy.typing import NDArray
from torch.utils.tensorboard import summary

from megasel.errors import UserError
from megasel.planning.prediction import Prediction
from megasel.reporting.event_files import VS_SAMPLES, EventFile
from megasel.reporting.load_plot import load_image
from megasel.reporting.plan_plot import plan_image
from megasel.reporting.records import Evaluation, IterationRecord, perplexity
from megasel.reporting.timeline_plot import timeline_image

BUDGET_TAG = "memory/budget-bytes"

# A function that takes a scalar's tag, its value and its step.
ScalarListener = Callable[[str, float, int], None]


class TensorBoard:
    """Turns a run's records into TensorBoard's events."""

    def __init__(
        self,
        folder: Path,
        interval: int,
        resumed_at: int,
        goes_back: bool,
        world_size: int | None = None,
        per_layer: bool = False,
    ) -> None:
        """Continue the curves in `folder` after iteration `resumed_at`.

        Training curves get a point every `interval` iterations. If `world_size` is given, it gets
        a curve too. `per_layer` adds the curves of each router's losses.
        """
        self._interval = interval
        self._world_size = world_size
        self._per_layer = per_layer
        # Each of these is also told of every scalar.
        self.listeners: list[ScalarListener] = []
        try:
            self._events = EventFile(folder, resumed_at, goes_back)
        except OSError as error:
            raise UserError(f"cannot write --tensorboard-dir {folder}: {error.strerror}") from None

    def write_plan(self, text: str, prediction: Prediction, iteration: int) -> None:
        """Add the plan that is in force after `iteration`, as text and as a picture."""
        # TensorBoard shows text as Markdown, in which an indented block keeps its columns.
        self._events.add(summary.text("recompute/plan", textwrap.indent(text, "    ")), iteration)
        self._add_image("recompute/layers", plan_image(prediction), iteration)
        layout = _custom_charts(stages=len(prediction.peak_bytes))
        self._events.add(summary.custom_scalars(layout), iteration)

    def write(self, record: IterationRecord) -> None:
        """Write a record. Evaluations and measured memory are written whatever the interval."""
        for evaluation in record.evaluations:
            self._add_evaluation(evaluation)
        self._add_measured_memory(record)
        # The iterations that get a timeline are the ones that get pictures.
        if record.routing and record.timelines:
            image = load_image(record.routing, record.iteration)
            self._add_image("moe/load", image, record.iteration)
        if record.iteration % self._interval == 0:
            self._add_training_curves(record)
            self._add_routing(record)
            self._add_speed(record)
            self._add_planned_memory(record)
        self._events.flush()

    def take_over(self) -> None:
        self._events.take_over()

    def sync(self) -> None:
        self._events.sync()

    def close(self) -> None:
        self._events.close()

    def _add_evaluation(self, evaluation: Evaluation) -> None:
        name = "lm loss test" if evaluation.kind == "test" else "lm loss validation"
        for suffix, loss in evaluation.losses_by_suffix("-").items():
            self._add_on_both_axes(f"{name}{suffix}", loss, evaluation)
            self._add_on_both_axes(f"{name}{suffix} ppl", perplexity(loss), evaluation)

    def _add_measured_memory(self, record: IterationRecord) -> None:
        step = record.iteration
        if record.peak_bytes and record.live_bytes and record.reserved_bytes:
            self._add_for_each_stage("peak-bytes", record.peak_bytes, step)
            # As in Megatron, these three show the last stage.
            self._add_scalar("mem-allocated-bytes", record.live_bytes[-1], step)
            self._add_scalar("mem-max-allocated-bytes", record.peak_bytes[-1], step)
            self._add_scalar("mem-reserved-bytes", record.reserved_bytes[-1], step)
        if record.peak_reserved_bytes:
            self._add_for_each_stage("peak-reserved-bytes", record.peak_reserved_bytes, step)
        if record.timelines and record.peak_bytes:
            image = timeline_image(record.timelines, record.peak_bytes, step)
            self._add_image("memory/timeline", image, step)

    def _add_training_curves(self, record: IterationRecord) -> None:
        """Add Megatron's curves, leaving out those for which this record has no value."""
        values = {
            "lm loss": None if record.skipped else record.loss,
            "grad-norm": None if record.skipped else record.grad_norm,
            "learning-rate": record.lr,
            "decoupled-learning-rate": record.decoupled_lr,
            "params-norm": record.params_norm,
            "num-zeros": record.num_zeros,
            "world-size": self._world_size,
            "loss-scale": record.loss_scale,
            "batch-size": record.batch_size,
        }
        for tag, value in values.items():
            if value is not None:
                self._add_on_both_axes(tag, value, record)

    def _add_routing(self, record: IterationRecord) -> None:
        if record.routing and not record.skipped:
            for tag, value in record.routing.scalars(self._per_layer).items():
                self._add_scalar(tag, value, record.iteration)

    def _add_speed(self, record: IterationRecord) -> None:
        step = record.iteration
        self._add_scalar("iteration-time", record.step_seconds, step)
        self._add_scalar("throughput", record.tflops, step)
        self._add_scalar("tokens-per-second", record.tokens_per_second, step)
        if record.mfu is not None:
            self._add_scalar("mfu", record.mfu, step)

    def _add_planned_memory(self, record: IterationRecord) -> None:
        step = record.iteration
        self._add_for_each_stage("activation-bytes", record.activation_bytes, step)
        self._add_for_each_stage("predicted-peak-bytes", record.predicted_peak_bytes, step)
        if record.memory_budget_bytes:
            self._add_scalar(BUDGET_TAG, record.memory_budget_bytes, step)

    def _add_image(self, tag: str, image: NDArray, step: int) -> None:
        self._events.add(summary.image(tag, image, dataformats="HWC"), step)

    def _add_scalar(self, tag: str, value: float, step: int) -> None:
        self._events.add(summary.scalar(tag, value), step)
        for listener in self.listeners:
            listener(tag, value, step)

    def _add_on_both_axes(self, tag: str, value: float, when: IterationRecord | Evaluation) -> None:
        """Add a point against iterations, and then one against consumed samples.

        The order matters: a resume cuts an event file at an event that counts iterations.
        """
        self._add_scalar(tag, value, when.iteration)
        self._add_scalar(tag + VS_SAMPLES, value, when.consumed_samples)

    def _add_for_each_stage(self, name: str, values: list[int], step: int) -> None:
        for stage, value in enumerate(values):
            self._add_scalar(_stage_tag(name, stage), value, step)


def _stage_tag(name: str, stage: int | str) -> str:
    return f"memory/{name}/stage-{stage}"


def _custom_charts(stages: int) -> dict[str, dict[str, list]]:
    """Return the layout of the Custom Scalars tab: its sections, and their charts by title."""
    peaks = ("peak-bytes", "peak-reserved-bytes", "predicted-peak-bytes")
    charts_of_stages = {}
    for stage in range(stages):
        tags = [_stage_tag(name, stage) for name in peaks]
        charts_of_stages[f"stage {stage}: peak, prediction and budget"] = _chart(*tags, BUDGET_TAG)
    any_stage = r"\d+"
    return {
        "Memory of each stage": charts_of_stages,
        "Memory of all stages": {
            "peaks and budget": _chart(_stage_tag("peak-bytes", any_stage), BUDGET_TAG),
            "kept activations": _chart(_stage_tag("activation-bytes", any_stage)),
        },
    }


def _chart(*patterns: str) -> list:
    """Return a chart with a line for each tag that matches one of these regular expressions."""
    return ["Multiline", [f"^{pattern}$" for pattern in patterns]]
