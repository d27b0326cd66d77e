"""Reading a training command before the ranks meet, and the rules that need only its flags.

This module imports torch only for --load and --init-from-hf, so that mistakes in other commands
are refused at once. `megasel plan` uses the same rules to say what training would refuse.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from megasel.config.checkpoint import CheckpointConfig
from megasel.config.parser import Parsed
from megasel.config.reading import read_config, validated
from megasel.config.run import Config
from megasel.errors import UserError, raise_problems


def parse_run(argv: Sequence[str], world_size: int, is_restart: bool = False) -> Config:
    """Return a run's validated flags, with what --init-from-hf and --load decide filled in."""
    config, parsed = read_config(argv)
    with also_reporting_flag_problems(parsed):
        config = with_imported_model(config)
        if config.run.init_from_hf:
            from megasel.huggingface.pretrained import check_text_has_tokenizer

            check_text_has_tokenizer(config)
        if config.checkpoint.load or is_restart:
            config = _with_loaded_flags(config, is_restart)
    return validated(replace(config, world_size=world_size), parsed)


def with_imported_model(config: Config) -> Config:
    """Return the flags with the shape of the --init-from-hf model, if there is one."""
    if not config.run.init_from_hf:
        return config
    from megasel.huggingface.pretrained import with_pretrained_shape

    return with_pretrained_shape(config)


def _with_loaded_flags(config: Config, is_restart: bool) -> Config:
    """Return the flags, filled in from the checkpoint that the job is likely to load."""
    from megasel.runspec.resume import as_restarted, inherit_flags, peek_at_checkpoint

    restarted = as_restarted(config) if is_restart else None
    if restarted:
        return restarted
    checkpoint = peek_at_checkpoint(config.checkpoint)
    return inherit_flags(config, checkpoint) if checkpoint else config


@contextmanager
def also_reporting_flag_problems(parsed: Parsed) -> Iterator[None]:
    """If the block is refused, also report the flags that could not be parsed.

    The block finds the model's shape. Without that, the checks that combine flags cannot run.
    """
    try:
        yield
    except UserError as error:
        raise_problems([*parsed.problems, str(error)])


def ckpt_step_problem(flags: CheckpointConfig) -> str | None:
    """Return the refusal for --ckpt-step without --load, if that is what the flags have."""
    if flags.ckpt_step and not flags.load:
        return f"--ckpt-step {flags.ckpt_step} needs --load, with the run's folder"
    return None


def finetunes_from_checkpoint(config: Config) -> bool:
    """Return whether the command has --finetune, and only --load can give it weights."""
    return config.checkpoint.finetune and not config.run.init_from_hf


def loads_optimizer(flags: CheckpointConfig) -> bool:
    """Return whether training takes the optimizer's state from the checkpoint that it loads."""
    return not (flags.finetune or flags.no_load_optim)


def saves_to_load_folder(flags: CheckpointConfig) -> bool:
    """Return whether --save and --load name one folder, so one command both starts and resumes."""
    if not (flags.save and flags.load):
        return False
    return Path(flags.save).resolve() == Path(flags.load).resolve()


def missing_checkpoint_problem(config: Config) -> str | None:
    """Return the refusal for an empty --load folder, if one of the flags needs a checkpoint."""
    flags = config.checkpoint
    missing = f"--load {Path(flags.load or '')} holds no checkpoint"
    if flags.exit_on_missing_checkpoint:
        return f"{missing}; check the path, or drop --exit-on-missing-checkpoint"
    if flags.new_lr_schedule:
        return f"{missing}, so --new-lr-schedule has no run to go on with; check the path"
    if finetunes_from_checkpoint(config):
        return f"{missing}, so --finetune has no weights to start from; check the path"
    return None
