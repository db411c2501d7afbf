"""/v1/completions."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta

from paceline.frontend.intake import Intake, Prompt
from paceline.openai_api.bodies import read_fields
from paceline.openai_api.errors import ApiError
from paceline.openai_api.exchange import Exchange, Fields, split_sampling
from paceline.openai_api.logprobs import CompletionLogprobs
from paceline.openai_api.response_formats import with_format
from paceline.outputs import CompletionOutput, RequestOutput
from paceline.sampling_params import SamplingParams


class CompletionFields(Fields, frozen=True, kw_only=True):
    prompt: str | list[str | int | list[int]]
    echo: bool = False
    logprobs: Annotated[int, Meta(ge=0)] | None = None
    best_of: int | None = None
    suffix: str = ""


class Completion(Exchange):
    """`model` names the model in the reply if the request does not."""

    _ID_PREFIX, _OBJECT, _CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"
    _fields: CompletionFields

    def __init__(self, body: Mapping[str, Any], intake: Intake, model: str) -> None:
        sampling, others = split_sampling(body)
        fields = read_fields(others, CompletionFields)
        prompt_logprobs = fields.logprobs if fields.echo else None
        if sampling.get("max_tokens") == 0:  # the engine runs such a request only to score its prompt
            prompt_logprobs = prompt_logprobs or 0
        params = SamplingParams(
            **with_format(sampling, fields.response_format), logprobs=fields.logprobs, prompt_logprobs=prompt_logprobs
        )
        if fields.best_of not in (None, 1, params.n):
            raise ApiError("best_of is not supported: ask for n samples with logprobs, and choose", param="best_of")
        if fields.suffix:
            raise ApiError("suffix is not supported", param="suffix")
        self._listed_prompts = _listed(fields.prompt)
        super().__init__(fields, params, len(self._listed_prompts), intake, model)
        self._echoed: set[int] = set()
        self._prompt_scores: dict[str, Any] = {}  # only a prompt's first result carries them, but each choice echoes
        self._logprobs: dict[int, CompletionLogprobs] = {}

    def _prompts(self) -> Sequence[Prompt]:
        return self._listed_prompts

    def _choice(self, index: int, result: RequestOutput, output: CompletionOutput, streamed: bool) -> dict[str, Any]:
        echo = None
        if self._fields.echo and index not in self._echoed:
            self._echoed.add(index)
            echo = self._intake.tokenizer.decode(result.prompt_token_ids) if result.prompt is None else result.prompt
        return {
            "index": index,
            "text": echo + output.text if echo else output.text,
            "logprobs": None if self.params.logprobs is None else self._next_logprobs(index, result, output, echo),
            "finish_reason": output.finish_reason,
        }

    def _next_logprobs(
        self, index: int, result: RequestOutput, output: CompletionOutput, echo: str | None
    ) -> dict[str, list[Any]]:
        if index not in self._logprobs:
            self._logprobs[index] = CompletionLogprobs(self._pieces)
        logprobs = self._logprobs[index]
        if echo is not None:
            scores = self._prompt_scores.setdefault(result.request_id, result.prompt_logprobs)
            logprobs.add(result.prompt_token_ids, scores)
            logprobs.end_prompt(len(echo))
        logprobs.add(output.token_ids, output.logprobs or [])
        return logprobs.take()


def _listed(prompt: str | list[str | int | list[int]]) -> list[Prompt]:
    if isinstance(prompt, str):
        return [prompt]
    kinds = set(map(type, prompt))
    if kinds <= {int}:
        return [{"prompt_token_ids": prompt}]
    if int in kinds:
        raise ApiError("prompt mixes token ids with prompts: put each prompt's ids in a list", param="prompt")
    return [each if isinstance(each, str) else {"prompt_token_ids": each} for each in prompt]
