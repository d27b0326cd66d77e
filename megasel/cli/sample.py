"""The command `megasel sample`, which continues a text with a checkpoint."""

from collections.abc import Sequence

from megasel.cli.failure import log, sigterm_interrupts
from megasel.cli.imports import importing_torch
from megasel.config.commands import SampleConfig, parse_sample, with_prompt_attached
from megasel.config.parser import format_help, wants_help

USAGE = "megasel sample --load DIR --prompt TEXT [FLAGS]"
DESCRIPTION = (
    "Continue a text, or answer a message, with a checkpoint from any parallel layout, through\n"
    "transformers."
)


def run(argv: Sequence[str]) -> None:
    """Run the command with the flags in `argv`."""
    argv = with_prompt_attached(argv)
    if wants_help(argv):
        print(format_help(USAGE, DESCRIPTION, [SampleConfig]))
        return
    flags = parse_sample(argv)

    with importing_torch():
        from megasel.huggingface.sample import continue_prompt, import_auto_model

        import_auto_model()  # This also gains from the paused garbage collector.

    with sigterm_interrupts():
        print(continue_prompt(flags, lambda message: log(f"megasel: {message}")))
