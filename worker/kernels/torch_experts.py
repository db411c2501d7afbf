"""A mixture of experts in torch. It reads the routing on the host, so it serves the CPU alone."""

import torch
from torch import Tensor

from paceline.worker.kernels.operands import Experts, Linear
from paceline.worker.kernels.torch_layers import linear

LARGEST_SCORE = 1e30  # an inert token's scores may be anything, and are made finite


def route(scores: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """[tokens, per_token] each: a token's experts, best first and ties to the lowest, and their float32 shares."""
    finite = scores.float().nan_to_num(0.0).clamp(-LARGEST_SCORE, LARGEST_SCORE)
    chosen = finite.argsort(dim=1, descending=True, stable=True)[:, : experts.per_token]
    shares = finite.softmax(1).gather(1, chosen)
    return chosen, shares / shares.sum(1, keepdim=True) if experts.renormalize else shares


def mix_experts(inputs: Tensor, scores: Tensor, experts: Experts, out: Tensor, accumulate: bool) -> None:
    """Writes or adds to `out` the weighted sum of each token's experts. `scores` are the router's outputs."""
    chosen, shares = route(scores, experts)
    products = inputs.new_empty((*chosen.shape, inputs.shape[1]))
    for expert in chosen.unique().tolist():
        tokens, places = torch.where(chosen == expert)
        up, down = (None if scales is None else scales[expert] for scales in (experts.up_scales, experts.down_scales))
        inner = linear(inputs[tokens], Linear(experts.up[expert], None, experts.activation, gated=True, scales=up))
        products[tokens, places] = linear(inner, Linear(experts.down[expert], scales=down))
    mixed = (products * shares[:, :, None]).sum(1)
    out.copy_(out + mixed if accumulate else mixed)
