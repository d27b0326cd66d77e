"""`megasel plan`'s answer, as text and as JSON."""

from typing import Any

from megasel.config.sizes import format_size, size_argument
from megasel.planning.forecast import Forecast, Scenario
from megasel.planning.planner import HEADROOM
from megasel.reporting.tables import (
    format_seconds,
    format_table,
    layers_text,
    op_table,
    recomputed_table,
)


def device_name(forecast: Forecast) -> str:
    return forecast.hardware.name if forecast.hardware else f"this machine ({forecast.device_type})"


def forecast_json(forecast: Forecast) -> dict[str, Any]:
    ops = forecast.outlook.graphs.layer.op_names

    def overall(scenario: Scenario) -> dict[str, Any]:
        return {
            "step_seconds": scenario.step_seconds,
            "fits": forecast.fits(scenario.peak_bytes),
            "mfu": scenario.mfu,
            "peak_bytes": scenario.peak_bytes,
        }

    stages = [
        {
            "layers": len(stage.layers),
            "layer_indices": list(stage.layers),
            "activation_bytes": stage.activation_bytes,
            "peak_bytes": stage.peak_bytes,
            "fits": forecast.fits(stage.peak_bytes),
            "bytes_by_kind": stage.bytes_by_kind,
            "microbatch_seconds": stage.microbatch_seconds,
            "recompute": [[op for op in ops if op in f.replayed] for f in stage.layers.values()],
        }
        for stage in forecast.chosen.stages
    ]
    return overall(forecast.chosen) | {
        "hardware": device_name(forecast),
        "available_bytes": forecast.available_bytes,
        "time_source": "timed ops" if forecast.was_timed else "rates",
        "stages": stages,
        "alternatives": {name: overall(each) for name, each in forecast.alternatives.items()},
    }


def forecast_text(forecast: Forecast) -> str:
    config, outlook = forecast.config, forecast.outlook
    sections = [
        f"{config.world_size} x {device_name(forecast)}: TP {config.parallel.tp}, "
        f"PP {config.parallel.pp}, DP {config.dp}; microbatches per rank: {config.microbatches}; "
        f"{format_size(forecast.available_bytes)} available per rank",
        f"Ops of one layer, for one microbatch on one rank:\n{op_table(outlook)}",
        f"Layers:\n{recomputed_table(outlook)}",
        f"Memory per rank (each kind at its most; they do not all peak together):\n"
        f"{_memory_table(forecast)}",
        f"Beside fixed settings:\n{_comparison_table(forecast)}",
        _verdict(forecast),
        _what_is_estimated(forecast),
    ]
    return "\n\n".join(sections)


def _yes_or_no(fits: bool) -> str:
    return "yes" if fits else "NO"


def _memory_table(forecast: Forecast) -> str:
    stages = forecast.chosen.stages
    rows = [["stage", "layers", *stages[0].bytes_by_kind, "peak", "fits"]]
    for index, stage in enumerate(stages):
        sizes = map(format_size, (*stage.bytes_by_kind.values(), stage.peak_bytes))
        fits = _yes_or_no(forecast.fits(stage.peak_bytes))
        rows.append([str(index), layers_text(list(stage.layers)), *sizes, fits])
    return format_table(rows, left=(0, 1))


def _comparison_table(forecast: Forecast) -> str:
    rows = [["setting", "activations", "peak", "fits", "step time", "MFU"]]
    for name, scenario in ({"these flags": forecast.chosen} | forecast.alternatives).items():
        rows.append(
            [
                name,
                format_size(max(stage.activation_bytes for stage in scenario.stages)),
                format_size(scenario.peak_bytes),
                _yes_or_no(forecast.fits(scenario.peak_bytes)),
                format_seconds(scenario.step_seconds),
                f"{scenario.mfu:.1%}",
            ]
        )
    return format_table(rows)


def _verdict(forecast: Forecast) -> str:
    if forecast.fits(forecast.chosen.peak_bytes):
        return "This run fits."
    advisor = forecast.advisor
    if advisor.smallest <= forecast.available_bytes:
        return f"This run does not fit. {advisor.recomputation(forecast.chosen.peak_bytes)}."
    return (
        "This run does not fit, with any recomputation: its smallest budget is "
        f"{size_argument(advisor.smallest)}. {advisor.other_flags()}."
    )


def _what_is_estimated(forecast: Forecast) -> str:
    source = "the device's data-sheet rates"
    if not forecast.hardware:
        source = "ops timed here" if forecast.was_timed else "rates measured here"
    peak = f"{forecast.peak_flops / 1e12:.3g} TFLOP/s"
    return (
        "Sizes are traced from the model's code; peaks add a model of the schedule and of FSDP2.\n"
        f"A peak fits if it leaves {HEADROOM:.0%} to spare.\n"
        f"All times and MFU are estimates, from {source}. MFU is against {peak}, with\n"
        "half of attention's square for the causal mask, and nothing that is recomputed."
    )
