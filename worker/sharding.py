"""Which part of a model each rank holds. Any number of ranks works; shares differ where sizes do not divide."""

from dataclasses import dataclass

from paceline.worker.models.spec import ModelSpec

_ALIGNMENT = 64  # matrix products are fastest on multiples of it


@dataclass(frozen=True)
class Shard:
    query_heads: range
    kv_heads: range
    spare: bool  # more ranks than heads: this one repeats a head, and adds nothing to attention's output
    intermediate: range
    expert_intermediate: range  # every rank holds this part of every expert
    vocab: range  # of equal length on every rank, so it may reach past the vocabulary
    adds_bias: bool  # of products that are summed over ranks


def shard_of(spec: ModelSpec, rank: int, size: int) -> Shard:
    group = spec.num_heads // spec.num_kv_heads
    if size <= spec.num_kv_heads:
        kv_heads = _share(spec.num_kv_heads, size, rank)
        query_heads = range(kv_heads.start * group, kv_heads.stop * group)
    else:  # several ranks copy one KV head and divide its queries
        kv_head = next(head for head in range(spec.num_kv_heads) if rank in _share(size, spec.num_kv_heads, head))
        ranks = _share(size, spec.num_kv_heads, kv_head)
        queries = _share(group, len(ranks), rank - ranks.start)
        kv_heads = range(kv_head, kv_head + 1)
        query_heads = range(kv_head * group + queries.start, kv_head * group + queries.stop)
    vocab_size = -(-spec.vocab_size // (size * _ALIGNMENT)) * _ALIGNMENT
    return Shard(
        query_heads=query_heads or range(kv_heads.start * group, kv_heads.start * group + 1),
        kv_heads=kv_heads,
        spare=not query_heads,
        intermediate=_aligned_share(spec.intermediate_size, size, rank),
        expert_intermediate=_aligned_share(spec.mixture.intermediate_size if spec.mixture else 0, size, rank),
        vocab=range(rank * vocab_size, (rank + 1) * vocab_size),
        adds_bias=rank == 0,
    )


def _aligned_share(total: int, parts: int, index: int) -> range:
    unit = _ALIGNMENT if total % _ALIGNMENT == 0 and total >= _ALIGNMENT * parts else 1
    units = _share(total // unit, parts, index)
    return range(units.start * unit, units.stop * unit)


def _share(total: int, parts: int, index: int) -> range:
    base, extra = divmod(total, parts)
    start = index * base + min(index, extra)
    return range(start, start + base + (index < extra))
