"""What a completion and a chat completion have in common."""

import itertools
import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from paceline.errors import RequestError
from paceline.frontend.generation import Generation
from paceline.frontend.intake import Intake, Item
from paceline.openai_api.errors import error_object
from paceline.openai_api.exchange import Streamable
from paceline.openai_api.logprobs import Pieces, prompt_logprobs
from paceline.openai_api.response_formats import ResponseFormat, with_format
from paceline.openai_api.screening import read_request
from paceline.outputs import CompletionOutput, RequestOutput
from paceline.sampling_params import SamplingParams

SAMPLING_FIELDS = frozenset(SamplingParams.__struct_fields__) - {"logprobs", "prompt_logprobs", "detokenize"}
# vLLM's further options of `structured_outputs`, which a client that dumps its object sends although they are off.
_GRAMMAR_OPTIONS = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern", "structural_tag")
# The fields of a request that can stand behind each of the engine's. The first that was sent is to blame.
_SOURCES = {
    "structured_outputs": ("structured_outputs", "response_format", "tools", "functions"),
    "tools": ("tools", "functions"),
    "tool_choice": ("tool_choice", "function_call"),
    "logprobs": ("top_logprobs",),
    "prompt_logprobs": ("prompt_logprobs", "logprobs"),
    "max_tokens": ("max_completion_tokens",),
    "prompt": ("prompt", "messages"),
}


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Fields(Struct, frozen=True, kw_only=True):
    """A request's fields, other than those that `SamplingParams` checks."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    priority: int = 0
    cache_salt: str | None = None
    request_id: Annotated[str, Meta(max_length=256)] = ""
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: Annotated[int, Meta(ge=0)] | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    response_format: ResponseFormat | None = None


class ChoiceExchange(Streamable):
    """Its reply is a list of choices. `model` names the model in the reply if the request does not."""

    _ID_PREFIX: ClassVar[str]
    _OBJECT: ClassVar[str]
    _CHUNK_OBJECT: ClassVar[str]
    _FIELDS: ClassVar[type[Fields]]

    def __init__(self, body: Mapping[str, Any], intake: Intake, model: str) -> None:
        self._intake = intake
        self._names = {
            field: sent[0]
            for field, sources in _SOURCES.items()
            if (sent := [name for name in sources if body.get(name) is not None])
        }
        with self._blaming():
            self._fields, sampling = read_request(body, self._FIELDS, SAMPLING_FIELDS)
            self.params, self._prompts = self._read(self._with_common_fields(sampling))
        fields = self._fields
        self.id = self._ID_PREFIX + (fields.request_id or uuid.uuid4().hex)
        self.stream, self.asked_model = fields.stream, fields.model
        self._adapter_folder = intake.adapters.folders.get(fields.model or "")
        self.num_samples = len(self._prompts) * self.params.n
        self._pieces = Pieces(intake, fields.return_tokens_as_token_ids)
        self._head = {
            "id": self.id,
            "object": self._CHUNK_OBJECT,
            "created": int(time.time()),
            "model": fields.model or model,
        }
        self._begun_prompts: set[int] = set()
        self._num_prompt_tokens = self._num_cached_tokens = self._num_completion_tokens = 0

    def prepare(self, fallback_seed: str | None = None) -> list[Generation]:
        priority, salt = self._fields.priority, self._fields.cache_salt
        seeds = (fallback_seed and f"{fallback_seed}, prompt {index}" for index in itertools.count())
        items = [
            Item(prompt, self.params, priority, salt, next(seeds), adapter_folder=self._adapter_folder)
            for prompt in self._prompts
        ]
        with self._blaming():
            return self._prepare(items)

    def blamed(self, error: Exception) -> Exception:
        if isinstance(error, RequestError) and error.field in self._names:
            return error.renamed(self._names[error.field])
        return error

    def reply(self, generations: Sequence[Generation]) -> Iterator[bytes]:
        encode, results = msgspec.json.encode, map(Generation.take_whole, generations)
        first = next(results)
        yield encode({**self._head, "object": self._OBJECT, **self._preface(first)})[:-1] + b',"choices":['
        numbered = enumerate(itertools.chain([first], results))
        choices = (each for index, result in numbered for each in self._choices(index, result, False))
        for count, choice in enumerate(choices):
            yield b"," * bool(count) + encode(choice)
        yield b'],"usage":%b}' % encode(self._usage())

    def events(self, prompt_index: int, news: RequestOutput) -> Iterator[bytes]:
        options = self._fields.stream_options
        preface = {} if self._begun_prompts else self._preface(news)
        for choice in self._choices(prompt_index, news, True):
            chunk = {**self._head, **preface, "choices": [choice]}
            if options.include_usage:
                chunk["usage"] = self._usage() if options.continuous_usage_stats else None
            yield _event(chunk)
            preface = {}

    def last_events(self, failure: RequestError | None) -> bytes:
        last = b""
        if failure:
            last = _event(error_object(failure))
        elif self._fields.stream_options.include_usage:
            last = _event({**self._head, "choices": [], "usage": self._usage()})
        return last + b"data: [DONE]\n\n"

    @abstractmethod
    def _read(self, sampling: dict[str, Any]) -> tuple[SamplingParams, Sequence[Any]]:
        """The parameters and the prompts, from the arguments for `SamplingParams` that the body has so far."""

    @abstractmethod
    def _prepare(self, items: list[Item]) -> list[Generation]: ...

    @abstractmethod
    def _preface(self, first: RequestOutput) -> dict[str, Any]:
        """Further members of the reply, or of its first chunk."""

    @abstractmethod
    def _choice(self, index: int, result: RequestOutput, output: CompletionOutput, streamed: bool) -> dict[str, Any]:
        """A whole choice, or its next piece."""

    def _with_common_fields(self, sampling: dict[str, Any]) -> dict[str, Any]:
        fields = self._fields
        if fields.prompt_logprobs is not None and fields.stream:
            raise RequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        if sampling.get("top_p") == 0:  # OpenAI allows it, and only the likeliest token is left
            sampling |= {"top_p": 1.0, "top_k": 1}
        if isinstance(rules := sampling.get("structured_outputs"), dict):
            sampling["structured_outputs"] = {
                name: value for name, value in rules.items() if value or name not in _GRAMMAR_OPTIONS
            }
        return with_format(sampling | {"prompt_logprobs": fields.prompt_logprobs}, fields.response_format)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        limit = None if self._fields.truncate_prompt_tokens is None else self._intake.encode_limit
        return self._truncated(self._intake.encode(text, add_special_tokens, limit))

    def _truncated(self, tokens: list[int]) -> list[int]:
        if (count := self._fields.truncate_prompt_tokens) is None:
            return tokens
        if count < 0:  # as many as leave room for the reply
            count = max(0, self._intake.info.max_model_len - (self.params.max_tokens or 1))
        if not count:
            raise RequestError("truncate_prompt_tokens leaves nothing of the prompt", "truncate_prompt_tokens")
        return tokens[-count:] if self._fields.truncation_side == "left" else tokens[:count]

    def _about_prompt(self, result: RequestOutput) -> dict[str, Any]:
        """What the request asked to be told, from the prompt's first result."""
        about: dict[str, Any] = {"prompt_token_ids": result.prompt_token_ids} if self._fields.return_token_ids else {}
        if self._fields.prompt_logprobs is not None:
            about["prompt_logprobs"] = prompt_logprobs(result.prompt_logprobs or [])
        return about

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            raise self.blamed(error) from None

    def _choices(self, prompt_index: int, result: RequestOutput, streamed: bool) -> Iterator[dict[str, Any]]:
        if prompt_index not in self._begun_prompts:
            self._begun_prompts.add(prompt_index)
            self._num_prompt_tokens += len(result.prompt_token_ids)
        if result.finished:
            self._num_cached_tokens += result.num_cached_tokens
        for output in result.outputs:
            self._num_completion_tokens += len(output.token_ids)
            choice = self._choice(prompt_index * self.params.n + output.index, result, output, streamed)
            if output.finish_reason is not None:
                choice["stop_reason"] = output.stop_reason
            if self._fields.return_token_ids:
                choice["token_ids"] = output.token_ids
            yield choice

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_completion_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens},
        }


def _event(chunk: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(chunk)
