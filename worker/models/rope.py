"""Rotary positions, and the context length that they allow."""

import torch
from torch import Tensor

from paceline.worker.models.spec import ModelSpec


def context_limit(spec: ModelSpec) -> int:
    """The longest context that the checkpoint declares. Some scalings stretch it past `max_positions`."""
    parameters = spec.rope.rope_parameters if spec.rope is not None else {}
    kind, factor = parameters.get("rope_type"), parameters.get("factor") or 1
    if kind in ("linear", "dynamic"):
        return int(spec.max_positions * factor)
    if kind == "yarn":
        return max(spec.max_positions, int(parameters["original_max_position_embeddings"] * factor))
    return spec.max_positions


def head_order(spec: ModelSpec) -> list[int] | None:
    """The kernels turn dimension i with i + head_size / 2. This order of a head's dimensions makes those the pairs.

    Attention sees only products of queries and keys, which do not change if both are reordered alike.
    """
    turning, resting = range(spec.rope_size), range(spec.rope_size, spec.head_size)
    half, rest = len(turning) // 2, len(resting) // 2
    low, high = (turning[::2], turning[1::2]) if spec.rope_interleaved else (turning[:half], turning[half:])
    order = [*low, *resting[:rest], *high, *resting[rest:]]
    return None if order == sorted(order) else order


def rotation_tables(spec: ModelSpec, num_positions: int, device: torch.device) -> list[Tensor | None]:
    """For each layer, float32 [positions, head_size]: cosines, then sines, for heads in `head_order`.

    Scalings that depend on the length (dynamic, longrope) are fixed at `num_positions`: cached keys cannot turn again.
    """
    if spec.rope is None:
        return [None] * spec.num_layers
    kinds = spec.rope_kinds or (None,) * spec.num_layers
    tables = {kind: _table(spec, kind, num_positions, device) for kind in set(kinds)}
    return [tables[kind] for kind in kinds]


def _table(spec: ModelSpec, kind: str | None, num_positions: int, device: torch.device) -> Tensor:
    parameters = spec.rope.rope_parameters[kind] if kind else spec.rope.rope_parameters
    if (scaling := parameters["rope_type"]) == "default":
        exponents = torch.arange(0, spec.rope_size, 2, dtype=torch.float32) / spec.rope_size
        frequencies, gain = 1.0 / parameters["rope_theta"] ** exponents, 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        if scaling not in ROPE_INIT_FUNCTIONS:
            raise ValueError(f"the RoPE scaling {scaling!r} is not supported")
        frequencies, gain = ROPE_INIT_FUNCTIONS[scaling](spec.rope, seq_len=num_positions, layer_type=kind)
    if 2 * len(frequencies) != spec.rope_size:
        raise ValueError(f"the RoPE scaling {scaling!r} turns {2 * len(frequencies)} dimensions, not {spec.rope_size}")
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32, device=device), frequencies.to(device))
    resting = angles.new_zeros(num_positions, (spec.head_size - spec.rope_size) // 2)
    return torch.cat([angles.cos() * gain, resting + 1, angles.sin() * gain, resting], dim=1)
