"""Checks prompts and parameters against the model, so that nothing invalid ever reaches the driver."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from paceline.config import EngineConfig
from paceline.frontend.generation import Generation
from paceline.frontend.tokenizer import Tokenizer
from paceline.grammar.lark import checked_lark
from paceline.protocol import MAX_STOP_IDS, EngineInfo, Request
from paceline.sampling_params import SamplingParams, check_integer, check_text, constraint_of

Prompt = str | Mapping[str, Any]
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt")


class Intake:
    """Safe to call from several threads. Every error is a ValueError that names the cause."""

    def __init__(self, config: EngineConfig, info: EngineInfo, tokenizer: Tokenizer | None) -> None:
        self.config = config
        self._info = info
        self._tokenizer = tokenizer
        self._ids = itertools.count()
        self._eos_ids = set(info.eos_token_ids)
        if tokenizer is not None and tokenizer.eos_token_id is not None:
            self._eos_ids.add(tokenizer.eos_token_id)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError("text needs a tokenizer, but skip_tokenizer_init is set: use token ids")
        return self._tokenizer

    def prepare(self, prompt: Prompt, params: SamplingParams, priority: int = 0) -> Generation:
        """`prompt` is text, or a mapping with `prompt` or `prompt_token_ids` and perhaps a `cache_salt`."""
        params = self._checked_params(params)
        text, tokens, salt = self._read_prompt(prompt)
        self._check_length(len(tokens), params)
        priority = check_integer("priority", priority, -(2**31))
        stop_ids = sorted({*(params.stop_token_ids or ()), *(() if params.ignore_eos else self._eos_ids)})
        if len(stop_ids) > MAX_STOP_IDS:
            raise ValueError(f"stop_token_ids and the EOS ids are {len(stop_ids)}; the limit is {MAX_STOP_IDS}")
        grammar = self._grammar(params, stop_ids)
        params.structured_outputs = None
        # The first sample scores the prompt for all of them.
        scored_once = params.prompt_logprobs is not None and params.max_tokens != 0
        later = msgspec.structs.replace(params, prompt_logprobs=None) if scored_once else params
        requests = [
            Request(next(self._ids), tokens, later if index else params, stop_ids, index, priority, salt, grammar)
            for index in range(params.n)
        ]
        return Generation(text, requests, self._tokenizer)

    def _checked_params(self, params: SamplingParams) -> SamplingParams:
        if not isinstance(params, SamplingParams):
            raise ValueError(f"sampling_params must be SamplingParams, not {type(params).__name__}")
        params = SamplingParams(**msgspec.structs.asdict(params))  # the caller may have changed it, or may yet
        self._check_vocabulary("stop_token_ids", params.stop_token_ids or ())
        self._check_vocabulary("logit_bias", params.logit_bias or ())
        most = min(self.config.max_logprobs, self._info.vocab_size)
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > most:
                raise ValueError(f"{name} is {getattr(params, name)}, but max_logprobs allows {most}")
        if params.stop and self._tokenizer is None:
            raise ValueError("stop strings need a tokenizer, but skip_tokenizer_init is set")
        return params

    def _grammar(self, params: SamplingParams, stop_ids: list[int]) -> str | None:
        if (constraint := constraint_of(params)) is None:
            return None
        if self._tokenizer is None:
            raise ValueError("structured_outputs needs a tokenizer, but skip_tokenizer_init is set")
        if params.min_tokens:
            raise ValueError("min_tokens cannot go with structured_outputs, which decides where the text may end")
        if not stop_ids:
            cause = "ignore_eos leaves none" if params.ignore_eos else "the model has none"
            raise ValueError(f"structured_outputs needs a token to end with, and {cause}: give stop_token_ids")
        return checked_lark(constraint)

    def _read_prompt(self, prompt: Prompt) -> tuple[str | None, list[int], str | None]:
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(fields, Mapping):
            raise ValueError(f"a prompt must be a string or {{'prompt_token_ids': [...]}}, not {type(prompt).__name__}")
        if unknown := [key for key in fields if key not in _PROMPT_KEYS]:
            raise ValueError(f"a prompt has no field {unknown[0]!r}; it takes {', '.join(_PROMPT_KEYS)}")
        text, tokens, salt = (fields.get(key) for key in _PROMPT_KEYS)
        for name, value in (("prompt", text), ("cache_salt", salt)):
            if not isinstance(value, str | None):
                raise ValueError(f"{name} must be a string, not {type(value).__name__}")
        check_text("cache_salt", salt or "")
        if tokens is None:
            tokens = self.tokenizer.encode(text) if text else []
        elif not isinstance(tokens, Iterable):
            raise ValueError(f"prompt_token_ids must be a list of integers, not {type(tokens).__name__}")
        tokens = tokens.tolist() if hasattr(tokens, "tolist") else list(tokens)
        if set(map(type, tokens)) - {int}:
            tokens = [check_integer("each of prompt_token_ids", token, 0) for token in tokens]
        if not tokens:
            raise ValueError("the prompt is empty")
        self._check_vocabulary("the prompt", (min(tokens), max(tokens)))
        return text, tokens, salt

    def _check_length(self, num_tokens: int, params: SamplingParams) -> None:
        limit = self._info.max_model_len
        if num_tokens > limit:
            raise ValueError(f"the prompt has {num_tokens} tokens, but the context limit (max_model_len) is {limit}")
        if num_tokens == limit and params.max_tokens != 0:
            raise ValueError(
                f"the prompt has {num_tokens} tokens, which leaves no room for a reply "
                f"within the context limit (max_model_len) of {limit}"
            )

    def _check_vocabulary(self, name: str, token_ids: Iterable[int]) -> None:
        for token in token_ids:
            if not 0 <= token < self._info.vocab_size:
                raise ValueError(f"{name} has token id {token}, outside the vocabulary of {self._info.vocab_size}")
