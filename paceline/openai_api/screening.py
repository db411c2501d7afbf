"""Decides what becomes of the fields that a route does not read.

Clients send whatever their newest release knows, so an unknown field is ignored. One that is known to change the reply
is refused, since the client would not get what it asked for.
"""

import itertools
import logging
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from msgspec import Struct

from paceline.errors import RequestError
from paceline.openai_api.bodies import read_fields
from paceline.quoted import unquoted
from paceline.sampling_params import SamplingParams

S = TypeVar("S", bound=Struct)
_MAX_LOGGED_NAMES = 256
_MAX_NAMES_PER_REQUEST = 16

# Labels, hints to a vendor's own service, and settings of what is refused anyway.
_HARMLESS = frozenset(
    {"metadata", "safety_identifier", "service_tier", "store", "user", "prediction", "verbosity", "max_tool_calls"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "stream_options", "background_options"}
    | {"cache_control", "context_management", "diagnostics", "inference_geo", "speed", "storage_routing"}
    | {"length_penalty", "media_io_kwargs", "mm_processor_kwargs", "spaces_between_special_tokens"}
)
# What to do instead. A field that is false or empty asks for nothing, and passes.
_REFUSED = {
    **dict.fromkeys(["audio", "image", "multi_modal_data"], "Paceline reads and writes only text"),
    **dict.fromkeys(["container", "mcp_servers", "web_search_options"], "run the tool in the client, as a function"),
    **dict.fromkeys(
        ["conversation", "previous_input_messages", "previous_response_id", "thread"],
        "the server stores nothing, so send the whole conversation",
    ),
    **dict.fromkeys(
        ["guided_choice", "guided_grammar", "guided_json", "guided_regex", "structural_tag"], "use structured_outputs"
    ),
    **dict.fromkeys(["return_prompt_text", "return_token_offsets", "return_token_strs"], "use /detokenize"),
    **dict.fromkeys(["ec_transfer_params", "kv_transfer_params"], "a request runs on one server from start to end"),
    **dict.fromkeys(["enable_response_messages", "return_assistant_tokens_mask"], "use return_token_ids in a chat"),
    "background": "keep the connection open, or use a batch job",
    "chat_template": "start the server with --chat-template",
    "compaction": "ask for a summary in a message",
    "echo": "only /v1/completions can repeat its prompt",
    "logits_processors": "use logit_bias, bad_words, allowed_token_ids or structured_outputs",
    "logprob_token_ids": "ask for the likeliest tokens, or score a prompt",
    "moderation": "moderate in the client",
    "prompt_embeds": "send text or token ids",
    "repetition_detection": "use max_tokens or a penalty",
    "suffix": "put the model's own fill-in-the-middle tokens into the prompt",
    "thinking_token_budget": "use reasoning_effort or max_tokens",
    "use_beam_search": "ask for n samples with logprobs, and choose",
    "vllm_xargs": "there are no plug-ins to read it",
}
_EVEN_IF_EMPTY = frozenset({"guided_json", "thinking_token_budget", "web_search_options"})


class _FirstTimeOnly(logging.Filter):
    """Lets each name through once, and only so many, or a client could fill the log."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if (message := record.getMessage()) in self._seen or len(self._seen) >= _MAX_LOGGED_NAMES:
            return False
        self._seen.add(message)
        return True


logger = logging.getLogger(__name__)
logger.addFilter(_FirstTimeOnly())


def read_request(body: Mapping[str, Any], kind: type[S], others: Collection[str] = ()) -> tuple[S, dict[str, Any]]:
    """The fields of `kind`, and unchecked those of the `others` that the body has. Null counts as absent."""
    unread = [name for name in body if name not in kind.__struct_fields__ and name not in others]
    for name in unread:
        if name in _REFUSED and _asks_for_something(name, body[name]):
            raise unsupported(name, _REFUSED[name])
    unknown = (name for name in unread if name not in _REFUSED and name not in _HARMLESS)
    for name in itertools.islice(unknown, _MAX_NAMES_PER_REQUEST):
        logger.warning("a request has the unknown field %.100r, which is ignored", name)
    body = _with_plain_numbers(body, kind)
    return read_fields(body, kind), {name: body[name] for name in others if body.get(name) is not None}


def _with_plain_numbers(body: Mapping[str, Any], kind: type[Struct]) -> dict[str, Any]:
    """vLLM takes `40.0` and `"40"` for 40. Lists are left alone, since walking a long prompt would be slow."""
    scalars = {name: value for name, value in body.items() if isinstance(value, str | float)}
    return {**body, **unquoted(unquoted(scalars, kind), SamplingParams)}


def _asks_for_something(name: str, value: Any) -> bool:
    if name == "thinking_token_budget" and value == -1:  # no limit
        return False
    return value is not None if name in _EVEN_IF_EMPTY else bool(value)


def unsupported(field: str, advice: str) -> RequestError:
    return RequestError(f"{field} is not supported: {advice}", field)
