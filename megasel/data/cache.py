"""The data cache, which many ranks on many machines may use at once.

An entry is a folder named KIND-vVERSION-DIGEST, where the digest is that of its key. It is built
under a temporary name and then renamed, so no process ever sees half of one. Its manifest lists the
size and checksum of each file, and a damaged entry is built again.
"""

import hashlib
import json
import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from filelock import FileLock, Timeout

from megasel.access import restrict
from megasel.data.messages import Log
from megasel.errors import UserError
from megasel.sizes import format_size

Arrays = dict[str, np.ndarray]
ENTRY_NAME = re.compile(r"[a-z]+-v\d+-[0-9a-f]{24}")
MANIFEST = "manifest.json"
# Each machine that opens an entry touches a file in it, named with this prefix and its host name.
USE_MARK_PREFIX = "used-on-"
# Inputs up to this size are identified by their contents.
MAX_HASHED_BYTES = 32 << 20
BLOCK_BYTES = 1 << 20
# After this long, a process says that it is waiting for another.
QUIET_WAIT_SECONDS = 10
# An entry is not evicted for this long after it was opened. A running job has mapped its files, and
# only removal by another machine can take them away. So an entry that another machine used must
# stay for longer than jobs run.
KEEP_SECONDS_ON_THIS_MACHINE = 24 * 3600
KEEP_SECONDS_FOR_OTHER_MACHINES = 30 * 24 * 3600


def default_cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "megasel"


def make_private_folder(folder: Path) -> None:
    """Make `folder` if it is not there, and let nobody but its owner in."""
    with suppress(OSError):  # If it cannot be written, building an entry will say so.
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)


def identify_files(paths: Sequence[Path]) -> list[object]:
    """Return, for each file, a part of a cache key that changes whenever the file does.

    That is a digest of its contents if all the files are small, and else its path, size and times.
    """
    try:
        stats = [path.stat() for path in paths]
        if sum(stat.st_size for stat in stats) <= MAX_HASHED_BYTES:
            return [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}; check the path") from None
    # Unlike the modification time, the change time cannot be set back by cp -p or rsync.
    return [
        [str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        for path, stat in zip(paths, stats, strict=True)
    ]


class _EntryUsage(NamedTuple):
    """An entry as eviction sees it. Sorting puts the least recently used first."""

    last_used: float
    size: int
    path: Path


class Cache:
    """A cache in `folder`. Work that fills it reports its progress to `log`."""

    def __init__(self, folder: Path, log: Log) -> None:
        self.folder = folder
        self.log = log
        self._has_grown = False

    def entry(
        self,
        kind: str,
        version: int,
        key: object,
        build: Callable[[Path], None],
        sources: Sequence[Path] = (),
    ) -> Path:
        """Return the folder for `key`, which `build` fills if no process has done so yet.

        `key` is anything that JSON can hold. The folder is open only to those who can read the
        files `sources`, from which it is made.
        """
        digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
        entry = self.folder / f"{kind}-v{version}-{digest[:24]}"
        if os.access(entry, os.F_OK) and not os.access(entry, os.R_OK | os.X_OK):
            # Another user has built it from a private copy of the same data.
            return self.entry(kind, version, [key, os.getuid()], build, sources)
        try:
            if not _is_intact(entry):
                self._build_once(entry, key, build, sources)
        except OSError as error:
            raise UserError(
                f"cannot write to the data cache {self.folder}: {error.strerror or error}; "
                "give --data-cache-path a writable folder with free space"
            ) from None
        # Either step may fail, since the cache may be read-only, or the entry another user's.
        with suppress(OSError):
            restrict(entry, sources)  # The sources' permissions may have changed.
        with suppress(OSError):
            _own_use_mark(entry).touch()
        return entry

    def arrays(
        self,
        kind: str,
        version: int,
        key: object,
        build: Callable[[], Arrays],
        sources: Sequence[Path] = (),
    ) -> Arrays:
        """Keep the arrays that `build` returns in an `entry`, and return them memory-mapped."""

        def save(folder: Path) -> None:
            for name, array in build().items():
                np.save(folder / f"{name}.npy", array)

        files = self.entry(kind, version, key, save, sources).glob("[!.]*.npy")
        # A plain array over the same mapping indexes several times faster than a np.memmap.
        return {file.stem: np.asarray(np.load(file, mmap_mode="r")) for file in files}

    def evict(self, max_bytes: int) -> None:
        """Remove the least recently used entries beyond `max_bytes`, if this process added any."""
        if not self._has_grown:
            return
        entries = self._usage_of_entries()
        total = sum(entry.size for entry in entries)
        freed = 0
        for entry in sorted(entries):
            # Another process may be evicting too, or the entry may be another user's.
            with suppress(OSError):
                if total - freed > max_bytes and not _may_be_in_use(entry.path):
                    # It is renamed first, since NFS keeps a folder whose files are open.
                    renamed = entry.path.rename(_temporary_name(entry.path))
                    shutil.rmtree(renamed, ignore_errors=True)
                    freed += entry.size
                    entry.path.with_suffix(".lock").unlink()
        if freed:
            self.log(
                f"evicted {format_size(freed)} from {self.folder}, which had outgrown "
                f"--data-cache-size {format_size(max_bytes)}"
            )

    def _usage_of_entries(self) -> list[_EntryUsage]:
        entries = []
        for path in self.folder.iterdir():
            with suppress(OSError):  # Another process may be evicting too.
                if ENTRY_NAME.fullmatch(path.name):
                    stats = [file.stat() for file in path.iterdir()]
                    last_used = max((stat.st_mtime for stat in stats), default=0)
                    size = sum(stat.st_size for stat in stats)
                    entries.append(_EntryUsage(last_used, size, path))
        return entries

    def _build_once(
        self, entry: Path, key: object, build: Callable[[Path], None], sources: Sequence[Path]
    ) -> None:
        """Build the entry, unless another process does so while this one waits for its lock.

        The lock only saves work. Correctness rests on the rename in `_build_entry`, so a file
        system whose locks do not reach across machines is safe too.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = self._acquire_lock(entry)
        try:
            if not _is_intact(entry):
                _build_entry(entry, key, build, sources)
                self._has_grown = True
        finally:
            lock.release()

    def _acquire_lock(self, entry: Path) -> FileLock:
        lock = FileLock(entry.with_suffix(".lock"))
        try:
            lock.acquire(timeout=QUIET_WAIT_SECONDS)
        except Timeout:
            self.log(f"waiting for another process to build {entry}")
            lock.acquire()
        except NotImplementedError:
            pass  # The file system has no locks, so every process builds its own copy.
        return lock


def _is_intact(entry: Path) -> bool:
    """Return whether the entry exists, and every byte of it is what was built."""
    try:
        manifest = json.loads((entry / MANIFEST).read_text())
        return manifest["name"] == entry.name and manifest["files"] == _describe_files(entry)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return False


def _describe_files(folder: Path) -> dict[str, list[int]]:
    """Return the size and CRC-32 of each file that `build` wrote."""
    described = {}
    for path in folder.iterdir():
        if path.name == MANIFEST or path.name.startswith((USE_MARK_PREFIX, ".")):
            continue
        checksum = 0
        with path.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                checksum = zlib.crc32(block, checksum)
            described[path.name] = [file.tell(), checksum]
    return described


def _build_entry(
    entry: Path, key: object, build: Callable[[Path], None], sources: Sequence[Path]
) -> None:
    """Build the entry in a temporary folder, write it to disk, and rename it into place."""
    _remove_abandoned_folders(entry.parent)
    temporary = _temporary_name(entry)
    temporary.mkdir()
    try:
        restrict(temporary, sources)
        build(temporary)
        manifest = {"name": entry.name, "key": key, "files": _describe_files(temporary)}
        (temporary / MANIFEST).write_text(json.dumps(manifest, indent=1))
        for path in temporary.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        if entry.exists() and not _is_intact(entry):
            shutil.rmtree(entry, ignore_errors=True)
        try:
            temporary.rename(entry)
        except OSError:
            # It does no harm if another process has just put its own copy there.
            if not _is_intact(entry):
                raise
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _temporary_name(entry: Path) -> Path:
    owner = f"{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
    return entry.with_name(f"{entry.name}.partial-{owner}")


def _remove_abandoned_folders(cache_folder: Path) -> None:
    """Remove what killed processes on this machine left half built or half removed."""
    host = re.escape(socket.gethostname())
    temporary_name = re.compile(rf"{ENTRY_NAME.pattern}\.partial-{host}-(?P<pid>\d+)-\w+")
    for folder in cache_folder.glob("*.partial-*"):
        match = temporary_name.fullmatch(folder.name)
        if match and not psutil.pid_exists(int(match["pid"])):
            shutil.rmtree(folder, ignore_errors=True)


def _own_use_mark(entry: Path) -> Path:
    return entry / f"{USE_MARK_PREFIX}{socket.gethostname()}"


def _may_be_in_use(entry: Path) -> bool:
    own_mark = _own_use_mark(entry)
    # An older megasel left no marks. The folder's own time then counts as another machine's mark.
    marks = list(entry.glob(f"{USE_MARK_PREFIX}*")) or [entry]
    for mark in marks:
        is_own = mark == own_mark
        keep_seconds = KEEP_SECONDS_ON_THIS_MACHINE if is_own else KEEP_SECONDS_FOR_OTHER_MACHINES
        if time.time() - mark.stat().st_mtime < keep_seconds:
            return True
    return False
