"""The answer of `megasel plan` for one layout, as text and as JSON."""

from typing import Any, NamedTuple

from megasel.costs.hardware import KNOWN, Hardware, PublishedError
from megasel.planning.prediction import Prediction
from megasel.recompute.solver import HEADROOM
from megasel.reporting.assumptions import (
    Assumption,
    assumptions_json,
    assumptions_text,
    unchosen_text,
)
from megasel.reporting.console import microbatches_text
from megasel.reporting.tables import layers_text, op_tables, recomputed_table
from megasel.search.dry_run import DryRun
from megasel.search.findings import Findings
from megasel.sizes import format_size, size_argument
from megasel.tables import format_seconds, format_table, significant

MEMORY_LEGEND = """\
  weights: master weights and any gathered copy. optimizer: Adam's two moments.
  activations: what the layers keep for backward, over all microbatches in flight.
  backward: what one layer's backward pass adds, with its recomputed tensors.
  vocabulary: the embedding's or the loss's own peak. buffers: pipeline transfers and workspaces."""
COMPARISON_LEGEND = """\
  none: no recomputation. core_attn: only attention is recomputed. full: every layer is, whole.
  Sizes are the fullest stage's. MFU: the model's FLOP/s as a share of the device's peak."""

# How the tables name the keys of `Prediction.seconds_by_kind`.
TIME_LABELS = {
    "compute": "arithmetic",
    "recompute": "recomputation",
    "tensor": "tensor-parallel waits",
    "context": "context-parallel waits",
    "expert": "expert-parallel waits",
    "data": "moving weights",
    "pipeline": "pipeline bubble",
    "optimizer": "optimizer",
}


class ExpectedError(NamedTuple):
    """How far the time of a real step may be from the estimate."""

    # What this rests on: "published runs", "no run", "hardware file" or "this machine".
    basis: str
    # The summary is a sentence that can stand alone, and the detail explains it.
    summary: str
    detail: str
    # The errors against published runs, if there are any on this hardware.
    figures: PublishedError | None = None


def expected_error(hardware: Hardware | None) -> ExpectedError:
    """Return how far to trust step times for `hardware`, or for this machine if it is None."""
    if hardware is None:
        return ExpectedError(
            basis="this machine",
            summary="Times are measured on this machine, and are only as steady as it is.",
            detail="On a shared CPU, real steps have been up to about 40% from them.",
        )
    figures = hardware.published_error
    if figures:
        summary = f"Expect step times on the {hardware.name} to be about {figures.mean:.0%} off."
        detail = (
            f"That is the mean over {figures.runs} published runs of other trainers whose kernels "
            "are like megasel's,\nwith each source left out of the fit.\n"
            f"Nine in ten estimates were from {-figures.low:.0%} too fast to "
            f"{figures.high:.0%} too slow. A shared cluster can be far slower."
        )
        return ExpectedError("published runs", summary, detail, figures)
    worst = max(each.published_error.mean for each in KNOWN.values() if each.published_error)
    detail = (
        f"Expect more than the {worst:.0%} by which they are off on GPUs that have been checked."
    )
    if hardware.is_from_file:
        summary = f"Step times on {hardware.name} rest on your file, and no run has checked them."
        return ExpectedError("hardware file", summary, detail)
    summary = f"No run on the {hardware.name} has checked these step times."
    return ExpectedError("no run", summary, detail)


# The answer as JSON


def report_json(
    run: DryRun, assumptions: dict[str, Assumption], findings: Findings
) -> dict[str, Any]:
    """Return what `megasel plan --json` prints."""
    chosen = run.chosen
    overview = _overview_json(run, chosen)
    if run.refusal or findings.refusals:
        overview["fits"] = False
    return overview | {
        "assumptions": assumptions_json(assumptions),
        "refusals": findings.refusals,
        "missing_here": findings.missing_here,
        "parameters": run.parameters,
        "active_parameters": run.active_parameters,
        "tokens_per_second": run.tokens_per_second,
        "days": run.days,
        "gpu_hours": run.gpu_hours,
        "seconds_by_kind": chosen.seconds_by_kind,
        "schedule": chosen.plan.schedule,
        "hardware": run.device_name,
        "available_bytes": run.available_bytes,
        "time_source": "timed ops" if run.was_timed else "rates",
        "expected_error": _expected_error_json(expected_error(run.hardware)),
        "stages": _stages_json(run),
        "alternatives": {
            name: _overview_json(run, prediction) for name, prediction in run.alternatives.items()
        },
    }


def _overview_json(run: DryRun, prediction: Prediction) -> dict[str, Any]:
    """Return the figures by which the chosen plan and its alternatives are compared."""
    peak_bytes = max(prediction.peak_bytes)
    return {
        "step_seconds": prediction.step_seconds,
        "fits": run.fits(peak_bytes),
        "mfu": run.mfu(prediction),
        "peak_bytes": peak_bytes,
    }


def _stages_json(run: DryRun) -> list[dict[str, Any]]:
    """Return the layers, the memory and the recomputed ops of each pipeline stage."""
    chosen = run.chosen
    op_names = chosen.graphs.op_names

    def recomputed_in(layer: int) -> list[str]:
        return [name for name in op_names if name in chosen.layers[layer].replayed]

    return [
        {
            "layers": len(layers),
            "layer_indices": layers,
            "activation_bytes": chosen.activation_bytes[stage],
            "peak_bytes": chosen.peak_bytes[stage],
            "fits": run.fits(chosen.peak_bytes[stage]),
            "bytes_by_kind": chosen.bytes_by_kind[stage],
            "microbatch_seconds": chosen.microbatch_seconds[stage],
            "recompute": [recomputed_in(layer) for layer in layers],
        }
        for stage, layers in enumerate(chosen.layer_indices)
    ]


def _expected_error_json(error: ExpectedError) -> dict[str, Any]:
    """Return the basis and the figures. Without published runs, each figure is null."""
    figures = error.figures._asdict() if error.figures else dict.fromkeys(PublishedError._fields)
    return {"basis": error.basis} | figures


# The answer as text


def report_text(run: DryRun, assumptions: dict[str, Assumption], findings: Findings) -> str:
    """Return what `megasel plan` prints. Its last line says whether the run fits."""
    chosen = run.chosen
    error = expected_error(run.hardware)
    sections = [
        _layout_line(run),
        op_tables(chosen),
        f"Layers (kept each: by one layer, for one microbatch):\n{recomputed_table(chosen)}",
        f"Memory per rank (each kind at its most; they do not all peak together):\n"
        f"{_memory_table(run)}",
        MEMORY_LEGEND,
        f"A step on the busiest stage:\n{_time_table(chosen)}",
    ]
    if chosen.schedule_explanation:
        sections.append(f"{chosen.schedule_explanation}.")
    sections += [
        f"Beside fixed settings:\n{_comparison_table(run)}",
        COMPARISON_LEGEND,
        _method_text(run),
        f"{error.summary}\n{error.detail}",
        _totals_text(run),
        assumptions_text(assumptions),
        f"{_verdict(run, findings)} {unchosen_text(assumptions)}".rstrip(),
    ]
    return "\n\n".join(sections)


def _layout_line(run: DryRun) -> str:
    """Return the first line, which names the devices and how the work is divided among them."""
    config = run.config
    sizes = [f"TP {config.parallel.tp}"]
    if config.parallel.cp > 1:
        sizes.append(f"CP {config.parallel.cp}")
    sizes += [f"PP {config.parallel.pp}", f"DP {config.dp}"]
    if config.model.num_experts:
        sizes.append(f"EP {config.parallel.ep}")
        if config.parallel.tp > 1:
            sizes.append(f"ETP {config.parallel.etp}")
    return (
        f"{config.world_size} x {run.device_name}: {', '.join(sizes)}; "
        f"microbatches per rank: {microbatches_text(config)}; "
        f"{format_size(run.available_bytes)} available per rank"
    )


def _memory_table(run: DryRun) -> str:
    """Return a table of each stage's memory, by what it holds."""
    chosen = run.chosen
    kinds = list(chosen.bytes_by_kind[0])
    rows = [["stage", "layers", *kinds, "peak", "fits"]]
    for stage, peak in enumerate(chosen.peak_bytes):
        layers = layers_text(chosen.layer_indices[stage])
        sizes = [format_size(size) for size in chosen.bytes_by_kind[stage].values()]
        rows.append([str(stage), layers, *sizes, format_size(peak), _yes_or_no(run.fits(peak))])
    return format_table(rows, left=(0, 1))


def _time_table(prediction: Prediction) -> str:
    """Return a table of where a step's time goes, without the kinds that take none."""
    rows = [["kind", "time", "share"]]
    for kind, seconds in prediction.seconds_by_kind.items():
        share = seconds / prediction.step_seconds
        if share > 1e-9:
            rows.append([TIME_LABELS[kind], format_seconds(seconds), f"{share:.1%}"])
    return format_table(rows)


def _comparison_table(run: DryRun) -> str:
    """Return a table that sets the chosen plan beside Megatron's fixed settings."""
    predictions = {"these flags": run.chosen} | run.alternatives
    rows = [["setting", "activations", "peak", "fits", "step time", "MFU"]]
    for name, prediction in predictions.items():
        rows.append(
            [
                name,
                format_size(max(prediction.activation_bytes)),
                format_size(max(prediction.peak_bytes)),
                _yes_or_no(run.fits(max(prediction.peak_bytes))),
                format_seconds(prediction.step_seconds),
                f"{run.mfu(prediction):.1%}",
            ]
        )
    return format_table(rows)


def _yes_or_no(fits: bool) -> str:
    return "yes" if fits else "NO"


def _method_text(run: DryRun) -> str:
    """Say where the sizes and the times come from."""
    if run.hardware:
        source = "the device's data-sheet rates"
    elif run.was_timed:
        source = "ops timed here"
    else:
        source = "rates measured here"
    peak = f"{run.peak_flops / 1e12:.3g} TFLOP/s"
    lines = []
    if len(run.config.microbatch_counts) > 1:
        last = run.config.global_batch_size
        lines.append(f"Memory is the most at any batch size, and times are for the last, {last}.")
    lines += [
        "Sizes are traced from the model's code; peaks add the schedule and a model of FSDP2.",
        f"A peak fits if it leaves {HEADROOM:.0%} to spare.",
        f"All times and MFU are estimates, from {source}. MFU is against {peak}, with",
        "half of attention's square for the causal mask, and nothing that is recomputed.",
    ]
    return "\n".join(lines)


def _totals_text(run: DryRun) -> str:
    """Say how large the model is, and how long the whole run takes."""
    unit = "GPU-hours" if run.device_type == "cuda" else "rank-hours"
    size = f"{run.parameters:,} parameters"
    if run.active_parameters < run.parameters:
        size += f", of which a token uses {run.active_parameters:,}"
    caveat = ""
    if run.config.train_epochs:
        caveat = "\nA plan reads no data, so that length stands in for the run's length in epochs."
    return (
        f"{size}, at {run.tokens_per_second:,.0f} tokens per second.\n"
        f"{run.config.train_iters:,} iterations ({run.tokens:,} tokens) take "
        f"{significant(run.days)} days and {significant(run.gpu_hours)} {unit}.{caveat}"
    )


def _verdict(run: DryRun, findings: Findings) -> str:
    """Say whether the run fits and would start, and what to change if it does not fit."""
    if run.refusal:
        return "This run does not fit. The tables are for the plan that needs the least memory."
    peak_bytes = max(run.chosen.peak_bytes)
    if not run.fits(peak_bytes):
        advisor = run.advisor
        if advisor.smallest_budget <= run.available_bytes:
            return f"This run does not fit. {advisor.recomputation_text(peak_bytes)}."
        return (
            "This run does not fit, with any recomputation: its smallest budget is "
            f"{size_argument(advisor.smallest_budget)}. {advisor.remedies_text()}."
        )
    if findings.refusals:
        return f"The memory suffices, but training would stop: {'; '.join(findings.refusals)}."
    if findings.missing_here:
        missing = "; ".join(findings.missing_here)
        return f"The memory suffices, but here training would stop: {missing}."
    return "This run fits."
