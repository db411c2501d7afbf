"""GPT-2: learned positions, and matrices stored transposed, with queries, keys and values as one."""

from typing import Any

from paceline.worker.models.spec import ModelSpec, Source, activation_named


def describe(config: Any) -> ModelSpec:
    if config.scale_attn_by_inverse_layer_idx:
        raise ValueError("GPT-2 with scale_attn_by_inverse_layer_idx is not supported")
    size = config.n_embd
    linears = {
        "query": Source("h.{layer}.attn.c_attn", 0, 3 * size, transposed=True),
        "key": Source("h.{layer}.attn.c_attn", size, 3 * size, transposed=True),
        "value": Source("h.{layer}.attn.c_attn", 2 * size, 3 * size, transposed=True),
        "output": Source("h.{layer}.attn.c_proj", transposed=True),
        "up": Source("h.{layer}.mlp.c_fc", transposed=True),
        "down": Source("h.{layer}.mlp.c_proj", transposed=True),
    }
    return ModelSpec(
        sources={
            "embedding": Source("wte"),
            "positions": Source("wpe"),
            "final_norm": Source("ln_f"),
            "attention_norm": Source("h.{layer}.ln_1"),
            "mlp_norm": Source("h.{layer}.ln_2"),
            **linears,
            **({} if config.tie_word_embeddings else {"head": Source("lm_head")}),
        },
        vocab_size=config.vocab_size,
        hidden_size=size,
        intermediate_size=config.n_inner or 4 * size,
        num_layers=config.n_layer,
        num_heads=config.n_head,
        num_kv_heads=config.n_head,
        head_size=size // config.n_head,
        max_positions=config.n_positions,
        activation=activation_named(config.activation_function),
        norm_eps=config.layer_norm_epsilon,
        layer_norm=True,
        biased=frozenset(linears),
        attention_scale=None if config.scale_attn_weights else 1.0,
    )
