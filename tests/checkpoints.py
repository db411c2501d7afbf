"""Tiny random checkpoints of every family, and what transformers computes for them."""

import copy

import torch
import transformers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
VOCAB_SIZE = 203

LLAMA_LIKE = {
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
}
_OPT = {"hidden_size": 64, "ffn_dim": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "init_std": 0.15}

_GEMMA = {**LLAMA_LIKE, "head_dim": 32, "sliding_window": 12, "query_pre_attn_scalar": 20, "initializer_range": 0.08}
_GEMMA3 = {
    **_GEMMA,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
    },
}
_GEMMA4 = {
    **LLAMA_LIKE,
    **{"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12, "initializer_range": 0.05},
    **{"head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 4.0},
}
_GEMMA4_MOE = {
    **_GEMMA4,
    **{"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    **{"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 40},
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
_EXPERTS = {**LLAMA_LIKE, "head_dim": 16, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_DELTA = {
    **LLAMA_LIKE,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "initializer_range": 0.1,
}
_DELTA_MOE = {**_DELTA, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_DELTA_MOE["shared_expert_intermediate_size"] = 56
_LATENT = {
    **LLAMA_LIKE,
    **{"num_key_value_heads": 6, "q_lora_rank": 48, "kv_lora_rank": 32},
    **{"qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 20},
    **{"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 3, "topk_group": 2, "moe_intermediate_size": 40},
    "first_k_dense_replace": 1,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
_DEEPSEEK = {**_LATENT, "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 0.7}}
_INDEXER = {"index_topk": 12, "index_n_heads": 24, "index_head_dim": 16}  # with few heads, many scores tie at 0
_NEMOTRON = {
    **{key: value for key, value in LLAMA_LIKE.items() if key != "num_hidden_layers"},
    **{"hybrid_override_pattern": "ME*-M", "head_dim": 16, "initializer_range": 0.1, "use_mamba_kernels": False},
    **{"mamba_num_heads": 6, "n_groups": 3, "mamba_head_dim": 12, "ssm_state_size": 16, "chunk_size": 16},
    **{"n_routed_experts": 6, "moe_intermediate_size": 40, "moe_shared_expert_intermediate_size": 56},
}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 96}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 2.0}


def _with_vision(model_type, text, vision, **others):
    text = {**text, "vocab_size": VOCAB_SIZE, "eos_token_id": None}
    return model_type, {"text_config": text, "vision_config": vision, **others}


def _rope(rope_type, **parameters):
    return "llama", {**LLAMA_LIKE, "rope_parameters": {"rope_type": rope_type, "rope_theta": 1e4, **parameters}}


TINY = {
    "llama": ("llama", LLAMA_LIKE),
    "llama-biased-tied": (
        "llama",
        {**LLAMA_LIKE, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama-rope-llama3": _rope(
        "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32
    ),
    "llama-rope-linear": _rope("linear", factor=2.0),
    "llama-rope-dynamic": _rope("dynamic", factor=2.0),
    "llama-rope-yarn": _rope("yarn", factor=4.0, original_max_position_embeddings=64),
    "llama-rope-longrope": _rope(
        "longrope",
        factor=32.0,
        short_factor=[1.0] * 8,
        long_factor=[1.5 + i for i in range(8)],
        original_max_position_embeddings=8,
    ),
    "mistral": ("mistral", {**LLAMA_LIKE, "sliding_window": 12, "head_dim": 24}),
    "qwen2": ("qwen2", {**LLAMA_LIKE, "use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}),
    "qwen3": ("qwen3", {**LLAMA_LIKE, "head_dim": 32}),
    "opt": ("opt", {**_OPT, "word_embed_proj_dim": 64, "max_position_embeddings": 256}),
    "opt-350m": ("opt", {**_OPT, "word_embed_proj_dim": 32, "do_layer_norm_before": False}),
    "gpt2": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256, "initializer_range": 0.15}),
    "mixtral": ("mixtral", {**LLAMA_LIKE, "num_local_experts": 4, "sliding_window": 12}),
    "qwen3-moe": ("qwen3_moe", {**_EXPERTS, "norm_topk_prob": True}),
    "qwen3-moe-some-dense": (
        "qwen3_moe",
        {**_EXPERTS, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "gemma2": ("gemma2", {**_GEMMA, "head_dim": 256, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3-with-vision": _with_vision("gemma3", _GEMMA3, _VISION, mm_tokens_per_image=4),
    "gemma4": ("gemma4_text", _GEMMA4),
    "gemma4-moe": _with_vision("gemma4", _GEMMA4_MOE, {**_VISION, "num_key_value_heads": 1, "head_dim": 8}),
    "phi3": ("phi3", {**LLAMA_LIKE, "sliding_window": 12}),
    "phi3-partial-longrope": (
        "phi3",
        {
            **LLAMA_LIKE,
            "original_max_position_embeddings": 8,
            "partial_rotary_factor": 0.75,
            "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1.5 + i for i in range(6)]},
        },
    ),
    "glm": ("glm", {**LLAMA_LIKE, "head_dim": 24}),
    "glm4": ("glm4", {**LLAMA_LIKE, "head_dim": 16}),
    "qwen3.5": ("qwen3_5_text", _DELTA),
    "qwen3.5-with-vision": _with_vision("qwen3_5", _DELTA, _QWEN_VISION),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA_MOE),
    "qwen3-next": ("qwen3_next", {**_DELTA_MOE, "mlp_only_layers": [1]}),
    "gpt-oss": (
        "gpt_oss",
        {**LLAMA_LIKE, "head_dim": 16, "num_local_experts": 6, "sliding_window": 12, "swiglu_limit": 1.5},
    ),
    "glm4-moe": (
        "glm4_moe",
        {
            **LLAMA_LIKE,
            **{"head_dim": 16, "attention_bias": True, "use_qk_norm": True, "moe_intermediate_size": 40},
            **{"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3},
            **{"routed_scaling_factor": 2.5, "n_shared_experts": 2},
        },
    ),
    "minimax-m2": (
        "minimax_m2",
        {**LLAMA_LIKE, "head_dim": 16, "partial_rotary_factor": 0.5, "num_local_experts": 10, "num_experts_per_tok": 3},
    ),
    "deepseek-v2-lite": ("deepseek_v2", {**_DEEPSEEK, "q_lora_rank": None, "routed_scaling_factor": 2.0}),
    "deepseek-v2": ("deepseek_v2", {**_DEEPSEEK, "topk_method": "group_limited_greedy", "routed_scaling_factor": 4.0}),
    "deepseek-v3": ("deepseek_v3", _DEEPSEEK),
    "deepseek-v3.2": ("deepseek_v32", {**_DEEPSEEK, **_INDEXER}),
    "glm-4.7-flash": (
        "glm4_moe_lite",
        {key: value for key, value in _LATENT.items() if key != "first_k_dense_replace"}  # as transformers saves it
        | {"rope_interleave": False, "attention_bias": True},
    ),
    "glm-5": ("glm_moe_dsa", {**_LATENT, **_INDEXER, "num_hidden_layers": 3, "index_topk_pattern": "FSF"}),
    "nemotron": ("nemotron_h", _NEMOTRON),
    "granite": ("granite", {**LLAMA_LIKE, **_GRANITE}),
    "granite-moe": ("granitemoe", {**LLAMA_LIKE, **_GRANITE, "num_local_experts": 5}),
    "mistral3": _with_vision(
        "mistral3", {**LLAMA_LIKE, "model_type": "mistral", "head_dim": 16}, {**_VISION, "model_type": "pixtral"}
    ),
}


def tiny_config(name, **overrides):
    model_type, settings = TINY[name]
    tokens = {"vocab_size": VOCAB_SIZE, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy({**tokens, **settings, **overrides}))


def save_tiny(name, folder, **overrides):
    """Writes a checkpoint with no tokenizer and no EOS id, and returns transformers' model."""
    torch.manual_seed(0)
    config = tiny_config(name, **overrides)
    has_vision = hasattr(config, "vision_config")
    kind = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    model = disturb(kind.from_config(config, attn_implementation="eager").eval(), 0.2)
    model.save_pretrained(folder)
    return model


def save_adapter(base, folder, target_modules="all-linear", **settings):
    """Writes a random LoRA adapter, and returns PEFT's model of it."""
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=target_modules, init_lora_weights=False, **settings)
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def disturb(model, spread):
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 or name.endswith("_bias"):  # norms start as ones and biases as zeros, which hides misuse
            tensor += spread * torch.randn_like(tensor)
        if name.endswith("A_log"):  # at first a state fades within a few tokens, which would hide its loss
            tensor -= 5
    return model


def random_prompts(*lengths, vocab_size=VOCAB_SIZE, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [{"prompt_token_ids": torch.randint(vocab_size, (n,), generator=generator).tolist()} for n in lengths]


@torch.no_grad()
def reference_logprobs(model, result, sample=0):
    """[tokens - 1, vocabulary]: row i predicts token i + 1 of the prompt and the reply."""
    ids = torch.tensor([result.prompt_token_ids + result.outputs[sample].token_ids], device=model.device)
    return model(ids).logits[0, :-1].float().log_softmax(-1).cpu()


def own_logprobs(result):
    """Of every token but the first. The request must have asked for both kinds."""
    ids = result.prompt_token_ids + result.outputs[0].token_ids
    entries = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    return torch.tensor([entry[token].logprob for token, entry in zip(ids[1:], entries, strict=True)])


def assert_agrees(model, result, tolerance=2e-4):
    """The reply is transformers' greedy one, and every logprob is close to transformers'."""
    expected, reply = reference_logprobs(model, result), result.outputs[0].token_ids
    assert reply == expected[-len(reply) :].argmax(-1).tolist()
    targets = torch.tensor(result.prompt_token_ids[1:] + reply)
    torch.testing.assert_close(own_logprobs(result), expected.gather(1, targets[:, None])[:, 0], atol=tolerance, rtol=0)


@torch.no_grad()
def reference_vectors(model, prompts, mode):
    """[prompts, features], each of length 1."""
    rows = []
    for prompt in prompts:
        states = model.base_model(torch.tensor([prompt["prompt_token_ids"]], device=model.device))[0][0].float()
        rows.append(states[-1] if mode == "LAST" else states.mean(0))
    return torch.nn.functional.normalize(torch.stack(rows)).cpu()


def vectors(results):
    return torch.tensor([result.outputs.embedding for result in results])
