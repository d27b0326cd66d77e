#!/bin/sh
# Set everything up and train a small GPT with selective recomputation. Takes training flags.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)

"$root/scripts/setup.sh"
exec "$root/.venv/bin/torchrun" --standalone --local-addr=127.0.0.1 "$root/pretrain_gpt.py" \
    --recompute-granularity selective "$@"
