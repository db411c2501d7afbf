"""GLM-4 in transformers' two layouts: interleaved RoPE on a part of each head. The later adds norms after blocks."""

from dataclasses import replace
from typing import Any

from paceline.worker.models import llama
from paceline.worker.models.spec import ModelSpec, Source, fused_gate_up

_NORMS_AFTER = {
    "output_norm": Source("layers.{layer}.post_self_attn_layernorm"),
    "down_norm": Source("layers.{layer}.post_mlp_layernorm"),
}


def describe(config: Any) -> ModelSpec:
    spec = llama.describe(config)
    return replace(
        spec,
        sources={**spec.sources, **fused_gate_up("layers.{layer}.mlp.gate_up_proj", spec)},
        biased=spec.biased & {"query", "key", "value"},
        rope_fraction=config.rope_parameters.get("partial_rotary_factor", 1.0),
        rope_interleaved=True,
    )


def describe_glm4(config: Any) -> ModelSpec:
    spec = describe(config)
    return replace(spec, sources={**spec.sources, **_NORMS_AFTER})
