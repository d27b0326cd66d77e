"""Parsing a command line and its TOML files into groups of flags, and formatting `--help`.

The parser collects every problem that it finds. argparse would stop at the first, and a long
launch script rarely has just one.
"""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any, TypeVar

from megasel.config.flag import Flag, expand_path, flag_name, flags_of
from megasel.config.textfile import read_toml
from megasel.errors import UserError

Group = TypeVar("Group")

CONFIG_FLAG = "--config"
CONFIG_HELP = "Take flags from a TOML file whose keys are flag names. The command line wins."
MAX_CONFIG_KEYS = 2000
HELP_WIDTH = 88
# Looking for a similar name takes some milliseconds, so only the first problems get a suggestion.
MAX_SUGGESTIONS = 30
# Two words are similar if about one letter in four is wrong, or if one abbreviates the other.
MIN_SIMILARITY = 0.75
MIN_ABBREVIATION_LENGTH = 3


@dataclass(frozen=True)
class Argument:
    """One occurrence of a flag, with the words that follow it."""

    name: str
    words: tuple[str, ...]
    # The config file that it comes from, or None for the command line.
    file: str | None = None
    # For an argument from a file, the words with the types that TOML gave them.
    toml_values: tuple[Any, ...] = ()
    # What the user wrote, if this argument was translated from another spelling.
    typed: "Argument | None" = None

    def __str__(self) -> str:
        """Return the argument as the user wrote it, for a message."""
        if self.typed:
            return str(self.typed)
        text = " ".join((self.name, *self.words))
        return f"{text} (in {self.file})" if self.file else text


class Parsed:
    """A command line in the course of being parsed.

    The constructor splits it into `arguments`, which a caller may then edit. `convert` turns
    those into `values`, and `build` makes a group from them. Each step adds to `problems`.
    """

    def __init__(self, argv: Sequence[str]) -> None:
        self.problems: list[str] = []
        self.arguments = _read_arguments(argv, self.problems)
        # The arguments that a caller has taken out because they are ignored.
        self.ignored: list[Argument] = []
        # The converted values, by field name.
        self.values: dict[str, Any] = {}
        # The flags whose values could not be converted, and which therefore keep their defaults.
        self.invalid_flags: set[str] = set()

    def convert(
        self,
        groups: Sequence[type],
        also_suggest: Sequence[str] = (),
        advice: Mapping[str, str] | None = None,
    ) -> None:
        """Convert the last argument of each name, by the flags that `groups` declare.

        For an unknown name, the message gives the entry in `advice`. Without one, it suggests a
        similar name among those flags and `also_suggest`.
        """
        flags = {flag.name: flag for group in groups for flag in flags_of(group)}
        last_arguments = {argument.name: argument for argument in self.arguments}
        for name, flag in flags.items():
            if flag.required and name not in last_arguments:
                self.problems.append(f"{name} is required; give {flag.syntax}")
        self.problems += _repeated_list_problems(self.arguments, flags)
        for name, argument in last_arguments.items():
            if name in flags:
                self._convert_argument(argument, flags[name])
            else:
                self._report_unknown(argument, [*flags, *also_suggest, CONFIG_FLAG], advice or {})

    def build(self, group: type[Group]) -> Group:
        """Return an instance of `group` with the converted values, and defaults for the rest."""
        fields = [flag.field for flag in flags_of(group) if flag.field in self.values]
        return group(**{field: self.values[field] for field in fields})

    def _convert_argument(self, argument: Argument, flag: Flag) -> None:
        if flag.free_text and contains_mistyped_flag(argument.words[1:]):
            self.problems.append(f"{argument}: flags start with --; or quote the whole value")
        try:
            flag.check_toml_types(argument.toml_values)
            value = flag.convert(argument.words, in_file=argument.file is not None)
        except ValueError as error:
            self.problems.append(f"{argument}: {error}")
            self.invalid_flags.add(argument.name)
        else:
            self.values[flag.field] = value

    def _report_unknown(
        self, argument: Argument, known: Sequence[str], advice: Mapping[str, str]
    ) -> None:
        remedy = advice.get(argument.name.replace("_", "-"))
        if remedy is None and len(self.problems) < MAX_SUGGESTIONS:
            intended = _intended_flag(argument.name, known)
            if intended:
                remedy = f"did you mean {intended}?"
        self.problems.append(f"unknown flag {argument}; {remedy or 'see --help'}")


def contains_mistyped_flag(words: Sequence[str]) -> bool:
    """Return whether a value holds a flag with one dash, a typographic dash or a leading space."""
    return bool(re.search(r"(^|\s)[-\u2010-\u2015\u2212]+[a-zA-Z]", " ".join(words)))


def without_flags(argv: Sequence[str], group: type) -> list[str]:
    """Return `argv` without the flags of `group` and their values."""
    dropped_names = {flag.name for flag in flags_of(group)}
    kept = []
    is_dropping = False
    for word in argv:
        if word.startswith("--"):
            name, _, _ = word.partition("=")
            is_dropping = name in dropped_names
        if not is_dropping:
            kept.append(word)
    return kept


def _repeated_list_problems(
    arguments: Sequence[Argument], flags: Mapping[str, Flag]
) -> Iterator[str]:
    """Refuse `--input a --input b`. It may mean both, so the second must not replace the first."""
    first_by_file_and_name: dict[tuple[str | None, str], Argument] = {}
    for argument in arguments:
        first = first_by_file_and_name.setdefault((argument.file, argument.name), argument)
        is_list = argument.name in flags and flags[argument.name].is_list
        if is_list and first.words != argument.words:
            yield f"{first} and {argument} repeat a flag; give it once, with all of its values"


# Reading the arguments


def _read_arguments(argv: Sequence[str], problems: list[str]) -> list[Argument]:
    """Return the arguments of each config file and then of the command line. Later ones win."""
    from_files: list[Argument] = []
    from_command_line: list[Argument] = []
    for argument in _split_command_line(argv, problems):
        if argument.name == CONFIG_FLAG:
            from_files += _read_config_file(argument.words, problems)
        else:
            from_command_line.append(argument)
    return from_files + from_command_line


def _split_command_line(argv: Sequence[str], problems: list[str]) -> list[Argument]:
    """Start an argument at each word that begins with `--`, and give it the words after it."""
    names_and_words: list[tuple[str, list[str]]] = []
    words: list[str] | None = None
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            words = [value] if equals else []
            names_and_words.append((name, words))
        elif words is not None:
            words.append(word)
        else:
            problems.append(f"{word!r} belongs to no flag; flags start with --")
    return [Argument(name, tuple(words)) for name, words in names_and_words]


def _read_config_file(words: Sequence[str], problems: list[str]) -> list[Argument]:
    """Return the arguments in the file that the `words` after `--config` name."""
    if len(words) != 1:
        problems.append("--config takes one file; repeat the flag for several")
        return []
    try:
        file = expand_path(words[0])
        return _table_arguments(read_toml(file, "config file"), file, problems)
    except ValueError as error:
        problems.append(f"--config {words[0]}: {error}")
    except UserError as error:
        problems.append(str(error))
    return []


def _table_arguments(table: Mapping[str, Any], file: str, problems: list[str]) -> list[Argument]:
    """Return an argument for each key in the `table` of a config file."""
    if not table:
        problems.append(f"config file {file} holds no flags; check that it is the right file")
    if len(table) > MAX_CONFIG_KEYS:
        raise UserError(
            f"config file {file} has over {MAX_CONFIG_KEYS:,} keys; is it the right file?"
        )
    arguments = []
    # `hidden-size` and `hidden_size` are different keys for the same flag.
    first_key_by_name: dict[str, str] = {}
    for key, value in table.items():
        name = flag_name(key.removeprefix("--"))
        first_key = first_key_by_name.setdefault(name, key)
        if first_key != key and table[first_key] != value:
            problems.append(f"{first_key} and {key} (in {file}) are one flag; keep the right one")
        items = tuple(value) if isinstance(value, list) else (value,)
        if name == CONFIG_FLAG:
            problems.append(f"{key} (in {file}) names another file; repeat --config instead")
        elif any(isinstance(item, dict | list) for item in items):
            problems.append(f"{key} (in {file}) is nested; give each flag a top-level key")
        elif not items:
            problems.append(f"{key} (in {file}) is an empty list; give it a value, or drop it")
        else:
            arguments.append(Argument(name, tuple(map(_as_word, items)), file, toml_values=items))
    return arguments


def _as_word(toml_value: Any) -> str:
    """Return a TOML value as it would be typed on the command line."""
    return str(toml_value).lower() if isinstance(toml_value, bool) else str(toml_value)


# Suggesting a flag for a mistyped name


def _intended_flag(typed: str, known: Iterable[str]) -> str | None:
    """Return the name in `known` of which `typed` is a misspelling, if there is one.

    Names that look alike often differ in meaning, as --eval-steps does from --eval-iters, and
    --no-swiglu from --swiglu. So a name must have the same words in the same order, up to typos.
    """
    typed_words = _words_of(typed)
    candidates = [name for name in known if _is_misspelling(typed_words, _words_of(name))]
    normalized = "-".join(typed_words)
    return max(candidates, key=lambda name: _similarity(normalized, name), default=None)


def _words_of(name: str) -> list[str]:
    return re.findall(r"[^-_]+", name.lower())


def _is_misspelling(typed_words: list[str], known_words: list[str]) -> bool:
    if "".join(typed_words) == "".join(known_words):
        return True
    return len(typed_words) == len(known_words) and all(map(_is_typo, typed_words, known_words))


def _is_typo(typed: str, known: str) -> bool:
    """Return whether the word `typed` is `known`, abbreviated or with a few wrong letters."""
    # Another first letter or another number makes another word, as in tie/untie and fp32/fp16.
    if typed[0] != known[0] or re.findall(r"\d+", typed) != re.findall(r"\d+", known):
        return False
    shorter, longer = sorted((typed, known), key=len)
    is_abbreviated = len(shorter) >= MIN_ABBREVIATION_LENGTH and longer.startswith(shorter)
    is_shuffled = sorted(typed) == sorted(known)
    return is_abbreviated or is_shuffled or _similarity(typed, known) >= MIN_SIMILARITY


def _similarity(one: str, other: str) -> float:
    return SequenceMatcher(None, one, other).ratio()


# Help


def wants_help(argv: Sequence[str]) -> bool:
    return "--help" in argv or "-h" in argv


def group_title(group: type) -> str:
    """Return the heading of a group in `--help`, which is the first line of its docstring."""
    return (group.__doc__ or group.__name__).splitlines()[0].rstrip(".")


def format_help(usage: str, description: str, groups: Sequence[type]) -> str:
    """Return the text of `--help` for a command that takes the flags of `groups`."""
    lines = [f"usage: {usage}", "", description, "", _help_entry("--config FILE", CONFIG_HELP)]
    for group in groups:
        lines += ["", f"{group_title(group)}:"]
        for flag in flags_of(group):
            default = f" Default: {flag.default_text}." if flag.default_text else ""
            lines.append(_help_entry(flag.syntax, flag.help + default))
    return "\n".join(lines)


def _help_entry(syntax: str, text: str) -> str:
    return f"  {syntax}\n" + textwrap.indent(textwrap.fill(text, HELP_WIDTH), " " * 8)
