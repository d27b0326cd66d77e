"""How a command ends early, which is with one message and an exit status."""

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
# Other ranks wait this long for the launcher to stop them, before they print an error too.
GRACE_SECONDS = 5


def run_command(command: Callable[[Sequence[str]], None], argv: Sequence[str]) -> int:
    """Run a command and return its exit status. A UserError is printed without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        # A path that the locale cannot show is no reason to end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command(argv)
    except UserError as error:
        # One rank prints the error and exits, and the launcher then stops the rest. A rank that is
        # still here after the wait has an error of its own to report.
        if not _reports_errors_first():
            time.sleep(GRACE_SECONDS)
        log(f"megasel: error: {error}")
        return ERROR_STATUS
    except KeyboardInterrupt:
        return INTERRUPTED_STATUS
    return 0


def log(message: str) -> None:
    """Print a message to stderr, which keeps stdout free for the command's result."""
    print(message, file=sys.stderr, flush=True)


@contextmanager
def sigterm_interrupts() -> Iterator[None]:
    """Make SIGTERM act like Ctrl-C, so that a stopped command removes its partial files."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _reports_errors_first() -> bool:
    """Return whether this is the first process of its torchrun or srun, or has no launcher."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return os.environ.get("LOCAL_RANK", "0") == "0"
    if "SLURM_STEP_ID" in os.environ:
        return os.environ.get("SLURM_PROCID", "0") == "0"
    return True
