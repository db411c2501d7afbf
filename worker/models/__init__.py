"""The model families. Each is one function from a checkpoint's config to a `ModelSpec`; `Decoder` runs them all."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from paceline.worker.models import chatglm, gemma, glm, gpt2, llama, mixtures, opt, phi3
from paceline.worker.models.quantization import read_block_shape
from paceline.worker.models.spec import ModelSpec


class Family(NamedTuple):
    model_type: str
    describe: Callable[[Any], ModelSpec]
    # For a model_type that transformers does not know: from its config.json to that of one which it does.
    translate: Callable[[dict[str, Any]], dict[str, Any]] = dict


# By the name in a config's "architectures".
FAMILIES = {
    "ChatGLMForConditionalGeneration": Family("chatglm", chatglm.describe, chatglm.translate),
    "ChatGLMModel": Family("chatglm", chatglm.describe, chatglm.translate),
    "Gemma2ForCausalLM": Family("gemma2", gemma.describe_gemma2),
    "Gemma3ForCausalLM": Family("gemma3_text", gemma.describe_gemma3),
    "Gemma3ForConditionalGeneration": Family("gemma3", gemma.describe_gemma3),
    "Glm4ForCausalLM": Family("glm4", glm.describe_glm4),
    "GlmForCausalLM": Family("glm", glm.describe),
    "GPT2LMHeadModel": Family("gpt2", gpt2.describe),
    "LlamaForCausalLM": Family("llama", llama.describe),
    "MistralForCausalLM": Family("mistral", llama.describe_mistral),
    "MixtralForCausalLM": Family("mixtral", mixtures.describe_mixtral),
    "OPTForCausalLM": Family("opt", opt.describe),
    "Phi3ForCausalLM": Family("phi3", phi3.describe),
    "Qwen2ForCausalLM": Family("qwen2", llama.describe_qwen2),
    "Qwen3ForCausalLM": Family("qwen3", llama.describe_qwen3),
    "Qwen3MoeForCausalLM": Family("qwen3_moe", mixtures.describe_qwen3_moe),
}


def describe(settings: dict[str, Any], generation_settings: dict[str, Any]) -> ModelSpec:
    """Takes the contents of config.json and generation_config.json. Never runs a checkpoint's own code."""
    from transformers import AutoConfig

    family = _family_of(settings)
    quantization = settings.get("quantization_config")
    fp8_block = read_block_shape(quantization)
    settings = family.translate({**settings, "model_type": family.model_type})
    try:
        config = AutoConfig.for_model(**settings)
    except Exception as error:  # transformers' validators raise classes of their own
        raise ValueError(f"the checkpoint's config.json is invalid: {error}") from None
    eos_ids = [
        *_listed(settings.get("eos_token_id")),
        *_listed(config.get_text_config().eos_token_id),
        *_listed(generation_settings.get("eos_token_id")),
    ]
    spec = family.describe(config)
    return replace(
        spec,
        eos_token_ids=tuple(sorted({token for token in eos_ids if 0 <= token < spec.vocab_size})),
        dtype=str(config.dtype).removeprefix("torch."),
        quantized=bool(quantization),
        fp8_block=fp8_block,
    )


def _family_of(settings: dict[str, Any]) -> Family:
    """The model_type decides where the class is unnamed, or is that type's own in another spelling or with no head.

    Any other class, such as a classifier or one that the checkpoint defines, may compute something else.
    """
    model_type = str(settings.get("model_type"))
    name = str((settings.get("architectures") or [""])[0])
    if name in FAMILIES:
        return FAMILIES[name]
    stem = re.sub(r"(ForCausalLM|LMHeadModel|Model)$", "", name).lower()
    if not name or (stem == model_type.replace("_", "") and "auto_map" not in settings):
        for family in FAMILIES.values():
            if family.model_type == model_type:
                return family
    raise ValueError(f"the architecture {name or model_type} is not supported; these are: {', '.join(FAMILIES)}")


def _listed(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else ids
