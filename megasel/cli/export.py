"""`megasel export`: a checkpoint as a Hugging Face model folder."""

import signal
import sys
from collections.abc import Sequence

from megasel.config.export import ExportConfig, parse_export
from megasel.config.parser import format_help, wants_help

USAGE = "megasel export --load DIR --output DIR [FLAGS]"
DESCRIPTION = "Turn a checkpoint from any parallel layout into a folder that transformers loads."


def run(argv: Sequence[str]) -> None:
    if wants_help(argv):
        print(format_help(USAGE, DESCRIPTION, [ExportConfig]))
        return
    config = parse_export(argv)

    from megasel.huggingface.export import export_checkpoint

    # A scheduler's SIGTERM should remove the partial files, as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        print(export_checkpoint(config, _warn))
    finally:
        signal.signal(signal.SIGTERM, previous)


def _warn(message: str) -> None:
    print(f"megasel: {message}", file=sys.stderr, flush=True)
