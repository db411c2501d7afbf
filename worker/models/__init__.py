"""The model families. Each is one function from a checkpoint's config to a `ModelSpec`; `Decoder` runs them all."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from paceline.worker.models import gpt2, llama, opt
from paceline.worker.models.spec import ModelSpec

# By the name in a config's "architectures": its "model_type", and the function that describes it.
FAMILIES: dict[str, tuple[str, Callable[[Any], ModelSpec]]] = {
    "GPT2LMHeadModel": ("gpt2", gpt2.describe),
    "LlamaForCausalLM": ("llama", llama.describe),
    "MistralForCausalLM": ("mistral", llama.describe_mistral),
    "OPTForCausalLM": ("opt", opt.describe),
    "Qwen2ForCausalLM": ("qwen2", llama.describe_qwen2),
    "Qwen3ForCausalLM": ("qwen3", llama.describe_qwen3),
}


def describe(settings: dict[str, Any], generation_settings: dict[str, Any]) -> ModelSpec:
    """Takes the contents of config.json and generation_config.json. Never runs a checkpoint's own code."""
    from transformers import AutoConfig

    by_type = {model_type: name for name, (model_type, _) in FAMILIES.items()}
    name = (settings.get("architectures") or [by_type.get(settings.get("model_type", ""), settings.get("model_type"))])[
        0
    ]
    if name not in FAMILIES:
        raise ValueError(f"the architecture {name} is not supported; these are: {', '.join(FAMILIES)}")
    if quantization := settings.get("quantization_config"):
        raise ValueError(f"the checkpoint's quantisation, {quantization.get('quant_method')}, is not supported")
    model_type, describe_family = FAMILIES[name]
    try:
        config = AutoConfig.for_model(**{**settings, "model_type": model_type})
    except Exception as error:  # transformers' validators raise classes of their own
        raise ValueError(f"the checkpoint's config.json is invalid: {error}") from None
    eos_ids = [*_listed(config.eos_token_id), *_listed(generation_settings.get("eos_token_id"))]
    spec = describe_family(config)
    return replace(
        spec,
        eos_token_ids=tuple(sorted({token for token in eos_ids if 0 <= token < spec.vocab_size})),
        dtype=str(config.dtype).removeprefix("torch."),
    )


def _listed(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else ids
