"""OPT: learned positions that start at row 2. The 350M model also norms last and has a narrower embedding."""

from typing import Any

from paceline.worker.models.spec import ModelSpec, Source, activation_named

_LINEARS = {
    "query": Source("decoder.layers.{layer}.self_attn.q_proj"),
    "key": Source("decoder.layers.{layer}.self_attn.k_proj"),
    "value": Source("decoder.layers.{layer}.self_attn.v_proj"),
    "output": Source("decoder.layers.{layer}.self_attn.out_proj"),
    "up": Source("decoder.layers.{layer}.fc1"),
    "down": Source("decoder.layers.{layer}.fc2"),
}


def describe(config: Any) -> ModelSpec:
    if not config.layer_norm_elementwise_affine:
        raise ValueError("OPT without layer_norm_elementwise_affine is not supported")
    sources = {
        "embedding": Source("decoder.embed_tokens"),
        "positions": Source("decoder.embed_positions", 2, config.max_position_embeddings + 2),
        "attention_norm": Source("decoder.layers.{layer}.self_attn_layer_norm"),
        "mlp_norm": Source("decoder.layers.{layer}.final_layer_norm"),
        **_LINEARS,
    }
    if config.do_layer_norm_before and not config._remove_final_layer_norm:
        sources["final_norm"] = Source("decoder.final_layer_norm")
    if config.word_embed_proj_dim != config.hidden_size:
        sources |= {"project_in": Source("decoder.project_in"), "project_out": Source("decoder.project_out")}
    if not config.tie_word_embeddings:
        sources["head"] = Source("lm_head")
    return ModelSpec(
        sources=sources,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.ffn_dim,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_attention_heads,
        head_size=config.hidden_size // config.num_attention_heads,
        max_positions=config.max_position_embeddings,
        activation=activation_named(config.activation_function),
        norm_eps=1e-5,
        layer_norm=True,
        norm_after=not config.do_layer_norm_before,
        biased=frozenset(_LINEARS if config.enable_bias else ()),
        embedding_size=config.word_embed_proj_dim,
    )
