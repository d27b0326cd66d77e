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
    from megasel.planning.dry_run import DryRun
    from megasel.planning.hardware import find_hardware
    from megasel.planning.job import save_plan
    from megasel.reporting.dry_run import as_json, as_text, device_name
    from megasel.reporting.tables import stall_text

    hardware = find_hardware(flags.hardware) if flags.hardware else None
    dry_run = DryRun(config, vocab_size_of(config.data, config.tokenizer), hardware)
    for stall in dry_run.chosen.graphs.stalls:
        print(f"warning: {stall_text(stall)}", file=sys.stderr)
    save_plan(config, dry_run.chosen)
    print(json.dumps(as_json(dry_run)) if flags.json else as_text(dry_run))
    if flags.plot:
        from megasel.reporting.plots import save_tradeoff

        marks = {"these flags": dry_run.chosen} | dry_run.alternatives
        save_tradeoff(
            flags.plot,
            f"{world_size} x {device_name(dry_run)}, estimated",
            [(max(each.peak_bytes), each.step_seconds) for each in dry_run.curve()],
            {name: (max(each.peak_bytes), each.step_seconds) for name, each in marks.items()},
            dry_run.available_bytes,
        )
