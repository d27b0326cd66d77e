"""Users' small files: reading them as editors save them, and not losing them."""

import codecs
import itertools
import shutil
import tomllib
from pathlib import Path
from typing import Any

from megasel.errors import UserError

MAX_SETTINGS_BYTES = 16 << 20


def sniff_encoding(head: bytes) -> str:
    """The codec for a file that starts with `head`. It removes a byte-order mark."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a mark, UTF-16 shows as a zero in every other byte of its ASCII characters.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 8 and max(even, odd) > 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


def read_settings_text(path: str | Path, what: str) -> str:
    """The text of a config, plan or similar file, with Unix line ends. `what` names it."""
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(MAX_SETTINGS_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {what} {path}: {error.strerror}; check the path") from None
    if len(raw) > MAX_SETTINGS_BYTES:
        raise UserError(f"{what} {path} is over {MAX_SETTINGS_BYTES >> 20} MiB; check the path")
    encoding = sniff_encoding(raw[:4096])
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "ignore").count("\n") + 1
        raise UserError(f"{what} {path}, line {line}: not valid text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def set_aside(path: Path) -> Path:
    """Keep a copy of a file that is about to be replaced, under a name that is free."""
    names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    return Path(shutil.copy2(path, next(name for name in names if not name.exists())))


def read_toml(path: str | Path, what: str) -> dict[str, Any]:
    try:
        return tomllib.loads(read_settings_text(path, what))
    except ValueError as error:
        raise UserError(f"{what} {path} is not valid TOML: {error}") from None
    except RecursionError:
        raise UserError(f"{what} {path} nests too deeply; it should be a flat list") from None
