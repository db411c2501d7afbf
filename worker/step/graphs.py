"""Captures a step as two graphs, the forward pass by its tokens and the rest by its rows, and replays them.

A drafter with a cache adds a third, in which it reads what the model has read.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Hashable
from functools import partial

import torch

from paceline.attention.batch import Shape
from paceline.config import EngineConfig
from paceline.device.capture import capture
from paceline.errors import EngineError
from paceline.protocol import MAX_SPECULATIVE_TOKENS
from paceline.worker.collectives import Collectives
from paceline.worker.step.stepper import Stepper

logger = logging.getLogger(__name__)

MAX_CAPTURED_TOKENS = 2048  # a longer step outlasts its own launches


def bucket_sizes(largest: int, smallest: int = 1) -> list[int]:
    """Powers of two up to 16, then steps of 8 that grow to an eighth of the size or less."""
    sizes = [smallest]
    while sizes[-1] < largest:
        size = sizes[-1]
        sizes.append(size + min(size, max(8, smallest, 1 << size.bit_length() >> 4)))
    return [*sizes[:-1], largest]


class Graphs:
    """Runs a step through the smallest graphs that hold it, or eagerly if there are none. Padding is inert."""

    def __init__(self, config: EngineConfig, stepper: Stepper) -> None:
        self._stepper = stepper
        self._num_slots = config.num_slots
        width = 1 + config.num_draft_tokens
        self._rows = {width: bucket_sizes(min(config.num_slots, MAX_SPECULATIVE_TOKENS // width))}
        self._rows[1] = bucket_sizes(config.num_slots)
        self._sharing_rows = {width: _coarse(sizes) for width, sizes in self._rows.items() if stepper.shares_prefixes}
        self._mixed_tokens = bucket_sizes(min(MAX_CAPTURED_TOKENS, stepper.max_tokens), smallest=32)
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def __len__(self) -> int:
        return len(self._graphs)

    def pieces(self, abridged: bool = False) -> dict[Hashable, Callable[[], None]]:
        """All that can be captured, largest first so that the rest fit into its memory. It covers every kernel."""
        can_capture = self._stepper.can_capture
        shapes = [self._mixed_shape(size) for size in self._mixed_tokens[::-1] if can_capture(True)]
        row_shapes = [(rows, width) for width, sizes in sorted(self._rows.items()) for rows in sizes[::-1]]
        if can_capture(False):
            shapes += [_decode_shape(*each, False) for each in row_shapes]
            shapes += [
                _decode_shape(rows, width, True) for width, sizes in self._sharing_rows.items() for rows in sizes[::-1]
            ]
        forwards: dict[Hashable, Callable[[], None]] = {
            shape: partial(self._stepper.forward, shape, None, abridged) for shape in shapes
        }
        if (drafter := self._stepper.drafter).has_cache:
            forwards |= {("follow", shape): partial(drafter.follow, shape) for shape in shapes}
        return forwards | {each: partial(self._stepper.finish, *each) for each in row_shapes}

    def warm_up(self) -> None:
        """Runs every piece eagerly, since the BLAS and the collectives prepare each size on a stream's first use."""
        for piece in self.pieces(abridged=True).values():
            piece()

    def capture(self, collectives: Collectives) -> None:
        """Follows `warm_up` on the same stream. If any rank fails, all stay eager, on a new current stream."""
        pool, problem = torch.cuda.graph_pool_handle(), None
        collectives.drain()
        try:
            for key, piece in self.pieces().items():
                self._graphs[key] = capture(piece, pool)
        except RuntimeError as error:
            problem = f"rank {collectives.world_rank}: {error}"
        if problems := [each for each in collectives.exchange(problem) if each]:
            logger.warning("graph capture failed, so every rank runs eagerly, which is slower (%s)", problems[0])
            self._fall_back(collectives.device)

    def release(self) -> None:
        """Frees their memory. `capture` may follow, with no second warm-up."""
        self._graphs.clear()

    def _fall_back(self, device: torch.device) -> None:
        """HIP leaves a stream unusable after a broken capture. Whether another one works is seen before any request."""
        self.release()
        try:
            torch.cuda.set_stream(stream := torch.cuda.Stream(device))
            self.warm_up()
            stream.synchronize()
        except RuntimeError as error:
            raise EngineError(f"the GPU is unusable after a failed capture: set enforce_eager ({error})") from error

    def forward(self, shape: Shape, num_samples: int | None = None) -> None:
        """Takes the arguments of `Stepper.forward`. A graph finishes every token, so that it serves every plan."""
        if graph := self._graphs.get(self._bucket(shape)):
            graph.replay()
        else:
            self._stepper.forward(shape, num_samples)

    def follow(self, shape: Shape) -> None:
        if graph := self._graphs.get(("follow", self._bucket(shape))):
            graph.replay()
        else:
            self._stepper.drafter.follow(shape)

    def finish(self, num_rows: int, tokens_per_row: int) -> None:
        if graph := self._graphs.get((_round_up(num_rows, self._rows[tokens_per_row]), tokens_per_row)):
            graph.replay()
        else:
            self._stepper.finish(num_rows, tokens_per_row)

    def _bucket(self, shape: Shape) -> Shape:
        if shape.has_prefills:
            return self._mixed_shape(_round_up(shape.num_tokens, self._mixed_tokens))
        width, sizes = shape.tokens_per_row, self._sharing_rows if shape.shares_prefixes else self._rows
        return _decode_shape(_round_up(shape.num_tokens // width, sizes[width]), width, shape.shares_prefixes)

    def _mixed_shape(self, num_tokens: int) -> Shape:
        """Beside a prompt, looking for shared prefixes costs too little to deserve graphs that do not."""
        num_rows = min(num_tokens, self._num_slots)
        return Shape(num_tokens, num_rows, has_prefills=True, shares_prefixes=self._stepper.shares_prefixes)


def _coarse(sizes: list[int]) -> list[int]:
    """About a third of them, since each graph lengthens the start."""
    return [size for size in sizes[:-1] if size in (4, 16) or size % 32 == 0] + sizes[-1:]


def _decode_shape(num_rows: int, tokens_per_row: int, shares_prefixes: bool) -> Shape:
    num_tokens = num_rows * tokens_per_row
    return Shape(num_tokens, num_tokens, tokens_per_row=tokens_per_row, shares_prefixes=shares_prefixes)


def _round_up(size: int, sizes: list[int]) -> int:
    return sizes[bisect_left(sizes, size)] if size <= sizes[-1] else size
