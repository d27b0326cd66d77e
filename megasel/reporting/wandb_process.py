"""The script that talks to Weights & Biases, in a process of its own. It does not import megasel.

Its input is lines of JSON. The first has the arguments of `wandb.init`. Each later one is either
`{"step": ..., "scalars": ...}` or, at the end of the job, `{"exit_code": ...}`. If the script
fails, its last line of output says why.
"""

import json
import os
import signal
import sys
import textwrap

# The job waits this long at most for the last upload.
FINISH_SECONDS = 60


def main() -> None:
    """Log each message on the standard input, and finish the W&B run when the input ends."""
    import wandb

    messages = map(json.loads, sys.stdin)
    run = wandb.init(**next(messages))
    # W&B keeps what a killed job logged after its last checkpoint, and takes no step twice.
    first_new_step = run.step
    # A job that is killed sends no exit code, and counts as failed.
    exit_code = 1
    for message in messages:
        if "exit_code" in message:
            exit_code = message["exit_code"]
        elif message["step"] >= first_new_step:
            run.log(message["scalars"], step=message["step"], commit=True)
    # If the job is gone, nobody else can end an upload that hangs.
    signal.alarm(2 * FINISH_SECONDS)
    run.finish(exit_code)


if __name__ == "__main__":
    try:
        main()
    except (Exception, KeyboardInterrupt) as error:  # W&B's stop button raises KeyboardInterrupt.
        print(textwrap.shorten(str(error), 300) or type(error).__name__, flush=True)
        os._exit(1)  # This skips W&B's exit hooks, which could wait for its server.
