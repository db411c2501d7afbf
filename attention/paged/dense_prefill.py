"""Attention for a long chunk of a prompt through cuDNN: a causal part over the chunk, and full parts over the cache.

cuDNN builds a plan for each pair of lengths, which every start pays for, so there are only a few. A chunk is read as
the next of those lengths. The tokens after its end cannot change its result, as long as they are finite. The cache is
copied out in pieces of fixed lengths, and the kernel that joins the parts reads what is left.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from paceline.attention.batch import Prefill
from paceline.attention.paged.layout import Heads, PagedCache, Part
from paceline.device import fp8
from paceline.device.launcher import Launcher
from paceline.device.tiles import Tile

_SHORTEST = 3072  # shorter steps are captured whole, with the paged kernel
_LONGEST = 16384
_PIECES = (8192, 2048)
# Below these the padding costs more than cuDNN gains. In the causal part it counts twice.
_MIN_FILL, _MIN_FILL_BEHIND_PIECES = 0.87, 0.6


def suits(heads: Heads, dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2 and heads.size <= 256 and heads.size % 8 == 0


class DensePrefill:
    def __init__(self, launch: Launcher, tile: Tile, heads: Heads, max_tokens: int) -> None:
        self._launch = launch
        self._tile = tile
        self._heads = heads
        step = 1024 if max_tokens <= 8192 else 2048
        lengths = range(_SHORTEST + -_SHORTEST % step, _LONGEST + 1, step)
        self._lengths = [each for each in lengths if each * _MIN_FILL <= max_tokens and each - step < max_tokens]
        self._lengths_behind_pieces = self._lengths[::-2][::-1]  # fewer, since each has a plan for every piece

    def padded_length(self, row: Prefill) -> int | None:
        """None if the paged kernel had better take the chunk."""
        lengths = self._lengths if row.position < min(_PIECES) else self._lengths_behind_pieces
        fill = _MIN_FILL if row.position < max(_PIECES) else _MIN_FILL_BEHIND_PIECES
        return next((length for length in lengths if length * fill <= row.length <= length), None)

    def warm_up(self, cache: PagedCache, dtype: torch.dtype, max_model_len: int) -> None:
        for length in self._lengths:
            qkv = cache.vectors.new_zeros(length, self._heads.qkv_width, dtype=dtype)
            most_cached = max_model_len - int(length * _MIN_FILL_BEHIND_PIECES)
            for position in (1, *_PIECES) if length in self._lengths_behind_pieces else (1,):
                if position <= most_cached:
                    self.attend(qkv, Prefill(0, 0, 1, position), cache, cache.table.new_zeros(1))

    def attend(self, qkv: Tensor, row: Prefill, cache: PagedCache, slot: Tensor) -> Tensor:
        """From the chunk's [padded length, qkv_width] to [length, heads, head_size]."""
        heads = self._heads
        vectors = qkv.view(1, len(qkv), -1, heads.size).transpose(1, 2)
        queries, own = vectors[:, : heads.num_queries], vectors.narrow(1, heads.num_queries, 2 * heads.num_kv)
        if cache.vectors.itemsize == 1:  # as later tokens will see them, or a reply would depend on the chunks
            largest, stored = fp8.LARGEST[cache.vectors.dtype], own[:, :, : row.length]
            stored.copy_(stored.clamp(-largest, largest).to(cache.vectors.dtype))
        whole = _attend(queries, own, heads.scale, is_causal=True)
        if row.position:
            from paceline.attention.paged.triton_join import join

            blocks, pieces = cache.table.index_select(0, slot)[0], list(_pieces(row.position))
            rest = range(pieces[-1].stop if pieces else 0, row.position)
            for piece in pieces or [range(0)]:
                part = _attend(queries, _copied(cache, blocks, piece, qkv.dtype), heads.scale) if piece else None
                join(self._launch, self._tile, heads, qkv[: row.length], whole, part, cache, blocks, rest)
                rest = range(0)
        return whole.attended[: row.length]


def _pieces(num_tokens: int) -> Iterator[range]:
    start = 0
    for size in _PIECES:
        while start + size <= num_tokens:
            yield range(start, start := start + size)


def _copied(cache: PagedCache, blocks: Tensor, piece: range, dtype: torch.dtype) -> Tensor:
    """[1, 2 * kv_heads, tokens, head_size]: keys, then values."""
    pages = blocks[piece.start // cache.block_size : piece.stop // cache.block_size]
    words = cache.vectors.view(torch.int64).permute(1, 2, 0, 3, 4)[:, :, pages]  # which torch moves fastest
    return words.contiguous().view(cache.vectors.dtype).flatten(2, 3).flatten(0, 1).to(dtype)[None]


def _attend(queries: Tensor, vectors: Tensor, scale: float, is_causal: bool = False) -> Part:
    """`vectors` are as from `_copied`. torch's public call does not give the sums of the weights."""
    attended, log_masses, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        queries, *vectors.chunk(2, 1), None, True, is_causal=is_causal, scale=scale
    )
    return Part(attended[0].transpose(0, 1).contiguous(), log_masses.reshape(queries.shape[1:3]).contiguous())
