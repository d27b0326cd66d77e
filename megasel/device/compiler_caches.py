"""Where Inductor and Triton keep what they compile.

They run whatever code they find there, so no other user may be able to write to it.
"""

import getpass
import os
import re
import socket
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from megasel.errors import UserError

# These are root and "nobody". A container without privileges sees the host's root as the latter.
SYSTEM_USERS = (0, 65534)
WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH


def give_node_its_own_caches() -> None:
    """Point Inductor and Triton at folders that only this node uses.

    Nodes would race on one cache in a shared home or temporary folder. The user's own choices of
    folders stay. Unless one of them is Triton's, its cache goes into a subfolder for this node.
    """
    chosen = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    # Importing torch's compiler writes the default into the variable, so being set means nothing.
    if chosen and Path(chosen).absolute() != _inductors_default():
        node = Path(chosen, socket.gethostname())
    else:
        node = _private_folder() / socket.gethostname()
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(node)
    if "TRITON_HOME" not in os.environ:
        os.environ.setdefault("TRITON_CACHE_DIR", str(node / "triton"))


def _private_folder() -> Path:
    """Return a folder that only this user can write to or replace, making it if need be.

    Inductor's default will not do: anyone can make that folder first, and put kernels in it.
    """
    places = [tempfile.gettempdir(), "/tmp", os.environ.get("HOME", "/")]
    for place in places:
        with suppress(OSError):
            parent = Path(place).resolve()
            if not all(map(_guards_its_entries, (parent, *parent.parents))):
                continue
            folder = parent / f".megasel-kernels-{os.geteuid()}"
            with suppress(FileExistsError):
                folder.mkdir(stat.S_IRWXU)
            status = folder.lstat()
            is_private = not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and is_private:
                return folder
    raise UserError(
        f"none of {', '.join(dict.fromkeys(places))} can hold compiled kernels where other users "
        "cannot change them; set TORCHINDUCTOR_CACHE_DIR to a folder that only you can write to"
    )


def _guards_its_entries(folder: Path) -> bool:
    """Return whether no other user can rename what this one has in `folder`."""
    status = folder.stat()
    is_open = status.st_mode & WRITABLE_BY_OTHERS and not status.st_mode & stat.S_ISVTX
    return status.st_uid in (os.geteuid(), *SYSTEM_USERS) and not is_open


def _inductors_default() -> Path:
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):  # A container's user may have no name.
        user = f"uid_{os.getuid()}"
    return Path(tempfile.gettempdir(), f"torchinductor_{user}")
