#!/bin/sh
# Set everything up and run the tests. Takes pytest's arguments.
set -eu
cd "$(dirname "$0")/.."

scripts/setup.sh dev
# A file's tests share launches, so each file stays with one worker.
exec .venv/bin/python -m pytest --numprocesses=2 --dist=loadfile "$@"
