"""Mixtral and Qwen3-MoE: Mistral and Qwen3, with experts in place of the MLP."""

from dataclasses import replace
from typing import Any

from paceline.worker.models import llama
from paceline.worker.models.spec import Mixture, ModelSpec, Source

_MIXTRAL = {
    "router": Source("layers.{layer}.block_sparse_moe.gate"),
    "expert_gate": Source("layers.{layer}.block_sparse_moe.experts.{expert}.w1"),
    "expert_up": Source("layers.{layer}.block_sparse_moe.experts.{expert}.w3"),
    "expert_down": Source("layers.{layer}.block_sparse_moe.experts.{expert}.w2"),
}
_QWEN = {
    "router": Source("layers.{layer}.mlp.gate"),
    "expert_gate": Source("layers.{layer}.mlp.experts.{expert}.gate_proj"),
    "expert_up": Source("layers.{layer}.mlp.experts.{expert}.up_proj"),
    "expert_down": Source("layers.{layer}.mlp.experts.{expert}.down_proj"),
}


def describe_mixtral(config: Any) -> ModelSpec:
    spec = llama.describe_mistral(config)
    mixture = Mixture(
        layers=frozenset(range(spec.num_layers)),
        num_experts=config.num_local_experts,
        per_token=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        renormalize=True,
    )
    return replace(spec, sources={**spec.sources, **_MIXTRAL}, mixture=mixture)


def describe_qwen3_moe(config: Any) -> ModelSpec:
    spec, step = llama.describe_mistral(config), config.decoder_sparse_step
    if step < 1:
        raise ValueError(f"decoder_sparse_step must be at least 1, not {step}")
    mixture = Mixture(
        layers=frozenset(range(step - 1, spec.num_layers, step)) - set(config.mlp_only_layers),
        num_experts=config.num_experts,
        per_token=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        renormalize=config.norm_topk_prob,
    )
    return replace(spec, sources={**spec.sources, **llama.HEAD_NORMS, **_QWEN}, mixture=mixture)
