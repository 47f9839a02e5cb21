"""Keeping Python's garbage collector cheap during long work."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Hide the objects that exist now from the garbage collector, until the block ends.

    A subset's requests set off full collections, which would otherwise walk through everything that
    torch and transformers have imported. That takes longer than all our own work on the subset.
    """
    if gc.get_freeze_count():  # Unfreezing would undo the caller's own freeze.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
