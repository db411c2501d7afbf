"""What a step computes, as every mixer sees it. The device derives the batch anew from the slots each step."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

INERT = -1  # the slot of a token that is padding, or whose row has nothing to compute


class Prefill(NamedTuple):
    """A row that computes several tokens. It is never inert, so the host knows all of this exactly."""

    row: int
    start: int  # index of its first token in the step
    length: int
    position: int


@dataclass(frozen=True)
class Shape:
    """What the host knows of a step. Decoding tokens come first."""

    num_tokens: int
    num_decode_tokens: int  # in a graph, an upper bound
    has_prefills: bool = False
    tokens_per_row: int = 1  # of a decoding row: one and its drafts
    # These two are empty in a graph, which only backends that read the batch on the device can be part of.
    decode_contexts: tuple[int, ...] = ()  # an upper bound for each decoding token
    prefills: tuple[Prefill, ...] = ()
    shares_prefixes: bool = False  # without it, every row reads its whole context, whatever `Rows` says


class Rows(NamedTuple):
    """int32, by the row of the plan. Their number is a power of two, and those past the plan's are inert."""

    slots: Tensor
    starts: Tensor  # index of the first token in the step; an inert row keeps the place of a decoding one
    positions: Tensor  # of the first token
    counts: Tensor  # tokens computed, drafts included; 0 for an inert row
    accepted: Tensor  # how many of the tokens just before the first were drafts in the row's last step
    prefix_ids: Tensor  # as in the plan's `Prefixes`
    prefix_lengths: Tensor


class Tokens(NamedTuple):
    """int32, by the token of the step."""

    ids: Tensor
    slots: Tensor
    positions: Tensor


class Batch(NamedTuple):
    """Its buffers have fixed addresses, so that graphs can read them."""

    rows: Rows
    tokens: Tokens
    shape: Shape

    def ends(self) -> "Batch":
        """The same step, in which each prompt's row has only its last two tokens. With one it would be decoding."""
        rows, skipped = self.rows, (self.rows.counts - 2).clamp_(min=0)
        rows = rows._replace(
            starts=rows.starts + skipped, positions=rows.positions + skipped, counts=rows.counts - skipped
        )
        prefills = [
            Prefill(row, start + length - 2, 2, position + length - 2)
            for row, start, length, position in self.shape.prefills
        ]
        return Batch(rows, self.tokens, replace(self.shape, prefills=tuple(prefills)))
