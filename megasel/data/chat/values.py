"""Reading the values in a row of conversations, which a table may have saved as text or padded."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from megasel.data.files.json_records import parse_line
from megasel.data.files.printed import parse_printed
from megasel.data.files.textfiles import BadRecord

MEND = "mend the row"


def take_field(record: dict[str, Any], *spellings: str) -> Any:
    """Remove a field in all its spellings, and return its value, or None if it is missing."""
    values = {name: record.pop(name) for name in spellings if name in record}
    filled = [name for name, value in values.items() if value not in ("", [], {})]
    for other in filled[1:]:
        if values[other] != values[filled[0]]:
            raise ambiguity_error(filled[0], other)
    return values[filled[0]] if filled else next(iter(values.values()), None)


def ambiguity_error(one: str, other: str) -> BadRecord:
    return BadRecord(f"has both {one!r} and {other!r}, which differ", "drop or merge one of them")


def checked_text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise BadRecord(f"{field!r} is not a string", MEND)
    return value


def structured_field(record: Mapping[str, Any], field: str, kind: type) -> Any:
    """Return a list or a mapping, which the field may also hold as text. It is empty if missing."""
    value = record.get(field) or kind()
    if isinstance(value, str):
        value = parse_field(value, repr(field))
    if not isinstance(value, kind):
        raise BadRecord(f"{field!r} is not {'a list' if kind is list else 'an object'}", MEND)
    return value


def as_object(value: Any, what: str) -> dict[str, Any]:
    """Return an item of a list as a mapping. `datasets` may have saved it as JSON text."""
    if isinstance(value, str) and value.startswith("{"):
        value = parse_field(value, what)
    if not isinstance(value, dict):
        raise BadRecord(f"{what} is not an object", MEND)
    return value


def unpacked(value: Any) -> Any:
    """Return the object, list or string that a text spells out in JSON, and else the value."""
    if isinstance(value, str) and value.startswith(("{", "[", '"')):
        with suppress(BadRecord):
            return parse_line(value, exact_numbers=True)
    return value


def parse_field(text: str, what: str) -> Any:
    try:
        return parse_printed(text)
    except BadRecord as error:
        raise BadRecord(f"{what} is text that is {error.problem}", error.remedy) from None


def without_nulls(record: dict[str, Any]) -> dict[str, Any]:
    """Return a record without the fields that are null, or NaN as pandas has it."""
    return {
        name: value
        for name, value in record.items()
        if not (value is None or (isinstance(value, float) and math.isnan(value)))
    }


def without_filler(value: Any, nullable: tuple[str, ...] = ()) -> Any:
    """Return a value without null fields at any depth, except for those named `nullable`."""
    if isinstance(value, dict):
        return {
            name: without_filler(item, nullable)
            for name, item in value.items()
            if item is not None or name in nullable
        }
    if isinstance(value, list):
        return [without_filler(item, nullable) for item in value]
    return value
