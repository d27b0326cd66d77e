"""Users' small files: reading them as editors save them, and not losing them."""

import itertools
import json
import re
import shutil
import tomllib
from pathlib import Path
from typing import Any

from megasel.errors import UserError

MAX_SETTINGS_BYTES = 16 << 20


def read_settings_text(path: str | Path, what: str) -> str:
    """The text of a config, plan or similar file, with Unix line ends. `what` names it."""
    try:
        with Path(path).open("rb") as file:
            raw = file.read(MAX_SETTINGS_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {what} {path}: {error.strerror}; check the path") from None
    if len(raw) > MAX_SETTINGS_BYTES:
        raise UserError(f"{what} {path} is over {MAX_SETTINGS_BYTES >> 20} MiB; check the path")
    encoding = json.detect_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        text = raw[: error.start].decode(encoding, "ignore") + "\0"
    if "\0" in text:
        line = text.partition("\0")[0].count("\n") + 1
        raise UserError(f"{what} {path}, line {line}: not valid text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def set_aside(path: Path) -> Path:
    """Keep a copy of a file that is about to be replaced, under a name that is free."""
    names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    return Path(shutil.copy2(path, next(name for name in names if not name.exists())))


def read_toml(path: str | Path, what: str) -> dict[str, Any]:
    text = read_settings_text(path, what)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        # As a literal, the line shows characters such as a pasted no-break space.
        place = re.search(r"at line (\d+)", str(error))
        line = ": " + repr(text.split("\n")[int(place[1]) - 1][:100]) if place else ""
        raise UserError(f"{what} {path} is not valid TOML: {error}{line}") from None
    except RecursionError:
        raise UserError(f"{what} {path} nests too deeply; it should be a flat list") from None
