"""How the Triton kernels' work is cut. The lists are built on the device, so that a graph serves any plan."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.attention.core import Capacity


class Partition(NamedTuple):
    num_spans: int  # about this many spans over all contexts, for each KV head
    span_unit: int  # a span's length is a multiple of it, unless it is its token's last
    tile_tokens: int
    window: int

    def max_spans(self, num_decode_tokens: int) -> int:
        return self.num_spans + num_decode_tokens

    def max_merges(self, num_decode_tokens: int, shares_prefixes: bool = False) -> int:
        return num_decode_tokens if shares_prefixes else min(self.num_spans, num_decode_tokens)


class WorkLists(NamedTuple):
    """int32, with a line for each item. `triton_work_lists` names the columns."""

    spans: Tensor  # each is a range of the context that one decoding token sees
    merges: Tensor  # one for each token that has several spans
    tiles: Tensor  # each is a run of one prompt's queries
    num_tiles: Tensor

    @classmethod
    def allocate(cls, partition: Partition, capacity: Capacity) -> "WorkLists":
        max_tokens, max_decode_tokens, device = capacity
        zeros = partial(torch.zeros, dtype=torch.int32, device=device)
        return cls(
            spans=zeros(partition.max_spans(max_decode_tokens), 8),
            merges=zeros(max_decode_tokens, 4),
            tiles=zeros(max_tokens // partition.tile_tokens + max_decode_tokens, 4),
            num_tiles=zeros(1),
        )


class SharedLists(NamedTuple):
    """Likewise, for shared prefixes. `triton_shared` names the columns."""

    spans: Tensor  # each is a range of a prefix, and a tile of the tokens that see it
    num_spans: Tensor
    pieces: Tensor  # for each decoding token: where the results of its spans are

    @classmethod
    def allocate(cls, partition: Partition, capacity: Capacity) -> "SharedLists":
        num_tokens, zeros = capacity.max_decode_tokens, partial(torch.zeros, dtype=torch.int32, device=capacity.device)
        return cls(spans=zeros(partition.max_spans(num_tokens), 8), num_spans=zeros(1), pieces=zeros(num_tokens, 2))
