"""Where Inductor and Triton keep what they compile."""

import getpass
import os
import re
import socket
import tempfile
from pathlib import Path


def give_node_its_own_caches() -> None:
    """Nodes race on a cache in a shared home or temporary folder. The user's own values win."""
    default = _inductors_default()
    root = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default)
    node = root / socket.gethostname()
    # Importing torch's compiler writes the default into the variable, so being set means nothing.
    if root.absolute() == default:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(node)
    if "TRITON_HOME" not in os.environ:
        os.environ.setdefault("TRITON_CACHE_DIR", str(node / "triton"))


def _inductors_default() -> Path:
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):  # A container's user may have no name.
        user = f"uid_{os.getuid()}"
    return Path(tempfile.gettempdir(), f"torchinductor_{user}")
