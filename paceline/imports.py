"""Shortens the import of torch and transformers, which is most of start-up."""

import gc
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MANY_OBJECTS = 200_000


@contextmanager
def quick_imports() -> Iterator[None]:
    with _collector_paused(), _bytecode_cached():
        yield


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The imports make a million lasting objects, which the collector would scan many times."""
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


@contextmanager
def _bytecode_cached() -> Iterator[None]:
    """Many images ship no bytecode and let Python write none, so that every start compiles thousands of modules.

    There, it goes into the user's cache, as compiled kernels do, unless PYTHONPYCACHEPREFIX names a place already.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (needs no home)
    if sys.pycache_prefix or not cache.is_absolute() or not _compiled_at_every_import("torch"):
        yield
        return
    writes_none = sys.dont_write_bytecode
    sys.dont_write_bytecode, sys.pycache_prefix = False, str(cache / "paceline" / "bytecode")
    try:
        yield
    finally:
        sys.dont_write_bytecode, sys.pycache_prefix = writes_none, None


def _compiled_at_every_import(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return False
    folder = Path(spec.origin).parent
    return not (folder / "__pycache__").exists() and (sys.dont_write_bytecode or not os.access(folder, os.W_OK))
