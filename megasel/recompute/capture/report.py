"""The text that printing a `SelectiveRecompute` handle shows."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from megasel.recompute.capture.activation_budget import ActivationBudget
from megasel.recompute.capture.calls import Block, Call
from megasel.recompute.capture.head.layer import HeadCall
from megasel.recompute.capture.levels import OpRanking
from megasel.recompute.capture.memory_budget import MemoryBudget
from megasel.recompute.min_cut import NO_OP
from megasel.sizes import format_size
from megasel.tables import format_seconds, format_table


def format_report(
    budget: ActivationBudget | MemoryBudget, blocks: list[Block], head: HeadCall | None
) -> str:
    """Describe the plan of the latest step. Only the measured peak covers all steps."""
    count = sum(block.is_repeated for block in blocks)
    title = f"megasel: {count} {'block' if count == 1 else 'blocks'}, {_format_budget(budget)}"
    calls = [call for block in blocks for call in block.calls]
    if not calls:
        return f"{title}\nNo plan yet: no step has run."

    # A block that the step skipped, as LayerDrop does, still has the calls of an earlier step.
    latest = max(call.backward_number for call in calls)
    latest_calls = [call for call in calls if call.backward_number == latest]
    lines = [title, *_total_lines(latest_calls), *_last_resort_lines(latest_calls)]
    if head and head.logit_bytes:
        lines.append(_head_line(head))
    if isinstance(budget, MemoryBudget):
        lines += _peak_lines(budget)
    if budget.last_pass_kept_minimum:
        lines.append("That step was the first of its kind, and kept the least that it could.")

    # Calls with the same ranking and the same level share a table.
    groups: dict[tuple[OpRanking | None, int], list[Call]] = defaultdict(list)
    for call in calls:
        if call.block.is_repeated or call.level:
            groups[call.ranking, call.level].append(call)
    sections = ["\n".join(lines)]
    for group in groups.values():
        heading = _abbreviate_names([call.block.name for call in group])
        sections.append(f"{heading}:\n{_format_plan(group[0])}")
    return "\n\n".join(sections)


def _format_budget(budget: ActivationBudget | MemoryBudget) -> str:
    """Return the budget as an argument, with "auto" resolved to a size once that is known."""
    if isinstance(budget, ActivationBudget):
        return f"activation_budget={budget.share}"
    if budget.size != "auto":
        return f"memory_budget={format_size(budget.size)}"
    limits = {device: each.limit for device, each in budget.devices.items()}
    return f"memory_budget={_format_by_device(limits) or 'auto'}"


def _total_lines(calls: list[Call]) -> list[str]:
    """Return the lines about the bytes and the time of all these calls together."""
    plain = sum(call.curve.plain_bytes for call in calls)
    dropped = [call for call in calls if call.dropped_input]
    kept = sum(call.kept_bytes for call in calls) - sum(call.droppable_bytes for call in dropped)
    saved = max(0, plain - kept)
    recompute_seconds = 0.0
    forward_seconds = 0.0
    for call in calls:
        assert call.ranking
        scale = _scale_of(call)
        recompute_seconds += call.ranking.levels[call.level].seconds * scale
        seconds = call.ranking.flow.seconds.sum() * scale
        forward_seconds += seconds
        if call.dropped_input:
            recompute_seconds += seconds  # The block before it is usually of the same kind.
    return [
        f"They keep {format_size(kept)} instead of {format_size(plain)}: "
        f"{format_size(saved)} saved ({saved / max(1, plain):.0%}).",
        f"Recomputing takes {format_seconds(recompute_seconds)} a step; their whole forward pass "
        f"takes {format_seconds(forward_seconds)}.",
    ]


def _last_resort_lines(calls: list[Call]) -> list[str]:
    """Return the lines about the blocks that run in slices, and those that drop their inputs."""
    sliced = [call.block.name for call in calls if call.saved_by_slices]
    without_input = [call.block.name for call in calls if call.dropped_input]
    lines = []
    if sliced:
        names = _abbreviate_names(sliced)
        lines.append(f"The parts that treat each token alone run in slices, in {names}.")
    if without_input:
        names = _abbreviate_names(without_input)
        lines.append(f"The inputs of {names} are rebuilt by the blocks before them.")
    return lines


def _head_line(head: HeadCall) -> str:
    """Return the line about the output layer and the loss."""
    logits = f"{format_size(head.logit_bytes)} of logits"
    if head.was_read_whole:
        return f"The loss needs all {logits} at once, so megasel saves nothing there."
    if not head.is_sliced:
        return f"The output layer and the loss hold one copy of the {logits}."
    times = "twice" if head.has_recomputed else "once"
    return f"The output layer and the loss compute the {logits} {times}, a slice at a time."


def _peak_lines(budget: MemoryBudget) -> list[str]:
    """Return the lines about the measured peak, and the predicted one if there is any."""
    devices = budget.devices.items()
    if not devices:
        return []
    measured = _format_by_device({device: each.measured_peak for device, each in devices})
    limits = _format_by_device({device: each.limit for device, each in devices})
    lines = [f"The measured peak is {measured}, of a budget of {limits}."]
    predicted = {device: each.predicted_peak for device, each in devices if each.predicted_peak}
    if predicted:
        lines.append(f"The predicted peak is {_format_by_device(predicted)}.")
    return lines


def _format_by_device(sizes: Mapping[torch.device, float]) -> str:
    """Return `2.5 GiB`, or for several devices `2.5 GiB on cuda:0, 1.5 GiB on cuda:1`."""
    if len(sizes) == 1:
        return format_size(*sizes.values())
    return ", ".join(f"{format_size(size)} on {device}" for device, size in sizes.items())


def _scale_of(call: Call) -> float:
    """Return how much larger the call was than the timed call that its ranking comes from."""
    assert call.ranking
    timed_bytes = call.ranking.levels[0].kept_bytes
    return (call.curve.plain_bytes - call.shared_bytes) / (timed_bytes or 1)


@dataclass
class _Row:
    """What the ops of one submodule keep and recompute."""

    kept_bytes: float = 0
    rebuilt_bytes: float = 0
    seconds: float = 0
    operator_names: list[str] = field(default_factory=list)


def _format_plan(call: Call) -> str:
    """Return the table of what the call keeps and recomputes."""
    table = [["module", "kept", "rebuilt", "time", "recomputed ops"]]
    for module_name, row in _rows_by_module(call).items():
        kept = format_size(row.kept_bytes) if row.kept_bytes else ""
        rebuilt = format_size(row.rebuilt_bytes) if row.rebuilt_bytes else ""
        time = format_seconds(row.seconds) if row.operator_names else ""
        operators = " ".join(dict.fromkeys(row.operator_names))
        table.append([module_name, kept, rebuilt, time, operators])
    return format_table(table, left=(0, 4))


def _rows_by_module(call: Call) -> dict[str, _Row]:
    """Return a row for each submodule whose ops make something that backward needs."""
    ranking = call.ranking
    assert ranking
    flow = ranking.flow
    scale = _scale_of(call)
    is_replayed = ranking.levels[call.level].is_replayed
    is_kept = flow.is_kept(is_replayed)
    module_names = [name or "(the block's own)" for name in ranking.module_names]
    rows = defaultdict[str, _Row](_Row)
    for value in np.flatnonzero(flow.is_needed(is_replayed)):
        size = flow.sizes[value] * scale
        if not 0 < size < math.inf:
            continue
        maker = flow.makers[value]
        row = rows["(input, or not recomputable)" if maker == NO_OP else module_names[maker]]
        if is_kept[value]:
            row.kept_bytes += size
        else:
            row.rebuilt_bytes += size
    for op in np.flatnonzero(is_replayed):
        operator, _ = ranking.op_keys[op]
        row = rows[module_names[op]]
        row.seconds += flow.seconds[op] * scale
        row.operator_names.append(operator.name)
    if call.shared_bytes:
        rows["(held by others)"].kept_bytes = call.shared_bytes
    return rows


@dataclass
class _NameRange:
    """The names of consecutive children of one module."""

    parent: str
    first: str
    last: str


def _abbreviate_names(names: list[str]) -> str:
    """Return the blocks' names in the form `model.layers.0-2, 5`."""
    ranges: list[_NameRange] = []
    for name in dict.fromkeys(names):
        parent, _, child = name.rpartition(".")
        is_numbered_sibling = bool(ranges) and ranges[-1].parent == parent and child.isdecimal()
        if is_numbered_sibling and ranges[-1].last == str(int(child) - 1):
            ranges[-1].last = child
        else:
            ranges.append(_NameRange(parent, first=child, last=child))
    parts = []
    previous_parent = ""
    for each in ranges:
        prefix = "" if each.parent in ("", previous_parent) else f"{each.parent}."
        children = each.first if each.first == each.last else f"{each.first}-{each.last}"
        parts.append(prefix + children)
        previous_parent = each.parent
    return ", ".join(parts)
