"""What a search for layouts prints: its progress, its results, and the command to run."""

import math
import os
import shlex
import time
from collections.abc import Callable, Sequence
from typing import Any

from megasel.config.flag import flag_name
from megasel.planning.prediction import Prediction
from megasel.reporting.plan_report import TIME_LABELS, expected_error
from megasel.search.dry_run import DryRun
from megasel.search.layouts import ParallelLayout
from megasel.search.ranking import Progress, Ranked
from megasel.sizes import format_size
from megasel.tables import format_seconds, format_table

# The time between two lines of progress.
PROGRESS_SECONDS = 5
# A command's line is broken before a flag that would take it past this many characters.
COMMAND_WIDTH = 80
RANKING_LEGEND = """\
  Each row is the fastest with its sizes. +SP: sequence parallelism. xN: N chunks on each stage.
  limited by: what takes the largest share of a step, besides the model's own arithmetic."""
EXPERT_LEGEND = "  EP: the expert-parallel size. ETP: the ranks that share each expert."


class ProgressLines:
    """A callback for a search, which says every few seconds how far it has come."""

    def __init__(self, say: Callable[[str], None], reports_at_once: bool = True) -> None:
        """Without `reports_at_once`, the first line waits too, so a quick search is silent."""
        self._say = say
        self._next_line_at = time.monotonic()
        if not reports_at_once:
            self._next_line_at += PROGRESS_SECONDS

    def __call__(self, progress: Progress) -> None:
        now = time.monotonic()
        if now < self._next_line_at:
            return
        self._next_line_at = now + PROGRESS_SECONDS
        line = f"searching: {progress.estimates:,} estimates, {progress.planned} layouts planned"
        if progress.best_seconds:
            line += f"; the best step takes {format_seconds(progress.best_seconds)}"
        self._say(line)


# The ranking of `megasel plan --search`


def layouts_json(run: DryRun, ranked: Sequence[Ranked]) -> list[dict[str, Any]]:
    """Return the ranking for the JSON. `run` is the dry run of the first layout."""
    return [
        {
            "flags": each.layout.flags,
            "step_seconds": each.prediction.step_seconds,
            "mfu": run.mfu(each.prediction),
            "peak_bytes": max(each.prediction.peak_bytes),
            "limited_by": _largest_overhead(each.prediction),
        }
        for each in ranked
    ]


def ranking_text(run: DryRun, ranked: Sequence[Ranked]) -> str:
    """Return the ranking as a table. `run` is the dry run of the first layout."""
    cells = [_ranking_row(run, each.layout, each.prediction) for each in ranked]
    header = list(cells[0])
    rows = [header, *(list(row.values()) for row in cells)]
    lines = [
        "The fastest layouts that fit:",
        format_table(rows, left=[header.index(name) for name in ("TP", "schedule", "limited by")]),
        "",
        RANKING_LEGEND,
        *([EXPERT_LEGEND] if "EP" in header else []),
        f"  {expected_error(run.hardware).summary}",
    ]
    kept = ranked[0].layout.fixed_by_user
    if kept:
        lines.append(f"  Kept as given: {', '.join(map(flag_name, kept))}.")
    return "\n".join(lines)


def _ranking_row(run: DryRun, layout: ParallelLayout, prediction: Prediction) -> dict[str, str]:
    """Return a layout's cells, by the titles of their columns."""
    config = layout.config
    parallel = config.parallel
    overhead = _largest_overhead(prediction)
    overhead_share = prediction.seconds_by_kind[overhead] / prediction.step_seconds
    experts = {"EP": str(parallel.ep), "ETP": str(parallel.etp)}
    return {
        "TP": f"{parallel.tp}+SP" if parallel.shards_sequence else str(parallel.tp),
        "CP": str(parallel.cp),
        "PP": str(parallel.pp),
        "DP": str(config.dp),
        **(experts if config.model.num_experts else {}),
        "micro": str(config.run.micro_batch_size),
        "ZeRO": str(config.zero_stage),
        "schedule": _schedule_text(layout),
        "step time": format_seconds(prediction.step_seconds),
        "MFU": f"{run.mfu(prediction):.1%}",
        "peak": format_size(max(prediction.peak_bytes)),
        "limited by": f"{TIME_LABELS[overhead]}, {overhead_share:.0%}",
    }


def _largest_overhead(prediction: Prediction) -> str:
    """Return the kind of time that takes most of a step, besides the model's own arithmetic."""
    seconds = prediction.seconds_by_kind
    overheads = [kind for kind in seconds if kind != "compute"]
    return max(overheads, key=lambda kind: seconds[kind])


def _schedule_text(layout: ParallelLayout) -> str:
    """Name the pipeline's schedule, with its number of chunks if it is interleaved."""
    parallel = layout.config.parallel
    if parallel.pp == 1:
        return "-"
    text: str = parallel.schedule
    chunks = layout.config.chunks_per_stage
    if parallel.schedule == "1f1b" and chunks > 1:
        text += f" x{chunks}"
    if parallel.pipeline_layer_split == "auto":
        text += ", auto split"
    return text


# The nearest layout that fits, for a run that does not


def nearest_json(nearest: Ranked | None, in_place_of: list[str]) -> dict[str, Any] | None:
    """Return the nearest layout for the JSON. Its flags replace those named in `in_place_of`."""
    if nearest is None:
        return None
    return {
        "world_size": nearest.layout.config.world_size,
        "flags": nearest.layout.flags,
        "in_place_of": in_place_of,
    }


def nearest_text(run: DryRun, nearest: Ranked | None, in_place_of: list[str]) -> str:
    """Describe the nearest layout. Its flags replace those named in `in_place_of`."""
    if nearest is None:
        return "No layout that was tried fits, on these ranks or more; try --search on far more"
    ranks = nearest.layout.config.world_size
    how_many = "as many" if ranks == run.config.world_size else str(ranks)
    peak = format_size(max(nearest.prediction.peak_bytes))
    flags = " ".join(nearest.layout.flags) or "the same flags"
    text = f"The nearest layout that fits is on {how_many} ranks, with a peak of {peak}: {flags}"
    if in_place_of:
        text += f", in place of {' and '.join(in_place_of)}"
    return text


# The command to run


def command_text(argv: Sequence[str], layout: ParallelLayout, gpus_per_node: int) -> str:
    """Return a shell command that trains in `layout`, with the user's training flags `argv`."""
    ranks = layout.config.world_size
    # torchrun starts the same number of ranks on every node.
    ranks_per_node = ranks if ranks <= gpus_per_node else math.gcd(ranks, gpus_per_node)
    nodes = ranks // ranks_per_node
    title = "To run the first:"
    launcher = f"torchrun --nproc-per-node {ranks_per_node}"
    if nodes > 1:
        title = f"To run the first, on each of {nodes} nodes (FIRST_NODE names one):"
        launcher += f' --nnodes {nodes} --rdzv-backend c10d --rdzv-endpoint "$FIRST_NODE"'
    lines = [launcher]
    lines += _shell_lines(["-m", "megasel.pretrain", *argv])
    lines += _shell_lines(layout.flags)
    return f"{title}\n  " + " \\\n    ".join(lines)


def _shell_lines(words: Sequence[str]) -> list[str]:
    """Quote `words` and join them into lines, which break only before a flag."""
    lines: list[str] = []
    for word in words:
        if not lines or (word.startswith("--") and len(lines[-1] + word) > COMMAND_WIDTH):
            lines.append(_quoted(word))
        else:
            lines[-1] += f" {_quoted(word)}"
    return lines


def _quoted(word: str) -> str:
    """Return the text that a shell, and then torchrun, turn back into `word`."""
    # torchrun treats the trainer's arguments as templates: it expands $local_rank, and $$ to $.
    word = word.replace("$", "$$")
    if word.isprintable():
        return shlex.quote(word)
    # A tab, or a byte that is not text, would not survive being printed and pasted.
    escapes = "".join(f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{escapes}'"
