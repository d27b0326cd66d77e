#!/bin/sh
# Set everything up and run the tests. It takes pytest's arguments, and `--quick` for the tier that
# covers every package in under two minutes.
set -eu
cd "$(dirname "$0")/.."

for argument; do
    shift
    if [ "$argument" = --quick ]; then
        set -- "$@" -m quick
    else
        set -- "$@" "$argument"
    fi
done

scripts/setup.sh dev
# A file's tests share launches, so each file stays with one worker.
exec .venv/bin/python -m pytest --numprocesses=2 --dist=loadfile "$@"
