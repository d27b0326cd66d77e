"""Checking the JSON or TOML of a file against the annotations of a dataclass."""

import dataclasses
import reprlib
import sys
import types
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, is_typeddict

from megasel.errors import raise_problems

Record = TypeVar("Record")
MAX_PROBLEMS = 10
DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    list: "a list",
    dict: "keys with values",
    types.NoneType: "null",
}


def load(kind: type[Record], table: Mapping[str, Any], file: str, separator: str = "_") -> Record:
    """The `table` in `file` as the dataclass `kind`. `separator` joins the words of a key.

    In `Annotated[T, extra]`, the value must also fit the type `extra`, or pass `extra.check`.
    A TypedDict may have more keys than it names, and a dataclass may not.
    """
    problems = islice(_problems(kind, table, "", separator), MAX_PROBLEMS)
    raise_problems(f"{file}: {problem}" for problem in problems)
    return _build(kind, table, separator)


def _problems(kind: Any, value: Any, name: str, separator: str) -> Iterator[str]:
    origin, arguments = get_origin(kind), get_args(kind)
    if not _fits(kind, value):
        yield f"{name} is {reprlib.repr(value)}; give it as {_describe(kind)}"
    elif origin is Annotated and hasattr(arguments[1], "check"):
        try:
            arguments[1].check(value)
        except ValueError as error:
            yield f"{name} {error}"
    elif origin is Annotated:
        yield from _problems(arguments[1], value, name, separator)
    elif origin in (Union, types.UnionType):
        yield from _problems(_choice(kind, value), value, name, separator)
    elif origin in (list, tuple, dict):
        for key, item in value.items() if origin is dict else enumerate(value):
            inner = arguments[key if origin is tuple else -1]
            yield from _problems(inner, item, f"{name}[{key!r}]", separator)
    elif fields := _fields(kind, separator):
        yield from _record_problems(kind, fields, value, f"{name}." if name else "", separator)


def _record_problems(
    kind: Any, fields: dict[str, Any], table: dict[str, Any], prefix: str, separator: str
) -> Iterator[str]:
    for key, value in table.items():
        if key in fields:
            yield from _problems(fields[key], value, prefix + key, separator)
        elif not is_typeddict(kind):
            yield f"unknown key {reprlib.repr(prefix + key)}; the keys are {', '.join(fields)}"
    optional = [
        field.name.replace("_", separator)
        for field in (() if is_typeddict(kind) else dataclasses.fields(kind))
        if (field.default, field.default_factory) != (dataclasses.MISSING, dataclasses.MISSING)
    ]
    for key in fields:
        if key not in table and key not in optional:
            yield f"{prefix}{key} is missing; give it as {_describe(fields[key])}"


def _fields(kind: Any, separator: str) -> dict[str, Any]:
    is_record = dataclasses.is_dataclass(kind) or is_typeddict(kind)
    annotations = kind.__annotations__ if is_record else {}
    return {name.replace("_", separator): inner for name, inner in annotations.items()}


def _plain_type(kind: Any) -> Any:
    """The type that JSON or TOML gives a value of this kind."""
    return dict if _fields(kind, "_") else get_origin(kind) or kind


def _fits(kind: Any, value: Any) -> bool:
    """Whether `value` is of the right type, whatever it holds."""
    plain, arguments = _plain_type(kind), get_args(kind)
    if plain is Annotated:
        return _fits(arguments[0], value)
    if plain in (Union, types.UnionType):
        return any(_fits(each, value) for each in arguments)
    if plain is Literal:
        return value in arguments
    if plain is tuple:
        return type(value) is list and len(value) == len(arguments)
    if plain is float:
        return type(value) in (int, float) and abs(value) <= sys.float_info.max
    return plain is Any or type(value) is plain


def _choice(union: Any, value: Any) -> Any:
    return next(each for each in get_args(union) if _fits(each, value))


def _describe(kind: Any) -> str:
    plain, arguments = _plain_type(kind), get_args(kind)
    if plain is Annotated:
        return _describe(arguments[0])
    if plain in (Union, types.UnionType):
        return " or ".join(_describe(each) for each in arguments if each is not types.NoneType)
    if plain is Literal:
        return f"one of {', '.join(arguments)}"
    return f"a list of {len(arguments)}" if plain is tuple else DESCRIPTIONS.get(plain, "any value")


def _build(kind: Any, value: Any, separator: str) -> Any:
    if get_origin(kind) in (Union, types.UnionType):
        return _build(_choice(kind, value), value, separator)
    if get_origin(kind) is list:
        return [_build(get_args(kind)[0], item, separator) for item in value]
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        return value
    fields = _fields(kind, separator)
    values = {key: _build(fields[key], item, separator) for key, item in value.items()}
    return kind(**{key.replace(separator, "_"): item for key, item in values.items()})
