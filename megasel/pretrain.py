"""Train a GPT: `torchrun -m megasel.pretrain FLAGS`, or `main(FLAGS)` from a script."""

import sys
from collections.abc import Sequence

from megasel.cli import pretrain
from megasel.cli.failure import run_command

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Train with these flags (default: the command line's), and return the exit status."""
    return run_command(pretrain.run, sys.argv[1:] if argv is None else argv)


if __name__ == "__main__":
    sys.exit(main())
