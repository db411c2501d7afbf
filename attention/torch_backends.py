"""Paged attention in torch: gathers each context from the cache, then applies SDPA or the plain formula.

Sizes come from the host's upper bounds and masks from the device's positions, so nothing here synchronises.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from paceline.attention.batch import Batch, Heads, Shape

# queries [n, heads, q, d], keys and values [n, heads or a divisor, k, d], visible [n, 1, q or 1, k]
Formula = Callable[[Tensor, Tensor, Tensor, Tensor, Heads], Tensor]
_GATHER_TOKENS = 32768  # bounds the memory of one gather
_QUERY_CHUNK = 512  # bounds the memory of one matrix of scores


def reference(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, heads: Heads) -> Tensor:
    group = queries.shape[1] // keys.shape[1]
    keys, values = (each.float().repeat_interleave(group, dim=1) for each in (keys, values))
    scores = queries.float() @ keys.mT * heads.scale
    if heads.softcap:
        scores = heads.softcap * torch.tanh(scores / heads.softcap)
    return (scores.masked_fill(~visible, -torch.inf).softmax(-1) @ values).to(queries.dtype)


def sdpa(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, heads: Heads) -> Tensor:
    if heads.softcap:  # SDPA has no way to cap scores
        return reference(queries, keys, values, visible, heads)
    if (group := queries.shape[1] // keys.shape[1]) > 1:  # its fused kernels take a mask or groups, not both
        keys, values = (each.repeat_interleave(group, dim=1) for each in (keys, values))
    return functional.scaled_dot_product_attention(queries, keys, values, visible, scale=heads.scale)


def decode(
    formula: Formula, heads: Heads, queries: Tensor, cache: Tensor, batch: Batch, shape: Shape, window: int, out: Tensor
) -> None:
    """`queries` and `out` are [tokens, heads, head_size]."""
    start = 0
    while start < shape.num_decode_tokens:
        context = max(shape.decode_contexts[start:])
        end = min(shape.num_decode_tokens, start + max(1, _GATHER_TOKENS // context))
        positions = batch.positions[start:end]
        keys, values = _gather(cache, batch, batch.token_slots[start:end], positions, context, queries.dtype)
        grouped = queries[start:end].unflatten(1, (heads.num_kv, -1))  # a KV head's queries act as a sequence
        visible = _visible(positions, context, window)[:, None, None]
        out[start:end] = formula(grouped, keys, values, visible, heads).flatten(1, 2)
        start = end


def prefill(
    formula: Formula, heads: Heads, queries: Tensor, cache: Tensor, batch: Batch, shape: Shape, window: int, out: Tensor
) -> None:
    for row in shape.prefills:
        last = slice(row.start + row.count - 1, row.start + row.count)
        context = row.position + row.count
        keys, values = _gather(cache, batch, batch.token_slots[last], batch.positions[last], context, queries.dtype)
        for start in range(row.start, last.stop, _QUERY_CHUNK):
            end = min(start + _QUERY_CHUNK, last.stop)
            seen = row.position + end - row.start
            visible = _visible(batch.positions[start:end], seen, window)[None, None]
            chunk = queries[start:end].transpose(0, 1)[None]
            out[start:end] = formula(chunk, keys[:, :, :seen], values[:, :, :seen], visible, heads)[0].transpose(0, 1)


def _gather(
    cache: Tensor, batch: Batch, slots: Tensor, last_positions: Tensor, context: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Keys and values, [n, kv_heads, context, d]. A row's last token repeats past its end, so nothing stale is read."""
    _, _, num_heads, block_size, size = cache.shape
    positions = torch.arange(context, device=cache.device).minimum(last_positions[:, None])
    blocks = batch.block_table[slots[:, None], positions // block_size].long()
    head_starts = torch.arange(0, num_heads * block_size, block_size, device=cache.device)
    cells = (blocks * (num_heads * block_size) + positions % block_size)[:, None] + head_starts[:, None]
    keys, values = (half.view(-1, size).index_select(0, cells.flatten()).view(*cells.shape, size) for half in cache)
    return keys.to(dtype), values.to(dtype)


def _visible(positions: Tensor, context: int, window: int) -> Tensor:
    distance = positions[:, None] - torch.arange(context, device=positions.device)
    return (distance >= 0) & (distance < window) if window else distance >= 0
