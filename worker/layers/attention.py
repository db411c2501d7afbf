"""Softmax attention. A rank holds whole KV heads with their query heads, or a copy of one with some of them."""

from functools import partial

import torch
from torch import Tensor

from paceline.attention.batch import Batch
from paceline.attention.core import LayerMemory
from paceline.attention.paged.dispatch import Kind, PagedAttention
from paceline.attention.paged.layout import Heads, PagedCache
from paceline.attention.paged.store import Turning, rotate_and_store
from paceline.checkpoint.spec import AttentionSpec, NormSpec
from paceline.device.tuning import choose_attention, key_for
from paceline.worker.layers.cache_scales import stored_scale
from paceline.worker.layers.part import Mixer
from paceline.worker.layers.rotations import Rotations
from paceline.worker.ops.gate import gate_heads
from paceline.worker.ops.linear import linear
from paceline.worker.ops.norm import Norm
from paceline.worker.ops.spanning_norm import SpanningNorm, divide_by_roots, mean_squares
from paceline.worker.rank import Rank
from paceline.worker.sharding import HeadShare


class Attention(Mixer):
    core: PagedAttention

    def __init__(self, spec: AttentionSpec, rank: Rank) -> None:
        read, size, share = rank.read, spec.head_size, rank.split.heads(spec.num_heads, spec.num_kv_heads)
        heads = Heads(
            len(share.heads.own), len(share.shared_heads.own), size, spec.scale, spec.softcap, bool(spec.gate)
        )
        window = spec.window if spec.window < rank.max_model_len else 0
        kind = Kind(heads, window, rank.dtype, rank.cache_dtype, has_sinks=bool(spec.sinks))
        self.core = rank.shared(kind, partial(_core, kind, spec, rank))

        queries, keys = share.heads.times(size), share.shared_heads.times(size)
        parts = [(spec.query, queries), (spec.key, keys), (spec.value, keys), (spec.gate, queries)]
        input_size = spec.input_size or rank.spec.hidden_size
        self._qkv = read.expanding([(source, rows) for source, rows in parts if source], input_size)
        self._sinks = read.vector(spec.sinks, share.heads, torch.float32) if spec.sinks else None
        self._output = read.contracting(spec.output, rank.spec.hidden_size, queries)
        self._spare = share.spare
        self._launch = rank.launch
        self._collectives = rank.collectives
        self._block_size = rank.config.block_size

        order, self._rotations = list(range(size)), None
        if spec.rope:
            self._rotations = rank.shared((spec.rope, size), partial(Rotations, spec.rope, size, rank.capacity.device))
            order = self._rotations.head_order
        if order != sorted(order):
            rows, num_turned = torch.arange(heads.qkv_width).view(-1, size), heads.num_queries + heads.num_kv
            rows[:num_turned] = rows[:num_turned, order]
            self._qkv = self._qkv.reordered(rows.flatten().to(rank.capacity.device))
        self._spanning_norm = None
        if spec.query_norm and spec.key_norm and spec.norms_span_heads:
            self._spanning_norm = _spanning_norm((spec.query_norm, spec.key_norm), share, order, rank)
        key_scale, self._value_scale = stored_scale(spec.key, "k", rank), stored_scale(spec.value, "v", rank)
        factors = _factors(heads, key_scale, self._value_scale, rank.capacity.device)
        self._turning = _head_norms(spec, order, rank)._replace(factors=factors)

    def attach(self, memory: LayerMemory, max_model_len: int) -> None:
        self._cache = PagedCache.over(memory, self.core.kind.heads, self._block_size, self.core.kind.cache_dtype)
        if self._rotations:
            self._turning = self._turning._replace(rotations=self._rotations.table(max_model_len))

    def warm_up(self, max_model_len: int) -> None:
        self.core.warm_up(self._cache, max_model_len)

    def narrow_to_samples(self, batch: Batch) -> None:
        if batch.shape.prefills:
            self.core.begin_step(batch.ends())

    def begin(self, batch: Batch, hidden: Tensor, norm: Norm | None) -> Tensor:
        launch, heads, padded = self._launch, self.core.kind.heads, self.core.new_qkv(batch.shape)
        qkv = linear(launch, hidden, self._qkv, norm, out=padded[: len(hidden)])
        if self._spanning_norm:
            means = mean_squares(launch, qkv, self._spanning_norm)
            self._collectives.all_reduce(means)
            divide_by_roots(launch, qkv, self._spanning_norm, means)
        rotate_and_store(launch, qkv, heads, self._turning, batch.tokens, self._cache)
        attended = self.core(padded, self._cache, batch, self._sinks)
        if self._value_scale != 1:
            attended *= self._value_scale
        return gate_heads(launch, attended, qkv[:, -attended.shape[1] :], "sigmoid") if heads.gated else attended

    def finish(self, inner: Tensor, out: Tensor, accumulate: bool) -> None:
        if self._spare:  # never the rank that keeps the residual
            out.zero_()
        else:
            linear(self._launch, inner, self._output, out=out, accumulate=accumulate)


def _head_norms(spec: AttentionSpec, order: list[int], rank: Rank) -> Turning:
    if not (spec.query_norm and spec.key_norm) or spec.norms_span_heads:
        return Turning()
    query, key = (rank.read.norm(each, spec.head_size).weight[order] for each in (spec.query_norm, spec.key_norm))
    return Turning(query, key, spec.query_norm.eps, norms_values=spec.norms_values)


def _factors(heads: Heads, key_scale: float, value_scale: float, device: torch.device) -> Tensor | None:
    """Keys and values shrink by their scales. The queries make up for the first, and the result for the second."""
    if key_scale == value_scale == 1:
        return None
    factors = [key_scale] * heads.num_queries + [1 / key_scale] * heads.num_kv + [1 / value_scale] * heads.num_kv
    return torch.tensor(factors, device=device)


def _spanning_norm(specs: tuple[NormSpec, NormSpec], share: HeadShare, order: list[int], rank: Rank) -> SpanningNorm:
    queries, keys = share.heads.times(len(order)), share.shared_heads.times(len(order))
    weights = [
        rank.read.norm(spec, part.total).weight[part.own.start : part.own.stop]
        for spec, part in zip(specs, (queries, keys), strict=True)
    ]
    weight = torch.cat(weights).view(-1, len(order))[:, order].flatten()
    factors = (0.0 if share.spare else 1 / queries.total, 0.0 if share.copy else 1 / keys.total)
    return SpanningNorm(weight, specs[0].eps, len(queries.own), *factors)


def _core(kind: Kind, spec: AttentionSpec, rank: Rank) -> PagedAttention:
    chip, config, measured = rank.launch.chip, rank.config, None
    if rank.tunings:
        group_size = spec.num_heads // spec.num_kv_heads
        measured = rank.tunings.get(key_for(chip, kind.dtype, config.kv_cache_dtype, spec.head_size, group_size))
    choice = choose_attention(chip, kind.head_bytes, config.kv_cache_dtype == "fp8", measured)
    forced = None if config.attention_backend == "auto" else config.attention_backend
    return PagedAttention(rank.launch, kind, rank.capacity, choice, forced)
