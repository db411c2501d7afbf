"""Gemma 2 and Gemma 3's text model: a norm on both sides of each block, and windows in some layers."""

from dataclasses import replace
from typing import Any

from paceline.worker.models import llama
from paceline.worker.models.spec import ModelSpec, Source

_NORMS = {
    "output_norm": Source("layers.{layer}.post_attention_layernorm"),
    "mlp_norm": Source("layers.{layer}.pre_feedforward_layernorm"),
    "down_norm": Source("layers.{layer}.post_feedforward_layernorm"),
}


def describe_gemma2(config: Any) -> ModelSpec:
    return replace(_describe(config), attention_softcap=config.attn_logit_softcapping or 0.0)


def describe_gemma3(config: Any) -> ModelSpec:
    text = config.get_text_config()
    text.tie_word_embeddings = config.tie_word_embeddings  # the head belongs to the outer model
    spec = _describe(text)
    return replace(spec, sources={**spec.sources, **llama.HEAD_NORMS}, rope_kinds=tuple(text.layer_types))


def _describe(config: Any) -> ModelSpec:
    if getattr(config, "use_bidirectional_attention", False):
        raise ValueError("Gemma with use_bidirectional_attention is not supported")
    spec = llama.describe(config)
    return replace(
        spec,
        sources={**spec.sources, **_NORMS},
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        logit_softcap=config.final_logit_softcapping or 0.0,
    )
