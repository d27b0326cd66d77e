"""Computing and printing the answer of `megasel plan`, once `plan.py` has read the flags."""

import gc
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from megasel.cli.failure import log
from megasel.config import megatron
from megasel.config.commands import PlanConfig
from megasel.config.notices import flag_notices
from megasel.config.parser import Parsed
from megasel.config.run import Config
from megasel.errors import UserError
from megasel.planning.job import save_plan
from megasel.planning.target import Target
from megasel.reporting.assumptions import assumptions_of
from megasel.reporting.plan_report import report_json, report_text
from megasel.reporting.search_report import (
    ProgressLines,
    command_text,
    layouts_json,
    nearest_json,
    nearest_text,
    ranking_text,
)
from megasel.reporting.tables import stall_text
from megasel.search.dry_run import DryRun
from megasel.search.findings import Findings
from megasel.search.layouts import ParallelLayout
from megasel.search.ranking import Ranked, Search, nearest_fit
from megasel.sizes import format_size

LAYOUTS_SHOWN = 5
NO_DATA = "These flags name no data, so add your --data-path to the command below."
NO_COMMAND = "There is no command to run, since training would stop on these flags."


def answer(
    config: Config, target: Target, flags: PlanConfig, argv: Sequence[str], findings: Findings
) -> None:
    """Print the plan as text or JSON. `argv` holds only the training flags.

    A memory budget that cannot be met raises a UserError, but only after the answer is printed.
    """
    _warn_of_too_large_budget(config, target, flags)
    ranked: list[Ranked] = []
    if flags.search:
        run, ranked = _search(config, target)
    else:
        run = DryRun(config, target)
    for notice in flag_notices(run.config):
        log(f"notice: {notice}")
    for stall in run.chosen.graphs.stalls:
        log(f"warning: {stall_text(stall)}")
    if not run.refusal:
        save_plan(run.config, run.chosen)

    assumptions = assumptions_of(run, config, findings, flags.search)
    document = report_json(run, assumptions, findings)
    sections = [] if flags.json else [report_text(run, assumptions, findings)]
    if flags.search:
        document["layouts"] = layouts_json(run, ranked)
        sections += _search_sections(run, ranked, flags, argv, findings)

    remedy = ""
    if _needs_another_layout(run, flags):
        nearest = nearest_fit(config, target, ProgressLines(log, reports_at_once=False))
        clashes = _other_spellings(argv, nearest.layout.flags) if nearest else []
        document["nearest"] = nearest_json(nearest, clashes)
        remedy = nearest_text(run, nearest, clashes)
        # A full stop right after the nearest layout's flags could be copied with them.
        sections.append(remedy if nearest else f"{remedy}.")

    print(json.dumps(document) if flags.json else "\n\n".join(sections), flush=True)
    if flags.plot:
        _plot(run, flags.plot)
    if run.refusal and config.recompute.memory_budget:
        raise UserError(f"{run.refusal}. {remedy}" if remedy else run.refusal)


def _warn_of_too_large_budget(config: Config, target: Target, flags: PlanConfig) -> None:
    budget = config.recompute.memory_budget
    if isinstance(budget, int) and budget > target.device_bytes:
        remedy = "so the search uses" if flags.search else "so give"
        remedy += " --memory-budget auto"
        size = format_size(target.device_bytes)
        log(f"warning: --memory-budget is more than the {size} that a rank can have, {remedy}")


@contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """Collect garbage rarely.

    A search keeps millions of tuples, and would otherwise spend a quarter of its time in gc.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_rare_garbage_collection()
def _search(config: Config, target: Target) -> tuple[DryRun, list[Ranked]]:
    """Return the best layout's dry run, and the ranking.

    If no layout fits, the ranking is empty and the dry run is that of the leanest layout.
    """
    start = ParallelLayout.of(config, device_bytes=target.device_bytes)
    search = Search(start, target, ProgressLines(log))
    ranked = search.best(start.grids(), LAYOUTS_SHOWN)
    if not ranked:
        return DryRun(search.leanest(start.grids()).config, target), []
    best = ranked[0]
    return DryRun(best.layout.config, target, best.prediction), ranked


def _search_sections(
    run: DryRun,
    ranked: Sequence[Ranked],
    flags: PlanConfig,
    argv: Sequence[str],
    findings: Findings,
) -> list[str]:
    """Return the text of the ranking, and of the command that trains with its first layout."""
    if not ranked:
        return ["No layout fits. This one should come closest."]
    ranking = ranking_text(run, ranked)
    if findings.refusals:
        return [ranking, NO_COMMAND]
    command = command_text(argv, ranked[0].layout, flags.gpus_per_node)
    data = run.config.data
    if data.mock_data or data.paths_by_flag:
        return [ranking, command]
    return [ranking, NO_DATA, command]


def _needs_another_layout(run: DryRun, flags: PlanConfig) -> bool:
    """Return whether the run does not fit, and more recomputation is no way out."""
    if run.fits(max(run.chosen.peak_bytes)) and not run.refusal:
        return False
    return flags.search or run.advisor.smallest_budget > run.available_bytes


def _other_spellings(argv: Sequence[str], flags: Sequence[str]) -> list[str]:
    """Return the older names in `argv` for any of `flags`. Training refuses two that disagree."""
    return [
        argument.typed.name
        for argument in megatron.respelled(Parsed(argv).arguments, problems=[])
        if argument.typed and not argument.file and argument.name in flags
    ]


def _plot(run: DryRun, path: str) -> None:
    # matplotlib takes long to import, and most plans draw nothing.
    from megasel.reporting.plan_plot import save_plot

    title = f"all plans, on {run.config.world_size} x {run.device_name}, estimated"
    save_plot(path, title, run.chosen, run.curve(), run.alternatives, run.available_bytes)
