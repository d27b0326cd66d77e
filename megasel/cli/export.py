"""The command `megasel export`, which turns a checkpoint into a Hugging Face model folder."""

from collections.abc import Sequence

from megasel.cli.failure import log, sigterm_interrupts
from megasel.cli.imports import importing_torch
from megasel.config.commands import ExportConfig, parse_export
from megasel.config.parser import format_help, wants_help

USAGE = "megasel export --load DIR --output DIR [FLAGS]"
DESCRIPTION = "Turn a checkpoint from any parallel layout into a folder that transformers loads."


def run(argv: Sequence[str]) -> None:
    """Run the command with the flags in `argv`."""
    if wants_help(argv):
        print(format_help(USAGE, DESCRIPTION, [ExportConfig]))
        return
    flags = parse_export(argv)

    with importing_torch():
        from megasel.huggingface.export import export_checkpoint

    with sigterm_interrupts():
        print(export_checkpoint(flags, lambda message: log(f"megasel: {message}")))
