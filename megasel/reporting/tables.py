"""Tables of a recomputation plan, by op, by layer and by pipeline stage.

Both training and `megasel plan` print them.
"""

from collections.abc import Mapping, Sequence
from enum import Enum

from megasel.planning.prediction import Prediction
from megasel.recompute.graph import Graph, Op
from megasel.recompute.plan import LayerPlan, equal_runs, range_text
from megasel.recompute.tape.timing import Stall
from megasel.sizes import format_size
from megasel.tables import format_seconds, format_table, significant

OP_LEGEND = """\
  time: one run of the op, and so the cost of recomputing it. bytes: the size of its results.
  time/MiB: the cost of each MiB that recomputing frees. Low values are the best to recompute.
  save: kept until the backward pass. not needed: freed in the forward pass under this plan."""
STAGE_LEGEND = """\
  activations: the most that the layers keep for backward, over all microbatches in flight.
  predicted peak: all tensors on one rank, with weights, gradients and optimizer state."""


class Decision(Enum):
    """What becomes of an op's results under a plan."""

    KEPT = "kept"
    RECOMPUTED = "recomputed"
    NOT_NEEDED = "not needed by backward"


def decisions(graph: Graph, recomputed: frozenset[str]) -> list[Decision]:
    """Return the decision for each op of a layer that recomputes the ops named in `recomputed`."""
    # Besides what backward reads, a layer keeps the inputs of the ops that it recomputes, and its
    # own output, which is the next layer's input.
    also_kept = {graph.output}
    for op in graph.ops:
        if op.name in recomputed:
            also_kept.update(op.inputs)

    by_op = []
    for op in graph.ops:
        if op.name in recomputed:
            by_op.append(Decision.RECOMPUTED)
        elif _is_read_by_backward(graph, op) or not also_kept.isdisjoint(op.outputs):
            by_op.append(Decision.KEPT)
        else:
            by_op.append(Decision.NOT_NEEDED)
    return by_op


def _is_read_by_backward(graph: Graph, op: Op) -> bool:
    """Return whether autograd saves any output of an op, or anything from inside it."""
    return not graph.saved.isdisjoint(op.results)


def plan_text(prediction: Prediction) -> str:
    """Return the tables of ops and stages that training prints at its start."""
    title = "Stages:"
    if prediction.memory_budget:
        title = f"Stages, within {format_size(prediction.memory_budget)} each:"
    return f"{op_tables(prediction)}\n\n{title}\n{stage_table(prediction)}\n\n{STAGE_LEGEND}"


def op_tables(prediction: Prediction) -> str:
    """Return a table of ops for each kind of layer, and their legend."""
    # Layers that are alike share one graph.
    layers_by_graph: dict[Graph, list[int]] = {}
    for layer, graph in enumerate(prediction.graphs.layers):
        layers_by_graph.setdefault(graph, []).append(layer)

    tables = []
    for graph, layers in layers_by_graph.items():
        which = f" ({_name_layers(layers)})" if len(layers_by_graph) > 1 else ""
        title = f"Ops of one layer{which}, for one microbatch on one rank:"
        recomputed_by_layer = {layer: prediction.layers[layer].replayed for layer in layers}
        tables.append(f"{title}\n{_op_table(graph, recomputed_by_layer)}")
    return "\n\n".join([*tables, OP_LEGEND])


def _op_table(graph: Graph, recomputed_by_layer: Mapping[int, frozenset[str]]) -> str:
    """Return the table for the layers with this graph, given the ops that each one recomputes."""
    decisions_by_plan = [decisions(graph, names) for names in set(recomputed_by_layer.values())]
    rows = [["op", "FLOPs", "time", "bytes", "time/MiB", "decision"]]
    for index, op in enumerate(graph.ops):
        is_ever_kept = any(plan[index] is Decision.KEPT for plan in decisions_by_plan)
        decision = _text_if_not_recomputed(graph, op, is_ever_kept)
        recomputing = [layer for layer, names in recomputed_by_layer.items() if op.name in names]
        if len(recomputing) == len(recomputed_by_layer):
            decision = "recompute"
        elif recomputing:
            decision = f"recompute in {_name_layers(recomputing)}; elsewhere {decision}"
        size = op.output_bytes + op.internal_bytes
        microseconds_per_mib = op.seconds * 1e6 / size * 2**20
        rows.append(
            [
                op.name,
                _flops_text(op.work.flops),
                format_seconds(op.seconds),
                format_size(size),
                f"{significant(microseconds_per_mib)} us",
                decision,
            ]
        )
    return format_table(rows, left=(0, 5))


def _text_if_not_recomputed(graph: Graph, op: Op, is_ever_kept: bool) -> str:
    """Say what becomes of an op's results in the layers that do not recompute it."""
    if op is graph.ops[-1]:
        return "save, as the next layer's input"
    if op.name not in graph.recomputable_op_names:
        return "save under every plan, since it decides the routing"
    if _is_read_by_backward(graph, op):
        return "save"
    if is_ever_kept:
        return "save if a recomputed op reads it"
    return "not needed"


def stage_table(prediction: Prediction) -> str:
    """Return a table of each pipeline stage's layers and memory."""
    baseline = prediction.baseline or prediction
    idle_recompute_shares = prediction.idle_recompute_shares
    shows_idle_shares = any(idle_recompute_shares)
    header = ["stage", "layers", "activations", "without recomputation", "predicted peak"]
    if shows_idle_shares:
        header.append("recomputed while waiting")
    rows = [header]
    for stage, layers in enumerate(prediction.layer_indices):
        row = [
            str(stage),
            layers_text(layers),
            format_size(prediction.activation_bytes[stage]),
            format_size(baseline.activation_bytes[stage]),
            format_size(prediction.peak_bytes[stage]),
        ]
        if shows_idle_shares:
            row.append(f"{idle_recompute_shares[stage]:.0%}")
        rows.append(row)
    return format_table(rows, left=(0, 1))


def recomputed_table(prediction: Prediction) -> str:
    """Return a table of the recomputed ops, with a row for consecutive layers of the same plan."""
    op_names = prediction.graphs.op_names
    plans = [LayerPlan.of(layer.replayed) for layer in prediction.layers]
    rows = [["layers", "kept each", "recomputed"]]
    for layers, plan in equal_runs(plans):
        names = [name for name in op_names if name in plan.recompute]
        kept_bytes = max(prediction.layers[layer].kept_bytes for layer in layers)
        rows.append([range_text(layers), format_size(kept_bytes), " ".join(names) or "nothing"])
    return format_table(rows, left=(0, 2))


def layers_text(layers: Sequence[int]) -> str:
    """Return layer numbers as a list of ranges, such as "0-3,8"."""
    ranges: list[range] = []
    for layer in sorted(layers):
        if ranges and ranges[-1].stop == layer:
            ranges[-1] = range(ranges[-1].start, layer + 1)
        else:
            ranges.append(range(layer, layer + 1))
    return ",".join(map(range_text, ranges)) or "none"


def _name_layers(layers: Sequence[int]) -> str:
    """Return a phrase such as "layer 3" or "layers 0-3,8"."""
    noun = "layers" if len(layers) > 1 else "layer"
    return f"{noun} {layers_text(layers)}"


def stall_text(stall: Stall) -> str:
    """Return the warning for an op whose measured time is too slow to be believed."""
    return (
        f"{stall.op} was timed at {format_seconds(stall.timed)}, but other ops do as much work in "
        f"{format_seconds(stall.expected)}, so the plan goes by theirs. Is the machine busy?"
    )


def _flops_text(flops: int) -> str:
    for prefix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if flops >= scale:
            return f"{flops / scale:.1f} {prefix}"
    return "-"
