"""Follows one request through its grammar, and says which tokens may come next."""

import copy
import time
from collections.abc import Sequence
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from paceline.grammar.library import limits, on_deep_stack, refusal
from paceline.pretrained import TokenTable
from paceline.protocol import EngineInfo

_MAX_MASK_S = 0.5  # of processor time; every request of the driver waits for a mask
_DEAD_END = "no token can continue the text: the grammar matches nothing from here, or needs one of stop_token_ids"


class Vocabulary:
    """The bytes of each token. A model may have more ids than its tokenizer, or fewer: only shared ones are allowed."""

    def __init__(self, table: TokenTable | None, info: EngineInfo) -> None:
        """Holds the interpreter lock throughout, for about a second for each 100,000 tokens."""
        if table is None:
            raise refusal("the tokenizer has no fast form (tokenizer.json)")
        size = max(info.vocab_size, table.num_tokens)
        eos = next(iter(info.eos_token_ids), None) if table.eos_token_id is None else table.eos_token_id
        self.tokenizer = LLTokenizer(table.tokenizer_json, n_vocab=size, eos_token=eos)
        self._size = info.vocab_size

    def mask_of(self, tokens: Sequence[int], inverted: bool = False) -> np.ndarray:
        ids = np.arange(self._size)
        return np.packbits(np.isin(ids, tokens, invert=inverted), bitorder="little")


class GrammarGuide:
    """The request's stop ids are allowed exactly where the text is a complete match, so no other text can finish.

    Raises a RequestError if the grammar does not compile, or allows no first token.
    """

    def __init__(self, vocabulary: Vocabulary, grammar: str, stop_ids: Sequence[int]) -> None:
        tokenizer = vocabulary.tokenizer
        endings = vocabulary.mask_of(stop_ids)
        text = vocabulary.mask_of([*stop_ids, *tokenizer.eos_tokens], inverted=True)
        # The few bytes of a mask that hold other tokens than text. NumPy's calls would cost a third of the mask.
        self._special = [(index, int(text[index]), int(endings[index])) for index in np.flatnonzero(~text).tolist()]
        self._nothing = bytes(len(text))
        self._matcher = on_deep_stack(lambda: LLMatcher(tokenizer, grammar, log_level=0, limits=limits()))
        self._owns_matcher = False
        if problem := self._look_ahead():
            raise refusal(problem)

    def fork(self, tokens: Sequence[int] = ()) -> Self:
        """A guide for one more request, past the tokens that an earlier guide has accepted for it.

        It copies the matcher at its first token, so waiting takes no memory.
        """
        guide = copy.copy(self)
        if tokens:
            guide._advance(tokens)
        return guide

    def mask(self) -> bytes:
        return self._mask

    def accept(self, token: int) -> str | None:
        problem = self._advance([token])
        return problem and str(refusal(problem))

    def _advance(self, tokens: Sequence[int]) -> str | None:
        if not self._owns_matcher:
            self._matcher, self._owns_matcher = self._matcher.deep_copy(), True
        for token in tokens:
            self._matcher.consume_token(token)
        return self._look_ahead()

    def _look_ahead(self) -> str | None:
        """The next mask is computed here and not in `mask`, which has no way to report a failure."""
        matcher, start_s = self._matcher, time.thread_time()
        allowed = bytearray(matcher.compute_bitmask()[: len(self._nothing)])
        if matcher.is_error():
            return _DEAD_END if matcher.get_error().startswith("NoExtension") else matcher.get_error()
        if time.thread_time() - start_s > _MAX_MASK_S:
            return f"the grammar is too complex: finding the next tokens took over {_MAX_MASK_S} s"
        is_complete = matcher.is_accepting()
        for index, text, endings in self._special:
            allowed[index] = allowed[index] & text | (endings if is_complete else 0)
        self._mask = bytes(allowed)
        return _DEAD_END if self._mask == self._nothing else None
