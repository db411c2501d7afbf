"""The file in which `paceline tune` keeps its winners, and their way into an architecture's entry."""

import logging
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from msgspec import Meta, Struct

from paceline.attention.architectures import Architecture, Backend, Tile

logger = logging.getLogger(__name__)

_VERSION = 1


class Key(Struct, frozen=True, kw_only=True):
    """What a measurement holds for."""

    chip: str
    triton: str
    dtype: str
    kv_cache_dtype: str
    head_size: int
    queries_per_kv_head: int


class Settings(Struct, frozen=True, kw_only=True):
    decode: Backend
    decode_tile: Tile
    decode_programs_per_unit: Annotated[int, Meta(ge=1, le=64)]
    prefill: Backend
    prefill_tile: Tile

    def __post_init__(self) -> None:
        for tile in (self.decode_tile, self.prefill_tile):
            if min(tile[:4]) < 1 or tile.waves_per_eu < 0 or any(size.bit_count() > 1 for size in tile[:3]):
                raise ValueError(f"{list(tile)} is no tile: rows, columns and warps are powers of two")

    def applied_to(self, architecture: Architecture) -> Architecture:
        """The result is good only for the heads that were measured."""
        from_table = self.decode_tile in architecture.decode_tiles.values()
        return replace(
            architecture,
            decode=self.decode,
            decode_tiles=dict.fromkeys(architecture.decode_tiles, self.decode_tile),
            decode_programs_per_unit=self.decode_programs_per_unit,
            prefill=self.prefill,
            prefill_tiles=dict.fromkeys(architecture.prefill_tiles, self.prefill_tile),
            fp8_prefill_stages=None,
            few_rows_decode_tiles=architecture.few_rows_decode_tiles if from_table else {},
            reason="measured by paceline tune",
        )


class _Entry(Struct):
    key: Key
    settings: Settings


class _Header(Struct):
    version: int


class _File(_Header):
    entries: list[_Entry]


def tuning_path() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "paceline", "tuning.json")
    return Path(os.environ.get("PACELINE_TUNING_FILE") or cache).expanduser()


def key_for(
    architecture: Architecture, dtype: torch.dtype, kv_cache_dtype: str, head_size: int, queries_per_kv_head: int
) -> Key:
    import triton

    return Key(
        chip=architecture.name,
        triton=triton.__version__,
        dtype=str(dtype).removeprefix("torch."),
        kv_cache_dtype=kv_cache_dtype,
        head_size=head_size,
        queries_per_kv_head=queries_per_kv_head,
    )


def read_tunings() -> dict[Key, Settings]:
    path = tuning_path()
    try:
        text = path.read_bytes()
        if (version := msgspec.json.decode(text, type=_Header).version) != _VERSION:
            raise ValueError(f"it has version {version}, and this Paceline reads version {_VERSION}")
        return {entry.key: entry.settings for entry in msgspec.json.decode(text, type=_File).entries}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise ValueError(f"cannot use {path} ({error}): remove it, or set PACELINE_TUNING_FILE") from None


def store_tuning(key: Key, settings: Settings) -> None:
    """Keeps the other entries. An engine that starts meanwhile reads the old file or the new one."""
    path, entries = tuning_path(), [_Entry(*each) for each in (read_tunings() | {key: settings}).items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(_File(_VERSION, entries))) + b"\n")
        draft.replace(path)


def tuned(
    architecture: Architecture,
    dtype: torch.dtype,
    kv_cache_dtype: str,
    head_size: int,
    queries_per_kv_head: int,
    exchange: Callable[[Any], list[Any]],
) -> Architecture:
    """Every rank must call it, and gets what rank 0 found: with other backends, ranks would capture other graphs."""
    try:
        own = {key: settings for key, settings in read_tunings().items() if key.chip == architecture.name}
    except ValueError as error:
        logger.warning("using the architecture's own settings: %s", error)
        own = {}
    found = own.get(key_for(architecture, dtype, kv_cache_dtype, head_size, queries_per_kv_head)) if own else None
    agreed = exchange(msgspec.to_builtins(found))[0]
    return architecture if agreed is None else msgspec.convert(agreed, Settings).applied_to(architecture)
