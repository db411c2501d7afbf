"""Loads one rank's shard, with the matrices that share an input joined into one."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from paceline.worker.kernels.operands import Experts, Linear, Norm
from paceline.worker.models.parts import PartReader
from paceline.worker.models.quantization import Matrix, Precision, stack
from paceline.worker.models.spec import ModelSpec
from paceline.worker.sharding import Shard
from paceline.worker.tensors import Tensors


@dataclass(frozen=True)
class Mlp:
    up: Linear
    down: Linear
    down_norm: Norm | None


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm | None
    qkv: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    output: Linear
    output_norm: Norm | None
    mlp_norm: Norm | None
    mlp: Mlp | Experts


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
        self, spec: ModelSpec, shard: Shard, tensors: Tensors, precision: Precision, device: torch.device
    ) -> None:
        self._spec = spec
        self._shard = shard
        self._precision = precision
        self._read = PartReader(spec, tensors, precision, device)

    def load(self, show_progress: bool) -> Weights:
        spec = self._spec
        hidden, narrow = spec.hidden_size, spec.embedding_size or spec.hidden_size
        embedding = self._vocab_rows("embedding", narrow)
        layers = tqdm(range(spec.num_layers), "Loading", unit="layer", delay=1, disable=not show_progress)
        projected = "project_in" in spec.sources
        return Weights(
            embedding=embedding,
            positions=self._read.matrix("positions", 0, spec.max_positions, hidden)
            if "positions" in spec.sources
            else None,
            project_in=Linear(self._read.matrix("project_in", 0, hidden, narrow)) if projected else None,
            layers=[self._layer(index) for index in layers],
            final_norm=self._read.norm("final_norm", 0, hidden),
            project_out=Linear(self._read.matrix("project_out", 0, narrow, hidden)) if projected else None,
            head=Linear(self._vocab_rows("head", narrow) if "head" in spec.sources else embedding),
        )

    def _layer(self, index: int) -> Layer:
        spec, shard, size = self._spec, self._shard, self._spec.head_size
        queries = (spec.num_heads * size, range(shard.query_heads.start * size, shard.query_heads.stop * size))
        keys = (spec.num_kv_heads * size, range(shard.kv_heads.start * size, shard.kv_heads.stop * size))
        output = self._contracting("output", index, *queries)
        if shard.spare:
            output.weight.zero_()
        return Layer(
            attention_norm=self._read.norm("attention_norm", index, spec.hidden_size),
            qkv=self._expanding(index, {"query": queries, "key": keys, "value": keys}),
            query_norm=self._read.norm("query_norm", index, size),
            key_norm=self._read.norm("key_norm", index, size),
            output=output,
            output_norm=self._read.norm("output_norm", index, spec.hidden_size),
            mlp_norm=self._read.norm("mlp_norm", index, spec.hidden_size),
            mlp=self._mlp(index),
        )

    def _mlp(self, layer: int) -> Mlp | Experts:
        spec, mixture = self._spec, self._spec.mixture
        if mixture is not None and layer in mixture.layers:
            router, *matrices = self._read.experts(mixture, layer, self._shard.expert_intermediate)
            by_expert = (mixture.num_experts, -1)
            up, down = (matrix.weight.unflatten(0, by_expert) for matrix in matrices)
            scales = (None if matrix.scales is None else matrix.scales.unflatten(0, by_expert) for matrix in matrices)
            return Experts(Linear(router), up, down, spec.activation, mixture.per_token, mixture.renormalize, *scales)
        inner, gated = (spec.intermediate_size, self._shard.intermediate), "gate" in spec.sources
        up = self._expanding(layer, {"gate": inner, "up": inner} if gated else {"up": inner})
        return Mlp(
            up=up._replace(activation=spec.activation, gated=gated),
            down=self._contracting("down", layer, *inner),
            down_norm=self._read.norm("down_norm", layer, spec.hidden_size),
        )

    def _expanding(self, layer: int, parts: dict[str, tuple[int, range]]) -> Linear:
        """Stacks this rank's output rows of several matrices, each given with its full number of rows."""
        hidden = self._spec.hidden_size
        matrices = [self._read.scaled_matrix(part, layer, total, hidden, rows) for part, (total, rows) in parts.items()]
        biases = [
            self._read.vector(part, layer, "bias", *cut) for part, cut in parts.items() if part in self._spec.biased
        ]
        return self._linear(stack(matrices, self._precision.dtype), torch.cat(biases) if biases else None)

    def _contracting(self, part: str, layer: int, total: int, columns: range) -> Linear:
        """This rank's input columns. The ranks' products are summed."""
        hidden = self._spec.hidden_size
        biased = part in self._spec.biased and self._shard.adds_bias
        bias = self._read.vector(part, layer, "bias", hidden, range(hidden)) if biased else None
        return self._linear(self._read.scaled_matrix(part, layer, hidden, total, columns=columns), bias)

    def _linear(self, matrix: Matrix, bias: Tensor | None) -> Linear:
        fp8_inputs = self._precision.fp8_inputs and matrix.scales is not None
        return Linear(matrix.weight, bias, scales=matrix.scales, fp8_inputs=fp8_inputs)

    def _vocab_rows(self, part: str, width: int) -> Tensor:
        wanted, total = self._shard.vocab, self._spec.vocab_size
        rows = range(min(wanted.start, total), min(wanted.stop, total))
        matrix = self._read.matrix(part, 0, total, width, rows) if rows else self._read.empty(0, width)
        return matrix if len(rows) == len(wanted) else functional.pad(matrix, (0, 0, 0, len(wanted) - len(rows)))
