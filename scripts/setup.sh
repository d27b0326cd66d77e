#!/bin/sh
# Make .venv with torch 2.13.0 and megasel. The argument is an extra: `scripts/setup.sh dev`.
# It does nothing when the environment is up to date. PYTHON names the interpreter (3.11 or later).
set -eu
cd "$(dirname "$0")/.."

extra=${1:-hf}
stamp=.venv/installed-$extra
if cmp -s pyproject.toml "$stamp"; then
    exit
fi
if [ ! -x .venv/bin/pip ]; then
    "${PYTHON:-python3}" -m venv .venv
fi
# torch goes first, so that megasel's wider range does not pull in another release.
.venv/bin/pip install --quiet --disable-pip-version-check --no-compile torch==2.13.0
.venv/bin/pip install --quiet --disable-pip-version-check --no-compile --editable ".[$extra]"
# pip would do this on one core. Some packages have files for other versions of Python.
.venv/bin/python -m compileall -qq -j0 .venv/lib || true
cp pyproject.toml "$stamp"
