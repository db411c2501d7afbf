"""Llama, and the families that differ from it only in a few switches: Mistral, Qwen2 and Qwen3."""

from dataclasses import replace
from typing import Any

from paceline.worker.models.spec import ModelSpec, Source, activation_named

_SOURCES = {
    "embedding": Source("embed_tokens"),
    "final_norm": Source("norm"),
    "attention_norm": Source("layers.{layer}.input_layernorm"),
    "query": Source("layers.{layer}.self_attn.q_proj"),
    "key": Source("layers.{layer}.self_attn.k_proj"),
    "value": Source("layers.{layer}.self_attn.v_proj"),
    "output": Source("layers.{layer}.self_attn.o_proj"),
    "mlp_norm": Source("layers.{layer}.post_attention_layernorm"),
    "gate": Source("layers.{layer}.mlp.gate_proj"),
    "up": Source("layers.{layer}.mlp.up_proj"),
    "down": Source("layers.{layer}.mlp.down_proj"),
}
HEAD_NORMS = {
    "query_norm": Source("layers.{layer}.self_attn.q_norm"),
    "key_norm": Source("layers.{layer}.self_attn.k_norm"),
}


def describe(config: Any) -> ModelSpec:
    attention_biases = ("query", "key", "value", "output") if getattr(config, "attention_bias", False) else ()
    mlp_biases = ("gate", "up", "down") if getattr(config, "mlp_bias", False) else ()
    kinds = getattr(config, "layer_types", None) or ()
    return ModelSpec(
        sources=_SOURCES if config.tie_word_embeddings else {**_SOURCES, "head": Source("lm_head")},
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        max_positions=config.max_position_embeddings,
        activation=activation_named(getattr(config, "hidden_activation", None) or config.hidden_act),
        norm_eps=config.rms_norm_eps,
        biased=frozenset(attention_biases + mlp_biases),
        rope=config,
        windows=tuple((config.sliding_window or 0) if kind == "sliding_attention" else 0 for kind in kinds),
    )


def describe_mistral(config: Any) -> ModelSpec:
    spec = describe(config)
    return replace(spec, windows=spec.windows or (config.sliding_window or 0,) * spec.num_layers)


def describe_qwen2(config: Any) -> ModelSpec:
    return replace(describe(config), biased=frozenset({"query", "key", "value"}))


def describe_qwen3(config: Any) -> ModelSpec:
    spec = describe(config)
    return replace(spec, sources={**spec.sources, **HEAD_NORMS})
