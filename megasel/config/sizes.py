"""Byte sizes as people write and read them."""

import math
import re
from fractions import Fraction

from megasel.config.flag import MAX_INTEGER

_UNITS = {"": 1, "b": 1}
_UNITS |= {f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)}
_UNITS |= {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)}


def parse_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNITS:
        raise ValueError("must be a size such as 70GiB, 900MiB or 8GB, or a number of bytes")
    size = int(Fraction(match[1]) * _UNITS[match[2]])
    if not 0 < size <= MAX_INTEGER:
        raise ValueError(f"must be above 0 bytes and at most {MAX_INTEGER:,}")
    return size


def format_size(size: float) -> str:
    unit, scale = _unit_for(size)
    return f"{size / scale:.{0 if unit == 'B' else 1}f} {unit}"


def size_argument(size: int) -> str:
    """A short flag value that parses to at least `size`."""
    unit, scale = _unit_for(size)
    return f"{math.ceil(size * 100 / scale) / 100:g}{unit}"


def _unit_for(size: float) -> tuple[str, int]:
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if abs(size) >= _UNITS[unit.lower()]:
            return unit, _UNITS[unit.lower()]
    return "B", 1
