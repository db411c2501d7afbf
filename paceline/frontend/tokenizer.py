"""The checkpoint's tokenizer and chat template."""

from collections.abc import Mapping, Sequence
from typing import Any

from paceline.config import EngineConfig
from paceline.pretrained import load_tokenizer
from paceline.sampling_params import check_text

Conversation = Sequence[Mapping[str, Any]]


class Tokenizer:
    """Safe to call from several threads. `encode` releases the interpreter lock while it works."""

    def __init__(self, config: EngineConfig) -> None:
        self.transformers = load_tokenizer(config)
        self.eos_token_id: int | None = self.transformers.eos_token_id
        self._fast = getattr(self.transformers, "backend_tokenizer", None)
        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_text = self.decode(self._anchor)
        self._pieces: dict[int, str] = {}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        check_text("the prompt", text)
        if self._fast is None:
            return self.transformers.encode(text, add_special_tokens=add_special_tokens)
        return self._fast.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        return (self._fast or self.transformers).decode(token_ids, skip_special_tokens=skip_special_tokens)

    def decode_piece(self, token_id: int) -> str:
        """One token's text in mid-sentence: on its own, SentencePiece would drop its leading space."""
        if token_id not in self._pieces:
            self._pieces[token_id] = self.decode([*self._anchor, token_id])[len(self._anchor_text) :]
        return self._pieces[token_id]

    def token_id(self, text: str) -> int | None:
        """The token that is exactly this text, if there is one."""
        token = self.transformers.convert_tokens_to_ids(text)
        return token if token is not None and self.transformers.convert_ids_to_tokens(token) == text else None

    def chat_template(self, given: str | None, tools: Sequence[Any]) -> str:
        """A tokenizer may have several templates, one of them for tools."""
        if not (given or self.transformers.chat_template):
            raise ValueError("the tokenizer has no chat template: give `chat_template`, or use a plain prompt")
        return self.transformers.get_chat_template(given or None, tools or None)

    def render_chat(self, messages: Conversation, /, **template_arguments: Any) -> str:
        """The prompt for a conversation. It has its special tokens already: encode it without adding any."""
        try:
            return self.transformers.apply_chat_template(messages, tokenize=False, **template_arguments)
        except Exception as error:  # a template is a program, and may fail in any way on what it is given
            raise ValueError(f"the chat template refused the messages: {error}") from None


def plain_messages(messages: Conversation) -> list[dict[str, Any]]:
    """Checked, and each with a string for its content."""
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise ValueError("messages must be a list with at least one message")
    return [_plain_message(index, message) for index, message in enumerate(messages)]


def _plain_message(index: int, message: Any) -> dict[str, Any]:
    """Joins content that is given as a list of text parts."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"messages[{index}] must be an object with a role")
    content = message.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise ValueError(f"messages[{index}].content may hold text parts only")
        content = "\n".join(part["text"] for part in content)
    elif content is None and message["role"] == "assistant":
        content = ""
    if not isinstance(content, str):
        raise ValueError(f"messages[{index}].content must be a string or a list of text parts")
    return {**message, "content": content}
