"""One HTTP request's generations, as its handler awaits them."""

import asyncio
from collections.abc import AsyncIterator

from paceline.frontend.generation import Generation
from paceline.outputs import RequestOutput

_PIECE_TOKENS = 256  # spelling out more at once, with logprobs, would hold up every other stream


class Run:
    """Holds no queue of pieces: news stays in the generations, and a slow reader gets it in larger ones."""

    def __init__(self, generations: list[Generation], streamed: bool, arrived_s: float) -> None:
        self.generations = generations
        self.arrived_s = arrived_s
        self._streamed = streamed
        self._news: list[int] = []
        self._noted = [False] * len(generations)
        self._changed = asyncio.Event()
        self._begun = asyncio.Event()
        self._error: Exception | None = None

    def note(self, index: int) -> None:
        """The generation has something new."""
        self._begun.set()
        if not self._noted[index] and (self._streamed or self.generations[index].finished):
            self._noted[index] = True
            self._news.append(index)
            self._changed.set()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._begun.set()
        self._changed.set()

    async def confirm_grammars(self) -> None:
        """Only the driver has the vocabulary, so a grammar is not known to be valid before the first news."""
        if any(generation.requests[0].grammar for generation in self.generations):
            await self._begun.wait()
            for generation in self.generations:
                if generation.failure is not None:
                    generation.take()  # which raises

    async def results(self) -> AsyncIterator[tuple[int, RequestOutput]]:
        """Each prompt's index with its pieces if streamed, and otherwise with its whole result."""
        num_unfinished = len(self.generations)
        while num_unfinished:
            await self._changed.wait()
            self._changed.clear()
            news, self._news = self._news, []
            for index in news:
                self._noted[index] = False
                result = await self._take_piece(index) if self._streamed else await self._take_whole(index)
                if result is not None:
                    num_unfinished -= result.finished
                    yield index, result
            if num_unfinished and self._error is not None:
                raise self._error

    async def _take_piece(self, index: int) -> RequestOutput | None:
        generation = self.generations[index]
        most_tokens = max(1, _PIECE_TOKENS // len(generation.samples))
        result = generation.take(most_tokens)
        if result is not None and any(len(output.token_ids) == most_tokens for output in result.outputs):
            self.note(index)
            await asyncio.sleep(0)
        return result

    async def _take_whole(self, index: int) -> RequestOutput | None:
        return await asyncio.to_thread(self.generations[index].take)  # nothing else touches a finished generation
