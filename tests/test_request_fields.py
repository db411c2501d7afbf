"""Each field of a completion or a chat completion is honoured, harmless or refused. The model is scripted."""

import json
import logging
import math

import pytest

from paceline.chat.formats import HERMES
from paceline.errors import RequestError
from paceline.openai_api import screening
from paceline.openai_api.chat import ChatCompletion
from paceline.openai_api.completions import Completion
from paceline.protocol import TokenLogprobs
from tests.front_end import finished, smol_tokenizer
from tests.scripted import Script

USER = {"role": "user", "content": "Is it warm?"}
CHAT, PROMPT = {"messages": [USER]}, {"prompt": "one two three"}
FUNCTIONS = [{"name": "weather"}, {"name": "time"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


def script_for(body):
    return Script(ChatCompletion if "messages" in body else Completion)


def request_of(body):
    return script_for(body).prepare(body)[1][0].requests[0]


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(screening.logger, "filters", [screening._FirstTimeOnly()])
    with caplog.at_level(logging.WARNING):
        yield caplog


def test_an_unknown_field_is_logged_once_and_only_so_many_are(warnings):
    for _ in range(2):
        assert request_of(PROMPT | {"tempra\nture" + "e" * 1000: 0}).params.temperature == 1
    (line,) = warnings.messages
    assert "tempra\\nture" in line and len(line) < 200
    for number in range(30):
        request_of(PROMPT | {f"field {number} {each}": 1 for each in range(100)})
    assert len(warnings.messages) == 256


def test_hints_and_neutral_values_change_nothing(warnings):
    hints = {"verbosity": "low", "modalities": ["text"], "prediction": {"type": "content", "content": "a"}}
    hints |= {"use_beam_search": False, "length_penalty": 1.0, "echo": False, "vllm_xargs": {}, "store": True}
    hints |= {"thinking_token_budget": -1, "logits_processors": []}
    assert request_of(CHAT | hints) == request_of(CHAT) and not warnings.messages


@pytest.mark.parametrize(
    "fields",
    [
        {"modalities": ["text", "audio"]},
        {"audio": {"voice": "a"}},
        {"web_search_options": {}},
        {"use_beam_search": True},
        {"guided_json": {}},
        {"chat_template": "{{ 1 }}"},
        {"thinking_token_budget": 0},
        {"logits_processors": ["my.Processor"]},
        {"structured_outputs": {"regex": "a", "disable_any_whitespace": True}},
        {"top_k": "1.5"},
        {"prompt_logprobs": 1, "stream": True},
        {"truncate_prompt_tokens": 0},
        {"reasoning_effort": "some"},
        {"functions": FUNCTIONS, "tools": TOOLS},
        {"function_call": {"name": "other"}, "functions": FUNCTIONS},
        {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_cannot_be_honoured_is_refused_by_name(fields):
    with pytest.raises(RequestError, match=next(iter(fields))) as error:
        request_of(CHAT | fields)
    assert error.value.field == next(iter(fields))


@pytest.mark.parametrize("size", [4096, 4097, 100_000])
def test_a_long_prompt_has_the_code_and_the_words_that_clients_look_for(size):
    for body in ({"prompt": " a" * size}, {"messages": [USER | {"content": " a" * size}]}):
        with pytest.raises(RequestError, match="This model's maximum context length is 4096 tokens") as error:
            request_of(body)
        assert error.value.code == "context_length_exceeded"


@pytest.mark.parametrize("body", [CHAT, PROMPT], ids=["chat", "completion"])
def test_numbers_and_switches_may_be_spelt_as_vllm_takes_them(body):
    plain = {"max_tokens": 8, "top_k": 40, "temperature": 0.5, "priority": 1, "ignore_eos": True, "stop": "7"}
    spelt = {"max_tokens": "8", "top_k": 40.0, "temperature": "0.5", "priority": 1.0, "ignore_eos": "true", "stop": "7"}
    assert request_of(body | spelt) == request_of(body | plain)


def test_vllms_options_for_a_grammar_pass_while_they_are_off():
    off = {"json": None, "disable_any_whitespace": False, "whitespace_pattern": None, "structural_tag": None}
    dumped, plain = (request_of(CHAT | {"structured_outputs": {"regex": "a+"} | each}) for each in (off, {}))
    assert dumped == plain


def test_content_may_be_null_or_hold_bare_text_and_earlier_reasoning():
    script = Script(ChatCompletion, "{% for each in messages %}[{{ each.reasoning }}|{{ each.content }}]{% endfor %}")
    reply = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]
    said = [("user", ["a", {"type": "text", "text": "b"}]), ("assistant", reply), ("user", None)]
    script.prepare({"messages": [{"role": role, "content": content} for role, content in said]})
    assert script.prompts == ["[|a\nb][Hm.|Yes.][|]"]
    with pytest.raises(RequestError, match=r"messages\[0\].content must"):
        script.prepare({"messages": [{"role": "user", "contnet": "a"}]})


def test_a_top_p_of_zero_leaves_the_likeliest_token():
    assert request_of(CHAT | {"top_p": 0, "top_k": 50}).params.top_k == 1


def test_a_prompt_is_truncated_on_the_side_that_is_asked():
    tokens = smol_tokenizer().encode(PROMPT["prompt"])
    for prompt in (PROMPT["prompt"], tokens):
        body = {"prompt": prompt, "truncate_prompt_tokens": 2}
        assert request_of(body).prompt == tokens[-2:]
        assert request_of(body | {"truncation_side": "right"}).prompt == tokens[:2]
        assert Script(Completion).json(body | {"echo": True})["choices"][0]["text"] == " two threeYes."
    long = {"messages": [USER | {"content": " a" * 40_000}], "truncate_prompt_tokens": -1, "max_tokens": 96}
    assert len(request_of(long).prompt) == 4000


def test_special_tokens_are_added_to_a_prompt_and_not_to_a_chat_unless_asked(monkeypatch):
    encode = smol_tokenizer().encode
    monkeypatch.setattr(smol_tokenizer(), "encode", lambda text, special: [7] * special + encode(text))
    bodies = [PROMPT, PROMPT | {"add_special_tokens": False}, CHAT, CHAT | {"add_special_tokens": True}]
    assert [request_of(body).prompt[0] == 7 for body in bodies] == [True, False, False, True]


@pytest.mark.parametrize("body", [CHAT, PROMPT], ids=["chat", "completion"])
def test_ids_and_running_usage(body):
    script, prompt = script_for(body), request_of(body).prompt
    body = body | {"return_token_ids": True, "request_id": "mine"}
    options = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    whole, chunks = script.json(body), script.json(body | options)
    holders = [each if "messages" in body else each["choices"][0] for each in (whole, *chunks[:-1])]
    assert [each.get("prompt_token_ids") for each in holders] == [prompt, prompt, None, None]
    assert [(each["usage"]["prompt_tokens"], each["usage"]["completion_tokens"]) for each in chunks] == [
        (len(prompt), count) for count in (1, 2, 3, 3)
    ]
    assert whole["id"] == chunks[0]["id"] and whole["id"].endswith("cmpl-mine")


@pytest.mark.parametrize("body", [CHAT, PROMPT], ids=["chat", "completion"])
def test_prompt_logprobs_have_vllms_layout(body):
    logprobs = {"logprobs": True if "messages" in body else 0, "return_tokens_as_token_ids": True}
    exchange, (generation,) = script_for(body).prepare(body | logprobs | {"prompt_logprobs": 1})
    prompt, score = generation.requests[0].prompt, TokenLogprobs(-math.inf, 9, [40], [-0.5])
    generation.prompt_scores = [score] * (len(prompt) - 1)
    reply = json.loads(b"".join(exchange.reply([finished(generation, [50], score)])))
    scores = (reply if "messages" in body else reply["choices"][0])["prompt_logprobs"]
    assert len(scores) == len(prompt) and scores[0] is None
    assert scores[1]["40"] == {"logprob": -0.5, "rank": 1, "decoded_token": "8"}
    assert scores[1][str(prompt[1])]["logprob"] == -9999
    assert "token_id:50" in json.dumps(reply["choices"][0]["logprobs"])


def test_reasoning_has_both_names_unless_it_is_not_wanted():
    script = Script(ChatCompletion, "{{ messages[0].content }}{{ documents[0].text if documents }}<think>")
    script.reply = "Hm.</think>Yes."
    message = script.json(CHAT)["choices"][0]["message"]
    assert (message["reasoning"], message["reasoning_content"], message["content"]) == ("Hm.", "Hm.", "Yes.")
    assert "Hm" not in json.dumps(script.json(CHAT | {"include_reasoning": False, "documents": [{"text": "21 C"}]}))
    assert script.prompts[-1] == "Is it warm?21 C<think>"


def test_only_the_allowed_tools_are_shown_and_called():
    script = Script(ChatCompletion)
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    (request,) = script.prepare(CHAT | {"tools": TOOLS, "tool_choice": allowed})[1][0].requests
    assert all("time" in text and "weather" not in text for text in (script.prompts[-1], request.grammar))


def test_the_older_functions_get_the_older_reply():
    script = Script(ChatCompletion)
    script.reply = HERMES.spell("time", {"a": 1}) + HERMES.spell("weather", {})
    (choice,) = script.json(CHAT | {"functions": FUNCTIONS})["choices"]
    call = {"name": "time", "arguments": '{"a": 1}'}
    assert (choice["finish_reason"], choice["message"]["function_call"]) == ("function_call", call)
    deltas = [chunk["choices"][0]["delta"] for chunk in script.json(CHAT | {"functions": FUNCTIONS, "stream": True})]
    assert "".join(delta.get("function_call", {}).get("arguments", "") for delta in deltas) == call["arguments"]
    result = {"role": "function", "name": "time", "content": "noon"}
    script.prepare({"messages": [USER, choice["message"], result], "functions": FUNCTIONS})
    assert HERMES.spell("time", {"a": 1}) in script.prompts[-1] and "<tool_response>\nnoon" in script.prompts[-1]
