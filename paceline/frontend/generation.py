"""Collects one prompt's results as they arrive, and hands them out whole or piece by piece."""

from typing import Literal

from paceline.errors import EngineError
from paceline.frontend.detokenizer import Detokenizer
from paceline.frontend.tokenizer import Tokenizer
from paceline.outputs import CompletionOutput, Logprob, RequestOutput
from paceline.protocol import Finish, Request, TokenLogprobs


class Sample:
    """One of a prompt's `n` continuations. Without stop strings, it decodes text only when asked for it."""

    def __init__(self, generation: "Generation", request: Request, tokenizer: Tokenizer | None) -> None:
        params = request.params
        self.generation = generation
        self.request = request
        self.token_ids: list[int] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self._stop_reason: int | str | None = None
        self._tokenizer = tokenizer if params.detokenize else None
        self._text = Detokenizer(self._tokenizer, request.prompt, params) if self._tokenizer else None
        self._logprobs: list[TokenLogprobs] = []
        self._cumulative_logprob = 0.0
        self._watches_text = bool(params.stop)
        self._num_decoded = 0
        self._num_taken = 0
        self.finish_taken = False

    def add(self, token: int, logprobs: TokenLogprobs | None) -> bool:
        """Returns whether the token completes a stop string, which finishes the sample."""
        self.token_ids.append(token)
        if logprobs is not None:
            self._logprobs.append(logprobs)
        length = len(self.token_ids)
        if self._watches_text and (stop := self._decode(length, may_stop=length > self.request.params.min_tokens)):
            self.finish_reason, self._stop_reason = "stop", stop
            return True
        return False

    def finish(self, reason: Literal["stop", "length"]) -> None:
        self.finish_reason = reason
        if reason == "stop" and self.token_ids[-1] in (self.request.params.stop_token_ids or ()):
            self._stop_reason = self.token_ids[-1]

    def add_prompt_logprobs(self, scores: list[TokenLogprobs]) -> None:
        known = self.generation.prompt_logprobs
        num_top = self.request.params.prompt_logprobs or 0
        tokens = self.request.prompt[len(known) : len(known) + len(scores)]
        known += [self._describe(token, score, num_top) for token, score in zip(tokens, scores, strict=True)]

    def take(self, most_tokens: int | None) -> CompletionOutput | None:
        """What is new since the last call, if anything."""
        params = self.request.params
        if self.finish_taken or (self._num_taken == len(self.token_ids) and self.finish_reason is None):
            return None
        tokens = self.token_ids[self._num_taken : most_tokens and self._num_taken + most_tokens]
        self._num_taken += len(tokens)
        self.finish_taken = self.finish_reason is not None and self._num_taken == len(self.token_ids)
        if params.max_tokens == 0:
            return CompletionOutput(self.request.sample_index, "", [], finish_reason="length")
        output = CompletionOutput(self.request.sample_index, "", tokens)
        if self.finish_taken:
            output.finish_reason, output.stop_reason = self.finish_reason, self._stop_reason
        if self._text is not None:
            self._decode(self._num_taken, may_stop=False)
            if self.finish_taken:
                self._text.close()
            output.text = self._text.take()
        if params.logprobs is not None:
            scores, self._logprobs = self._logprobs[: len(tokens)], self._logprobs[len(tokens) :]
            output.logprobs = [self._describe(*pair, params.logprobs) for pair in zip(tokens, scores, strict=True)]
            self._cumulative_logprob += sum(score.logprob for score in scores)
            output.cumulative_logprob = self._cumulative_logprob
        return output

    def _decode(self, end: int, may_stop: bool) -> str | None:
        tokens, self._num_decoded = self.token_ids[self._num_decoded : end], max(self._num_decoded, end)
        if tokens and tokens[-1] in self.request.stop_ids and not self.request.params.include_stop_str_in_output:
            tokens.pop()
        return self._text.add(tokens, may_stop) if self._text is not None and tokens else None

    def _describe(self, token: int, score: TokenLogprobs, num_top: int) -> dict[int, Logprob]:
        entries = {token: Logprob(score.logprob, score.rank)}
        for index, other in enumerate(score.top_ids[:num_top]):
            entries[other] = Logprob(score.top_logprobs[index], index + 1)
        if self._tokenizer is not None:
            for other, entry in entries.items():
                entry.decoded_token = self._tokenizer.decode_piece(other)
        return entries


class Generation:
    """One prompt and its samples. Its results are kept until taken, so a slow reader costs only its own tokens."""

    def __init__(self, prompt: str | None, requests: list[Request], tokenizer: Tokenizer | None) -> None:
        self.prompt = prompt
        self.requests = requests
        self.samples = [Sample(self, request, tokenizer) for request in requests]
        self.prompt_logprobs: list[dict[int, Logprob] | None] = [None]
        self.num_cached_tokens = 0
        self.failure: Finish | None = None
        self._prompt_logprobs_due = requests[0].params.prompt_logprobs is not None

    @property
    def finished(self) -> bool:
        return self.failure is not None or all(sample.finish_reason for sample in self.samples)

    def take(self, most_tokens: int | None = None) -> RequestOutput | None:
        """What is new since the last call, if anything: the whole result, if first called when finished.

        What a sample has beyond `most_tokens` is left for the next call.
        The first item carries the prompt's logprobs. Raises ValueError or EngineError if the request failed.
        """
        if self.failure is not None:
            raise (ValueError if self.failure.reason == "invalid" else EngineError)(self.failure.message)
        first = self.requests[0]
        if self._prompt_logprobs_due and len(self.prompt_logprobs) < len(first.prompt):
            return None
        outputs = [output for sample in self.samples if (output := sample.take(most_tokens)) is not None]
        if not outputs:
            return None
        scores, self._prompt_logprobs_due = self.prompt_logprobs if self._prompt_logprobs_due else None, False
        finished = all(sample.finish_taken for sample in self.samples)
        return RequestOutput(
            str(first.id), self.prompt, first.prompt, scores, outputs, finished, self.num_cached_tokens
        )
