"""Declaring a flag as a dataclass field, and converting the words that a user gave for it.

The field `num_layers: int = flag(4, "Transformer layers.", at_least=1)` declares `--num-layers`.
A conversion that fails raises ValueError with a phrase such as "must be at least 1", which the
caller puts after the flag.
"""

import dataclasses
import math
import os
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from megasel.sizes import MAX_INTEGER

# A flag with one of these metavars takes a path, or something that may be a path.
PATH_METAVARS = ("DIR", "FILE", "PATH", "PREFIX", "NAME", "NAME_OR_DIR", "F.png")
SWITCH_PROBLEM = "is a switch: give no value, or true or false"


def flag(default: Any, help: str, **options: Any) -> Any:
    """Return a dataclass field that also declares the flag `--field-name`.

    The field's annotation gives the syntax: `bool` is a switch, a `Literal` is a choice, and
    `tuple[T, ...]` is a list. `options` are fields of `Flag`, such as `at_least` or `metavar`.
    """
    return dataclasses.field(default=default, metadata={"help": help, **options})


@dataclass(frozen=True)
class Bounds:
    """The limits on a number. `megasel.schema` also takes them, as `Annotated[int, Bounds()]`."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    def check(self, number: float) -> None:
        """Raise ValueError if `number` is outside the limits."""
        if self.at_least is not None and number < self.at_least:
            raise ValueError(f"must be at least {self.at_least}")
        if self.above is not None and number <= self.above:
            raise ValueError(f"must be above {self.above}")
        if self.at_most is not None and number > self.at_most:
            raise ValueError(f"must be at most {self.at_most:,}")
        if self.below is not None and number >= self.below:
            raise ValueError(f"must be below {self.below}")


@dataclass(frozen=True, kw_only=True)
class Flag(Bounds):
    """The declaration of one flag, as `flags_of` reads it from a dataclass field."""

    field: str
    default: Any
    # The type of the value or, for a list, of each item.
    value_type: Any
    is_list: bool
    help: str
    choices: tuple[str, ...]
    metavar: str | None = None
    required: bool = False
    # A function that converts one word, in place of the conversion that the annotation implies.
    parse: Callable[[str], Any] | None = None
    # Whether several words, or a config file's list, are joined by commas into one value.
    joins_with_commas: bool = False
    # Whether several words are joined by spaces. No words then mean the default, because that is
    # what an unset shell variable leaves.
    free_text: bool = False

    @property
    def name(self) -> str:
        return flag_name(self.field)

    @property
    def is_switch(self) -> bool:
        return self.value_type is bool

    @property
    def is_number(self) -> bool:
        return self.value_type in (int, float)

    @property
    def is_path(self) -> bool:
        """Whether the flag takes paths. That includes a blend's `[WEIGHT] PATH`."""
        return self.metavar is not None and self.metavar.split()[-1] in PATH_METAVARS

    @property
    def syntax(self) -> str:
        """The flag as help shows it, such as `--num-layers N`."""
        if self.is_switch:
            return self.name
        by_type = {int: "N", float: "X"}.get(self.value_type, "TEXT")
        placeholder = self.metavar or "|".join(self.choices) or by_type
        return f"{self.name} {placeholder}" + (" ..." if self.is_list else "")

    @property
    def default_text(self) -> str:
        """The default as a user would type it. It is empty if there is none to show."""
        if self.default is None or self.default is False or self.default == ():
            return ""
        return " ".join(map(str, self.default)) if self.is_list else str(self.default)

    def check_toml_types(self, values: Sequence[Any]) -> None:
        """Refuse TOML values of the wrong type, such as `save = 1.10`, which would pass as text."""
        # This is stricter than `is_path`, since a blend has numbers among its paths.
        takes_only_paths = self.metavar in PATH_METAVARS
        for value in values:
            if takes_only_paths and not isinstance(value, str):
                raise ValueError(f"has the wrong type; put it in quotes: {self.syntax}")
            if isinstance(value, bool) and not self.is_switch:
                raise ValueError(f"has the wrong type; give what the flag takes: {self.syntax}")

    def convert(self, words: Sequence[str], in_file: bool = False) -> Any:
        """Return the value that `words` give this flag. `in_file` says they are from TOML."""
        if self.is_switch:
            return _convert_switch(words)
        if self.free_text:
            return self._convert_word(" ".join(words)) if any(words) else self.default
        if not words:
            raise ValueError(f"needs a value: {self.syntax}")
        if self.is_list:
            return tuple(self._convert_word(word) for word in words)
        if len(words) == 1:
            return self._convert_word(words[0])
        if self.joins_with_commas:
            return self._convert_word(",".join(word.strip(",") for word in words))
        may_hold_spaces = not (in_file or self.choices or self.is_number)
        hint = "; quote a value that holds spaces" if may_hold_spaces else ""
        raise ValueError(f"takes one value, not {len(words)}{hint}")

    def _convert_word(self, word: str) -> Any:
        if (self.joins_with_commas or self.parse) and not self.is_path:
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
        if self.is_number:
            return self._convert_number(word)
        return word

    def _convert_number(self, word: str) -> float:
        is_integer = self.value_type is int
        try:
            number = self.value_type(word)
        except ValueError:
            expected = "a whole number" if is_integer else "a number"
            raise ValueError(f"must be {expected}") from None
        if not is_integer and not math.isfinite(number):
            raise ValueError("must be a finite number")
        self.check(number)
        if is_integer:
            Bounds(at_most=MAX_INTEGER).check(number)
        return number


def _convert_switch(words: Sequence[str]) -> bool:
    lowercase = [word.lower() for word in words]
    if lowercase in ([], ["true"]):
        return True
    if lowercase == ["false"]:
        return False
    raise ValueError(SWITCH_PROBLEM)


def flags_of(group: type) -> list[Flag]:
    """Return the flags that the dataclass `group` declares."""
    return [_flag_of(field) for field in dataclasses.fields(group)]


def _flag_of(field: dataclasses.Field) -> Flag:
    """Combine what a field's annotation implies with the options that were given to `flag`."""
    value_type: Any = field.type
    if typing.get_origin(value_type) in (types.UnionType, typing.Union):
        value_type = typing.get_args(value_type)[0]  # This is the T of `T | None`.
    # A flag with its own `parse` makes its tuple from a single word.
    is_list = typing.get_origin(value_type) is tuple and "parse" not in field.metadata
    if is_list:
        value_type = typing.get_args(value_type)[0]
    choices = typing.get_args(value_type) if typing.get_origin(value_type) is Literal else ()
    options = {"value_type": value_type, "is_list": is_list, "choices": choices, **field.metadata}
    return Flag(field=field.name, default=field.default, **options)


def flag_name(field: str) -> str:
    """Return the flag for a field name, such as `--num-layers` for `num_layers`."""
    return "--" + field.replace("_", "-")


def as_typed(field: str, value: Any) -> str:
    """Format a flag and its value for a message, as a user would type them."""
    name = flag_name(field)
    if isinstance(value, bool):
        return name if value else f"{name} false"
    return f"{name} {'unset' if value is None else value}"


def flags_set(group: object, *fields: str) -> list[str]:
    """Return the flag names of those `fields` that are neither None, False, 0 nor empty."""
    return [flag_name(field) for field in fields if getattr(group, field)]


def expand_path(word: str) -> str:
    """Expand a leading `~`, and raise ValueError if `word` cannot be a path.

    Every path flag passes through here, so no other code has to expand `~`.
    """
    path = os.path.expanduser(word)  # noqa: PTH111 (Path would drop a final slash)
    if path.startswith("~"):
        raise ValueError("names the home folder of an unknown user; or put ./ in front")
    try:
        encoded = os.fsencode(path)
    except UnicodeEncodeError:
        raise ValueError("cannot be a path in this locale; set LC_ALL=C.UTF-8") from None
    if b"\0" in encoded:
        raise ValueError("holds a NUL character, which no path can")
    return path
