"""`megasel plan`."""

import dataclasses
import json
import sys
from collections.abc import Sequence

from megasel.cli.pretrain import read_run
from megasel.config.parser import format_help, wants_help
from megasel.config.plan import PlanConfig
from megasel.config.run import config_groups, validated

USAGE = "megasel plan [TRAINING FLAGS] [--world-size N] [--hardware NAME] [--json] [--plot F.png]"
DESCRIPTION = "Say what each stage will hold and how long a step will take, without training."


def run(argv: Sequence[str]) -> None:
    if wants_help(argv):
        print(format_help(USAGE, DESCRIPTION, [PlanConfig, *config_groups().values()]))
        return
    config, parsed = read_run(argv, [PlanConfig])
    flags = parsed.build(PlanConfig)
    world_size = flags.world_size or config.parallel.tp * config.parallel.pp
    config = validated(dataclasses.replace(config, world_size=world_size), parsed)
    for notice in config.notices():
        print(f"notice: {notice}", file=sys.stderr)

    from megasel.data.corpus import vocab_size_of
    from megasel.planning.forecast import Forecast
    from megasel.planning.hardware import find_hardware
    from megasel.planning.outlook import save_plan
    from megasel.reporting.forecast import device_name, forecast_json, forecast_text
    from megasel.reporting.tables import stall_text

    hardware = find_hardware(flags.hardware) if flags.hardware else None
    forecast = Forecast(config, vocab_size_of(config.data, config.tokenizer), hardware)
    for stall in forecast.outlook.graphs.stalls:
        print(f"warning: {stall_text(stall)}", file=sys.stderr)
    save_plan(config, forecast.outlook)
    print(json.dumps(forecast_json(forecast)) if flags.json else forecast_text(forecast))
    if flags.plot:
        from megasel.reporting.plots import save_tradeoff

        marks = {"these flags": forecast.chosen} | forecast.alternatives
        save_tradeoff(
            flags.plot,
            f"{world_size} x {device_name(forecast)}, estimated",
            [(each.peak_bytes, each.step_seconds) for each in forecast.curve()],
            {name: (each.peak_bytes, each.step_seconds) for name, each in marks.items()},
            forecast.available_bytes,
        )
