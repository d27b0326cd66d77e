"""`megasel sample`: a checkpoint continues a text."""

from collections.abc import Sequence

from megasel.cli.failure import log, sigterm_interrupts
from megasel.cli.imports import importing_torch
from megasel.config.commands import SampleConfig, parse_sample, with_prompt_attached
from megasel.config.parser import format_help, wants_help

USAGE = "megasel sample --load DIR --prompt TEXT [FLAGS]"
DESCRIPTION = "Continue a text with a checkpoint from any parallel layout, through transformers."


def run(argv: Sequence[str]) -> None:
    argv = with_prompt_attached(argv)
    if wants_help(argv):
        print(format_help(USAGE, DESCRIPTION, [SampleConfig]))
        return
    config = parse_sample(argv)

    with importing_torch():
        from megasel.huggingface.sample import continue_prompt, model_loader

        model_loader()

    with sigterm_interrupts():
        print(continue_prompt(config, lambda message: log(f"megasel: {message}")))
