"""`pretrain_gpt.py` and `torchrun -m megasel.pretrain`."""

import os
from collections.abc import Sequence

from megasel.config.launch import detect_launch
from megasel.config.parser import format_help, wants_help
from megasel.config.run import config_groups, parse_config

USAGE = "torchrun [TORCHRUN FLAGS] pretrain_gpt.py [FLAGS]"
DESCRIPTION = "Train a GPT. With no flags, a small one, on text that ships with Python."


def run(argv: Sequence[str]) -> None:
    launch = detect_launch(os.environ)
    if wants_help(argv):
        if launch.rank == 0:
            print(format_help(USAGE, DESCRIPTION, list(config_groups().values())))
        return
    config = parse_config(argv, launch.world_size)

    from megasel.parallel.mesh import process_group
    from megasel.training.loop import train

    with process_group(config, launch) as device:
        train(config, launch, device)
