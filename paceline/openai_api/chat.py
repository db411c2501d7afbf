"""/v1/chat/completions."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta, field

from paceline.chat.options import ChatOptions
from paceline.chat.parser import ReplyParser
from paceline.chat.turn import Turn
from paceline.frontend.intake import Intake, Prompt
from paceline.openai_api.bodies import read_fields
from paceline.openai_api.errors import ApiError
from paceline.openai_api.exchange import Exchange, Fields, split_sampling
from paceline.openai_api.logprobs import chat_logprobs
from paceline.openai_api.response_formats import with_format
from paceline.outputs import CompletionOutput, RequestOutput
from paceline.sampling_params import SamplingParams

# Arguments of transformers' renderer, as opposed to variables of the template.
_RENDERER_ARGUMENTS = frozenset(
    {"chat_template", "conversation", "messages", "tokenize", "return_dict", "return_assistant_tokens_mask"}
)


class ChatFields(Fields, frozen=True, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0)] = 0
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    tools: tuple[dict[str, Any], ...] = ()
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True


class ChatCompletion(Exchange):
    """`model` names the model in the reply if the request does not. `chat_template` replaces the tokenizer's."""

    _ID_PREFIX, _OBJECT, _CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _fields: ChatFields

    def __init__(self, body: Mapping[str, Any], intake: Intake, model: str, chat_template: str | None = None) -> None:
        sampling, others = split_sampling(body)
        fields = read_fields(others, ChatFields)
        if fields.top_logprobs and not fields.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
        sampling["max_tokens"] = fields.max_completion_tokens or sampling.get("max_tokens")
        params = SamplingParams(
            **with_format(sampling, fields.response_format), logprobs=fields.top_logprobs if fields.logprobs else None
        )
        super().__init__(fields, params, 1, intake, model)
        self._options = ChatOptions(
            chat_template,
            fields.add_generation_prompt,
            fields.continue_final_message,
            fields.tools,
            checked_variables(fields.chat_template_kwargs),
            fields.tool_choice,
            fields.parallel_tool_calls,
        )
        self._parsers: dict[int, ReplyParser] = {}

    def _prompts(self) -> Sequence[Prompt]:
        self._turn = Turn(self._intake, self._fields.messages, self._options)
        self.params = self._turn.adapt(self.params)
        return [self._turn.prompt]

    def _choice(self, index: int, result: RequestOutput, output: CompletionOutput, streamed: bool) -> dict[str, Any]:
        message: dict[str, Any] = {}
        if index not in self._parsers:
            self._parsers[index] = self._turn.parser()
            message = {"role": "assistant", "refusal": None}
        parser = self._parsers[index]
        message |= parser.feed(output.text, output.finished()) if streamed else parser.message(output.text)
        logprobs = None
        if output.logprobs is not None:
            logprobs = chat_logprobs(self._pieces, output.token_ids, output.logprobs, self._fields.top_logprobs)
        return {
            "index": index,
            "delta" if streamed else "message": message,
            "logprobs": logprobs,
            "finish_reason": "tool_calls"
            if parser.num_calls and output.finish_reason == "stop"
            else output.finish_reason,
        }


def checked_variables(variables: Mapping[str, Any]) -> Mapping[str, Any]:
    """A template is a program, so a request cannot slip one in among its variables."""
    if reserved := sorted(_RENDERER_ARGUMENTS & variables.keys()):
        raise ApiError(f"chat_template_kwargs may not set {reserved[0]}", param="chat_template_kwargs")
    return variables
