"""Translating, ignoring and refusing the flags of Megatron-LM that are not megasel's own.

megatron.toml lists these flags, and says what happens to each. It writes a flag in one of three
ways: `--name` is a switch, `--name=` takes a value, and `--name=value` has that value.
"""

import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from importlib.resources import files
from typing import NamedTuple

from megasel.config.flag import SWITCH_PROBLEM
from megasel.config.parser import Argument, contains_mistyped_flag


@dataclass(frozen=True)
class Ignored:
    """Flags that megasel ignores for the same reason."""

    reason: str
    flags: str
    # Whether the user is told the reason, because something will be missing or needs action.
    notice: bool = False


@dataclass(frozen=True)
class Refusal:
    """Flags that ask for the same feature, which megasel lacks."""

    feature: str
    remedy: str
    flags: str
    # Whether a dense model ignores the flags, as it does in Megatron.
    only_with_experts: bool = False

    def message(self, argument: Argument) -> str:
        return f"{argument}: megasel does not support {self.feature}; {self.remedy}"


def after_equals(flags: str) -> dict[str, str | None]:
    """Map each flag in the table's notation to the text after its `=`, or to None without one.

    For example, `--a --b= --c=1` gives `{"--a": None, "--b": "", "--c": "1"}`.
    """
    values: dict[str, str | None] = {}
    for word in flags.split():
        name, equals, value = word.partition("=")
        values[name] = value if equals else None
    return values


_TABLE = tomllib.loads(files(__package__).joinpath("megatron.toml").read_text("utf-8"))
SPELLINGS: dict[str, str] = _TABLE["spellings"]
IGNORED = tuple(Ignored(**group) for group in _TABLE["ignored"])
REFUSED = tuple(Refusal(**group) for group in _TABLE["refused"])
# What to tell a user who gives one of these names from other trainers.
ADVICE = {name: text for names, text in _TABLE["advice"].items() for name in names.split()}

_IGNORED_BY_NAME = {name: group for group in IGNORED for name in after_equals(group.flags)}
_REFUSED_BY_NAME = {name: group for group in REFUSED for name in after_equals(group.flags)}
_REFUSED_WITH_EXPERTS = {
    name for name, group in _REFUSED_BY_NAME.items() if group.only_with_experts
}
_REFUSED_PATTERNS = [name for name in _REFUSED_BY_NAME if "*" in name]
# For each older spelling, the flags of megasel that it stands for.
_TRANSLATIONS = {old.rstrip("="): after_equals(new) for old, new in SPELLINGS.items()}
RESPELLED_NAMES = tuple(_TRANSLATIONS)
# The text after the `=` of every flag in the table.
_LISTED_VALUES = after_equals(" ".join([*SPELLINGS, *(each.flags for each in IGNORED + REFUSED)]))
# T5's flags, each with the GPT's flag that must come with it. If T5's flag alone were ignored,
# megasel would silently train with its own default, where Megatron would stop.
_DECODER_FLAGS = {"--decoder-num-layers": "--num-layers", "--decoder-seq-length": "--seq-length"}


def _is_switch(name: str) -> bool:
    return _LISTED_VALUES[name] is None


def _normalized(words: Sequence[str]) -> str | float:
    """Return a form of a value in which `1` equals `1.0`, and a bare switch equals `true`."""
    text = " ".join(words).lower() or "true"
    try:
        return float(text)
    except ValueError:
        return text


# Older spellings


def respelled(arguments: list[Argument], problems: list[str]) -> list[Argument]:
    """Return the arguments with older spellings translated, and add any mistakes to `problems`."""
    last_by_name = {argument.name: argument for argument in arguments}
    translated: list[Argument] = []
    for argument in arguments:
        if argument.name not in _TRANSLATIONS:
            translated.append(argument)
        elif argument is last_by_name[argument.name]:
            translated += _translate(argument, problems)
    problems += _disagreements(translated)
    return translated


def _translate(old: Argument, problems: list[str]) -> Iterator[Argument]:
    """Yield the arguments that an older spelling stands for. A switch that is off has none."""
    if _is_switch(old.name):
        setting = _normalized(old.words)
        if setting not in ("true", "false"):
            problems.append(f"{old}: {SWITCH_PROBLEM}")
        if setting != "true":
            return
    for name, value in _TRANSLATIONS[old.name].items():
        if value is None:
            yield Argument(name, (), old.file, typed=old)
        elif value == "":
            yield replace(old, name=name, typed=old)
        else:
            yield Argument(name, (value,), old.file, typed=old)


def _disagreements(arguments: list[Argument]) -> Iterator[str]:
    """Refuse two spellings of one flag with different values, in one file or command line.

    The same spelling may be repeated with another value, and then the last one counts.
    """
    last_of_each_spelling = {}
    for argument in arguments:
        spelling = (argument.typed or argument).name
        last_of_each_spelling[argument.file, argument.name, spelling] = argument
    first_by_file_and_name: dict[tuple[str | None, str], Argument] = {}
    for argument in last_of_each_spelling.values():
        first = first_by_file_and_name.setdefault((argument.file, argument.name), argument)
        if first is not argument and _normalized(first.words) != _normalized(argument.words):
            yield f"{first} and {argument} disagree about {argument.name}; keep the right one"


# Ignored and refused flags


class SortedArguments(NamedTuple):
    """The arguments that are left for megasel's parser, and the ignored ones."""

    own: list[Argument]
    ignored: list[Argument]


def sort_arguments(arguments: list[Argument], problems: list[str]) -> SortedArguments:
    """Take the ignored and the refused flags out of `arguments`. Refusals go to `problems`.

    A checkpoint may yet give the model experts. The flags that are refused only then count as
    ignored here, and are left to `refusals_with_experts`.
    """
    own = []
    ignored = []
    for argument in arguments:
        if argument.name in _IGNORED_BY_NAME or argument.name in _REFUSED_WITH_EXPERTS:
            ignored.append(argument)
            if _has_stray_words(argument):
                problems.append(f"{argument}: these words belong to no flag; flags start with --")
            continue
        refusal = find_refusal(argument.name)
        if refusal is None:
            own.append(argument)
        elif _has_harmless_value(argument):
            ignored.append(argument)
        else:
            problems.append(refusal.message(argument))
    problems += _missing_companion_problems(arguments)
    return SortedArguments(own, ignored)


def refusals_with_experts(ignored: Sequence[Argument]) -> Iterator[str]:
    """Refuse those of the `ignored` arguments that would change a model with experts."""
    for argument in ignored:
        if argument.name in _REFUSED_WITH_EXPERTS and not _has_harmless_value(argument):
            yield _REFUSED_BY_NAME[argument.name].message(argument)


def find_refusal(name: str) -> Refusal | None:
    """Return the refusal that lists the flag `name`, or else the first with a pattern for it."""
    name = name.replace("_", "-")
    if name in _REFUSED_BY_NAME:
        return _REFUSED_BY_NAME[name]
    for pattern in _REFUSED_PATTERNS:
        if fnmatchcase(name, pattern):
            return _REFUSED_BY_NAME[pattern]
    return None


def ignored_notice(names: Sequence[str]) -> str:
    """Return the notice for ignored flags, with a line for each reason that a user should know."""
    names_by_reason: dict[str, list[str]] = {}
    for name in names:
        group = _IGNORED_BY_NAME.get(name)
        reason = group.reason if group and group.notice else "they would change no result"
        names_by_reason.setdefault(reason, []).append(name)
    lines = [f"ignoring {', '.join(flags)}: {reason}" for reason, flags in names_by_reason.items()]
    return "\n  ".join(lines)


def _has_harmless_value(refused: Argument) -> bool:
    """Return whether a refused flag asks for what megasel does anyway, as `--fim-rate 0` does."""
    # Where the table lists no values, `false` is harmless, since it turns a switch off.
    harmless = (_LISTED_VALUES.get(refused.name) or "false").split("|")
    return _normalized(refused.words) in [_normalized([value]) for value in harmless]


def _has_stray_words(ignored: Argument) -> bool:
    """Return whether ignoring a flag would swallow other words, such as a mistyped `-lr 1e-5`."""
    if _is_switch(ignored.name):
        return _normalized(ignored.words) not in ("true", "false")
    return contains_mistyped_flag(ignored.words)


def _missing_companion_problems(arguments: list[Argument]) -> Iterator[str]:
    """Refuse flags that can be ignored only beside another flag that says the same."""
    given = {argument.name: _normalized(argument.words) for argument in arguments}
    for decoder_flag, gpt_flag in _DECODER_FLAGS.items():
        if decoder_flag in given and gpt_flag not in given:
            yield f"{decoder_flag} is for a model that also has an encoder; a GPT takes {gpt_flag}"
    has_learned_positions = given.get("--position-embedding-type") in (None, "learned_absolute")
    if given.get("--no-position-embedding") == "true" and has_learned_positions:
        yield (
            "--no-position-embedding needs --position-embedding-type rope; for a model with no "
            "positions at all, add --no-rope-freq 1 to that"
        )
