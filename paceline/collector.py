"""Keeps Python's garbage collector out of start-up."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_OBJECTS = 200_000


@contextmanager
def collector_paused() -> Iterator[None]:
    """Importing torch and transformers makes a million lasting objects, which the collector would scan many times."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY_OBJECTS:
            gc.collect()  # now, rather than in the middle of the first request
        gc.enable()
