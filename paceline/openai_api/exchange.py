"""What a completion and a chat completion have in common."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from msgspec import Struct

from paceline.frontend.generation import Generation
from paceline.frontend.intake import Intake, Prompt
from paceline.openai_api.errors import ApiError
from paceline.openai_api.logprobs import Pieces
from paceline.openai_api.response_formats import ResponseFormat
from paceline.outputs import CompletionOutput, RequestOutput
from paceline.sampling_params import SamplingParams

_SAMPLING_FIELDS = frozenset(SamplingParams.__struct_fields__) - {"logprobs", "prompt_logprobs", "detokenize"}
# Labels, and hints to OpenAI's own service. They never change a reply.
_IGNORED_FIELDS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"}
)


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class Fields(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A request's fields, other than those that `SamplingParams` checks."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    priority: int = 0
    cache_salt: str | None = None
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None


def split_sampling(body: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the arguments for `SamplingParams`, and the other fields."""
    sampling = {name: value for name, value in body.items() if name in _SAMPLING_FIELDS and value is not None}
    return sampling, {name: value for name, value in body.items() if name not in _SAMPLING_FIELDS | _IGNORED_FIELDS}


class Exchange(ABC):
    """One request and its reply. A bad request raises a ValueError, which `ApiError.of` turns into an error object.

    Call `prepare` and run the generations. Then give their results to `response`, or stream them through `chunks`.
    """

    _ID_PREFIX: ClassVar[str]
    _OBJECT: ClassVar[str]
    _CHUNK_OBJECT: ClassVar[str]

    def __init__(self, fields: Fields, params: SamplingParams, num_prompts: int, intake: Intake, model: str) -> None:
        self.params = params
        self.num_prompts = num_prompts
        self.stream = fields.stream
        self._fields = fields
        self._intake = intake
        self._pieces = Pieces(intake)
        self._head = {
            "id": self._ID_PREFIX + uuid.uuid4().hex,
            "object": self._CHUNK_OBJECT,
            "created": int(time.time()),
            "model": fields.model or model,
        }
        self._tail = {"usage": None} if fields.stream_options.include_usage else {}
        self._num_prompt_tokens = self._num_cached_tokens = self._num_completion_tokens = 0

    def check_model(self, names: Collection[str]) -> None:
        check_model(self._fields.model, names)

    def prepare(self) -> list[Generation]:
        """Tokenises the prompts, which can take a while."""
        generations = []
        for index, prompt in enumerate(self._prompts()):
            fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
            try:
                generations.append(
                    self._intake.prepare(
                        {**fields, "cache_salt": self._fields.cache_salt}, self.params, self._fields.priority
                    )
                )
            except ValueError as error:
                raise ValueError(f"prompt {index}: {error}" if self.num_prompts > 1 else str(error)) from None
        return generations

    def response(self, results: Sequence[RequestOutput]) -> dict[str, Any]:
        """The reply, from each prompt's whole result."""
        choices = [choice for index, result in enumerate(results) for choice in self._choices(index, result, False)]
        return {**self._head, "object": self._OBJECT, "choices": choices, "usage": self._usage()}

    def chunks(self, prompt_index: int, news: RequestOutput) -> list[dict[str, Any]]:
        return [{**self._head, "choices": [choice], **self._tail} for choice in self._choices(prompt_index, news, True)]

    def last_chunks(self) -> list[dict[str, Any]]:
        return [{**self._head, "choices": [], "usage": self._usage()}] if self._tail else []

    @abstractmethod
    def _prompts(self) -> Sequence[Prompt]: ...

    @abstractmethod
    def _choice(self, index: int, result: RequestOutput, output: CompletionOutput, streamed: bool) -> dict[str, Any]:
        """A whole choice, or its next piece."""

    def _choices(self, prompt_index: int, result: RequestOutput, streamed: bool) -> list[dict[str, Any]]:
        if result.finished:
            self._num_prompt_tokens += len(result.prompt_token_ids)
            self._num_cached_tokens += result.num_cached_tokens
        choices = []
        for output in result.outputs:
            self._num_completion_tokens += len(output.token_ids)
            choice = self._choice(prompt_index * self.params.n + output.index, result, output, streamed)
            if output.finish_reason is not None:
                choice["stop_reason"] = output.stop_reason
            if self._fields.return_token_ids:
                choice["token_ids"] = output.token_ids
            choices.append(choice)
        return choices

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_completion_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens},
        }


def check_model(asked: str | None, names: Collection[str]) -> None:
    """A request may leave the model out."""
    if asked and asked not in names:
        served = ", ".join(map(repr, names))
        raise ApiError(f"the model {asked!r} does not exist; use {served}", 404, "model", "model_not_found")
