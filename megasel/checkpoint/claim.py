"""Taking the --save folder for one run, before that run has spent any time."""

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
from megasel.checkpoint.folder import PARTIAL
from megasel.errors import UserError
from megasel.parallel.mesh import Mesh

LOCK = ".lock"
# A job that was just killed may need a moment to let go.
LOCK_WAIT_SECONDS = 5.0


@contextmanager
def claimed(root: Path, mesh: Mesh) -> Iterator[None]:
    """Every rank can write to `root`, and no other job will while the block runs."""
    with ExitStack() as held:

        def lock_and_make_probe() -> Path:
            try:
                root.mkdir(parents=True, exist_ok=True)
                _lock(held.enter_context((root / LOCK).open("ab")), root)
                return Path(tempfile.mkdtemp(prefix=f"{PARTIAL}iter_probe_", dir=root))
            except OSError as error:
                raise _unwritable(root, error) from None

        probe = on_leader(mesh, lock_and_make_probe)
        try:
            with mesh.failing_together():
                _write_probe(probe / str(mesh.world.rank), root)
        finally:
            if mesh.is_leader:
                shutil.rmtree(probe, ignore_errors=True)
        yield


def _lock(file: BinaryIO, root: Path) -> None:
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            # Unlike flock, this is not inherited by forked workers that may outlive the job.
            return fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                return None  # The file system has no locks.
        if time.monotonic() > deadline:
            raise UserError(
                f"another running job saves to {root}; stop that job, or give this one another "
                "--save"
            )
        time.sleep(0.2)


def _write_probe(path: Path, root: Path) -> None:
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
