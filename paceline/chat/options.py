"""What a chat request may say beyond its messages and its sampling."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct


class ChatOptions(Struct, frozen=True, forbid_unknown_fields=True):
    chat_template: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Mapping[str, Any]] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
