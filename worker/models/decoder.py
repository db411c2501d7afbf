"""The one transformer decoder that every family is a variation of, on one rank's shard."""

import torch
from torch import Tensor

from paceline.attention.batch import Batch, Shape
from paceline.attention.dispatch import Attention
from paceline.worker.collectives import Collectives
from paceline.worker.kernels import Kernels
from paceline.worker.kernels.operands import Linear, Norm
from paceline.worker.models.spec import ModelSpec
from paceline.worker.models.weights import Weights


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        rotations: Tensor | None,
        kernels: Kernels,
        attention: Attention,
        collectives: Collectives,
    ) -> None:
        self._spec = spec
        self._weights = weights
        self._rotations = rotations
        self._kernels = kernels
        self._attention = attention
        self._collectives = collectives
        self._windows = spec.windows or (0,) * spec.num_layers

    def forward(self, batch: Batch, shape: Shape, caches: list[Tensor], hidden: Tensor) -> None:
        """Stores the step's KV, and leaves the residual stream in `hidden`, [tokens, hidden_size]."""
        kernels, attention, norm_first = self._kernels, self._attention, not self._spec.norm_after
        qkv = attention.qkv[: shape.num_tokens]
        attention.begin_step(shape)
        self._embed(batch, hidden)
        for layer, cache, window in zip(self._weights.layers, caches, self._windows, strict=True):
            kernels.linear(hidden, layer.qkv, norm=layer.attention_norm if norm_first else None, out=qkv)
            kernels.rotate_and_store(
                qkv, attention.heads, layer.query_norm, layer.key_norm, self._rotations, batch, cache
            )
            self._add(hidden, attention(cache, batch, shape, window), layer.output, layer.attention_norm)
            inner = kernels.linear(hidden, layer.up, norm=layer.mlp_norm if norm_first else None)
            self._add(hidden, inner, layer.down, layer.mlp_norm)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Fills `out`, [rows, padded vocabulary], alike on every rank."""
        weights, norm = self._weights, self._weights.final_norm
        if weights.project_out is not None:
            hidden, norm = self._kernels.linear(hidden, weights.project_out, norm=norm), None
        if self._collectives.size == 1:
            self._kernels.linear(hidden, weights.head, norm=norm, out=out)
        else:
            self._collectives.gather_columns(self._kernels.linear(hidden, weights.head, norm=norm), out)

    def _embed(self, batch: Batch, hidden: Tensor) -> None:
        weights, ids = self._weights, batch.token_ids[: len(hidden)]
        embedded = hidden if weights.project_in is None else hidden.new_empty(len(hidden), weights.embedding.shape[1])
        if self._collectives.size == 1:
            torch.index_select(weights.embedding, 0, ids, out=embedded)
        else:
            rows = ids - self._collectives.rank * len(weights.embedding)
            own_rows = rows.clamp(0, len(weights.embedding) - 1)
            torch.mul(weights.embedding.index_select(0, own_rows), (rows == own_rows)[:, None], out=embedded)
            self._collectives.all_reduce(embedded)
        if weights.project_in is not None:
            self._kernels.linear(embedded, weights.project_in, out=hidden)
        if weights.positions is not None:
            hidden += weights.positions.index_select(0, batch.positions[: len(hidden)])

    def _add(self, hidden: Tensor, inputs: Tensor, linear: Linear, norm: Norm | None) -> None:
        """Ends a block. One rank alone keeps the residual, or the sum over ranks would multiply it."""
        self._kernels.linear(inputs, linear, out=hidden, accumulate=self._collectives.rank == 0)
        self._collectives.all_reduce(hidden)
        if self._spec.norm_after and norm is not None:
            hidden.copy_(self._kernels.normalize(hidden, norm))
