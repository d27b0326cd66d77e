"""The words of each blend, from its flag or from one of Megatron's files of data arguments."""

import json

from megasel.config.data import SPLIT_NAMES, DataConfig, parse_blend
from megasel.config.flag import expand_path
from megasel.config.textfile import read_settings_text
from megasel.errors import UserError

PER_SPLIT_EXAMPLE = '{"train": "0.7 web 0.3 books", "valid": ["held_out"], "test": null}'


def blend_words(data: DataConfig) -> dict[str, tuple[str, ...]]:
    """Under --data-path, --train-data-path and so on, whichever flag gave them."""
    if path := data.data_args_path:
        text = read_settings_text(path, "--data-args-path")
        return {"--data-path": _checked(text.split(), f"--data-args-path {path}")}
    if path := data.per_split_data_args_path:
        return _per_split_words(path)
    return data.paths_by_flag


def _per_split_words(path: str) -> dict[str, tuple[str, ...]]:
    text = read_settings_text(path, "--per-split-data-args-path")
    named, remedy = f"--per-split-data-args-path {path}", f"write it like {PER_SPLIT_EXAMPLE}"
    try:
        blends = json.loads(text, parse_int=str, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{named} is not valid JSON ({error}); {remedy}") from None
    if not isinstance(blends, dict) or not blends.get("train"):
        raise UserError(f'{named} has no "train" data; {remedy}')
    found = {}
    for split, value in blends.items():
        if split not in SPLIT_NAMES:
            raise UserError(f"{named} has the unknown split {split!r}; {remedy}")
        words = value.split() if isinstance(value, str) else [] if value is None else value
        if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
            raise UserError(f'{named}: "{split}" is not a string or a list of them; {remedy}')
        if words or split == "train":
            found[f"--{split}-data-path"] = _checked(words, f'{named}, "{split}"')
    return found


def _checked(words: list[str], named: str) -> tuple[str, ...]:
    words = [word.strip() for word in words]
    if not words or not all(words):
        raise UserError(f"{named} lacks a path; write it as for --data-path: 0.7 web 0.3 books")
    try:
        parse_blend(words)
        return tuple(map(expand_path, words))
    except ValueError as error:
        raise UserError(f"{named}: {error}") from None
