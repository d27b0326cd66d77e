"""Importing torch with the garbage collector off, which saves a third of the import's time."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_torch() -> Iterator[None]:
    """Turn the garbage collector off in this block, and hide its objects from later collections.

    Importing torch creates a great many objects that live as long as the process, and each full
    collection would visit them all. If a script has already imported torch, this does nothing:
    there is little left to gain, and the script's garbage may hold tensors.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        # Triton's bindings would report their frozen objects as leaks when the process exits.
        atexit.register(gc.unfreeze)
