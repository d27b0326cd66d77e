"""A cache of folders that many ranks, on many machines, may ask for at once."""

import hashlib
import json
import os
import shutil
import socket
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from megasel.errors import UserError

Log = Callable[[str], None]
MANIFEST = "manifest.json"
MAX_HASHED_BYTES = 32 << 20
QUIET_WAIT_SECONDS = 10


def default_cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "megasel"


def identify_files(paths: Sequence[Path]) -> list[object]:
    """A key that changes when the files do: their contents if that is cheap, else their stamps."""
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


@dataclass(frozen=True)
class Cache:
    folder: Path
    log: Log

    def entry(self, kind: str, version: int, key: object, build: Callable[[Path], None]) -> Path:
        """The folder for the JSON-able `key`; `build` fills it if nobody has yet.

        The lock only saves work. Correctness rests on the rename, so a file system whose
        locks do not reach across machines is safe too.
        """
        digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
        entry = self.folder / f"{kind}-v{version}-{digest[:24]}"
        if _is_whole(entry):
            return entry
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = self._acquire(entry)
            try:
                if not _is_whole(entry):
                    _publish(entry, key, build)
            finally:
                lock.release()
        except OSError as error:
            raise UserError(
                f"cannot write to the data cache {self.folder}: {error.strerror or error}; "
                "give --data-cache-path a writable folder with free space"
            ) from None
        return entry

    def _acquire(self, entry: Path) -> FileLock:
        lock = FileLock(entry.with_suffix(".lock"))
        try:
            lock.acquire(timeout=QUIET_WAIT_SECONDS)
        except Timeout:
            self.log(f"waiting for another process to build {entry}")
            lock.acquire()
        except NotImplementedError:
            pass  # The file system has no locks, so every process builds its own copy.
        return lock


def _is_whole(entry: Path) -> bool:
    try:
        sizes = json.loads((entry / MANIFEST).read_text())["sizes"]
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _publish(entry: Path, key: object, build: Callable[[Path], None]) -> None:
    _remove_abandoned(entry)
    builder = f"{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
    partial = entry.with_name(f"{entry.name}.partial-{builder}")
    partial.mkdir()
    try:
        build(partial)
        sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
        (partial / MANIFEST).write_text(json.dumps({"key": key, "sizes": sizes}, indent=1))
        for file in partial.iterdir():
            with file.open("rb") as written:
                os.fsync(written.fileno())
        if entry.exists() and not _is_whole(entry):
            shutil.rmtree(entry, ignore_errors=True)
        try:
            partial.rename(entry)
        except OSError:
            if not _is_whole(entry):
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _remove_abandoned(entry: Path) -> None:
    """Remove what killed builders on this machine left of `entry`."""
    stem = f"{entry.name}.partial-{socket.gethostname()}"
    for partial in entry.parent.glob(f"{entry.name}.partial-*"):
        owner, _, pid = partial.name.rpartition("-")[0].rpartition("-")
        if owner == stem and pid.isdecimal() and not _is_running(int(pid)):
            shutil.rmtree(partial, ignore_errors=True)


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
