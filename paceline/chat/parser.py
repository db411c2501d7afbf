"""Splits a reply into reasoning, content and tool calls as it arrives. How the text was cut never changes the result.

The parser is a coroutine: it reads as if it had the whole text, and yields wherever it needs more to decide.
"""

import re
import uuid
from collections.abc import Collection, Generator
from typing import Any, Literal, TypeVar

import msgspec

from paceline.chat.formats import THINK_CLOSE, THINK_OPEN, CallFormat

T = TypeVar("T")
Reading = Generator[None, None, T]
Thinking = Literal["never", "optional", "begun"]  # "begun": the prompt has opened the tag
_SPACES, _NEWLINES = re.compile(r"\s*"), re.compile(r"\n*")
_CALL_HEAD = re.compile(r'\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


class _Call(msgspec.Struct):
    name: str
    arguments: dict[str, Any] | str | None = None
    parameters: dict[str, Any] | str | None = None


class ReplyParser:
    """What only looks like a call of one of `names` stays content. Without `parallel`, later calls are dropped."""

    def __init__(self, thinking: Thinking, spelling: CallFormat, names: Collection[str], parallel: bool) -> None:
        self.num_calls = 0
        self._spelling = spelling
        self._names = names
        self._parallel = parallel
        self._text = ""  # not yet given out
        self._ended = False
        self._delta: dict[str, Any] = {}
        self._reader = self._read(thinking)

    def feed(self, text: str, final: bool) -> dict[str, Any]:
        """What has become certain, as the `delta` of one of OpenAI's chunks."""
        self._text, self._ended, self._delta = self._text + text, final, {"content": ""}
        next(self._reader)
        return self._delta

    def message(self, text: str) -> dict[str, Any]:
        """A whole reply, as OpenAI's assistant message."""
        message = {"role": "assistant", **self.feed(text, final=True)}
        for call in message.get("tool_calls", ()):
            del call["index"]
        if not message["content"] and message.keys() & {"tool_calls", "reasoning_content"}:
            message["content"] = None
        return message

    def _read(self, thinking: Thinking) -> Reading[None]:
        if thinking != "never":
            yield from self._read_reasoning(thinking == "begun")
        if self._names and self._spelling.closing:
            yield from self._read_tagged_calls(self._spelling.closing)
        elif self._names:
            yield from self._read_leading_calls()
        while True:
            self._give("content", len(self._text))
            yield

    def _read_reasoning(self, begun: bool) -> Reading[None]:
        start = yield from self._past(THINK_OPEN)
        if start or begun:
            self._take((yield from self._past_run(_NEWLINES, start)))
            if end := (yield from self._give_until(THINK_CLOSE, "reasoning_content")):
                self._take((yield from self._past_run(_NEWLINES, end)))

    def _read_tagged_calls(self, closing: str) -> Reading[None]:
        while start := (yield from self._give_until(self._spelling.opening, "content")):
            if (yield from self._read_call(start)):
                self._take((yield from self._past(closing)))
                yield from self._drop_last_scrap(closing)

    def _read_leading_calls(self) -> Reading[None]:
        start = yield from self._past(self._spelling.opening)
        while (yield from self._read_call(start)):
            yield from self._drop_last_scrap(";")
            start = yield from self._past(";")

    def _read_call(self, start: int) -> Reading[bool]:
        """Takes the call at `start`, and all before it. If there is none, gives what it has read as content."""
        if not (inside := (yield from self._past("{", start))):
            self._give("content", start)
            return False
        brace = yield from self._past_brace(inside, streaming=False)
        head = _CALL_HEAD.fullmatch(self._text, inside, brace) if brace else None
        if head and head[1] in self._names:  # the usual order, in which the arguments can go out as they come
            self._begin_call(head[1], self._take(brace)[-1])
            self._add_arguments(self._take((yield from self._past_object(0, streaming=True))))
            self._take((yield from self._past("}")))
            return True
        end = yield from self._past_object(inside, streaming=False)
        try:
            call = msgspec.json.decode(self._text[inside - 1 : end], type=_Call)
        except (msgspec.DecodeError, RecursionError):
            call = None
        if call is None or call.name not in self._names:
            self._give("content", end)
            return False
        self._take(end)
        arguments = call.arguments or call.parameters or {}
        self._begin_call(
            call.name, arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
        )
        return True

    def _give_until(self, tag: str, field: str) -> Reading[int]:
        """Gives out the text before the tag, less the space between them. Returns where the tag ends, or 0."""
        while (index := self._text.find(tag)) < 0:
            if self._ended:
                self._give(field, len(self._text))
                return 0
            num_doubtful = max(size for size in range(len(tag)) if self._text.endswith(tag[:size]))
            self._give(field, len(self._text[: len(self._text) - num_doubtful].rstrip()))
            yield
        self._give(field, len(self._text[:index].rstrip()))
        return self._text.index(tag) + len(tag)

    def _drop_last_scrap(self, tag: str) -> Reading[None]:
        """Space or a part of the tag, with nothing after it, is not worth calling content."""
        while tag.startswith(self._text.strip()):
            if self._ended:
                self._text = ""
                return
            yield

    def _past(self, tag: str, start: int = 0) -> Reading[int]:
        """Where the tag ends, if only space comes before it, and otherwise 0."""
        start = yield from self._past_run(_SPACES, start)
        while len(self._text) - start < len(tag) and tag.startswith(self._text[start:]) and not self._ended:
            yield
        return start + len(tag) if self._text.startswith(tag, start) else 0

    def _past_run(self, run: re.Pattern[str], start: int) -> Reading[int]:
        while True:
            start = match.end() if (match := run.match(self._text, start)) else start
            if start < len(self._text) or self._ended:
                return start
            yield

    def _past_object(self, index: int, streaming: bool) -> Reading[int]:
        """Where the JSON object that `index` is in ends, or else the text."""
        depth = 1
        while depth and (index := (yield from self._past_brace(index, streaming))):
            depth += 1 if self._text[index - 1] == "{" else -1
        return index or len(self._text)

    def _past_brace(self, index: int, streaming: bool) -> Reading[int]:
        """Just past the next brace outside a string, or 0. While `streaming`, all that is read counts as arguments."""
        quoted = escaped = False
        while True:
            while index == len(self._text):
                if self._ended:
                    return 0
                if streaming:
                    self._add_arguments(self._take(index))
                    index = 0
                yield
            char, index = self._text[index], index + 1
            if char in "{}" and not quoted:
                return index
            quoted, escaped = quoted != (char == '"' and not escaped), quoted and char == "\\" and not escaped

    def _take(self, end: int) -> str:
        text, self._text = self._text[:end], self._text[end:]
        return text

    def _give(self, field: str, end: int) -> None:
        if end:
            self._delta[field] = self._delta.get(field, "") + self._take(end)

    def _begin_call(self, name: str, arguments: str) -> None:
        self.num_calls += 1
        if self._parallel or self.num_calls == 1:
            function = {"name": name, "arguments": arguments}
            call = {"index": self.num_calls - 1, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
            self._delta.setdefault("tool_calls", []).append({**call, "function": function})

    def _add_arguments(self, text: str) -> None:
        if text and (self._parallel or self.num_calls == 1):
            calls = self._delta.setdefault("tool_calls", [{"index": self.num_calls - 1, "function": {"arguments": ""}}])
            calls[-1]["function"]["arguments"] += text
