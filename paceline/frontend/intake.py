"""Checks prompts and parameters against the model and the limits, so that nothing invalid ever reaches the driver."""

import copy
import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Annotated, Any, NamedTuple, Self

import msgspec
from msgspec import Struct, structs

from paceline.checkpoint.pooling import Pooling
from paceline.config import EngineConfig
from paceline.errors import RequestError
from paceline.frontend.adapters import NamedAdapters
from paceline.frontend.checkpoint import Checkpoint
from paceline.frontend.generation import Generation
from paceline.frontend.limits import Limits
from paceline.frontend.token_rules import token_rules
from paceline.frontend.tokenizer import Tokenizer
from paceline.grammar.lark import checked_lark
from paceline.protocol import MAX_STOP_IDS, EngineInfo, Request, TokenRules
from paceline.sampling_params import SamplingParams, check_integer, check_text, constraint_of

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt")
_NO_LIMITS = Limits()
_MIN_ENCODE_LIMIT = 1 << 18


class Item(Struct, frozen=True):
    """One prompt of a call, as yet unchecked. Items that hold the same `params` object share the work on it.

    `prompt` is text, or a mapping with `prompt` or `prompt_token_ids` and perhaps a `cache_salt`.
    """

    prompt: Any
    params: SamplingParams
    priority: int = 0
    cache_salt: str | None = None
    fallback_seed: str | None = None  # see `Request`
    stands_alone: bool = False  # see `Generation`
    adapter_folder: str | None = None
    pool_from: int | None = None  # see `Request`; a negative one counts from the end


class _Sampling(NamedTuple):
    """Checked parameters, in the form that requests hold them."""

    first: SamplingParams
    later: SamplingParams  # the first sample scores the prompt for all of them
    stop_ids: list[int]
    grammar: str | None
    token_rules: TokenRules | None


class Intake:
    """Safe to call from several threads. It refuses with a RequestError.

    `check_room` may refuse a call by its number of samples, before any work is spent on it.
    """

    def __init__(
        self,
        config: EngineConfig,
        info: EngineInfo,
        checkpoint: Checkpoint,
        limits: Limits = _NO_LIMITS,
        check_room: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.config = config
        self.info = info
        self.limits = limits
        self.adapters = NamedAdapters(config, info)
        self.abandoned = threading.Event()
        self._tokenizer, self._sampling_defaults, self._pooling = checkpoint
        self._check_room = check_room
        self._ids = itertools.count()
        self._token_list: Any = list[Annotated[int, msgspec.Meta(ge=0, lt=info.vocab_size)]]
        self._eos_ids = set(info.eos_token_ids)
        if self._tokenizer is not None and self._tokenizer.eos_token_id is not None:
            self._eos_ids.add(self._tokenizer.eos_token_id)

    def for_one_caller(self) -> Self:
        """A view with an `abandoned` of its own. Once that is set, the view's work ends with a CancelledError."""
        view = copy.copy(self)
        view.abandoned = threading.Event()
        return view

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError("text needs a tokenizer, but skip_tokenizer_init is set: use token ids", "prompt")
        return self._tokenizer

    @property
    def pooling(self) -> Pooling:
        if isinstance(self._pooling, str):
            raise RequestError(self._pooling, "model")
        return self._pooling

    @property
    def encode_limit(self) -> int:
        """The most tokens of a text that is to be counted or cut, and so may be longer than the context."""
        return max(_MIN_ENCODE_LIMIT, self.info.max_model_len)

    def sampling_params(self, given: Mapping[str, Any], chat: bool) -> SamplingParams:
        """The checkpoint's defaults fill what is not given. Failing those, a chat's reply may fill the context."""
        fields: dict[str, Any] = {"max_tokens": None} if chat else {}
        return SamplingParams(**{**fields, **self._sampling_defaults, **given})

    def encode(self, text: str, add_special_tokens: bool = True, limit: int | None = None) -> list[int]:
        """Quickly refuses a text that is far beyond `limit` tokens, which is the context by default."""
        context = self.info.max_model_len
        if self.tokenizer.surely_exceeds(text, limit or context):
            if limit:
                raise RequestError(f"the prompt has {len(text)} characters, and over {limit} tokens", "prompt")
            raise self._too_long(f"{len(text)} characters")
        return self.tokenizer.encode(text, add_special_tokens)

    def prepare(
        self, items: Sequence[Item], first_index: int = 0, render: Callable[[Item], Item] = lambda item: item
    ) -> list[Generation]:
        """A generation for each item, after `render` has made it a plain prompt. Errors count from `first_index`."""
        limits = self.limits
        self.check_num_prompts(len(items))
        items = self._with_checked_params(items)
        samplings: dict[int, tuple[SamplingParams, _Sampling]] = {}  # by id; holding the object keeps its id taken
        generations, num_tokens, num_scores = [], 0, 0
        for index, item in enumerate(items, first_index):
            if self.abandoned.is_set():
                raise CancelledError
            try:
                item = render(item)
                text, tokens, salt = self._read_prompt(item)
                if id(item.params) not in samplings:
                    samplings[id(item.params)] = item.params, self._sampling(item.params)
                generations.append(self._generation(item, text, tokens, salt, samplings[id(item.params)][1]))
            except RequestError as error:
                raise (error.at(f"prompt {index}") if first_index or len(items) > 1 else error) from None
            num_tokens += len(tokens)
            limits.check("max_prompt_tokens_per_request", num_tokens, "the number of prompt tokens", "prompt")
            if item.params.prompt_logprobs is not None:
                num_scores += len(tokens) * (1 + item.params.prompt_logprobs)
                limits.check("max_prompt_logprobs", num_scores, "the number of prompt logprobs", "prompt_logprobs")
        return generations

    def check_num_prompts(self, count: int) -> None:
        """For a caller to refuse a call before it makes the items."""
        self.limits.check("max_prompts_per_request", count, "the number of prompts", "prompt")

    def check_vocabulary(self, field: str, token_ids: Iterable[int]) -> None:
        size = self.info.vocab_size
        for token in token_ids:
            if not 0 <= token < size:
                raise RequestError(f"{field} has token id {token}, outside the vocabulary of {size}", field)

    def _with_checked_params(self, items: Sequence[Item]) -> list[Item]:
        """Copies the parameters, since the caller may have changed them, or may yet."""
        copies: dict[int, SamplingParams] = {}
        for item in items:
            if not isinstance(item.params, SamplingParams):
                raise RequestError(f"sampling_params must be SamplingParams, not {type(item.params).__name__}")
            if id(item.params) not in copies:
                copies[id(item.params)] = SamplingParams(**structs.asdict(item.params))
                self.limits.check_params(copies[id(item.params)])
        items = [structs.replace(item, params=copies[id(item.params)]) for item in items]
        self.limits.check_token_entries([item.params for item in items])
        self._check_room(sum(item.params.n for item in items))
        return items

    def _sampling(self, params: SamplingParams) -> _Sampling:
        own_ids = params.stop_token_ids and sorted(set(params.stop_token_ids))
        self.check_vocabulary("stop_token_ids", own_ids or ())
        self.check_vocabulary("logit_bias", params.logit_bias or ())
        self.check_vocabulary("allowed_token_ids", params.allowed_token_ids or ())
        most = min(self.config.max_logprobs, self.info.vocab_size)
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > most:
                raise RequestError(f"{name} is {getattr(params, name)}, but max_logprobs allows {most}", name)
        if params.stop and self._tokenizer is None:
            raise RequestError("stop strings need a tokenizer, but skip_tokenizer_init is set", "stop")
        stop_ids = sorted({*(own_ids or ()), *(() if params.ignore_eos else self._eos_ids)})
        if len(stop_ids) > MAX_STOP_IDS:
            message = f"stop_token_ids and the EOS ids are {len(stop_ids)}; the limit is {MAX_STOP_IDS}"
            raise RequestError(message, "stop_token_ids")
        rules = token_rules(params, stop_ids, self._tokenizer, self.info.vocab_size)
        first = structs.replace(
            params, structured_outputs=None, allowed_token_ids=None, bad_words=None, stop_token_ids=own_ids
        )
        scored_once = params.prompt_logprobs is not None and params.max_tokens != 0
        later = structs.replace(first, prompt_logprobs=None) if scored_once else first
        return _Sampling(first, later, stop_ids, self._grammar(params, stop_ids), rules)

    def _grammar(self, params: SamplingParams, stop_ids: list[int]) -> str | None:
        if (constraint := constraint_of(params)) is None:
            return None
        if self._tokenizer is None:
            message = "structured_outputs needs a tokenizer, but skip_tokenizer_init is set"
            raise RequestError(message, "structured_outputs")
        if params.min_tokens:
            message = "min_tokens cannot go with structured_outputs, which decides where the text may end"
            raise RequestError(message, "min_tokens")
        if not stop_ids:
            cause = "ignore_eos leaves none" if params.ignore_eos else "the model has none"
            message = f"structured_outputs needs a token to end with, and {cause}: give stop_token_ids"
            raise RequestError(message, "structured_outputs")
        return checked_lark(constraint, self.abandoned)

    def _read_prompt(self, item: Item) -> tuple[str | None, list[int], str | None]:
        fields = {"prompt": item.prompt} if isinstance(item.prompt, str) else item.prompt
        if not isinstance(fields, Mapping):
            kind = type(item.prompt).__name__
            raise RequestError(f"a prompt must be a string or {{'prompt_token_ids': [...]}}, not {kind}", "prompt")
        if unknown := [key for key in fields if key not in _PROMPT_KEYS]:
            raise RequestError(f"a prompt has no field {unknown[0]!r}; it takes {', '.join(_PROMPT_KEYS)}", "prompt")
        text, tokens, salt = (
            fields.get("prompt"),
            fields.get("prompt_token_ids"),
            fields.get("cache_salt", item.cache_salt),
        )
        for name, value in (("prompt", text), ("cache_salt", salt)):
            if not isinstance(value, str | None):
                raise RequestError(f"{name} must be a string, not {type(value).__name__}", name)
        self.limits.check("max_cache_salt_chars", len(salt or ""), "the length of cache_salt", "cache_salt")
        check_text("cache_salt", salt or "")
        if tokens is None:
            tokens = self.encode(text) if text else []
        elif not isinstance(tokens, Iterable):
            raise RequestError(f"prompt_token_ids must be a list of integers, not {type(tokens).__name__}", "prompt")
        tokens = tokens.tolist() if hasattr(tokens, "tolist") else list(tokens)
        self._check_length(len(tokens), needs_room=item.params.max_tokens != 0 and item.pool_from is None)
        try:
            tokens = msgspec.convert(tokens, self._token_list)
        except msgspec.ValidationError:  # this slower way takes numpy's integers too, and names the cause
            name = "prompt: each of prompt_token_ids"
            tokens = [token if type(token) is int else check_integer(name, token, 0) for token in tokens]
            self.check_vocabulary("prompt", tokens)
        return text, tokens, salt

    def _check_length(self, num_tokens: int, needs_room: bool) -> None:
        limit = self.info.max_model_len
        if not num_tokens:
            raise RequestError("the prompt is empty", "prompt")
        if num_tokens > limit:
            raise self._too_long(f"{num_tokens} tokens")
        if num_tokens == limit and needs_room:
            raise self._too_long(f"{num_tokens} tokens, which leaves no room for a reply")

    def _too_long(self, size: str) -> RequestError:
        """LangChain, LiteLLM and agents know this error by its code or its words, and then shorten the prompt."""
        limit = f"This model's maximum context length is {self.info.max_model_len} tokens (max_model_len)"
        return RequestError(f"the prompt is too long: it has {size}. {limit}", "prompt", code="context_length_exceeded")

    def _generation(
        self, item: Item, text: str | None, tokens: list[int], salt: str | None, sampling: _Sampling
    ) -> Generation:
        if item.pool_from is None and not self.info.generates:
            raise RequestError("this checkpoint has no head to generate with, and only gives embeddings", "model")
        priority = check_integer("priority", item.priority, -(2**31))
        requests = [
            Request(
                id=next(self._ids),
                prompt=tokens,
                params=sampling.later if index else sampling.first,
                stop_ids=sampling.stop_ids,
                sample_index=index,
                priority=priority,
                cache_salt=salt,
                grammar=sampling.grammar,
                fallback_seed=item.fallback_seed,
                token_rules=sampling.token_rules,
                adapter_folder=item.adapter_folder,
                pool_from=None if item.pool_from is None else item.pool_from % len(tokens),
            )
            for index in range(sampling.first.n)
        ]
        # A grammar has a say over every character, a leading space included.
        return Generation(text, requests, self._tokenizer, item.stands_alone and sampling.grammar is None)
