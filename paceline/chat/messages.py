"""Checks a conversation, and puts it into the one shape from which every template's form is made."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from paceline.chat.tools import function_of
from paceline.errors import RequestError
from paceline.frontend.limits import Limits

Message = dict[str, Any]
# Where a part of each type has its text. The last is how Anthropic's clients name a tool that a search has found.
_TEXT_KEYS = dict.fromkeys(["text", "input_text", "output_text"], "text") | {
    "refusal": "refusal",
    "tool_reference": "tool_name",
}
_MEDIA_KEYS = ("audio", "images")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each template reads one of them
_TEXT_ONLY = "Paceline reads only text, and no images, audio, video or files"


def plain_messages(messages: Any, limits: Limits) -> list[Message]:
    """Each has a string for its content, no null field, and `tool_calls` only if it makes calls.

    Templates encode a call's arguments themselves, so those are decoded.
    """
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise RequestError("messages must be a list with at least one message", "messages")
    limits.check("max_messages", len(messages), "the number of messages", "messages")
    plain = [_plain_message(f"[{index}]", message) for index, message in enumerate(messages)]
    num_calls = sum(len(message.get("tool_calls", ())) for message in plain)
    limits.check("max_messages", num_calls, "the number of tool calls in messages", "messages")
    return plain


def text_of(content: Any, field: str, path: str) -> str:
    """Of a string, or of a list of parts in any of the APIs. `path` leads from the request's field to the content."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{field}{path} must be a string or a list of text parts", field)
    return "\n".join(text_of_part(part, field, f"{path}[{index}]") for index, part in enumerate(content))


def text_of_part(part: Any, field: str, path: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise RequestError(f"{field}{path} must be a string, or an object with a type", field)
    kind = part.get("type") or next((key for key in ("text", *part) if key in part), "text")
    if (key := _TEXT_KEYS.get(str(kind))) is None:
        raise RequestError(f"{field}{path} has the type {kind!r:.50}, but {_TEXT_ONLY}", field)
    if not isinstance(text := part.get(key), str):
        raise RequestError(f"{field}{path}.{key} must be a string", field)
    return text


def _plain_message(path: str, message: Any) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"messages{path} must be an object with a role", "messages")
    plain = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    if media := [key for key in _MEDIA_KEYS if plain.get(key)]:
        raise RequestError(f"messages{path} has {media[0]}, but {_TEXT_ONLY}", "messages")
    is_assistant = plain["role"] == "assistant"
    content = plain.get("content", "" if is_assistant or "content" in message else None)
    if is_assistant and isinstance(content, list):
        plain["content"], thoughts = _text_and_thoughts(content, f"{path}.content")
    else:
        plain["content"], thoughts = text_of(content, "messages", f"{path}.content"), ""
    if reasoning := next((plain[key] for key in _REASONING_KEYS if plain.get(key)), thoughts):
        plain = dict.fromkeys(_REASONING_KEYS, reasoning) | plain
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"messages{path}.tool_calls must be a list", "messages")
        plain["tool_calls"] = [_plain_call(f"{path}.tool_calls[{number}]", call) for number, call in enumerate(calls)]
    return plain


def _text_and_thoughts(parts: list[Any], path: str) -> tuple[str, str]:
    """Some clients send an earlier reply's reasoning as a part of its content."""
    texts, thoughts = [], []
    for index, part in enumerate(parts):
        if isinstance(part, Mapping) and part.get("type") == "thinking":
            thoughts.append(text_of(part.get("thinking"), "messages", f"{path}[{index}].thinking"))
        else:
            texts.append(text_of_part(part, "messages", f"{path}[{index}]"))
    return "\n".join(texts), "\n".join(thoughts)


def _plain_call(path: str, call: Any) -> dict[str, Any]:
    function = function_of(call, "messages", path)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # what the model got wrong is shown to it as it was
            arguments = json.loads(arguments)
    return {**call, "type": "function", "function": {**function, "arguments": arguments}}
