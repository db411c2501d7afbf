"""Phi-3, and Phi-4, which has its architecture: Mistral with fused matrices, and RoPE on a part of each head."""

from dataclasses import replace
from typing import Any

from paceline.worker.models import llama
from paceline.worker.models.spec import ModelSpec, fused_gate_up, fused_qkv


def describe(config: Any) -> ModelSpec:
    spec = llama.describe_mistral(config)
    return replace(
        spec,
        sources={
            **spec.sources,
            **fused_qkv("layers.{layer}.self_attn.qkv_proj", spec),
            **fused_gate_up("layers.{layer}.mlp.gate_up_proj", spec),
        },
        biased=frozenset(),
        rope_fraction=config.rope_parameters.get("partial_rotary_factor", 1.0),
    )
