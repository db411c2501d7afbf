"""Checks a request's tools, and puts them and the earlier calls into the form that the chat template can show."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from paceline.chat.formats import CallFormat

Message = dict[str, Any]
Schemas = dict[str, Mapping[str, Any]]
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def callable_tools(tools: Any, choice: Any) -> Schemas:
    """The schema of each function that the reply may call, by name."""
    if not isinstance(tools, Sequence) or isinstance(tools, str):
        raise ValueError("tools must be a list")
    schemas: Schemas = {}
    for index, tool in enumerate(tools):
        function = _function(tool, f"tools[{index}]")
        if function["name"] in schemas:
            raise ValueError(f"tools has two functions named {function['name']!r}")
        if not isinstance(parameters := function.get("parameters") or _NO_PARAMETERS, Mapping):
            raise ValueError(f"tools[{index}].function.parameters must be a JSON schema")
        schemas[function["name"]] = {**parameters, "type": "object"}
    if isinstance(choice, Mapping):
        if (name := _function(choice, "tool_choice")["name"]) not in schemas:
            raise ValueError(f"tool_choice names {name!r}, which is not among the tools")
        return {name: schemas[name]}
    if choice not in ("none", "auto", "required"):
        raise ValueError(f"tool_choice must be 'none', 'auto', 'required' or a function, not {choice!r}")
    if choice == "required" and not schemas:
        raise ValueError("tool_choice is 'required', but there are no tools")
    return {} if choice == "none" else schemas


def for_template(messages: list[Message], tools: Sequence[Any], template: str, spelling: CallFormat) -> list[Message]:
    """What the template would silently drop is written into the messages' text."""
    messages = [_with_decoded_calls(index, message) for index, message in enumerate(messages)]
    if "developer" not in template:  # OpenAI's newer name for the role
        messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
    if "tool_calls" not in template:
        messages = _calls_as_text(messages, spelling)
    if tools and not re.search(r"\btools\b", template):
        first, guide = messages[0], _instructions(tools, spelling)
        messages[0] = {**first, "content": f"{guide}\n\n{first['content']}"}  # not every template has a system role
    return messages


def _function(entry: Any, where: str) -> Mapping[str, Any]:
    """Takes OpenAI's {"type": "function", "function": {...}}, or the inner object alone."""
    if not isinstance(entry, Mapping) or entry.get("type", "function") != "function":
        raise ValueError(f"{where} must be an object of the type 'function'")
    function = entry.get("function", entry)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise ValueError(f"{where}.function must be an object with a name")
    return function


def _with_decoded_calls(index: int, message: Message) -> Message:
    """Templates encode the arguments themselves, and some take the mere key `tool_calls` for a call."""
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    if not (calls := message.get("tool_calls")):
        return others
    if not isinstance(calls, list | tuple):
        raise ValueError(f"messages[{index}].tool_calls must be a list")
    decoded = []
    for number, call in enumerate(calls):
        function = _function(call, f"messages[{index}].tool_calls[{number}]")
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):  # what the model got wrong is shown to it as it was
                arguments = json.loads(arguments)
        decoded.append({**call, "function": {**function, "arguments": arguments}})
    return {**others, "tool_calls": decoded}


def _calls_as_text(messages: list[Message], spelling: CallFormat) -> list[Message]:
    """Results in a row become one user message, since some templates insist that the roles alternate."""
    groups: list[tuple[Message, list[str]]] = []
    for message in messages:
        if message["role"] != "tool":
            functions = [call["function"] for call in message.get("tool_calls", ())]
            calls = [spelling.spell(function["name"], function["arguments"]) for function in functions]
            groups.append((message, [message["content"], *calls]))
            continue
        if not groups or groups[-1][0]["role"] != "user":
            groups.append(({"role": "user"}, []))
        groups[-1][1].append(f"<tool_response>\n{message['content']}\n</tool_response>")
    return [{**message, "content": "\n".join(filter(None, parts))} for message, parts in groups]


def _instructions(tools: Sequence[Any], spelling: CallFormat) -> str:
    functions = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    example = spelling.spell("function_name", {"parameter_name": "value"})
    return f"You can call these functions:\n{functions}\n\nTo call one, write:\n{example}"
