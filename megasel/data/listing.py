"""Finding the raw text or the tokenized shards that a path, a folder or a pattern stands for."""

import glob
import os
import re
import shlex
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from megasel.data.cache import ENTRY_NAME, Log
from megasel.data.indexed import PAIR_SUFFIXES, pair_paths
from megasel.data.streams import STANDARD_INPUT, Input, Pipe
from megasel.data.textfiles import (
    JSON_SUFFIXES,
    MAX_EXAMPLES,
    PARQUET_SUFFIX,
    TEXT_SUFFIXES,
    first_few,
    format_suffix,
)
from megasel.errors import UserError

SUFFIXES = (*TEXT_SUFFIXES, *JSON_SUFFIXES, PARQUET_SUFFIX)
HUB_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
# What lies beside a packed corpus: its notes, its tokenizer, and the notes in Megatron's cache.
SIDE_FILE = re.compile(
    r"(readme|licen[cs]e|merges|.*dataset-\w+-description)\.te?xt"
    r"|(metadata|config|vocab|tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json",
    re.IGNORECASE,
)
# --data-cache-path often lies in the data's folder.
CACHE_FILE = re.compile(rf"{ENTRY_NAME.pattern}(\.lock|\.partial-.*)?")
HELD_OUT = re.compile(r"(^|[/_.-])(test|validation)[/_.-]")


def is_pattern(name: str) -> bool:
    return glob.escape(name) != name and not os.path.lexists(name)


def is_listing(name: str) -> bool:
    # Path.is_dir raises where os.path says no.
    return name != STANDARD_INPUT and (os.path.isdir(name) or is_pattern(name))  # noqa: PTH112


def find_text_files(names: Sequence[str], log: Log) -> list[Input]:
    """The named files in the given order, with those of a folder or pattern in order of path."""
    files: list[Input] = []
    for name in names:
        files += Listing(name).text_files(log) if is_listing(name) else [_one_input(name)]
    note_empty(files, log)
    return files


def note_empty(files: Sequence[Input], log: Log) -> None:
    paths = (path for path in files if isinstance(path, Path))
    if empty := [path for path in paths if path.is_file() and not path.stat().st_size]:
        log(f"{empty[0]} is empty" + f", as are {len(empty) - 1} more" * (len(empty) > 1))


def _one_input(name: str) -> Input:
    if name == STANDARD_INPUT:
        return Pipe(name)
    if os.path.isfile(name):  # noqa: PTH113
        return Path(name)
    if os.path.exists(name) and stat.S_ISFIFO(Path(name).stat().st_mode):  # noqa: PTH110
        return Pipe(name)
    raise UserError(f"{name} is not a regular file, a folder or a pipe; check the path")


class Listing:
    """The files under a folder or a pattern, at any depth and sorted by path."""

    def __init__(self, name: str) -> None:
        self.name, self._is_pattern = name, is_pattern(name)
        self._files = sorted(set(_matches(name) if self._is_pattern else _walk(Path(name))))
        if self._is_pattern and not self._files:
            raise UserError(f"no file matches {name}; check the path")
        # zstd keeps the file that it packs, and reading both would repeat the text.
        repeated = {Path(f"{path}.zst") for path in self._files}
        self._texts = [
            path
            for path in self._files
            if format_suffix(path) in SUFFIXES
            and path.name not in HUB_METADATA
            and path not in repeated
        ]
        self._halves = [path for path in self._files if path.suffix in PAIR_SUFFIXES]

    def shards(self, log: Log) -> list[Path]:
        """The prefixes of the .bin/.idx pairs; none if the listing stands for raw text."""
        prefixes = sorted({path.with_suffix("") for path in self._halves})
        if texts := _without_side_files(self._texts):
            # Tokens in a folder beneath the text are taken to be made from it.
            indexes = [path for path in self._halves if path.suffix == ".idx"]
            if any(self._is_pattern or path.parent == Path(self.name) for path in indexes):
                start = self.name if self._is_pattern else f"{Path(glob.escape(self.name))}/*"
                raise UserError(
                    f"{self.name} holds both text, such as {texts[0]}, and tokenized data; give "
                    f"the text files, or {shlex.quote(start + '.idx')} for all shards, or a "
                    f"prefix such as {indexes[0].with_suffix('')}"
                )
            return []
        pairs = (path for prefix in prefixes for path in pair_paths(prefix))
        if missing := [path for path in pairs if not os.path.exists(path)]:  # noqa: PTH110
            raise UserError(
                f"{self.name} lacks {first_few(missing)}; a shard needs both its .bin and its "
                ".idx, so copy it again, or move the lone file away"
            )
        if prefixes:
            self._note_others(self._halves, log)
        return prefixes

    def text_files(self, log: Log) -> list[Path]:
        files = self._texts
        if any(path.suffix.lower() in (PARQUET_SUFFIX, ".zst") for path in files):
            files = _without_side_files(files)
        if self._is_pattern and not (files or self._halves):
            files = self._files  # Such as part-*, whose files have no ending.
        if not files:
            remedy = "it is tokenized already" if self._halves else "name the files themselves"
            raise UserError(
                f"{self.name} holds no file that ends in {', '.join(SUFFIXES)} (or in those and "
                f".gz or .zst); {remedy}"
            )
        self._note_others(files, log)
        held_out = [path for path in files if HELD_OUT.search(self._shown(path))]
        if not self._is_pattern and 0 < len(held_out) < len(files):
            log(
                f"{self.name} is read whole, also {first_few(list(map(self._shown, held_out)))}; "
                "to keep a split out, give a pattern such as 'data/train-*'"
            )
        return files

    def _note_others(self, taken: Sequence[Path], log: Log) -> None:
        if others := sorted(set(self._files) - set(taken)):
            shown = first_few(list(map(self._shown, others)), MAX_EXAMPLES)
            log(
                f"left out {len(others)} of the files in {self.name} for their names ({shown}); "
                "name them to include them"
            )

    def _shown(self, path: Path) -> str:
        return str(path if self._is_pattern else path.relative_to(self.name))


def _without_side_files(files: Sequence[Path]) -> list[Path]:
    return [path for path in files if not SIDE_FILE.fullmatch(path.name)]


def _matches(pattern: str) -> Iterator[Path]:
    """A pattern may match files, folders, or the prefixes of pairs."""
    for suffix in ("", *PAIR_SUFFIXES):
        for name in glob.glob(pattern + suffix, recursive=True):  # noqa: PTH207 (may be absolute)
            path = Path(name)
            if not any(map(CACHE_FILE.fullmatch, path.parts)):
                yield from _walk(path) if os.path.isdir(path) else [path]  # noqa: PTH112


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise UserError(f"cannot list {error.filename}: {error.strerror}; check its permissions")

    visited = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if Path(parent).resolve() in visited:
            raise UserError(f"{parent} leads to a folder that is read already; remove the link")
        visited.add(Path(parent).resolve())
        folders[:] = filter(_is_listed, folders)
        yield from (Path(parent, name) for name in filter(_is_listed, names))


def _is_listed(name: str) -> bool:
    return not name.startswith(".") and not CACHE_FILE.fullmatch(name)
