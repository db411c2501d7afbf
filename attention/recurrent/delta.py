"""The gated delta rule, token by token."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from paceline.attention.batch import Batch
from paceline.attention.recurrent.layout import DeltaHeads, DeltaInputs, DeltaWeights, States
from paceline.device.operation import Operation

NORM_EPS = 1e-6  # under the root of the queries' and keys' lengths


class Chunks(NamedTuple):
    """The prompts of a step, cut into runs of `size` tokens for the Triton form."""

    size: int
    entries: Tensor  # int32 [chunks, 2]: the row, and the chunk's index in it
    summary: Tensor  # int32 [3]: how many chunks there are, the first row that is a prompt, and how many are


@Operation
def list_chunks(batch: Batch, chunks: Chunks) -> None:
    """The torch form of `delta_rule` needs no list."""


@Operation
def delta_rule(
    heads: DeltaHeads, weights: DeltaWeights, inputs: DeltaInputs, states: States, batch: Batch, chunks: Chunks
) -> Tensor:
    """Returns [tokens, value heads * value_size], undefined for inert tokens. This form computes on the host."""
    out = inputs.channels.new_zeros(len(inputs.channels), heads.num_values * heads.value_size)
    weights = DeltaWeights._make(each if each is None else each.cpu() for each in weights)
    skips = 0 if weights.skips is None else weights.skips[:, None]
    for slot, start, position, count, accepted, *_ in torch.stack(batch.rows, 1).tolist():
        if not count:
            continue
        pages = states.table[:, slot].long()
        vectors = states.pages[pages].cpu().view(-1, heads.width)
        matrices, history = _parts(heads, vectors)
        own = torch.cat([each[start : start + count] for each in (inputs.channels, inputs.gates)], 1).float().cpu()
        past = torch.arange(position - accepted - heads.taps + 1, position)
        known = torch.cat([torch.where(past[:, None] >= 0, _read(heads, history[past % heads.history]), 0), own])
        kept = range(max(count - heads.history, 0), count)
        history[[(position + each) % heads.history for each in kept]] = _written(heads, own[kept.start :])

        state = matrices.clone() if position else torch.zeros_like(matrices)
        num_final = accepted + (1 if count <= batch.shape.tokens_per_row else count)  # the rest are drafts
        for nth, (query, key, value, strength, decay) in enumerate(zip(*_terms(heads, weights, known), strict=True)):
            state = state * decay[:, None, None]
            change = strength[:, None] * (value - (state @ key[:, :, None])[..., 0] if heads.corrects else value)
            state = state + change[:, :, None] * key[:, None, :]
            if nth >= accepted:
                out[start + nth - accepted] = ((state @ query[:, :, None])[..., 0] + skips * value).flatten()
            if nth == num_final - 1:
                matrices.copy_(state)
        states.pages[pages] = vectors.view(len(pages), -1).to(pages.device)
    return out


def _terms(heads: DeltaHeads, weights: DeltaWeights, known: Tensor) -> tuple[Tensor, ...]:
    """Queries, keys, values, strengths and decays, by token and value head. The first inputs only lead up to them."""
    channels, strengths, decays = known.split([heads.num_channels, heads.num_values, heads.num_values], 1)
    biases = 0 if weights.channel_biases is None else weights.channel_biases
    mixed = functional.silu((channels.unfold(0, heads.taps, 1) * weights.convolution.T).sum(2) + biases)
    both, values = mixed.tensor_split([2 * heads.num_keys * heads.key_size], 1)
    both = both.unflatten(1, (2, heads.num_keys, -1)).repeat_interleave(heads.num_values // heads.num_keys, 2)
    time_steps = functional.softplus(decays[heads.taps - 1 :] + weights.decay_biases)
    values, decays = values.unflatten(1, (heads.num_values, -1)), (-weights.decay_rates * time_steps).exp()
    if not heads.corrects:
        return *both.unbind(1), values, time_steps, decays
    queries, keys = (both * (both.square().sum(3, keepdim=True) + NORM_EPS).rsqrt()).unbind(1)
    return queries * heads.key_size**-0.5, keys, values, strengths[heads.taps - 1 :].sigmoid(), decays


def _parts(heads: DeltaHeads, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the matrices, and of the history as [positions, padded inputs]."""
    num_lines = heads.num_values * heads.value_size
    matrices = vectors[:num_lines, : heads.key_size].unflatten(0, (heads.num_values, -1))
    return matrices, vectors[num_lines:][: heads.history * heads.vectors_per_position].view(heads.history, -1)


def _columns(heads: DeltaHeads) -> Tensor:
    """Where a position of the history has each input. Without drafts it has no gates, since nothing reads them."""
    sizes = [heads.key_size] * (2 * heads.num_keys) + [heads.value_size] * heads.num_values
    sizes += [2 * heads.num_values] * bool(heads.max_drafts)
    return torch.cat([index * heads.width + torch.arange(size) for index, size in enumerate(sizes)])


def _read(heads: DeltaHeads, positions: Tensor) -> Tensor:
    found = positions[:, _columns(heads)]
    return functional.pad(found, (0, heads.num_channels + 2 * heads.num_values - found.shape[1]))


def _written(heads: DeltaHeads, inputs: Tensor) -> Tensor:
    columns = _columns(heads)
    padded = inputs.new_zeros(len(inputs), heads.vectors_per_position * heads.width)
    return padded.index_copy_(1, columns, inputs[:, : len(columns)])
