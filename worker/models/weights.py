"""Loads one rank's shard, with the matrices that share an input joined into one."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from paceline.worker.kernels.operands import Linear, Norm
from paceline.worker.models.spec import ModelSpec
from paceline.worker.sharding import Shard
from paceline.worker.tensors import Tensors


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm | None
    qkv: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    output: Linear
    mlp_norm: Norm | None
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Weights:
    embedding: Tensor
    positions: Tensor | None
    project_in: Linear | None
    layers: list[Layer]
    final_norm: Norm | None
    project_out: Linear | None
    head: Linear


class WeightLoader:
    def __init__(
        self, spec: ModelSpec, shard: Shard, tensors: Tensors, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._spec = spec
        self._shard = shard
        self._tensors = tensors
        self._dtype = dtype
        self._device = device

    def load(self, show_progress: bool) -> Weights:
        spec = self._spec
        hidden, narrow = spec.hidden_size, spec.embedding_size or spec.hidden_size
        embedding = self._vocab_rows("embedding", narrow)
        layers = tqdm(range(spec.num_layers), "Loading", unit="layer", delay=1, disable=not show_progress)
        projected = "project_in" in spec.sources
        return Weights(
            embedding=embedding,
            positions=self._matrix("positions", 0, spec.max_positions, hidden) if "positions" in spec.sources else None,
            project_in=Linear(self._matrix("project_in", 0, hidden, narrow)) if projected else None,
            layers=[self._layer(index) for index in layers],
            final_norm=self._norm("final_norm", 0, hidden),
            project_out=Linear(self._matrix("project_out", 0, narrow, hidden)) if projected else None,
            head=Linear(self._vocab_rows("head", narrow) if "head" in spec.sources else embedding),
        )

    def _layer(self, index: int) -> Layer:
        spec, shard, size = self._spec, self._shard, self._spec.head_size
        queries = (spec.num_heads * size, range(shard.query_heads.start * size, shard.query_heads.stop * size))
        keys = (spec.num_kv_heads * size, range(shard.kv_heads.start * size, shard.kv_heads.stop * size))
        inner = (spec.intermediate_size, shard.intermediate)
        gated = "gate" in spec.sources
        up = self._expanding(index, {"gate": inner, "up": inner} if gated else {"up": inner})
        output = self._contracting("output", index, *queries)
        if shard.spare:
            output.weight.zero_()
        return Layer(
            attention_norm=self._norm("attention_norm", index, spec.hidden_size),
            qkv=self._expanding(index, {"query": queries, "key": keys, "value": keys}),
            query_norm=self._norm("query_norm", index, size),
            key_norm=self._norm("key_norm", index, size),
            output=output,
            mlp_norm=self._norm("mlp_norm", index, spec.hidden_size),
            up=up._replace(activation=spec.activation, gated=gated),
            down=self._contracting("down", index, *inner),
        )

    def _expanding(self, layer: int, parts: dict[str, tuple[int, range]]) -> Linear:
        """Stacks this rank's output rows of several matrices, each given with its full number of rows."""
        hidden = self._spec.hidden_size
        weight = torch.cat([self._matrix(part, layer, total, hidden, rows) for part, (total, rows) in parts.items()])
        if not self._spec.biased & set(parts):
            return Linear(weight)
        return Linear(weight, torch.cat([self._vector(part, layer, "bias", *cut) for part, cut in parts.items()]))

    def _contracting(self, part: str, layer: int, total: int, columns: range) -> Linear:
        """This rank's input columns. The ranks' products are summed."""
        hidden = self._spec.hidden_size
        biased = part in self._spec.biased and self._shard.adds_bias
        bias = self._vector(part, layer, "bias", hidden, range(hidden)) if biased else None
        return Linear(self._matrix(part, layer, hidden, total, columns=columns), bias)

    def _vocab_rows(self, part: str, width: int) -> Tensor:
        wanted, total = self._shard.vocab, self._spec.vocab_size
        rows = range(min(wanted.start, total), min(wanted.stop, total))
        matrix = self._matrix(part, 0, total, width, rows) if rows else torch.empty(0, width, dtype=self._dtype)
        return (
            matrix
            if len(rows) == len(wanted)
            else functional.pad(self._place(matrix), (0, 0, 0, len(wanted) - len(rows)))
        )

    def _norm(self, part: str, layer: int, size: int) -> Norm | None:
        if part not in self._spec.sources:
            return None
        bias = self._vector(part, layer, "bias", size, range(size)) if self._spec.layer_norm else None
        return Norm(self._vector(part, layer, "weight", size, range(size)), self._spec.norm_eps, bias)

    def _matrix(
        self, part: str, layer: int, height: int, width: int, rows: range | None = None, columns: range | None = None
    ) -> Tensor:
        source, rows, columns = self._spec.sources[part], rows or range(height), columns or range(width)
        name, shape = f"{source.name.format(layer=layer)}.weight", (source.total or height, width)
        cut = (slice(source.offset + rows.start, source.offset + rows.stop), slice(columns.start, columns.stop))
        if source.transposed:
            return self._place(self._tensors.read(name, shape[::-1], cut[::-1]).T)
        return self._place(self._tensors.read(name, shape, cut))

    def _vector(self, part: str, layer: int, kind: str, size: int, rows: range) -> Tensor:
        source = self._spec.sources[part]
        cut = slice(source.offset + rows.start, source.offset + rows.stop)
        return self._place(
            self._tensors.read(f"{source.name.format(layer=layer)}.{kind}", (source.total or size,), (cut,))
        )

    def _place(self, tensor: Tensor) -> Tensor:
        """Always a copy: a view would keep the file mapped, and change with it."""
        return torch.empty(tensor.shape, dtype=self._dtype, device=self._device).copy_(tensor)
