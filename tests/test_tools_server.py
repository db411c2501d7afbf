"""Structured output, tools and reasoning over HTTP, with the real SmolLM2 and the vendors' own packages."""

import asyncio
import json
from typing import Literal

import agents
import anthropic
import openai
import pydantic
import pytest

import paceline
from tests.serving import SMOL, schema_format, serving
from tests.test_tools import CALL, HERMES, HISTORY, PLACE, QUESTION, TOOLS

pytestmark = pytest.mark.slow

ASK = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_tokens": 80}
TEMPLATE = HERMES + "<think>{{ '' if thinking else '</think>' }}"
SPELT = '<tool_call>{"name":"time","arguments":{"é":1}}</tool_call>'


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    warm: bool


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE)
    with serving(SMOL, "--served-model-name=smol", f"--chat-template={template}", "--max-model-len=1024") as server:
        yield server
        server.await_idle()
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def api(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as api:
        yield api


@pytest.fixture(params=["whole", "streamed"])
def ask(request, api):
    """Gives the choices, which the package itself puts together if they are streamed."""

    def streamed(**fields):
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in api.chat.completions.create(**ASK | fields, stream=True):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices

    return streamed if request.param == "streamed" else lambda **f: api.chat.completions.create(**ASK | f).choices


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def test_parse_gives_models_for_answers_and_for_calls(api):
    assert isinstance(api.chat.completions.parse(**ASK, response_format=Place).choices[0].message.parsed, Place)
    tools = [openai.pydantic_function_tool(Place)]
    reply = api.chat.completions.parse(**ASK, tools=tools, tool_choice="required", parallel_tool_calls=False)
    (call,) = reply.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Place)
    again = api.chat.completions.create(
        **ASK | {"messages": [*QUESTION, reply.choices[0].message, HISTORY[-1]], "max_tokens": 2}, tools=tools
    )
    assert again.usage.prompt_tokens > reply.usage.prompt_tokens + 10
    with api.chat.completions.stream(**ASK, response_format=Place) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Place)


def test_json_object(ask):
    messages = [{"role": "user", "content": 'Reply with this JSON: {"a": 1}'}]
    (choice,) = ask(messages=messages, response_format={"type": "json_object"})
    assert choice.finish_reason == "stop" and isinstance(json.loads(choice.message.content), dict)


def test_a_named_tool_is_called_in_every_sample(ask):
    choices = ask(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}}, n=2)
    assert [(choice.finish_reason, calls_of(choice)) for choice in choices] == [
        ("tool_calls", [("weather", {"city": "Paris"})])
    ] * 2
    assert len({choice.message.tool_calls[0].id for choice in choices}) == 2


def test_calls_of_the_models_own_accord(ask):
    forced = {"structured_outputs": {"choice": [f"Wait.\n{SPELT}"]}}
    (choice,) = ask(tools=TOOLS, extra_body=forced)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Wait.")
    assert calls_of(choice) == [("time", {"é": 1})]


def test_reasoning_that_the_template_opens(ask):
    extra = {"chat_template_kwargs": {"thinking": True}, "structured_outputs": {"choice": ["yes", "no"]}}
    (choice,) = ask(extra_body=extra, max_tokens=5)
    assert choice.finish_reason == "length" and choice.message.reasoning_content and not choice.message.content
    extra["chat_template_kwargs"] = {}
    (choice,) = ask(extra_body=extra)
    assert choice.message.content in ("yes", "no") and not hasattr(choice.message, "reasoning_content")


def test_reasoning_goes_on_in_a_continued_message(ask):
    messages = [*QUESTION, {"role": "assistant", "content": "<think>Paris is"}]
    extra = {"continue_final_message": True, "structured_outputs": {"choice": ["yes"]}}
    (choice,) = ask(messages=messages, extra_body=extra, max_tokens=3)
    assert choice.message.reasoning_content and not choice.message.content


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (schema_format({"type": "word"}), "word"),
        (schema_format({"$ref": "#"}), "matches nothing"),
        (schema_format({"enum": list(range(100_000))}), "limit"),
        (schema_format(None), "schema is missing"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}}, "either"),
        ({"structured_outputs": {"grammar": "start: <|absent|>"}}, "absent"),
        ({"structured_outputs": "a"}, "must be a dict"),
        ({"tools": [{"type": "web_search"}]}, "of the type 'function'"),
        ({"tools": TOOLS * 2}, "two functions"),
        ({"tools": TOOLS, "tool_choice": "always"}, "always"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "other"),
        ({"tools": TOOLS, "tool_choice": "required", "structured_outputs": {"regex": "a"}}, "demands a call"),
        ({"tool_choice": "required"}, "no tools"),
        ({"messages": [{"role": "assistant", "tool_calls": [CALL, {}]}]}, r"tool_calls\[1\]"),
    ],
)
def test_a_bad_request_gets_a_400(ask, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(extra_body=fields)


def test_completions_and_the_client(server):
    reply = server.http.post("/v1/completions", json={"prompt": "a", **schema_format({"const": 1})})
    assert reply.json()["choices"][0]["text"] == "1"
    with paceline.Client(server.url) as client:
        params = paceline.SamplingParams(structured_outputs=paceline.StructuredOutputsParams(regex="[0-9]{2}"))
        assert client.generate("a", params, use_tqdm=False)[0].outputs[0].text.isdecimal()
        (result,) = client.chat(HISTORY, tools=TOOLS, tool_choice=TOOLS[1], use_tqdm=False)
        assert result.outputs[0].message["tool_calls"][0]["function"]["name"] == "time"
        with pytest.raises(paceline.InvalidRequestError, match="look-ahead"):
            client.generate("a", paceline.SamplingParams(structured_outputs={"regex": "(?=a)"}))
    tokens = server.http.post("/tokenize", json={"messages": HISTORY, "tools": TOOLS}).json()["tokens"]
    assert tokens == result.prompt_token_ids


@pytest.mark.parametrize("streamed", [False, True])
def test_the_agents_sdk_runs_a_tool_and_gets_a_typed_answer(server, streamed):
    agents.set_tracing_disabled(True)
    cities = []

    @agents.function_tool
    def weather(city: Literal["Paris", "Rome"]) -> str:
        """How warm it is."""
        cities.append(city)
        return "21 C"

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as api:
            # The SDK demands a call only in the first turn. So small a model would then call for ever, if it could.
            weather.is_enabled = lambda *_: not cities
            agent = agents.Agent(
                "guide",
                instructions="Be brief.",
                model=agents.OpenAIResponsesModel("smol", api),
                model_settings=agents.ModelSettings(temperature=0, tool_choice="required", parallel_tool_calls=False),
                tools=[weather],
                output_type=Place,
            )
            if not streamed:
                return await agents.Runner.run(agent, "Is it warm in Paris?")
            result = agents.Runner.run_streamed(agent, "Is it warm in Paris?")
            assert "tool_output" in [getattr(event, "name", None) async for event in result.stream_events()]
            return result

    result = asyncio.run(run())
    assert cities == ["Paris"] and isinstance(result.final_output, Place)
    assert result.context_wrapper.usage.requests == 2


def test_anthropics_package_goes_through_a_tool_loop(server):
    ask = {"model": "smol", "system": "Be brief.", "tools": [{"name": "weather", "input_schema": PLACE}]}
    greedy = {"max_tokens": 60, "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as api:
        choice = {"type": "any", "disable_parallel_tool_use": True}
        with api.messages.stream(**ask, **greedy, messages=QUESTION, tool_choice=choice) as stream:
            first = stream.get_final_message()
        (call,) = first.content
        assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Paris"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "21 C"}
        ask["messages"] = [*QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        second = api.messages.parse(**ask, **greedy, output_format=Place, tool_choice={"type": "none"})
        assert second.stop_reason == "end_turn" and isinstance(second.parsed_output, Place)
        count = api.messages.count_tokens(**ask, tool_choice={"type": "none"}).input_tokens
        assert count == second.usage.input_tokens + second.usage.cache_read_input_tokens

        long = {"model": "smol", "messages": [{"role": "user", "content": "a b " * 1000}]}
        assert api.messages.count_tokens(**long).input_tokens > 2000
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as error:
            api.messages.create(**long, max_tokens=1)
        assert (error.value.body["type"], error.value.body["error"]["type"]) == ("error", "invalid_request_error")
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            api.messages.count_tokens(**long | {"model": "other"})


def test_anthropics_tool_runner_goes_on_without_a_thread_and_learns_the_requests_id(server):
    cities = []

    @anthropic.beta_tool(input_schema=PLACE)
    def weather(city):
        cities.append(city)
        return "21 C"

    choice = {"type": "any", "disable_parallel_tool_use": True}
    ask = {"model": "smol", "messages": QUESTION, "max_tokens": 60, "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as api:
        (reply,) = api.beta.messages.tool_runner(**ask, tools=[weather], tool_choice=choice, max_iterations=1)
    assert cities == ["Paris"]
    server.await_log(f"POST /v1/messages 200 id={reply._request_id} ")


def test_the_version(server):
    assert server.http.get("/version").json() == {"version": paceline.__version__}
