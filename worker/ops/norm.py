"""RMSNorm and LayerNorm."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from paceline.device.operation import Operation


class Norm(NamedTuple):
    """With a bias it is a LayerNorm, and without one an RMSNorm."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None


@Operation
def normalize(inputs: Tensor, norm: Norm, out: Tensor | None = None, accumulate: bool = False) -> Tensor:
    """The result may be written or added to `out`."""
    wide, weight = inputs.float(), norm.weight.float()
    if norm.bias is None:
        wide = functional.rms_norm(wide, weight.shape, weight, norm.eps)
    else:
        wide = functional.layer_norm(wide, weight.shape, weight, norm.bias.float(), norm.eps)
    return wide.to(inputs.dtype) if out is None else out.add_(wide) if accumulate else out.copy_(wide)
