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


def rotation_table(spec: ModelSpec, num_positions: int, device: torch.device) -> Tensor | None:
    """float32 [positions, head_size]: cosines, then sines. Dimension i turns with dimension i + head_size / 2.

    Scalings that depend on the length (dynamic, longrope) are fixed at `num_positions`: cached keys cannot turn again.
    """
    if spec.rope is None:
        return None
    parameters = spec.rope.rope_parameters
    if parameters["rope_type"] == "default":
        exponents = torch.arange(0, spec.head_size, 2, dtype=torch.float32) / spec.head_size
        frequencies, gain = 1.0 / parameters["rope_theta"] ** exponents, 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        if parameters["rope_type"] not in ROPE_INIT_FUNCTIONS:
            raise ValueError(f"the RoPE scaling {parameters['rope_type']!r} is not supported")
        frequencies, gain = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](spec.rope, seq_len=num_positions)
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32, device=device), frequencies.to(device))
    return torch.cat([angles.cos(), angles.sin()], dim=1) * gain
