"""What a plan is expected to hold and to cost."""

from collections.abc import Sequence
from dataclasses import dataclass

from megasel.parallel.schedule import Action, pass_spans
from megasel.planning.stage import Stage
from megasel.recompute.simulator import Footprint
from megasel.recompute.solver import readings


@dataclass(frozen=True)
class StageEstimate:
    # By the layer's index in the model.
    layers: dict[int, Footprint]
    activation_bytes: int
    peak_bytes: int
    # The most of each kind at any time. They do not all peak together.
    bytes_by_kind: dict[str, int]
    # By chunk: its weights' elements, and one microbatch's seconds. Backward includes replay.
    elements: tuple[int, ...]
    forward_seconds: tuple[float, ...]
    backward_seconds: tuple[float, ...]

    @property
    def microbatch_seconds(self) -> float:
        return sum(self.forward_seconds) + sum(self.backward_seconds)


def estimate_stage(stage: Stage, layers: Sequence[int]) -> StageEstimate:
    """For a stage whose parts have one option each. `layers` are the indices of its layers."""
    picks = [0] * len(stage.menus)
    activations = int(readings(stage.activation_choices(), picks).max())
    footprints = [menu.footprints[0] for menu in stage.menus if menu.kind == "layer"]
    ends = [menu.footprints[0] for menu in stage.menus if menu.kind != "layer"]
    memory, elements = stage.memory, stage.elements
    transfers = max(moment.buffers for moment in stage.moments)
    return StageEstimate(
        layers=dict(zip(layers, footprints, strict=True)),
        activation_bytes=activations,
        peak_bytes=int(readings(stage.memory_choices(), picks).max()),
        bytes_by_kind={
            "weights": memory.masters(elements) + memory.copies(elements),
            "gradients": elements * memory.master,
            "optimizer": 2 * memory.masters(elements),
            "activations": activations,
            "backward": max(f.backward_peak[0] - f.kept_bytes for f in footprints),
            "vocabulary": max((max(f.forward_peak, *f.backward_peak) for f in ends), default=0),
            "buffers": (transfers + bool(transfers)) * stage.hidden_bytes + stage.overhead_bytes,
        },
        elements=tuple(chunk.elements for chunk in stage.weights),
        forward_seconds=tuple(sum(m.graph.forward_seconds for m in c) for c in stage.chunks),
        backward_seconds=tuple(
            sum(m.graph.backward_seconds + m.footprints[0].replay_seconds for m in chunk)
            for chunk in stage.chunks
        ),
    )


def finish_times(
    stages: Sequence[StageEstimate],
    orders: Sequence[Sequence[Action]],
    transfer_seconds: float = 0.0,
) -> list[float]:
    """When each stage ends its last pass, with every pass waiting for its input."""

    def seconds(action: Action) -> float:
        own, rank = divmod(action.chunk, len(stages))
        stage = stages[rank]
        return (stage.forward_seconds if action.kind == "F" else stage.backward_seconds)[own]

    spans = pass_spans(orders, seconds, transfer_seconds)
    return [spans[order[-1]].end for order in orders]
