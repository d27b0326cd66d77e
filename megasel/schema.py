"""Checking the JSON or TOML of a file against the annotations of a dataclass, and building it.

An annotation may be a scalar type, `Any`, a `Literal`, a union, a list, a dict, a tuple of fixed
length, an `Annotated` type, a dataclass or a TypedDict. The last two are called records here.
"""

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
_UNIONS = (Union, types.UnionType)
_TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    list: "a list",
    dict: "keys with values",
    types.NoneType: "null",
}


def load(kind: type[Record], table: Mapping[str, Any], file: str, separator: str = "_") -> Record:
    """Build the dataclass `kind` from `table`, or raise a UserError that lists what is wrong.

    `file` names the table's source in messages. `separator` joins the words of a key, so with "-"
    the field `peak_flops` has the key `peak-flops`.

    For `Annotated[T, extra]`, the value must be a `T`, and must also fit the type `extra` or pass
    `extra.check`. A TypedDict may have more keys than it declares, but a dataclass may not.
    """
    problems = islice(_problems(kind, table, "", separator), MAX_PROBLEMS)
    raise_problems(f"{file}: {problem}" for problem in problems)
    return _build(kind, table, separator)


def _problems(annotation: Any, value: Any, path: str, separator: str) -> Iterator[str]:
    """Yield what is wrong with `value` and all that it holds. `path` names it in the file."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if not _has_type(annotation, value):
        yield f"{path} is {reprlib.repr(value)}; give it as {_describe(annotation)}"
    elif origin is Annotated:
        yield from _constraint_problems(arguments[1], value, path, separator)
    elif origin in _UNIONS:
        yield from _problems(_matching_member(annotation, value), value, path, separator)
    elif origin is tuple:
        for index, item in enumerate(value):
            yield from _problems(arguments[index], item, f"{path}[{index}]", separator)
    elif origin is list:
        (item_type,) = arguments
        for index, item in enumerate(value):
            yield from _problems(item_type, item, f"{path}[{index}]", separator)
    elif origin is dict:
        _, item_type = arguments
        for key, item in value.items():
            yield from _problems(item_type, item, f"{path}[{key!r}]", separator)
    elif _is_record(annotation):
        yield from _record_problems(annotation, value, path, separator)


def _constraint_problems(constraint: Any, value: Any, path: str, separator: str) -> Iterator[str]:
    """Apply the second argument of an `Annotated`, which is a type or has a `check` method."""
    if not hasattr(constraint, "check"):
        yield from _problems(constraint, value, path, separator)
        return
    try:
        constraint.check(value)
    except ValueError as error:
        yield f"{path} {error}"


def _record_problems(
    record: Any, table: dict[str, Any], path: str, separator: str
) -> Iterator[str]:
    """Yield the wrong, unknown and missing keys of a record."""
    prefix = f"{path}." if path else ""
    annotations = _annotations_by_key(record, separator)
    for key, value in table.items():
        if key in annotations:
            yield from _problems(annotations[key], value, prefix + key, separator)
        elif not is_typeddict(record):
            yield f"unknown key {reprlib.repr(prefix + key)}; the keys are {', '.join(annotations)}"
    optional_keys = _keys_with_defaults(record, separator)
    for key, annotation in annotations.items():
        if key not in table and key not in optional_keys:
            yield f"{prefix}{key} is missing; give it as {_describe(annotation)}"


def _is_record(annotation: Any) -> bool:
    return dataclasses.is_dataclass(annotation) or is_typeddict(annotation)


def _annotations_by_key(record: Any, separator: str) -> dict[str, Any]:
    """Return the annotations of a record's fields, under the keys that they have in a file."""
    annotations = record.__annotations__
    return {name.replace("_", separator): annotations[name] for name in annotations}


def _keys_with_defaults(record: Any, separator: str) -> set[str]:
    """Return the keys that a file may leave out. A TypedDict has none."""
    if is_typeddict(record):
        return set()
    return {
        field.name.replace("_", separator)
        for field in dataclasses.fields(record)
        if field.default is not dataclasses.MISSING
        or field.default_factory is not dataclasses.MISSING
    }


def _outer_type(annotation: Any) -> Any:
    """Return an annotation without its arguments, such as `list`. A record counts as a `dict`."""
    if _is_record(annotation):
        return dict
    return get_origin(annotation) or annotation


def _has_type(annotation: Any, value: Any) -> bool:
    """Return whether `value` itself has the right type, without looking at what it holds."""
    outer = _outer_type(annotation)
    arguments = get_args(annotation)
    if outer is Annotated:
        return _has_type(arguments[0], value)
    if outer in _UNIONS:
        return any(_has_type(member, value) for member in arguments)
    if outer is Literal:
        return value in arguments
    if outer is tuple:
        return type(value) is list and len(value) == len(arguments)
    if outer is float:
        # The comparison also refuses NaN, infinity, and an integer that no float can hold.
        return type(value) in (int, float) and abs(value) <= sys.float_info.max
    return outer is Any or type(value) is outer


def _matching_member(union: Any, value: Any) -> Any:
    """Return the first member of `union` whose type `value` has."""
    return next(member for member in get_args(union) if _has_type(member, value))


def _describe(annotation: Any) -> str:
    """Describe a type to a user, such as "a whole number"."""
    outer = _outer_type(annotation)
    arguments = get_args(annotation)
    if outer is Annotated:
        return _describe(arguments[0])
    if outer in _UNIONS:
        members = [member for member in arguments if member is not types.NoneType]
        return " or ".join(map(_describe, members))
    if outer is Literal:
        return f"one of {', '.join(arguments)}"
    if outer is tuple:
        return f"a list of {len(arguments)}"
    return _TYPE_DESCRIPTIONS.get(outer, "any value")


def _build(annotation: Any, value: Any, separator: str) -> Any:
    """Turn the tables in a checked `value` into the dataclasses that `annotation` names."""
    origin = get_origin(annotation)
    if origin in _UNIONS:
        return _build(_matching_member(annotation, value), value, separator)
    if origin is list:
        (item_type,) = get_args(annotation)
        return [_build(item_type, item, separator) for item in value]
    if not (isinstance(annotation, type) and dataclasses.is_dataclass(annotation)):
        return value
    annotations = _annotations_by_key(annotation, separator)
    fields = {}
    for key, item in value.items():
        fields[key.replace(separator, "_")] = _build(annotations[key], item, separator)
    return annotation(**fields)
