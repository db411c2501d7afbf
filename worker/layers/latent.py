"""Latent attention. A rank has some of the heads, and all that they share: the compression, the cache, the indexer."""

from functools import partial

import torch
from torch import Tensor

from paceline.attention.batch import Batch
from paceline.attention.core import LayerMemory
from paceline.attention.latent.core import Kind, LatentCore
from paceline.attention.latent.layout import HeadQueries, KeyCache, LatentHeads
from paceline.attention.latent.store import KeyTurning, turn_and_store
from paceline.checkpoint.spec import LatentSpec
from paceline.device.launcher import Launcher
from paceline.worker.layers.cache_scales import latent_gain
from paceline.worker.layers.indexer import Indexer
from paceline.worker.layers.part import Mixer
from paceline.worker.layers.rotations import Rotations
from paceline.worker.ops.linear import linear
from paceline.worker.ops.norm import Norm, normalize
from paceline.worker.rank import Rank
from paceline.worker.sharding import Share


class LatentAttention(Mixer):
    core: LatentCore

    def __init__(self, spec: LatentSpec, rank: Rank) -> None:
        read, hidden_size, rope_size = rank.read, rank.spec.hidden_size, spec.rope.size
        own, _, self._spare, _ = rank.split.heads(spec.num_heads, 1)
        sizes = (spec.latent_size, rope_size, spec.key_size, spec.value_size)
        heads = LatentHeads(len(own.own), *sizes, spec.scale, spec.num_selected)
        index_size = spec.indexer.size if spec.indexer else 0
        kind = Kind(heads, index_size, rank.dtype, rank.cache_dtype, rank.config.block_size)
        self.core = rank.shared(kind, partial(LatentCore, _launcher(rank), kind, rank.capacity))

        queries, self._query_up = (spec.query, own.times(spec.key_size + rope_size)), None
        if low_rank := spec.query_down:
            self._query_up = read.expanding([queries], low_rank.size)
            self._query_norm = read.norm(low_rank.norm, low_rank.size)
            queries = (low_rank.matrix, Share.whole(low_rank.size))
        self._down = read.expanding([queries, (spec.latent_down, Share.whole(heads.key_size))], hidden_size)
        up = read.wide(spec.latent_up, own.times(spec.key_size + spec.value_size), spec.latent_size)
        norm = read.norm(spec.latent_norm, spec.latent_size)
        gain = latent_gain(norm.weight, rank.cache_dtype)
        self._up = (up / gain).unflatten(0, (heads.num_queries, -1))
        self._output = read.contracting(spec.output, hidden_size, own.times(spec.value_size))

        self._turning = KeyTurning(norm.weight * gain, None, norm.eps, spec.latent_size, spec.rope.interleaved)
        self._rotations = rank.shared((spec.rope, rope_size), partial(Rotations, spec.rope, rope_size, up.device))
        self._indexer = Indexer(spec, rank, self.core.launch) if spec.indexer else None
        self._selected = None
        if spec.num_selected:  # a layer without an indexer finds the latest one's choice here
            shape = (rank.capacity.max_tokens, spec.num_selected)
            self._selected = rank.shared(shape, partial(torch.zeros, shape, dtype=torch.int32, device=up.device))
        self._key_sizes = [heads.key_size, spec.indexer.size] if spec.indexer else [heads.key_size]
        self._launch = rank.launch

    def attach(self, memory: LayerMemory, max_model_len: int) -> None:
        kind = self.core.kind
        self._cache, *others = KeyCache.over(memory, self._key_sizes, kind.block_size, kind.cache_dtype)
        self._turning = self._turning._replace(rotations=(rotations := self._rotations.table(max_model_len)))
        if self._indexer:
            self._indexer.attach(others[0], rotations)

    def begin(self, batch: Batch, hidden: Tensor, norm: Norm | None) -> Tensor:
        launch, heads = self._launch, self.core.kind.heads
        queries, keys = linear(launch, hidden, self._down, norm).tensor_split([-heads.key_size], 1)
        if self._query_up:
            compressed = normalize(launch, queries.contiguous(), self._query_norm)
            queries = linear(launch, compressed, self._query_up)
            if self._indexer and self._selected is not None:
                self._indexer(batch, hidden, norm, compressed, self._selected)
        resting, turning = queries.unflatten(1, (heads.num_queries, -1)).tensor_split([-heads.rope_size], 2)
        turned = turn_and_store(launch, turning, keys, self._turning, batch.tokens, self._cache)
        return self.core(HeadQueries(resting, turned), self._up, self._cache, self._selected).flatten(1)

    def finish(self, inner: Tensor, out: Tensor, accumulate: bool) -> None:
        if self._spare:
            out.zero_()
        else:
            linear(self._launch, inner, self._output, out=out, accumulate=accumulate)


def _launcher(rank: Rank) -> Launcher:
    """Any `attention_backend` but Triton's stands for the torch forms."""
    if rank.config.attention_backend in ("auto", "triton"):
        return rank.launch
    return Launcher(rank.launch.chip, rank.launch.num_compute_units, runs_triton=False)
