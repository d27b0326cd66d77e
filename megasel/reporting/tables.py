"""Plans and estimates as text."""

from collections.abc import Sequence

from megasel.config.sizes import format_size
from megasel.planning.outlook import Outlook
from megasel.recompute.graph import internals_of, output_of
from megasel.recompute.plan import LayerPlan, equal_runs, range_text
from megasel.recompute.simulator import Footprint
from megasel.recompute.timings import Stall


def format_table(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> str:
    """The first row is the header. Columns not in `left` are aligned right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def line(row: Sequence[str]) -> str:
        cells = (c.ljust(widths[i]) if i in left else c.rjust(widths[i]) for i, c in enumerate(row))
        return "  " + "  ".join(cells).rstrip()

    return "\n".join([line(rows[0]), line(["-" * width for width in widths]), *map(line, rows[1:])])


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def stall_text(stall: Stall) -> str:
    return (
        f"{stall.op} was timed at {format_seconds(stall.timed)}, but other ops do as much work in "
        f"{format_seconds(stall.expected)}, so the plan goes by theirs. Is the machine busy?"
    )


def _format_flops(flops: int) -> str:
    for prefix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if flops >= scale:
            return f"{flops / scale:.1f} {prefix}"
    return "-"


def layers_text(layers: Sequence[int]) -> str:
    runs: list[range] = []
    for layer in sorted(layers):
        start = runs.pop().start if runs and runs[-1].stop == layer else layer
        runs.append(range(start, layer + 1))
    return ",".join(map(range_text, runs))


def layer_footprints(outlook: Outlook) -> dict[int, Footprint]:
    return dict(sorted(item for stage in outlook.stages for item in stage.layers.items()))


def op_table(outlook: Outlook) -> str:
    graph, footprints = outlook.graphs.layer, layer_footprints(outlook)
    rows = [["op", "FLOPs", "time", "bytes", "time/MiB", "decision"]]
    for index, op in enumerate(graph.ops):
        again = [layer for layer, footprint in footprints.items() if op.name in footprint.replayed]
        is_read = not graph.saved.isdisjoint((internals_of(index), output_of(index)))
        otherwise = "save" if is_read else "save if a recomputed op reads it"
        if index == len(graph.ops) - 1:
            otherwise = "save, as the next layer's input"
        elif not is_read and not any(
            reader.name in footprint.replayed and op.name not in footprint.replayed
            for reader in graph.ops
            if output_of(index) in reader.inputs
            for footprint in footprints.values()
        ):
            otherwise = "not needed"
        decision = otherwise
        if len(again) == len(footprints):
            decision = "recompute"
        elif again:
            decision = f"recompute in layers {layers_text(again)}; elsewhere {otherwise}"
        size = op.output_bytes + op.internal_bytes
        times = format_seconds(op.seconds), format_seconds(op.seconds / size * 2**20)
        rows.append(
            [op.name, _format_flops(op.work.flops), times[0], format_size(size), times[1], decision]
        )
    return format_table(rows, left=(0, 5))


def stage_table(outlook: Outlook) -> str:
    rows = [["stage", "layers", "activations", "without recomputation", "predicted peak"]]
    for index, (stage, plain) in enumerate(zip(outlook.stages, outlook.baseline, strict=True)):
        sizes = (stage.activation_bytes, plain.activation_bytes, stage.peak_bytes)
        rows.append([str(index), layers_text(list(stage.layers)), *map(format_size, sizes)])
    return format_table(rows, left=(0, 1))


def recomputed_table(outlook: Outlook) -> str:
    """What runs again, for each run of layers with the same plan."""
    footprints = layer_footprints(outlook)
    rows = [["layers", "kept each", "recomputed"]]
    for layers, plan in equal_runs([LayerPlan(f.replayed) for f in footprints.values()]):
        names = [name for name in outlook.graphs.layer.op_names if name in plan.recompute]
        kept = format_size(max(footprints[layer].kept_bytes for layer in layers))
        rows.append([range_text(layers), kept, " ".join(names) or "nothing"])
    return format_table(rows, left=(0, 2))


def plan_text(outlook: Outlook) -> str:
    budget = outlook.memory_budget
    stages = f"Stages{f', within {format_size(budget)} each' if budget else ''}:"
    return (
        f"Ops of one layer, for one microbatch on one rank:\n{op_table(outlook)}\n\n"
        f"{stages}\n{stage_table(outlook)}"
    )
