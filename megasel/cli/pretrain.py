"""`pretrain_gpt.py` and `torchrun -m megasel.pretrain`."""

import dataclasses
import os
from collections.abc import Sequence

from megasel.config.launch import detect_launch, refuse_srun_shell
from megasel.config.parser import Parsed, format_help, wants_help
from megasel.config.run import Config, config_groups, read_config, validated
from megasel.errors import UserError, raise_problems

USAGE = "torchrun [TORCHRUN FLAGS] pretrain_gpt.py [FLAGS]"
DESCRIPTION = "Train a GPT. With no flags, a small one, on text that ships with Python."


def run(argv: Sequence[str]) -> None:
    launch = detect_launch(os.environ)
    if wants_help(argv):
        if launch.rank == 0:
            print(format_help(USAGE, DESCRIPTION, list(config_groups().values())))
        return
    refuse_srun_shell(os.environ, launch, os.getpid())
    config = parse_run(argv, launch.world_size)

    from megasel.parallel.mesh import process_group
    from megasel.training.loop import train

    with process_group(config, launch) as device:
        train(config, launch, device)


def parse_run(argv: Sequence[str], world_size: int) -> Config:
    config, parsed = read_run(argv)
    return validated(dataclasses.replace(config, world_size=world_size), parsed)


def read_run(argv: Sequence[str], extra_groups: Sequence[type] = ()) -> tuple[Config, Parsed]:
    """`read_config`, with what --use-checkpoint-args and --init-from-hf decide filled in."""
    config, parsed = read_config(argv, extra_groups)
    try:
        if config.checkpoint.use_checkpoint_args and config.checkpoint.load:
            from megasel.checkpoint.saved_model import with_saved_model

            config = with_saved_model(config)
        if config.run.init_from_hf:
            from megasel.huggingface.config import with_pretrained_shape

            config = with_pretrained_shape(config)
    except UserError as error:
        # Without the model's shape, the other flags cannot be judged together.
        raise_problems([*parsed.problems, str(error)])
    return config, parsed
