"""A part with its norms and its residual connection."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paceline.attention.batch import Batch
from paceline.checkpoint.spec import (
    AttentionSpec,
    BranchesSpec,
    DeltaNetSpec,
    LatentSpec,
    MambaSpec,
    MixtureSpec,
    MlpSpec,
    PartSpec,
    SublayerSpec,
)
from paceline.worker.layers.attention import Attention
from paceline.worker.layers.branches import Branches
from paceline.worker.layers.delta_net import DeltaNet
from paceline.worker.layers.latent import LatentAttention
from paceline.worker.layers.mamba import Mamba
from paceline.worker.layers.mixture import Mixture
from paceline.worker.layers.mlp import Mlp
from paceline.worker.layers.part import Part
from paceline.worker.ops.norm import normalize
from paceline.worker.rank import Rank
from paceline.worker.sharding import Share

_PARTS: dict[type, Callable[[Any, Rank], Part]] = {
    AttentionSpec: Attention,
    LatentSpec: LatentAttention,
    DeltaNetSpec: DeltaNet,
    MambaSpec: Mamba,
    MlpSpec: Mlp,
    MixtureSpec: Mixture,
    BranchesSpec: lambda spec, rank: Branches(spec, rank, _build),
}


def _build(spec: PartSpec, rank: Rank) -> Part:
    return _PARTS[type(spec)](spec, rank)


class Sublayer:
    def __init__(self, spec: SublayerSpec, rank: Rank) -> None:
        assert spec.scale == 1 or not spec.output_norm
        self.part = _build(spec.part, rank)
        self._input_norm, self._output_norm, self._sum_norm = (
            rank.read.norm(norm, rank.spec.hidden_size) if norm else None
            for norm in (spec.input_norm, spec.output_norm, spec.sum_norm)
        )
        self._scale = spec.scale
        self._sum_scale = rank.read.vector(spec.sum_scale, Share.whole(1), rank.dtype) if spec.sum_scale else None
        self._launch = rank.launch
        self._collectives = rank.collectives

    def begin(self, batch: Batch, hidden: Tensor) -> Tensor:
        return self.part.begin(batch, hidden, self._input_norm)

    def finish(self, inner: Tensor, hidden: Tensor) -> None:
        if self._output_norm is None and self._scale == 1 and not self.part.is_whole:
            # One rank alone keeps the residual, or the sum over ranks would multiply it.
            self.part.finish(inner, hidden, accumulate=self._collectives.rank == 0)
            self._collectives.all_reduce(hidden)
        else:
            output = torch.empty_like(hidden)
            self.part.finish(inner, output, accumulate=False)
            if not self.part.is_whole:
                self._collectives.all_reduce(output)
            if self._output_norm is None:
                hidden.add_(output, alpha=self._scale)
            else:
                normalize(self._launch, output, self._output_norm, hidden, accumulate=True)
        if self._sum_norm is not None:
            normalize(self._launch, hidden, self._sum_norm, hidden)
        if self._sum_scale is not None:
            hidden *= self._sum_scale
