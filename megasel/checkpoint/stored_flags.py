"""The flags in a checkpoint: writing them as JSON, and reading them by a command line's rules."""

import dataclasses
import json
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from megasel.config.checkpoint import CheckpointConfig
from megasel.config.data import DataConfig, TokenizerConfig
from megasel.config.flag import Flag, flags_of
from megasel.config.run import Config, config_groups
from megasel.config.training import LossConfig, OptimizerConfig, PrecisionConfig, RunConfig

# The model has a record of its own in the manifest, and the exit flags concern only one job.
UNSTORED_GROUPS = ("model", "exit")
# A later job may compute with these groups' flags, so they are checked as they are read. The other
# groups' flags are only compared with that job's own.
CHECKED_GROUPS = (
    RunConfig,
    OptimizerConfig,
    LossConfig,
    PrecisionConfig,
    DataConfig,
    TokenizerConfig,
    CheckpointConfig,
)


def flags_as_stored(config: Config) -> dict[str, Any]:
    """Return the flags by field name, as they would come back from a checkpoint's JSON."""
    flags = {}
    for group in config_groups():
        if group not in UNSTORED_GROUPS:
            flags.update(dataclasses.asdict(getattr(config, group)))
    return json.loads(json.dumps(flags))


def with_defaults(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored flags, with defaults for the flags that are newer than the checkpoint."""
    return {**flags_as_stored(Config()), **stored}


def parse_stored_flags(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags of `CHECKED_GROUPS`, with the types that JSON has lost.

    The flags must have passed `stored_flag_problems`.
    """
    values = {}
    for group in CHECKED_GROUPS:
        for flag in flags_of(group):
            if flag.field in stored:
                values[flag.field] = _parse_value(flag, stored[flag.field])
    return values


def stored_flag_problems(group: type, stored: Mapping[str, Any], key: str) -> Iterator[str]:
    """Yield a message for each value that no command line could have given to a flag of `group`.

    `key` is the name of `stored` in the manifest.
    """
    for flag in flags_of(group):
        if flag.field not in stored:
            continue
        try:
            _parse_value(flag, stored[flag.field])
        except ValueError as error:
            shown = reprlib.repr(stored[flag.field])
            yield f"{key}.{flag.field} is {shown}, but {flag.name} {error}"


def words_of(value: Any) -> list[str]:
    """Return the words that a user would type for this value. Inner lists are joined by colons."""
    if not isinstance(value, list | tuple):
        return [str(value)]
    return [":".join(words_of(item)) for item in value]


def _parse_value(flag: Flag, stored: Any) -> Any:
    """Return the flag's value for a stored one, or raise ValueError."""
    if stored is None and flag.default is None:
        return None
    if stored == [] and flag.is_list:
        return ()
    words = words_of(stored)
    # A stored path is taken as it is, because its ~ was expanded when it was typed.
    if not flag.is_path:
        value = flag.convert(words)
    elif flag.is_list:
        value = tuple(words)
    else:
        value = words[0] if words else ""
    if json.loads(json.dumps(value)) != stored:
        raise ValueError(f"has another type: {flag.syntax}")
    return value
