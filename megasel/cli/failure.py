"""Turning a UserError into one message and an exit status."""

import os
import sys
import time
from collections.abc import Callable, Sequence

from megasel.errors import UserError

ERROR_STATUS = 2
INTERRUPTED_STATUS = 130
GRACE_SECONDS = 5


def run_command(command: Callable[[Sequence[str]], None], argv: Sequence[str]) -> int:
    try:
        command(argv)
    except UserError as error:
        # Under torchrun, local rank 0 speaks and exits, and torchrun then stops the rest.
        # A rank that is still here afterwards has an error of its own to report.
        if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(GRACE_SECONDS)
        print(f"megasel: error: {error}", file=sys.stderr, flush=True)
        return ERROR_STATUS
    except KeyboardInterrupt:
        return INTERRUPTED_STATUS
    return 0
