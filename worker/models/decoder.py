"""The one transformer decoder that every family is a variation of, on one rank's shard."""

import torch
from torch import Tensor

from paceline.attention.batch import Batch, Shape
from paceline.attention.dispatch import Attention
from paceline.worker.collectives import Collectives
from paceline.worker.kernels import Kernels
from paceline.worker.kernels.operands import Experts, Linear, Norm
from paceline.worker.models.spec import ModelSpec
from paceline.worker.models.weights import Layer, Weights


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        rotations: list[Tensor | None],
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
        # Rounded to the model's type, as transformers does.
        self._embedding_scale = torch.tensor(spec.embedding_scale, dtype=weights.embedding.dtype, device="cpu").item()

    def forward(self, batch: Batch, shape: Shape, caches: list[Tensor], hidden: Tensor, wanted: Tensor | None) -> None:
        """Stores the step's KV, and leaves the residual stream in `hidden`, [tokens, hidden_size].

        If only some tokens are `wanted`, the others leave the last layer once their KV is stored.
        """
        kernels, attention, norm_first = self._kernels, self._attention, not self._spec.norm_after
        qkv = attention.qkv[: shape.num_tokens]
        attention.begin_step(shape)
        self._embed(batch, hidden)
        layers = zip(self._weights.layers, caches, self._windows, self._rotations, strict=True)
        for layer, cache, window, rotations in layers:
            kernels.linear(hidden, layer.qkv, norm=layer.attention_norm if norm_first else None, out=qkv)
            kernels.rotate_and_store(qkv, attention.heads, layer.query_norm, layer.key_norm, rotations, batch, cache)
            attended = attention(cache, batch, shape, window)
            if wanted is None or layer is not self._weights.layers[-1]:
                self._finish_layer(layer, hidden, attended)
            else:
                kept = hidden.index_select(0, wanted)
                self._finish_layer(layer, kept, attended.index_select(0, wanted))
                hidden.index_copy_(0, wanted.long(), kept)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Fills `out`, [rows, padded vocabulary], alike on every rank."""
        weights, norm = self._weights, self._weights.final_norm
        if weights.project_out is not None:
            hidden, norm = self._kernels.linear(hidden, weights.project_out, norm=norm), None
        if self._collectives.size == 1:
            self._kernels.linear(hidden, weights.head, norm=norm, out=out)
        else:
            self._collectives.gather_columns(self._kernels.linear(hidden, weights.head, norm=norm), out)
        if cap := self._spec.logit_softcap:
            out.div_(cap).tanh_().mul_(cap)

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
        if self._embedding_scale != 1:
            embedded *= self._embedding_scale
        if weights.project_in is not None:
            self._kernels.linear(embedded, weights.project_in, out=hidden)
        if weights.positions is not None:
            hidden += weights.positions.index_select(0, batch.positions[: len(hidden)])

    def _finish_layer(self, layer: Layer, hidden: Tensor, attended: Tensor) -> None:
        self._add(hidden, attended, layer.output, layer.output_norm, layer.attention_norm)
        if isinstance(layer.mlp, Experts):
            self._add_experts(hidden, layer.mlp, layer.mlp_norm)
            self._collectives.all_reduce(hidden)
        else:
            inner = self._kernels.linear(hidden, layer.mlp.up, norm=None if self._spec.norm_after else layer.mlp_norm)
            self._add(hidden, inner, layer.mlp.down, layer.mlp.down_norm, layer.mlp_norm)

    def _add(
        self, hidden: Tensor, inputs: Tensor, linear: Linear, product_norm: Norm | None, norm: Norm | None
    ) -> None:
        """Ends a block. One rank alone keeps the residual, or the sum over ranks would multiply it."""
        if product_norm is not None:
            product = self._kernels.linear(inputs, linear)
            self._collectives.all_reduce(product)
            hidden += self._kernels.normalize(product, product_norm)
            return
        self._kernels.linear(inputs, linear, out=hidden, accumulate=self._collectives.rank == 0)
        self._collectives.all_reduce(hidden)
        if self._spec.norm_after and norm is not None:
            hidden.copy_(self._kernels.normalize(hidden, norm))

    def _add_experts(self, hidden: Tensor, experts: Experts, norm: Norm | None) -> None:
        """This rank's term of the sum over ranks. Each has the whole router, so all choose the same experts."""
        inputs = hidden if norm is None else self._kernels.normalize(hidden, norm)
        scores = self._kernels.linear(inputs, experts.router)
        self._kernels.mix_experts(inputs, scores, experts, hidden, accumulate=self._collectives.rank == 0)
