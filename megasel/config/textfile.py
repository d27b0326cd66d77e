"""Reading a user's small settings files, in whichever encoding an editor saved them."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from megasel.errors import UserError

MAX_SETTINGS_BYTES = 16 << 20
# An error message shows at most this many characters of a line.
MAX_SHOWN_CHARACTERS = 100


def read_settings_text(path: str | Path, what: str) -> str:
    """Return the text of a config, plan or similar file, with Unix line ends.

    `what` names the kind of file in error messages, such as "config file".
    """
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
        # The first invalid byte becomes a NUL, so that the check below reports its line.
        text = raw[: error.start].decode(encoding, "ignore") + "\0"
    if "\0" in text:
        line_number = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{what} {path}, line {line_number}: not valid text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: str | Path, what: str) -> dict[str, Any]:
    """Return the table in a TOML file. `what` names the kind of file in error messages."""
    text = read_settings_text(path, what)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        message = f"{what} {path} is not valid TOML: {error}"
        position = re.search(r"at line (\d+)", str(error))
        if position:
            line = text.split("\n")[int(position[1]) - 1]
            # The repr shows characters that are otherwise invisible, such as a no-break space.
            message += f": {line[:MAX_SHOWN_CHARACTERS]!r}"
        raise UserError(message) from None
    except RecursionError:
        raise UserError(f"{what} {path} nests too deeply; it should be a flat list") from None
