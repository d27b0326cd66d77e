"""The `megasel` command."""

import importlib
import sys
from collections.abc import Sequence

from megasel import __version__
from megasel.cli.failure import run_command
from megasel.errors import UserError

# Each names a module of this package with a `run(argv)`, imported only when it is asked for.
COMMANDS = {
    "pretrain": "Train. With torchrun: torchrun -m megasel.pretrain FLAGS",
    "plan": "Predict each stage's memory and the step time, without training",
    "preprocess": "Tokenize text or JSON Lines into Megatron's .bin and .idx",
    "export": "Turn a checkpoint into a Hugging Face model folder",
    "sample": "Continue a text with a checkpoint",
}


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_dispatch, sys.argv[1:] if argv is None else argv)


def _dispatch(argv: Sequence[str]) -> None:
    if not argv or argv[0] in ("-h", "--help"):
        print("usage: megasel COMMAND FLAGS (megasel COMMAND --help lists them)\n")
        print("\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items()))
    elif argv[0] == "--version":
        print(f"megasel {__version__}")
    elif argv[0] in COMMANDS:
        importlib.import_module(f"megasel.cli.{argv[0]}").run(argv[1:])
    else:
        raise UserError(f"unknown command {argv[0]!r}; choose from {', '.join(COMMANDS)}")
