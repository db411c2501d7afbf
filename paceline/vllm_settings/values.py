"""Reads values as vLLM spells them. What a function does not recognise, it leaves for the setting's own check."""

import json
import logging
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from paceline.vllm_settings.rules import is_off

logger = logging.getLogger(__name__)
_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_STORED_QUANTIZATION = (
    r"(auto_)?(awq|gptq)(_marlin)?|compressed-tensors|fbgemm_fp8|modelopt\w*|moe_wna16|(gpt_oss_)?mxfp4|quark"
)
_ATTENTION_KERNELS = r"(flash|flex|rocm|cutlass|xformers)\w*|triton_\w+|torch_sdpa|cpu_attn"
_DRAFT_TUNING = (
    "draft_tensor_parallel_size|max_model_len|enforce_eager|disable_padded_drafter_batch|attention_backend|"
    "moe_backend|kv_cache_dtype|use_local_argmax_reduction|draft_load_config"
)
_LOG_LEVELS = ("trace", "debug", "info", "warning", "error", "critical")
_USUAL_LOOKUPS = {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
_LONGEST_LOOKUP = 8
OWN_FORMAT_ONLY = "remove it, and use a checkpoint in Hugging Face's format"


def token_count(value: Any) -> Any:
    """32k is 32,000, and 32K is 32,768."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", str(value).strip())
    return int(Decimal(found[1]) * _MULTIPLES[found[2]]) if found else value


def context_length(value: Any) -> Any:
    """With none given, Paceline takes the longest that fits, which is what vLLM calls auto."""
    return None if str(value).strip().lower() in ("auto", "-1") else token_count(value)


def cache_dtype(value: Any) -> Any:
    if value == "fp8_e4m3":
        return "fp8"
    return _dropped(value, "b?float16", "the cache has the model's type, which dtype sets")


def executor(value: Any) -> Any:
    return _dropped(value, "mp", "Paceline starts its workers itself, and needs no Ray cluster for that")


def load_format(value: Any) -> Any:
    if value == "mistral":
        raise ValueError(OWN_FORMAT_ONLY)
    readers = "hf|pt|safetensors|fastsafetensors|instanttensor|runai_streamer|npcache"
    return _dropped(value, readers, "Paceline reads the same files in its own way")


def quantization(value: Any) -> Any:
    return None if is_off(value) else _dropped(value, _STORED_QUANTIZATION, "the checkpoint says how it is stored")


def attention_backend(value: Any) -> Any:
    return _dropped(value, _ATTENTION_KERNELS, "Paceline chooses among its own kernels")


def json_value(value: Any) -> Any:
    """vLLM's config files hold JSON as text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None


def texts(value: Any) -> Any:
    """One text or several, of which any may be a list in JSON."""
    entries = value if isinstance(value, list | tuple) else [value]
    return [each for entry in entries for each in (json_value(entry) if str(entry).startswith("[") else [entry])]


def adapters(value: Any) -> Any:
    """Each is NAME=PATH, or an object with a name and a path."""
    entries = [json_value(each) if str(each).startswith("{") else each for each in texts(value)]
    return [f"{each.get('name', '')}={each.get('path', '')}" if isinstance(each, Mapping) else each for each in entries]


def speculation(value: Any) -> Any:
    """vLLM has a name for each family's MTP, and keys that only tune how it runs a draft."""
    fields = json_value(value)
    if not isinstance(fields, Mapping):
        return fields
    fields = {
        name: each
        for name, each in fields.items()
        if each is not None and _dropped(name, _DRAFT_TUNING, "it tunes how vLLM runs a draft")
    }
    if fields.get("model") in ("ngram", "[ngram]"):
        fields["method"] = fields.pop("model").strip("[]")
    if str(fields.get("method")).endswith("_mtp"):
        fields["method"] = "mtp"
    if fields.get("method") == "ngram_gpu":
        fields["method"] = "ngram"
    if (method := fields.get("method", "ngram")) not in ("ngram", "mtp", "eagle3", "draft_model"):
        raise ValueError(f"the method {method} is not supported: use ngram, mtp, eagle3 or draft_model")
    return fields | _lookups(fields)


def runner(value: Any) -> Any:
    """Of `runner`, `convert` or the former `task`."""
    runners = {"auto": None, "none": None, "generate": "generate"} | dict.fromkeys(
        ("pooling", "embed", "embedding"), "pooling"
    )
    if str(value) not in runners:
        raise ValueError("Paceline generates and embeds; keep vLLM for this model")
    return runners[str(value)]


def pooler(value: Any) -> Any:
    fields = json_value(value)
    if not isinstance(fields, Mapping):
        return fields
    names = {"seq_pooling_type": "pooling_type", "normalize": "use_activation"}
    return {names.get(name, name): each for name, each in fields.items() if (name, each) != ("task", "embed")}


def reasoning_parser_within(value: Any) -> Any:
    """Of `structured_outputs_config`, whose `backend` makes no difference to what a grammar allows."""
    fields = json_value(value)
    if not isinstance(fields, Mapping):
        raise ValueError("it must be a dict")
    if others := [name for name in fields if name not in ("backend", "reasoning_parser") and not is_off(fields[name])]:
        raise ValueError(f"{others[0]} is not supported: remove it, and say in each schema what it allows")
    return fields.get("reasoning_parser") or None


def shows_requests(level: Any) -> bool:
    """uvicorn logs them at the level info."""
    if level not in _LOG_LEVELS:
        raise ValueError(f"it must be one of {', '.join(_LOG_LEVELS)}")
    return _LOG_LEVELS.index(level) <= _LOG_LEVELS.index("info")


def _lookups(fields: Mapping[str, Any]) -> dict[str, int]:
    """The lengths of text to match decide only how good the drafts are, so they may be bent to what Paceline takes."""
    lengths = {name: fields[name] for name in _USUAL_LOOKUPS if type(fields.get(name)) is int}
    for name, length in lengths.items():
        if length > _LONGEST_LOOKUP:
            logger.warning("%s=%d counts as %d, the most that Paceline matches", name, length, _LONGEST_LOOKUP)
            lengths[name] = _LONGEST_LOOKUP
    shortest, longest = (_USUAL_LOOKUPS | lengths).values()
    if shortest > longest and lengths:  # one that is left out follows the other
        lengths |= {name: max(lengths.values()) for name in _USUAL_LOOKUPS if name not in fields}
    return lengths


def _dropped(value: Any, pattern: str, reason: str) -> Any:
    """None, which asks for the default, if the value matches."""
    if isinstance(value, str) and re.fullmatch(pattern, value, re.IGNORECASE):
        logger.warning("%r has no effect: %s", value, reason)
        return None
    return value
