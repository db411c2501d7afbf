"""Attention's settings, and the choice between the table's and those that `paceline tune` has measured."""

from typing import Annotated, NamedTuple

import torch
from msgspec import Meta, Struct

from paceline.device.chips import Backend, Chip
from paceline.device.tiles import Tile, tile_for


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


class AttentionChoice(NamedTuple):
    """How one kind of head runs on a chip."""

    settings: Settings
    few_rows_decode_tile: Tile  # in place of the settings' own, when all programs run at once
    shared_tile: Tile  # for a prefix that several rows share
    reason: str


def table_settings(chip: Chip, head_bytes: int, fp8_cache: bool) -> Settings:
    prefill_tiles = (fp8_cache and chip.fp8_prefill_tiles) or chip.prefill_tiles
    return Settings(
        decode=chip.decode,
        decode_tile=tile_for(chip.decode_tiles, head_bytes),
        decode_programs_per_unit=chip.decode_programs_per_unit,
        prefill=chip.prefill,
        prefill_tile=tile_for(prefill_tiles, head_bytes),
    )


def choose_attention(chip: Chip, head_bytes: int, fp8_cache: bool, measured: Settings | None) -> AttentionChoice:
    table = table_settings(chip, head_bytes, fp8_cache)
    settings = measured or table
    few_rows_tile = settings.decode_tile
    if chip.few_rows_decode_tiles and settings.decode_tile == table.decode_tile:
        few_rows_tile = tile_for(chip.few_rows_decode_tiles, head_bytes)
    shared_tile = tile_for(chip.shared_tiles, head_bytes) if chip.shared_tiles else settings.prefill_tile
    reason = "measured by paceline tune" if measured else chip.reason
    return AttentionChoice(settings, few_rows_tile, shared_tile, reason)


def key_for(chip: Chip, dtype: torch.dtype, kv_cache_dtype: str, head_size: int, queries_per_kv_head: int) -> Key:
    import triton

    return Key(
        chip=chip.name,
        triton=triton.__version__,
        dtype=str(dtype).removeprefix("torch."),
        kv_cache_dtype=kv_cache_dtype,
        head_size=head_size,
        queries_per_kv_head=queries_per_kv_head,
    )
