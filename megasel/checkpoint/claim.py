"""Locking the --save folder for one job, and checking that every rank can write to it.

Both happen at the start, so that a job does not train for hours before its first save fails.
"""

import errno
import fcntl
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from megasel.checkpoint.checksums import write_file
from megasel.checkpoint.finding import on_leader
from megasel.checkpoint.folder import PARTIAL_PREFIX
from megasel.errors import UserError
from megasel.parallel.mesh import Mesh

LOCK_FILE = ".lock"
# A job that was just killed may need a moment to release its lock.
LOCK_WAIT_SECONDS = 5.0
LOCK_RETRY_SECONDS = 0.2


@contextmanager
def claim_save_folder(root: Path, mesh: Mesh) -> Iterator[None]:
    """Keep other jobs out of `root` inside the `with` block. Every rank must call this.

    Raise UserError if another job holds the folder, or if any rank cannot write to it.
    """
    with ExitStack() as open_files:

        def lock_and_make_probe_folder() -> Path:
            try:
                root.mkdir(parents=True, exist_ok=True)
                lock_file = open_files.enter_context((root / LOCK_FILE).open("ab"))
                _lock(lock_file, root)
                # It is named like a partial checkpoint, so the next job removes one that is left.
                return Path(tempfile.mkdtemp(prefix=f"{PARTIAL_PREFIX}iter_probe_", dir=root))
            except OSError as error:
                raise _unwritable(root, error) from None

        probe_folder = on_leader(mesh, lock_and_make_probe_folder)
        try:
            with mesh.failing_together():
                _write_probe(probe_folder / str(mesh.world.rank), root)
        finally:
            if mesh.is_leader:
                shutil.rmtree(probe_folder, ignore_errors=True)
        yield


def _lock(file: BinaryIO, root: Path) -> None:
    """Lock `file` until it is closed, or raise UserError if another job keeps it locked."""
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            # Unlike flock, this is not inherited by forked workers that may outlive the job.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                return  # The file system has no locks, so the job goes on without one.
        if time.monotonic() > deadline:
            raise UserError(
                f"another running job saves to {root}; stop that job, or give this one another "
                "--save"
            )
        time.sleep(LOCK_RETRY_SECONDS)


def _write_probe(path: Path, root: Path) -> None:
    """Write a file into the leader's probe folder, which only a shared file system allows."""
    try:
        write_file(path, b"probe")
    except FileNotFoundError:
        raise UserError(
            f"--save {root} is not the same folder on every node; put it on a shared file system"
        ) from None
    except OSError as error:
        raise _unwritable(root, error) from None


def _unwritable(root: Path, error: OSError) -> UserError:
    return UserError(
        f"cannot write to --save {root}: {error.strerror}; give a writable folder with free space"
    )
