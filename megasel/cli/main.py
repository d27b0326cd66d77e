"""The entry point of the `megasel` command, which hands over to a subcommand."""

import importlib
import sys
from collections.abc import Sequence

from megasel import __version__
from megasel.cli.failure import run_command
from megasel.errors import UserError

# Each key names a module of this package that has a function `run(argv)`. Only the module of the
# chosen subcommand is imported.
COMMANDS = {
    "pretrain": "Train. With torchrun: torchrun -m megasel.pretrain FLAGS",
    "plan": "Predict each stage's memory and the step time, without training",
    "preprocess": "Tokenize text or JSON Lines into Megatron's .bin and .idx",
    "export": "Turn a checkpoint into a Hugging Face model folder",
    "sample": "Continue a text with a checkpoint",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return the exit status."""
    return run_command(_dispatch, sys.argv[1:] if argv is None else argv)


def _dispatch(argv: Sequence[str]) -> None:
    command, *flags = argv or ["--help"]
    if command in ("-h", "--help"):
        print("usage: megasel COMMAND FLAGS (megasel COMMAND --help lists them)\n")
        for name, summary in COMMANDS.items():
            print(f"  {name:<12}{summary}")
    elif command == "--version":
        print(f"megasel {__version__}")
    elif command in COMMANDS:
        importlib.import_module(f"megasel.cli.{command}").run(flags)
    else:
        raise UserError(f"unknown command {command!r}; choose from {', '.join(COMMANDS)}")
