"""Finding the raw text or the tokenized shards that a path, a folder or a pattern stands for.

A folder is refused if some of its data is not there to be read, because a download is unfinished
or an archive has not been unpacked.

This module often asks `os.path` instead of `Path`. Where a path may not be looked at, `os.path`
answers no, and `Path` raises an error.
"""
# ruff: noqa: PTH110, PTH112, PTH113

import glob
import json
import os
import re
import shlex
import stat
import tarfile
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, takewhile
from pathlib import Path, PurePath
from typing import NamedTuple

from megasel.data.cache import ENTRY_NAME
from megasel.data.files.names import (
    COMPRESSION_SUFFIXES,
    DATA_SUFFIXES,
    UNFINISHED_DOWNLOAD_SUFFIXES,
    asks_for_held_out_data,
    belong_to_split,
    is_archive,
    is_data,
    is_metadata,
    uncompressed_name,
)
from megasel.data.files.repeats import repeated_shards
from megasel.data.files.streams import STANDARD_INPUT, DamagedStream, Input, Pipe, decompressed
from megasel.data.indexed import PAIR_SUFFIXES, pair_paths
from megasel.data.messages import MAX_EXAMPLES, Log, first_few
from megasel.errors import UserError

# --data-cache-path often lies in the data's folder, and its files must not be taken for data.
CACHE_FILE = re.compile(rf"{ENTRY_NAME.pattern}(\.lock|\.partial-.*)?")
# A tar archive has no table of contents. Without a limit, each start would read it to its end.
TAR_BYTES_TO_CHECK = 1 << 28


def is_pattern(name: str) -> bool:
    """Return whether the name has wildcards, and no file is really called that."""
    return glob.escape(name) != name and not os.path.lexists(name)


def is_folder_or_pattern(name: str) -> bool:
    return name != STANDARD_INPUT and (os.path.isdir(name) or is_pattern(name))


def find_text_files(names: Sequence[str], log: Log) -> list[Input]:
    """Return the named inputs in order, with the files of a folder or pattern sorted by path."""
    files: list[Input] = []
    for name in names:
        if is_folder_or_pattern(name):
            files += Listing(name).text_files(log)
        else:
            files.append(_file_or_pipe(name))
    log_empty_files(files, log)
    return files


def log_empty_files(files: Sequence[Input], log: Log) -> None:
    paths = [file for file in files if isinstance(file, Path)]
    empty = [path for path in paths if path.is_file() and not path.stat().st_size]
    if len(empty) == 1:
        log(f"{empty[0]} is empty")
    elif empty:
        log(f"{empty[0]} is empty, as are {len(empty) - 1} more")


def _file_or_pipe(name: str) -> Input:
    if name == STANDARD_INPUT:
        return Pipe(name)
    if os.path.isfile(name):
        return Path(name)
    if os.path.exists(name) and stat.S_ISFIFO(Path(name).stat().st_mode):
        return Pipe(name)
    raise UserError(f"{name} is not a regular file, a folder or a pipe; check the path")


class Listing:
    """The files under a folder or a pattern, at any depth and sorted by path.

    It gives those that hold data and are not named for another split than `split`.
    """

    def __init__(self, name: str, split: str = "train") -> None:
        self.name = name
        self._split = split
        self._is_pattern = is_pattern(name)
        found = _match_pattern(name) if self._is_pattern else _walk_folder(Path(name))
        self._files = sorted(set(found))
        if self._is_pattern and not self._files:
            raise UserError(f"no file matches {name}; check the path")
        self._shard_files = [path for path in self._files if path.suffix in PAIR_SUFFIXES]
        # The user chose the names down to this folder, so they say nothing about a file's split.
        self._root = _folder_before_wildcards(name) if self._is_pattern else Path(name)
        # Files of data that are left out all the same, by the reason that the notice gives.
        self._left_out: dict[str, list[Path]] = defaultdict(list)

    def shards(self, log: Log) -> list[Path]:
        """Return the prefixes of the .bin/.idx pairs, or none if the listing holds raw text."""
        if texts := self._files_named_as_text():
            self._refuse_shards_beside(texts[0])
            return []
        prefixes = sorted({path.with_suffix("") for path in self._shard_files})
        needed = [path for prefix in prefixes for path in pair_paths(prefix)]
        if missing := [path for path in needed if not os.path.exists(path)]:
            raise UserError(
                f"{self.name} lacks {first_few(missing)}; a shard needs both its .bin and its "
                ".idx, so copy it again, or move the lone file away"
            )
        if prefixes:
            prefixes = self._choose_shards(prefixes)
            self._log_left_out(self._shard_files, log)
        return prefixes

    def text_files(self, log: Log) -> list[Path]:
        """Return the files of raw text, and refuse a listing that has none."""
        files = self._choose_text_files()
        if not files:
            remedy = "it is tokenized already" if self._shard_files else "name the files themselves"
            raise UserError(
                f"{self.name} holds no data in files that end in {', '.join(DATA_SUFFIXES)} (or in "
                f"those and {', '.join(COMPRESSION_SUFFIXES)}); {remedy}"
            )
        self._log_left_out(files, log)
        return files

    def _refuse_shards_beside(self, text_file: Path) -> None:
        """Refuse a listing with both kinds of data.

        Shards that lie only in subfolders are taken to be made from the text, and are ignored.
        """
        indexes = [path for path in self._shard_files if path.suffix == ".idx"]
        if any(self._is_pattern or index.parent == Path(self.name) for index in indexes):
            pattern = self.name if self._is_pattern else f"{Path(glob.escape(self.name))}/*"
            raise UserError(
                f"{self.name} holds both text, such as {text_file}, and tokenized data; give "
                f"the text files, or {shlex.quote(pattern + '.idx')} for all shards, or a "
                f"prefix such as {indexes[0].with_suffix('')}"
            )

    # `EarlierListing` overrides the next three.

    def _files_named_as_text(self) -> list[Path]:
        return [path for path in self._files if is_data(path)]

    def _choose_text_files(self) -> list[Path]:
        files = self._files_named_as_text()
        for path in self._files:
            if path.name == "state.json":
                unlisted = set(_unlisted_arrow_files(path, files))
                files = [file for file in files if file not in unlisted]
        if self._is_pattern and not files and not self._shard_files:
            # The user has asked for files that are not named like data, as with part-* or with
            # */README.txt.
            finished = [
                path for path in self._files if path.suffix not in UNFINISHED_DOWNLOAD_SUFFIXES
            ]
            files = [path for path in finished if not is_metadata(path)] or finished
        return self._keep_to_split(files, archives=filter(is_archive, self._files))

    def _choose_shards(self, prefixes: Sequence[Path]) -> list[Path]:
        kept = self._keep_to_split(prefixes)
        repeats = repeated_shards(kept)
        self._left_out["as repeats of other shards"] += repeats
        return [prefix for prefix in kept if prefix not in repeats]

    def _keep_to_split(self, found: Sequence[Path], archives: Iterable[Path] = ()) -> list[Path]:
        """Return those of `found` that belong to the split, and refuse if it lacks any data.

        Unfinished downloads and archives are judged by their names too, so that those of another
        split do no harm.
        """
        targets = {path: target for path in self._files if (target := _download_target(path))}
        archives = set(archives) - set(found)
        candidates = sorted({*found, *targets.values(), *archives})
        relative_paths = [path.relative_to(self._root) for path in candidates]
        if asks_for_held_out_data(str(Path(self.name).relative_to(self._root))):
            kept = set(candidates)
        else:
            kept = set(compress(candidates, belong_to_split(relative_paths, self._split)))

        for download, target in targets.items():
            if target in kept:
                _refuse_unfinished_download(download, target)
        for archive in sorted(kept & archives):
            _refuse_unless_unpacked(archive, self._files)
        other = "held-out data" if self._split == "train" else "another split"
        self._left_out[f"as named like {other}"] += [path for path in found if path not in kept]
        return [path for path in found if path in kept]

    def _log_left_out(self, taken: Sequence[Path], log: Log) -> None:
        not_data = sorted(set(self._files).difference(taken, *self._left_out.values()))
        for reason, paths in {"for their names": not_data, **self._left_out}.items():
            if not paths:
                continue
            names = paths if self._is_pattern else [path.relative_to(self.name) for path in paths]
            log(
                f"left out {len(paths)} of the files in {self.name} {reason} "
                f"({first_few(names, MAX_EXAMPLES)}); name them to include them"
            )


def _folder_before_wildcards(pattern: str) -> Path:
    return Path(*takewhile(lambda part: glob.escape(part) == part, Path(pattern).parts))


def _match_pattern(pattern: str) -> Iterator[Path]:
    """Yield the files of a pattern, which may match files, folders, or the prefixes of shards."""
    for suffix in ("", *PAIR_SUFFIXES):
        # Path.glob takes no absolute pattern.
        for name in glob.glob(pattern + suffix, recursive=True):  # noqa: PTH207
            path = Path(name)
            if any(map(CACHE_FILE.fullmatch, path.parts)):
                continue
            if os.path.isdir(path):
                yield from _walk_folder(path)
            else:
                yield path


def _walk_folder(root: Path) -> Iterator[Path]:
    """Yield all files under `root`, following links, but no hidden files and none of the cache."""

    def refuse(error: OSError) -> None:
        raise UserError(f"cannot list {error.filename}: {error.strerror}; check its permissions")

    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        if _is_endless_link(Path(folder), root):
            raise UserError(f"{folder} leads to a folder that is read already; remove the link")
        subfolders[:] = filter(_is_listed, subfolders)
        for name in filter(_is_listed, names):
            yield Path(folder, name)


def _is_endless_link(folder: Path, root: Path) -> bool:
    """Return whether `folder` links to a folder above it. A link sideways only repeats files."""
    if folder == root or not folder.is_symlink():
        return False
    walked = [parent for parent in folder.parents if parent.is_relative_to(root)]
    return any(parent.resolve().is_relative_to(folder.resolve()) for parent in walked)


def _is_listed(name: str) -> bool:
    return not name.startswith(".") and not CACHE_FILE.fullmatch(name)


def _download_target(path: Path) -> Path | None:
    """Return the data file that `path` will become, if it is an unfinished download of one."""
    if path.suffix.lower() not in UNFINISHED_DOWNLOAD_SUFFIXES:
        return None
    target = path.with_suffix("")
    return target if is_data(target) or target.suffix in PAIR_SUFFIXES else None


def _refuse_unfinished_download(download: Path, target: Path) -> None:
    """Refuse the download, unless it is only left over beside a finished `target`."""
    # Firefox reserves the target's name with an empty file, and aria2 writes to the target itself.
    target_has_data = os.path.isfile(target) and target.stat().st_size > 0
    if not target_has_data or download.suffix == ".aria2":
        raise UserError(
            f"{download} shows that the download of {target.name} is unfinished; finish it, or "
            "move what there is of it away"
        )


def _refuse_unless_unpacked(archive: Path, files: Sequence[Path]) -> None:
    """Refuse an archive unless all its data also lies unpacked among `files`."""
    try:
        missing = _first_missing_member(archive, files)
    except (OSError, tarfile.TarError, zipfile.BadZipFile, DamagedStream):
        # The archive is of a kind that cannot be listed here.
        missing = None if _has_unpacked_namesake(archive, files) else "what it holds"
    if missing:
        raise UserError(
            f"{archive} is an archive, which megasel does not open, and {missing} is not "
            "unpacked in full beside it; unpack it, or move it away"
        )


def _first_missing_member(archive: Path, files: Sequence[Path]) -> str | None:
    """Return a data file of the archive that no file in `files` equals in name and size."""
    present = {(path.name, path.stat().st_size) for path in files if path.exists()}
    for member in _list_archive(archive):
        is_hidden = any(part.startswith(".") for part in member.path.parts)
        is_present = (member.path.name, member.size) in present
        if is_data(member.path) and not is_hidden and not is_present:
            return str(member.path)
    return None


def _has_unpacked_namesake(archive: Path, files: Sequence[Path]) -> bool:
    """Return whether a file or folder has the archive's name, as its contents usually have."""
    stem = uncompressed_name(archive).with_suffix("")
    for path in files:
        names = (uncompressed_name(path), path.with_suffix(""), *path.parents)
        if path != archive and stem in names:
            return True
    return False


class _ArchiveMember(NamedTuple):
    path: PurePath
    size: int


def _list_archive(archive: Path) -> list[_ArchiveMember]:
    """Return the files of a zip archive, or those near the start of a tar archive."""
    members = []
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                members.append(_ArchiveMember(PurePath(entry.filename), entry.file_size))
        return members
    with (
        archive.open("rb") as file,
        decompressed(file, archive.name) as plain,
        tarfile.open(fileobj=plain, mode="r|") as tar,
    ):
        for member in tar:
            if member.isfile():
                members.append(_ArchiveMember(PurePath(member.name), member.size))
            if member.offset_data + member.size > TAR_BYTES_TO_CHECK:
                break
    return members


def _unlisted_arrow_files(state_file: Path, files: Sequence[Path]) -> list[Path]:
    """Return the Arrow files beside the state.json of `save_to_disk` that it does not list.

    A file that it lists must be there.
    """
    folder = state_file.parent
    try:
        entries = json.loads(state_file.read_bytes())["_data_files"]
        listed = {folder / entry["filename"] for entry in entries}
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return []  # Another program wrote a file of that name.
    if missing := sorted(path for path in listed if not os.path.exists(path)):
        raise UserError(
            f"{state_file} lists the Arrow file {missing[0]}, which is missing; copy it again"
        )
    arrow_files = [path for path in files if path.parent == folder and path.suffix == ".arrow"]
    return [path for path in arrow_files if path not in listed]
