"""Declaring a flag as a dataclass field, and converting the words a user gave for it."""

import dataclasses
import math
import os
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from megasel.sizes import MAX_INTEGER

PATH_METAVARS = ("DIR", "FILE", "PATH", "PREFIX", "NAME", "NAME_OR_DIR", "F.png")


@dataclass(frozen=True)
class Bounds:
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    def check(self, number: float) -> None:
        if self.at_least is not None and number < self.at_least:
            raise ValueError(f"must be at least {self.at_least}")
        if self.above is not None and number <= self.above:
            raise ValueError(f"must be above {self.above}")
        if self.at_most is not None and number > self.at_most:
            raise ValueError(f"must be at most {self.at_most:,}")
        if self.below is not None and number >= self.below:
            raise ValueError(f"must be below {self.below}")


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def as_typed(field: str, value: Any) -> str:
    """The flag with this value, for a message."""
    if isinstance(value, bool):
        return flag_name(field) + ("" if value else " false")
    return f"{flag_name(field)} {'unset' if value is None else value}"


def expand_path(word: str) -> str:
    """The one place where ~ becomes the home folder. Raises ValueError."""
    path = os.path.expanduser(word)  # noqa: PTH111 (Path would drop a final slash)
    if path.startswith("~"):
        raise ValueError("names the home folder of an unknown user; or put ./ in front")
    try:
        if b"\0" in os.fsencode(path):
            raise ValueError("holds a NUL character, which no path can")
    except UnicodeEncodeError:
        raise ValueError("cannot be a path in this locale; set LC_ALL=C.UTF-8") from None
    return path


def flag(default: Any, help: str, **options: Any) -> Any:
    """A field that is also the flag `--field-name`. `options` go to `Flag`.

    The annotation gives the syntax: `bool` is a switch, `Literal` a choice, `tuple[T, ...]` a list.
    """
    return dataclasses.field(default=default, metadata={"help": help, **options})


@dataclass(frozen=True, kw_only=True)
class Flag(Bounds):
    field: str
    default: Any
    kind: Any
    is_list: bool
    help: str
    choices: tuple[str, ...]
    metavar: str | None = None
    # Converts one word, whatever the annotation says. Raises ValueError.
    parse: Callable[[str], Any] | None = None
    # Several words, or a config file's list, are joined into one.
    commas: bool = False
    required: bool = False
    # Several words are joined by spaces, and none, as from an unset variable, mean the default.
    free_text: bool = False

    @property
    def name(self) -> str:
        return flag_name(self.field)

    @property
    def is_path(self) -> bool:
        return (self.metavar or "").rpartition(" ")[2] in PATH_METAVARS

    @property
    def syntax(self) -> str:
        """The flag as help shows it, such as `--num-layers N`."""
        if self.kind is bool:
            return self.name
        value = self.metavar or "|".join(self.choices) or {int: "N", float: "X"}.get(self.kind)
        return f"{self.name} {value or 'TEXT'}{' ...' if self.is_list else ''}"

    def check_types(self, values: Sequence[Any]) -> None:
        """Refuse values from a TOML file that would only pass by being turned into words."""
        is_path = self.metavar in PATH_METAVARS  # A blend's weights are numbers.
        for value in values:
            is_stray_switch = isinstance(value, bool) and self.kind is not bool
            if is_stray_switch or (is_path and not isinstance(value, str)):
                remedy = "put it in quotes" if is_path else "give what the flag takes"
                raise ValueError(f"has the wrong type; {remedy}: {self.syntax}")

    def convert(self, words: Sequence[str], in_file: bool = False) -> Any:
        """The flag's value. Raises ValueError with a phrase that follows the flag's name."""
        if self.kind is bool:
            if [word.lower() for word in words] not in ([], ["true"], ["false"]):
                raise ValueError("is a switch: give no value, or true or false")
            return not words or words[0].lower() == "true"
        if self.free_text:
            return self._convert_word(" ".join(words)) if any(words) else self.default
        if not words:
            raise ValueError(f"needs a value: {self.syntax}")
        if self.is_list:
            return tuple(self._convert_word(word) for word in words)
        if len(words) > 1 and self.commas:
            return self._convert_word(",".join(word.strip(",") for word in words))
        if len(words) > 1:
            may_hold_spaces = not (in_file or self.choices or self.kind in (int, float))
            hint = "; quote a value that holds spaces" if may_hold_spaces else ""
            raise ValueError(f"takes one value, not {len(words)}{hint}")
        return self._convert_word(words[0])

    def _convert_word(self, word: str) -> Any:
        if (self.commas or self.parse) and not self.is_path:
            # A script that builds its flags in a string leaves the quotes in: --split "'99,1,0'".
            word = word.strip("'\"")
        if not word:
            raise ValueError("is empty (is a shell variable unset?)")
        if self.parse:
            return self.parse(word)
        if self.choices and word not in self.choices:
            raise ValueError(f"must be one of {', '.join(self.choices)}")
        if self.is_path:
            return expand_path(word)
        if self.kind not in (int, float):
            return word
        try:
            number = self.kind(word)
        except ValueError:
            raise ValueError(f"must be a {'whole ' if self.kind is int else ''}number") from None
        if self.kind is float and not math.isfinite(number):
            raise ValueError("must be a finite number")
        self.check(number)
        if self.kind is int:
            Bounds(at_most=MAX_INTEGER).check(number)
        return number


def flags_of(group: type) -> list[Flag]:
    """The flags that the dataclass `group` declares."""
    flags = []
    for field in dataclasses.fields(group):
        kind: Any = field.type
        if typing.get_origin(kind) in (types.UnionType, typing.Union):
            kind = typing.get_args(kind)[0]
        is_list = typing.get_origin(kind) is tuple and "parse" not in field.metadata
        kind = typing.get_args(kind)[0] if is_list else kind
        choices = typing.get_args(kind) if typing.get_origin(kind) is Literal else ()
        options = {"kind": kind, "is_list": is_list, "choices": choices, **field.metadata}
        flags.append(Flag(field=field.name, default=field.default, **options))
    return flags
