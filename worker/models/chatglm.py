"""ChatGLM2, ChatGLM3 and the first GLM-4 checkpoints: the GLM architecture, under the names of their own code."""

from dataclasses import replace
from typing import Any

from paceline.worker.models import glm
from paceline.worker.models.spec import ModelSpec, Source, fused_gate_up, fused_qkv

_RENAMED = {
    "padded_vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "num_attention_heads": "num_attention_heads",
    "multi_query_group_num": "num_key_value_heads",
    "kv_channels": "head_dim",
    "seq_length": "max_position_embeddings",
    "layernorm_epsilon": "rms_norm_eps",
}
_MUST_BE_ON = ("rmsnorm", "post_layer_norm", "multi_query_attention")
_MUST_BE_OFF = ("add_bias_linear", "apply_residual_connection_post_layernorm", "quantization_bit", "pre_seq_len")
# ChatGLM2-6B-32K divides positions by `rope_ratio`, and later models multiply the base by it. Only the checkpoint's
# code says which, so that model is recognised by its value.
_INTERPOLATING_RATIO = 16


def translate(settings: dict[str, Any]) -> dict[str, Any]:
    if missing := [name for name in (*_RENAMED, *_MUST_BE_ON) if name not in settings]:
        raise ValueError(f"the checkpoint's config.json lacks {missing[0]}: ChatGLM is supported from ChatGLM2 on")
    for name in (*_MUST_BE_ON, *_MUST_BE_OFF):
        if bool(settings.get(name)) != (name in _MUST_BE_ON):
            raise ValueError(f"ChatGLM with {name}={settings[name]} is not supported")
    renamed = {new: settings[old] for old, new in _RENAMED.items()}
    ratio = settings.get("rope_ratio") or 1
    rope = {"rope_type": "default", "rope_theta": 1e4 * ratio}
    if ratio == _INTERPOLATING_RATIO:
        rope = {"rope_type": "linear", "rope_theta": 1e4, "factor": float(ratio)}
        renamed["max_position_embeddings"] //= _INTERPOLATING_RATIO
    return {
        **renamed,
        "model_type": "glm",
        "rope_parameters": {**rope, "partial_rotary_factor": 0.5},
        "attention_bias": bool(settings.get("add_qkv_bias")),
        "eos_token_id": settings.get("eos_token_id") or [],
        "pad_token_id": None,
        "dtype": settings.get("dtype") or settings.get("torch_dtype"),
    }


def describe(config: Any) -> ModelSpec:
    spec = glm.describe(config)
    sources = {
        "embedding": Source("embedding.word_embeddings"),
        "attention_norm": Source("encoder.layers.{layer}.input_layernorm"),
        **fused_qkv("encoder.layers.{layer}.self_attention.query_key_value", spec),
        "output": Source("encoder.layers.{layer}.self_attention.dense"),
        "mlp_norm": Source("encoder.layers.{layer}.post_attention_layernorm"),
        **fused_gate_up("encoder.layers.{layer}.mlp.dense_h_to_4h", spec),
        "down": Source("encoder.layers.{layer}.mlp.dense_4h_to_h"),
        "final_norm": Source("encoder.final_layernorm"),
        "head": Source("output_layer"),
    }
    return replace(spec, sources=sources)
