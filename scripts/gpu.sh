#!/bin/sh
# On a machine with a GPU: run the GPU tests, then the benchmark, and print its table.
# It uses the torch that PYTHON (default: python3) has, and needs pytest, pytest-timeout and
# hypothesis. Arguments go to the benchmark.
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"

if ! "$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then
    echo "$python has no torch that sees a GPU; set PYTHON to one that has" >&2
    exit 2
fi
status=0
"$python" -m pytest -q tests/gpu || status=$?
"$python" -m benchmarks.tradeoff --gpu --rounds 3 "$@"
exit "$status"
