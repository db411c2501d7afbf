"""The reply parser, on text that is cut anywhere."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.chat.formats import HERMES, LLAMA, call_format, thinks
from paceline.chat.parser import ReplyParser

CALL = '{"name": "f", "arguments": {"a": "}"}}'
F = ("f", '{"a": "}"}')
FRAGMENTS = [*'{}"\\ \n;<x', "<think>", "</think>", "</thi", "<tool_call>", "</tool_call>", "<tool", "<|python_tag|>"]
FRAGMENTS += [CALL, '{"name": "f", "parameters": {', '{"name": "g"}', '{"name": "other", "arguments": {}}']
CUTS = st.lists(st.integers(0, 400), max_size=60)
FORMATS = st.sampled_from([HERMES, LLAMA])
VALUES = st.recursive(
    st.none() | st.integers() | st.text() | st.sampled_from(FRAGMENTS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
thorough = settings(max_examples=300, deadline=None, derandomize=True, database=None)


def read(text, cuts=(), thinking="optional", spelling=HERMES, parallel=True):
    """Puts the deltas together as a client does."""
    parser = ReplyParser(thinking, spelling, {"f", "g"}, parallel)
    edges = [0, *sorted(min(cut, len(text)) for cut in cuts), len(text)]
    deltas = [parser.feed(text[start:end], n == len(edges) - 2) for n, (start, end) in enumerate(pairwise(edges))]
    calls = []
    for piece in (piece for delta in deltas for piece in delta.get("tool_calls", ())):
        if "id" in piece:
            calls.append((piece["function"]["name"], ""))
        assert piece["index"] == len(calls) - 1
        calls[-1] = calls[-1][0], calls[-1][1] + piece["function"]["arguments"]
    return *("".join(delta.get(key, "") for delta in deltas) for key in ("reasoning_content", "content")), calls


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (" a < b <tool", {}, ("", " a < b <tool", [])),
        ("<think>\nhm\n</think>\n\nyes", {}, ("hm", "yes", [])),
        ("hm</think>yes", {"thinking": "begun"}, ("hm", "yes", [])),
        ("<think>cut short", {}, ("cut short", "", [])),
        ("a <think>b</think>", {}, ("", "a <think>b</think>", [])),
        ("<think>a</think>", {"thinking": "never"}, ("", "<think>a</think>", [])),
        (f"<think><tool_call>{CALL}</think>no", {}, (f"<tool_call>{CALL}", "no", [])),
        (f"Wait.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>\n", {}, ("", "Wait.", [F, F])),
        (f"<tool_call>{CALL}</tool_call><tool_call>{CALL}</tool_call>", {"parallel": False}, ("", "", [F])),
        (f"<tool_call>{CALL}</tool_c", {}, ("", "", [F])),
        ('<tool_call>{"name": "f", "arguments": {"a', {}, ("", "", [("f", '{"a')])),
        ('<tool_call>{"arguments": {"a": 1}, "name": "g"}</tool_call>', {}, ("", "", [("g", '{"a":1}')])),
        ('<tool_call>{"name": "g"}</tool_call> Done.', {}, ("", " Done.", [("g", "{}")])),
        ('<tool_call>{"name": "h"}</tool_call>', {}, ("", '<tool_call>{"name": "h"}</tool_call>', [])),
        ("<tool_call>oops</tool_call>", {}, ("", "<tool_call>oops</tool_call>", [])),
        (f"<|python_tag|>{CALL}; {CALL}\n", {"spelling": LLAMA}, ("", "", [F, F])),
        ('{"type": "function", "name": "g", "parameters": {}}', {"spelling": LLAMA}, ("", "", [("g", "{}")])),
        ('{"name": "Ada", "age": 36}', {"spelling": LLAMA}, ("", '{"name": "Ada", "age": 36}', [])),
        (f"Like this: {CALL}", {"spelling": LLAMA}, ("", f"Like this: {CALL}", [])),
    ],
)
def test_a_reply_is_split_into_its_parts(text, options, expected):
    assert read(text, **options) == read(text, range(len(text)), **options) == expected


@thorough
@given(st.lists(st.sampled_from(FRAGMENTS)), CUTS, st.sampled_from(["never", "optional", "begun"]), FORMATS)
def test_cuts_never_change_the_result(fragments, cuts, thinking, spelling):
    text = "".join(fragments)
    whole = read(text, (), thinking, spelling)
    assert read(text, cuts, thinking, spelling) == read(text, range(len(text)), thinking, spelling) == whole
    if thinking == "never" and not whole[2]:
        assert whole[1] == text


@thorough
@given(st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), min_size=1, max_size=3), CUTS, FORMATS)
def test_any_arguments_come_back(all_arguments, cuts, spelling):
    text = "<think>so</think>" + "\n".join(spelling.spell("f", arguments) for arguments in all_arguments)
    reasoning, content, calls = read(text, cuts, spelling=spelling)
    assert (reasoning, content, [json.loads(arguments) for _, arguments in calls]) == ("so", "", all_arguments)


def test_the_settings_override_the_template():
    assert (call_format("auto", "ipython"), call_format("hermes", "ipython")) == (LLAMA, HERMES)
    assert thinks("auto", "</think>") and thinks("think", "")
    assert not thinks("auto", "") and not thinks("none", "<think>")


def test_text_and_arguments_go_out_as_they_come():
    parser = ReplyParser("optional", HERMES, {"f"}, True)
    assert parser.feed("<think>Let me", False) == {"content": "", "reasoning_content": "Let me"}
    assert parser.feed("</think>One moment <tool", False) == {"content": "One moment"}
    (call,) = parser.feed('_call>{"name": "f", "arguments": {"a', False)["tool_calls"]
    assert call["function"] == {"name": "f", "arguments": '{"a'}
    assert parser.feed('": 1', False)["tool_calls"] == [{"index": 0, "function": {"arguments": '": 1'}}]
