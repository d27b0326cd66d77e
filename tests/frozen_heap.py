"""Importing this keeps all objects so far out of garbage collection, for good.

A run collects garbage twice. Over torch's objects, in a forked rank that must first copy their
pages, that takes longer than the rest of a short run.
"""

import atexit
import gc
from types import SimpleNamespace

from megasel.training import loop

gc.collect()
gc.freeze()
atexit.register(gc.unfreeze)
# A run would end by thawing them. Its own objects stay unfrozen, so that they are collected.
loop.gc = SimpleNamespace(collect=gc.collect, freeze=lambda: None, unfreeze=lambda: None)


def undo():
    gc.unfreeze()
    loop.gc = gc
