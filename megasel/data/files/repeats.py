"""Finding files that repeat others: links, copies, twins, and the same data in other formats.

Twins are files whose names differ only in compression, such as a.jsonl and a.jsonl.zst.
"""

import filecmp
import hashlib
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from megasel.data.files.documents import DocumentReader
from megasel.data.files.names import DATA_SUFFIXES, format_suffix, uncompressed_name
from megasel.data.files.streams import BUFFER_BYTES, DamagedStream, Input, decompressed
from megasel.data.indexed import pair_paths
from megasel.data.messages import MAX_EXAMPLES, Log, first_few
from megasel.errors import UserError

# To find the same data in another order, the start of one file is looked for in the other. A start
# that is shorter than the minimum could be there by chance.
MAX_PROBE_CHARS = 200
MIN_PROBE_CHARS = 20

# For each file that is left out, the file that holds all of its data.
Repeats = dict[Path, Path]


def file_identities(path: Path, with_twins: bool = False) -> list[Hashable]:
    """Return keys that a file shares with its links. `with_twins` adds those of its twins."""
    identities: list[Hashable] = []
    with suppress(OSError):  # Whatever reads the file will say what is wrong with it.
        status = path.stat()
        identities.append((status.st_dev, status.st_ino))
        if with_twins:
            identities += [uncompressed_name(path.resolve()), _twin_name(path)]
    return identities


def _groups_sharing(paths: Iterable[Path], key: Callable[[Path], Hashable]) -> list[list[Path]]:
    """Return the groups of two or more paths with the same key. The key None matches no other."""
    by_key = defaultdict(list)
    for path in paths:
        by_key[key(path)].append(path)
    return [group for value, group in by_key.items() if value is not None and len(group) > 1]


# Tokenized shards.


def repeated_shards(prefixes: Sequence[Path]) -> list[Path]:
    """Return the shards that are links to an earlier one, or copies of it."""
    repeats = set()
    try:
        # Two cheap comparisons come first, so that few shards are read whole.
        for same_size in _groups_sharing(prefixes, _size_of_shard):
            for same_ends in _groups_sharing(same_size, _digest_of_shard_ends):
                for first, later in combinations(same_ends, 2):
                    if _is_same_shard(first, later):
                        repeats.add(later)
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}; check the path") from None
    return sorted(repeats)


def _size_of_shard(prefix: Path) -> int:
    return pair_paths(prefix).bin.stat().st_size


def _digest_of_shard_ends(prefix: Path) -> bytes:
    with pair_paths(prefix).bin.open("rb") as file:
        start = file.read(BUFFER_BYTES)
        file.seek(max(0, _size_of_shard(prefix) - BUFFER_BYTES))
        return hashlib.sha256(start + file.read()).digest()


def _is_same_shard(one: Path, other: Path) -> bool:
    file_pairs = zip(pair_paths(one), pair_paths(other), strict=True)
    return all(a.samefile(b) or filecmp.cmp(a, b, shallow=False) for a, b in file_pairs)


# Raw text.


def without_repeats(reader: DocumentReader, log: Log) -> DocumentReader:
    """Return a reader without the files whose documents another file holds too."""
    files = _without_links(reader.files)
    repeats = _find_repeats(reader, [file for file in files if isinstance(file, Path)])
    kept = [file for file in files if file not in repeats]
    notes = [f"{path} is in {holder}" for path, holder in repeats.items()]
    if len(files) < len(reader.files):
        notes.append("a file is named twice, or is a link to another")
    if notes:
        count = len(reader.files) - len(kept)
        log(f"left out {count} of the files as repeats ({first_few(notes, MAX_EXAMPLES)})")
    return replace(reader, files=kept)


def _without_links(files: Sequence[Input]) -> list[Input]:
    """Keep only the first name of each file."""
    first_names: dict[Hashable, Input] = {}
    for file in files:
        identities = file_identities(file) if isinstance(file, Path) else []
        first_names.setdefault(identities[0] if identities else file, file)
    return list(first_names.values())


def _find_repeats(reader: DocumentReader, paths: Sequence[Path]) -> Repeats:
    repeats: Repeats = {}

    def remaining() -> list[Path]:
        return [path for path in paths if path not in repeats]

    for twins in _groups_sharing(remaining(), _twin_name):
        repeats |= _repeated_twins(twins)
    if len(remaining()) < 2:
        return repeats

    # For each file that is the start of a longer one, that longer file.
    continued_by: dict[Path, Path] = {}
    for same_start in _groups_sharing(remaining(), partial(_digest_of_first_document, reader)):
        copies, distinct = _find_copies(reader, same_start)
        repeats |= copies
        continued_by |= _find_continued_files(reader, distinct)
    # A file that starts with all of another may have been joined from several.
    for joined in sorted(set(continued_by.values()) - continued_by.keys()):
        if joined not in repeats:
            others = [path for path in remaining() if path != joined]
            repeats |= _find_parts_of(reader, joined, others)
    for namesakes in _groups_sharing(remaining(), _name_without_format):
        _refuse_overlap(reader, namesakes)
    return repeats


def _twin_name(path: Path) -> Hashable:
    return uncompressed_name(path.parent.resolve() / path.name)


def _name_without_format(path: Path) -> Hashable:
    if format_suffix(path) not in DATA_SUFFIXES:
        return None
    return path.parent.resolve(), uncompressed_name(path).stem


def _repeated_twins(twins: Sequence[Path]) -> Repeats:
    """Keep the longest twin, since interrupted (de)compression leaves only the data's start."""
    longest = twins[0]
    for twin in twins[1:]:
        try:
            longest = _longer_twin(longest, twin)
        except OSError as error:
            raise UserError(f"cannot read {error.filename}: {error.strerror}; check it") from None
    return {twin: longest for twin in twins if twin != longest}


def _longer_twin(one: Path, other: Path) -> Path:
    """Return the twin with more data, and refuse twins if neither is a prefix of the other."""
    with closing(_BlockReader(one)) as first, closing(_BlockReader(other)) as second:
        while True:
            first_block = first.read()
            second_block = second.read()
            if not (first_block.startswith(second_block) or second_block.startswith(first_block)):
                raise UserError(
                    f"{one} and {other} are named as one file, but hold different data; move "
                    "the outdated one away, or rename one if both are to be read"
                )
            if len(first_block) != len(second_block):
                return one if len(first_block) > len(second_block) else other
            if not first_block:
                return other if first.is_damaged else one


class _BlockReader:
    """Reads a file's decompressed bytes in blocks of one size, up to its end or any damage."""

    def __init__(self, path: Path) -> None:
        self.is_damaged = False
        self._chunks = self._read_chunks(path)
        self._buffer = b""

    def read(self) -> bytes:
        while len(self._buffer) < BUFFER_BYTES:
            chunk = next(self._chunks, b"")
            if not chunk:
                break
            self._buffer += chunk
        block = self._buffer[:BUFFER_BYTES]
        self._buffer = self._buffer[BUFFER_BYTES:]
        return block

    def close(self) -> None:
        self._chunks.close()

    def _read_chunks(self, path: Path) -> Generator[bytes, None, None]:
        try:
            with path.open("rb") as file, decompressed(file, path.name) as plain:
                while chunk := plain.read(BUFFER_BYTES):
                    yield chunk
        except DamagedStream:
            self.is_damaged = True


def _documents(reader: DocumentReader, path: Path) -> Iterator[str]:
    """Yield the documents of one file that are not empty, each with all its keys in one string."""
    for pieces in replace(reader, files=[path]).read():
        if any(piece.text for piece in pieces):
            yield "\0".join(piece.text for piece in pieces)


def _running_digests(reader: DocumentReader, path: Path) -> Iterator[bytes]:
    """Yield, after each document, a digest of all documents so far."""
    digest = hashlib.sha256()
    for text in _documents(reader, path):
        digest.update(f"{len(text)} {text}".encode())
        yield digest.digest()


def _digest_of_first_document(reader: DocumentReader, path: Path) -> bytes | None:
    return next(_running_digests(reader, path), None)


def _digest_of_all_documents(reader: DocumentReader, path: Path) -> bytes:
    last = b""
    for digest in _running_digests(reader, path):
        last = digest
    return last


def _find_copies(
    reader: DocumentReader, paths: Sequence[Path]
) -> tuple[Repeats, dict[bytes, Path]]:
    """Return the files with the same documents as an earlier one, and the others by digest."""
    copies: Repeats = {}
    distinct: dict[bytes, Path] = {}
    for path in paths:
        original = distinct.setdefault(_digest_of_all_documents(reader, path), path)
        if original != path:
            copies[path] = original
    return copies, distinct


def _find_continued_files(reader: DocumentReader, files: dict[bytes, Path]) -> dict[Path, Path]:
    """Map each file whose documents are the start of another to that other file.

    `files` has each file under the digest of all its documents.
    """
    continued_by: dict[Path, Path] = {}
    if len(files) < 2:
        return continued_by
    for path in files.values():
        for digest in _running_digests(reader, path):
            shorter = files.get(digest)
            if shorter is None or shorter == path:
                continue
            if format_suffix(shorter) != format_suffix(path):
                # Other shards in the shorter file's format could repeat the rest undetected.
                raise _two_formats_error(shorter, path)
            continued_by[shorter] = path
    return continued_by


class _PartialMatch(NamedTuple):
    """What is left of a file whose documents have all matched so far."""

    expected: str
    later: Iterator[str]


def _find_parts_of(reader: DocumentReader, joined: Path, others: Sequence[Path]) -> Repeats:
    """Return those of `others` whose documents all stand in `joined`, one after another."""
    by_first_document = defaultdict(list)
    for path in others:
        by_first_document[hash(next(_documents(reader, path), None))].append(path)
    parts: Repeats = {}
    matches: dict[Path, _PartialMatch] = {}
    for text in _documents(reader, joined):
        for path in by_first_document.get(hash(text), ()):
            if path not in matches and path not in parts:
                documents = _documents(reader, path)
                matches[path] = _PartialMatch(next(documents), documents)
        for path in list(matches):
            match = matches.pop(path)
            if match.expected != text:
                continue
            following = next(match.later, None)
            if following is None:
                parts[path] = joined
            else:
                matches[path] = _PartialMatch(following, match.later)
    return parts


def _refuse_overlap(reader: DocumentReader, namesakes: Sequence[Path]) -> None:
    """Refuse files such as train.csv and train.jsonl if they differ, but share some text."""
    for one, other in combinations(namesakes, 2):
        if _start_occurs_in(reader, one, other):
            raise _two_formats_error(one, other)
        if _start_occurs_in(reader, other, one):
            raise _two_formats_error(other, one)


def _start_occurs_in(reader: DocumentReader, path: Path, searched: Path) -> bool:
    """Return whether the first line of text in `path` occurs anywhere in `searched`."""
    first_document = next(_documents(reader, path), "")
    first_line = first_document.strip().partition("\n")[0]
    probe = first_line[:MAX_PROBE_CHARS]
    if len(probe) < MIN_PROBE_CHARS:
        return False
    return any(probe in text for text in _documents(reader, searched))


def _two_formats_error(one: Path, other: Path) -> UserError:
    suffixes = other.name[len(uncompressed_name(other).stem) :]
    return UserError(
        f"{one} and {other} hold the same data in two formats, but not equally much of it or not "
        "in the same order; give only one format, with a pattern such as "
        f"'{other.parent}/*{suffixes}'"
    )
