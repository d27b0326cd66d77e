"""The training command, behind `pretrain_gpt.py` and `torchrun -m megasel.pretrain`."""

import os
from collections.abc import Sequence

from megasel.cli.imports import importing_torch
from megasel.config.launch import detect_launch, refuse_srun_shell
from megasel.config.parser import format_help, wants_help
from megasel.config.run import config_groups
from megasel.runspec import command_line

USAGE = "torchrun [TORCHRUN FLAGS] pretrain_gpt.py [FLAGS]"
DESCRIPTION = "Train a GPT. With no flags, a small one, on text that ships with Python."


def run(argv: Sequence[str]) -> None:
    """Read the flags, join the job's other ranks, and train."""
    launch = detect_launch(os.environ)
    if wants_help(argv):
        if launch.rank == 0:
            print(format_help(USAGE, DESCRIPTION, list(config_groups().values())))
        return
    refuse_srun_shell(os.environ, launch, os.getpid())
    with importing_torch():
        # With --load or --init-from-hf, reading the flags already imports torch. Without them, a
        # mistake is refused before that slow import.
        config = command_line.parse_run(argv, launch.world_size, launch.is_restart)

        from megasel.parallel.joining import process_group
        from megasel.training.loop import train

    with process_group(config, launch) as device:
        train(config, launch, device)
