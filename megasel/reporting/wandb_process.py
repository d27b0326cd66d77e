"""The script that talks to Weights & Biases. It imports nothing of megasel.

Its input is lines of JSON: the arguments of `wandb.init`, then [iteration, scalars] any number of
times, and last the job's exit code. If it fails, its last line of output says why.
"""

import json
import os
import signal
import sys
import textwrap

# The longest wait for the last upload.
FINISH_SECONDS = 60


def main() -> None:
    import wandb

    messages = map(json.loads, sys.stdin)
    run = wandb.init(**next(messages))
    # W&B keeps what a killed job logged after its last checkpoint, and takes no step twice.
    first, exit_code = run.step, 1
    for message in messages:
        if isinstance(message, int):
            exit_code = message
        elif message[0] >= first:
            run.log(message[1], step=message[0], commit=True)
    signal.alarm(2 * FINISH_SECONDS)  # For when the job is gone, and cannot end this process.
    run.finish(exit_code)


if __name__ == "__main__":
    try:
        main()
    except (Exception, KeyboardInterrupt) as error:  # W&B's stop button interrupts.
        print(textwrap.shorten(str(error), 300) or type(error).__name__, flush=True)
        os._exit(1)  # W&B's exit hooks could wait for its server.
