"""How a command ends early: one message and an exit status."""

import io
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from megasel.errors import UserError

ERROR_STATUS = 2
INTERRUPTED_STATUS = 130
GRACE_SECONDS = 5


def run_command(command: Callable[[Sequence[str]], None], argv: Sequence[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        # A path that the locale cannot show is no reason to end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command(argv)
    except UserError as error:
        # One rank speaks and exits, and the launcher then stops the rest. A rank that is still
        # here afterwards has an error of its own to report.
        if not _speaks_first():
            time.sleep(GRACE_SECONDS)
        log(f"megasel: error: {error}")
        return ERROR_STATUS
    except KeyboardInterrupt:
        return INTERRUPTED_STATUS
    return 0


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def sigterm_interrupts() -> Iterator[None]:
    """A scheduler's SIGTERM then removes partial files, as Ctrl-C does."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _speaks_first() -> bool:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return os.environ.get("LOCAL_RANK", "0") == "0"
    return "SLURM_STEP_ID" not in os.environ or os.environ.get("SLURM_PROCID", "0") == "0"
