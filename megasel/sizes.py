"""Sizes in bytes, such as `70GiB`, and the default budget.

The trainer's flags and `selective_recompute` share these.
"""

import math
import re
from fractions import Fraction

# The limit on every size and whole number that a user gives, so that it fits in 64 bits.
MAX_INTEGER = 10**18
# Without a budget, a plan keeps this fraction of the activations.
DEFAULT_ACTIVATION_BUDGET = 0.4

_DECIMAL_UNITS = {"KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_BINARY_UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_UNITS = {"": 1, "B": 1} | _DECIMAL_UNITS | _BINARY_UNITS
_BYTES_BY_LOWERCASE_UNIT = {unit.lower(): size for unit, size in _UNITS.items()}


def parse_size(text: str) -> int:
    """Return the bytes in a size such as `70GiB`, `1.5 kb` or `123`, or raise ValueError."""
    match = re.fullmatch(r"(?P<number>[0-9]+(\.[0-9]+)?)\s*(?P<unit>[a-z]*)", text.strip().lower())
    if not match or match["unit"] not in _BYTES_BY_LOWERCASE_UNIT:
        raise ValueError("must be a size such as 70GiB, 900MiB or 8GB, or a number of bytes")
    size = int(Fraction(match["number"]) * _BYTES_BY_LOWERCASE_UNIT[match["unit"]])
    if not 0 < size <= MAX_INTEGER:
        raise ValueError(f"must be above 0 bytes and at most {MAX_INTEGER:,}")
    return size


def format_size(size: float) -> str:
    """Format a size for a reader, such as `1.5 GiB`."""
    unit = _unit_for(size)
    decimals = 0 if unit == "B" else 1
    return f"{size / _UNITS[unit]:.{decimals}f} {unit}"


def size_argument(size: int) -> str:
    """Format a size as a flag's value, such as `1.51GiB`, rounded up so that it is enough."""
    unit = _unit_for(size)
    hundredths = math.ceil(size * 100 / _UNITS[unit])
    return f"{hundredths / 100:g}{unit}"


def _unit_for(size: float) -> str:
    """Return the largest binary unit that is not above `size`."""
    for unit in reversed(_BINARY_UNITS):
        if abs(size) >= _BINARY_UNITS[unit]:
            return unit
    return "B"
