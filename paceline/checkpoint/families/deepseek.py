"""DeepSeek V2 to V3.2, and those built like them: Kimi K2, GLM-4.7-Flash and GLM-5. Latent attention, and experts."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from paceline.checkpoint import conventions
from paceline.checkpoint.conventions import Layer
from paceline.checkpoint.families import Family, glm4_moe
from paceline.checkpoint.rope import RopeSpec
from paceline.checkpoint.spec import IndexerSpec, LatentSpec, LayerSpec, LowRank, MixtureSpec, ModelSpec, RoutingSpec

_INNER_EPS = 1e-6  # of the norms inside the attention, whatever the config gives the others


def _describe(
    config: Any, attention: Callable[[Layer], LatentSpec], mixture: Callable[[Layer], MixtureSpec]
) -> ModelSpec:
    def describe_layer(layer: Layer) -> LayerSpec:
        kinds = getattr(config, "mlp_layer_types", None) or ()
        listed = kinds[layer.index : layer.index + 1]  # the head for later tokens is not, and has experts
        is_dense = "dense" in listed if kinds else layer.index < config.first_k_dense_replace
        return layer.of(attention(layer), layer.mlp() if is_dense else mixture(layer))

    return glm4_moe.with_predictor(conventions.model(config, describe_layer), config, describe_layer)


def _attention(layer: Layer) -> LatentSpec:
    config, biased, rope = layer.config, layer.config.attention_bias, layer.config.rope_parameters
    if biased and not config.q_lora_rank:
        raise ValueError("latent attention with attention_bias and no q_lora_rank is not supported")
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        scale *= (0.1 * rope["mscale_all_dim"] * math.log(rope["factor"]) + 1) ** 2
    query_norm = layer.norm("self_attn.q_a_layernorm")._replace(eps=_INNER_EPS)
    query_down = LowRank(layer.source("self_attn.q_a_proj", biased), query_norm, config.q_lora_rank)
    return LatentSpec(
        query_down=query_down if config.q_lora_rank else None,
        query=layer.source("self_attn.q_b_proj" if config.q_lora_rank else "self_attn.q_proj"),
        latent_down=layer.source("self_attn.kv_a_proj_with_mqa", biased),
        latent_norm=layer.norm("self_attn.kv_a_layernorm")._replace(eps=_INNER_EPS),
        latent_up=layer.source("self_attn.kv_b_proj"),
        output=layer.source("self_attn.o_proj", biased),
        num_heads=config.num_attention_heads,
        latent_size=config.kv_lora_rank,
        key_size=config.qk_nope_head_dim,
        value_size=config.v_head_dim,
        rope=RopeSpec(config, config.qk_rope_head_dim, getattr(config, "rope_interleave", True)),
        scale=scale,
    )


def _sparse_attention(layer: Layer, interleaved: bool) -> LatentSpec:
    config, kinds = layer.config, getattr(layer.config, "indexer_types", None)
    if kinds and kinds[0] != "full":
        raise ValueError("indexer_types must begin with a full layer, whose choice the shared ones can use")
    indexer = IndexerSpec(
        query=layer.source("self_attn.indexer.wq_b"),
        key=layer.source("self_attn.indexer.wk"),
        head_weights=layer.source("self_attn.indexer.weights_proj"),
        norm=layer.norm("self_attn.indexer.k_norm")._replace(eps=_INNER_EPS, centered=True),
        num_heads=config.index_n_heads,
        size=config.index_head_dim,
        interleaved=interleaved,
    )
    is_shared = kinds and layer.index < len(kinds) and kinds[layer.index] == "shared"
    return replace(_attention(layer), num_selected=config.index_topk, indexer=None if is_shared else indexer)


def _v2_mixture(layer: Layer) -> MixtureSpec:
    config = layer.config
    routing = RoutingSpec(config.num_experts_per_tok, renormalize=False, scale=config.routed_scaling_factor)
    if config.topk_method == "group_limited_greedy":
        routing = routing._replace(num_groups=config.n_group, groups_per_token=config.topk_group, by_best_alone=True)
    elif config.topk_method != "greedy" or config.norm_topk_prob:
        raise ValueError(f"DeepSeek V2 with topk_method={config.topk_method!r} or norm_topk_prob is not supported")
    return glm4_moe.shared_mixture(layer, routing)


def _language_model(settings: dict[str, Any]) -> dict[str, Any]:
    """Of Kimi K2.5, which is a DeepSeek V3 beside a vision tower."""
    return {**settings["text_config"], "model_type": "deepseek_v3"}


_v3 = partial(_describe, attention=_attention, mixture=glm4_moe.mixture)

FAMILIES = {
    "DeepseekV2ForCausalLM": Family("deepseek_v2", partial(_v3, mixture=_v2_mixture)),
    "DeepseekV3ForCausalLM": Family("deepseek_v3", _v3),
    "DeepseekV32ForCausalLM": Family(
        "deepseek_v32", partial(_v3, attention=partial(_sparse_attention, interleaved=False))
    ),
    "KimiK25ForConditionalGeneration": Family("kimi_k25", _v3, _language_model),
    "Glm4MoeLiteForCausalLM": Family("glm4_moe_lite", _v3),
    "GlmMoeDsaForCausalLM": Family("glm_moe_dsa", partial(_v3, attention=partial(_sparse_attention, interleaved=True))),
}
