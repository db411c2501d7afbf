"""The work on which tiles are timed: a model's own operations of one kind, on random inputs.

Each function gives nothing for a model that has no such operation.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from paceline.attention.latent.core import LatentCore
from paceline.attention.recurrent.core import DeltaCore
from paceline.checkpoint.spec import RoutingSpec
from paceline.device.launcher import Launcher
from paceline.hardware.latent_problem import LatentProblem
from paceline.hardware.tuner.specimen import PHASES, Specimen
from paceline.hardware.workloads import DeltaProblem, Row, Workload
from paceline.worker.layers.part import Part
from paceline.worker.layers.sublayer import Sublayer
from paceline.worker.model import Model
from paceline.worker.ops.experts import Experts, Shared, mix_experts
from paceline.worker.ops.linear import Linear, linear
from paceline.worker.ops.routing import Routes, route

T = TypeVar("T")

_PRODUCT_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_EXPERT_TOKENS = (1, 8, 64, 512, 2048)
_INPUT_SIZE = 16  # random weights are so small that float16 would otherwise lose their products


class Problem(Protocol):
    def run(self, launch: Launcher) -> Sequence[Tensor]:
        """The results that are held against those of the torch forms."""

    def bind(self, launch: Launcher) -> Callable[[], object]:
        """The work that is timed. It can be repeated, and captured."""


class _Calls(NamedTuple):
    """Operations that give the same result each time, one after another, as in a step."""

    calls: Sequence[Callable[[Launcher], Tensor]]

    def run(self, launch: Launcher) -> Sequence[Tensor]:
        return [call(launch) for call in self.calls]

    def bind(self, launch: Launcher) -> Callable[[], object]:
        return partial(self.run, launch)


def products(specimen: Specimen, model: Model) -> Iterator[Problem]:
    layers = list(_held(model, Linear))
    widths = [layer.matrix.rows(slice(1)).widened(specimen.dtype).shape[1] for layer in layers]
    for num_tokens in _PRODUCT_TOKENS:
        inputs = {width: _random(specimen, num_tokens, width) for width in set(widths)}
        pairs = zip(layers, widths, strict=True)
        yield _Calls([partial(linear, inputs=inputs[width], layer=layer) for layer, width in pairs])


def experts(specimen: Specimen, model: Model) -> Iterator[Problem]:
    mixtures = list(zip(_held(model, Experts), _held(model, RoutingSpec), strict=True))
    for num_tokens in _EXPERT_TOKENS if mixtures else ():
        inputs, calls = _random(specimen, num_tokens, specimen.spec.hidden_size), []
        for each, rule in mixtures:
            scores = torch.randn(num_tokens, each.num_experts + each.num_elsewhere, device=specimen.device)
            calls.append(partial(_mix, inputs, route.torch_form(scores, rule, own=range(each.num_experts)), each))
        yield _Calls(calls)


def delta_nets(specimen: Specimen, model: Model) -> Iterator[Problem]:
    for core in model.cores:
        if isinstance(core, DeltaCore):
            for workload in (each for phase in PHASES for each in specimen.workloads[phase]):
                yield DeltaProblem(workload, core.heads, specimen.dtype, specimen.device)


def latent_attentions(specimen: Specimen, model: Model) -> Iterator[Problem]:
    """Of two chunks behind cached tokens, the short one takes the absorbed form and the long one the expanded."""
    context, block_size = specimen.context, specimen.config.block_size
    chunks = (Row(context // 2, context // 64 + 2), Row(context // 4, context // 4))
    for heads in dict.fromkeys(core.kind.heads for core in model.cores if isinstance(core, LatentCore)):
        for workload in [*specimen.workloads["decode"], *(Workload([each], block_size) for each in chunks)]:
            yield _Calls([LatentProblem(workload, heads, specimen.dtype, specimen.device).run])


def _mix(inputs: Tensor, routes: Routes, experts: Experts, launch: Launcher) -> Tensor:
    out = torch.empty_like(inputs)
    mix_experts(launch, inputs, routes, experts, Shared(), out, False)
    return out


def _random(specimen: Specimen, *shape: int) -> Tensor:
    return _INPUT_SIZE * torch.randn(shape, dtype=specimen.dtype, device=specimen.device)


def _held(owner: Any, kind: type[T]) -> Iterator[T]:
    """What the layers hold of this kind. The head is left out: beside a few layers it would weigh far too much."""
    if isinstance(owner, kind):
        yield owner
    elif isinstance(owner, Model):
        yield from _held(owner.sublayers, kind)
    elif isinstance(owner, Sublayer | Part):
        yield from _held(list(vars(owner).values()), kind)
    elif isinstance(owner, list):
        for each in owner:
            yield from _held(each, kind)
